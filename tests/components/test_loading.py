import pytest

from greenroom import DefinitionError, Document, InvalidInput
from greenroom.components.retrieval import FolderLoader, TextSplitter


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "utf-32", "cp1252"])
async def test_files_are_read_as_people_save_them(tmp_path, encoding):
    (tmp_path / "My notes").mkdir()
    (tmp_path / "My notes/MENU.TXT").write_bytes("café\r\n€5".encode(encoding))
    for clutter in ("._MENU.TXT", "~$menu.txt", "photo.png"):
        (tmp_path / clutter).write_bytes(b"\0\5")
    name = "My notes/MENU.TXT"
    metadata = {"source": name, "loaded_from": str(tmp_path.resolve())}
    assert await FolderLoader(tmp_path).invoke(".") == [Document(name, "café\n€5", metadata)]


async def test_other_encodings_and_formats_are_named_not_guessed(tmp_path):
    (tmp_path / "a.txt").write_bytes("Привет".encode("cp1251"))
    (tmp_path / "b.hex").write_text("6869")
    with pytest.raises(InvalidInput, match=r"a\.txt.*encoding"):
        await FolderLoader(tmp_path).invoke(".")
    with pytest.raises(DefinitionError, match="cyrilic"):
        FolderLoader(tmp_path, encoding="cyrilic")
    loader = FolderLoader(tmp_path, encoding="cp1251", parsers={".hex": lambda b: bytes.fromhex(b.decode()).decode()})
    assert [each.text for each in await loader.invoke(".")] == ["Привет", "hi"]


async def test_a_loader_stays_in_its_folder(tmp_path):
    (root := tmp_path / "docs").mkdir()
    (tmp_path / "private.txt").write_text("private")
    (root / "link.txt").symlink_to(tmp_path / "private.txt")
    (root / ".env").write_text("hidden")
    (root / "settings.txt").symlink_to(root / ".env")
    (root / "own.txt").write_text("own")
    assert [each.id for each in await FolderLoader(root).invoke(".")] == ["own.txt"]
    for path in ("..", "link.txt", str(tmp_path), "absent"):
        with pytest.raises(InvalidInput):
            await FolderLoader(root).invoke(path)


async def test_chunks_fit_and_lose_nothing():
    text = "One two. Three four five.\n\n" + "長" * 50
    chunks = await TextSplitter(20).invoke([Document("a", text, {"lang": "mixed"})])
    assert "".join("".join(each.text for each in chunks).split()) == "".join(text.split())
    assert all(len(each.text) <= 20 and each.metadata == {"lang": "mixed"} for each in chunks)
    assert (chunks[0].id, chunks[0].text, chunks[0].origin.parent) == ("a#1", "One two.", "a")


async def test_a_heading_stays_with_its_text():
    chunks = await TextSplitter(40, markdown=True).invoke([Document("a", "# Title\n\n" + "Some words here. " * 9)])
    assert chunks[0].text.startswith("# Title\n\nSome words")
    assert max(len(each.text) for each in chunks) <= 40
    assert sum(each.text.count("words") for each in chunks) == 9
