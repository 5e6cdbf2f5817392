import json
import os
import re

import pytest

from greenroom import Agent, Redact
from greenroom.agents.middleware import FileTools
from greenroom.testing import ScriptedModel, call

pytestmark = pytest.mark.parametrize("host", ["local"], indirect=True)


def report(messages):
    return json.dumps([("ERROR " if each.is_error else "") + each.text for each in messages[-1].tool_results])


@pytest.fixture
def root(tmp_path):
    (tmp_path / "root").mkdir()
    return tmp_path / "root"


@pytest.fixture
def use(runner_for):
    """Make the calls in parallel. Gives their results, and the stored files afterwards."""

    async def use(tools, *calls, files=None):
        model = ScriptedModel(lambda messages: report(messages) if messages[-1].role == "tool" else list(calls))
        async with runner_for(Agent("clerk", model, middleware=[tools])) as runner:
            result = await runner.run("go", files=files)
            return json.loads(result.output), await runner.files(result.run_id)

    return use


@pytest.fixture(params=["store", "directory"])
def use_on(request, use, root):
    async def use_on(files, *calls, **options):
        if request.param == "store":
            return await use(FileTools(**options), *calls, files=files)
        for path, text in files.items():
            (root / path).parent.mkdir(parents=True, exist_ok=True)
            (root / path).write_bytes(text.encode())
        results, _ = await use(FileTools(root, **options), *calls)
        found = (each for each in root.rglob("*") if each.is_file())
        return results, {str(each.relative_to(root)): each.read_bytes().decode() for each in found}

    return use_on


async def test_listing_finding_and_reading(use_on):
    files = {"a.md": "one\nTwo\nthree\n", "docs/b.txt": "two", "docs/deep/c.md": "", "docs2/d.py": "a" * 5000 + "!"}
    expected = [
        (call("ls"), "a.md\ndocs/\ndocs2/"),
        (call("ls", path="docs"), "b.txt\ndeep/"),
        (call("glob", pattern="*.md"), "a.md\ndocs/deep/c.md"),
        (call("glob", pattern="docs/**/*.{md,txt}"), "docs/b.txt\ndocs/deep/c.md"),
        (call("glob", pattern="deep/*", path="docs"), "docs/deep/c.md"),
        (call("grep", pattern="^two$", ignore_case=True), "a.md:2: Two\ndocs/b.txt:1: two"),
        (call("grep", pattern="o", glob="*.txt"), "docs/b.txt:1: two"),
        (call("grep", pattern="(a+)+$"), "(No lines match.)"),
        (call("read_file", path="a.md", offset=2, limit=1), "2\tTwo\n(The file has 3 lines. Continue with offset=3.)"),
    ]
    refused = [
        call("grep", pattern="("),
        call("glob", pattern="{1..999999999}"),
        call("ls", path="nowhere"),
        call("ls", path="docs/b.txt"),
        call("read_file", path="docs"),
        call("write_file", path="docs", content=""),
        call("write_file", path="a.md/x", content=""),
        call("edit_file", path="a.md", old="e", new=""),
    ]
    results, after = await use_on(files, *(each for each, _ in expected), *refused)
    assert results[: len(expected)] == [text for _, text in expected]
    assert [text[:5] for text in results[len(expected) :]] == ["ERROR"] * len(refused)
    assert after == files


async def test_results_are_bounded_and_say_how_to_go_on(use_on):
    files = {"wide": "x" * 198 + "rest" + "y" * 9000, "tall": "line\n" * 9000}
    calls = [call("read_file", path="wide"), call("read_file", path="tall"), call("grep", pattern="line")]
    results, _ = await use_on(files, *calls, call("read_file", path="wide", column=199), max_chars=200)
    assert all(len(text) < 300 for text in results)
    assert "column=199" in results[0]
    assert re.search(r"offset=\d+", results[1])
    assert "There is more" in results[2]
    assert results[3].startswith("1\trest")


async def test_concurrent_edits_keep_each_other_and_the_files_own_style(use_on):
    text = "\ufeff" + "".join(f"<{n}>\r\n" for n in range(20))
    edits = [call("edit_file", path="f", old=f"<{n}>\n", new=f"{n}\nok\n") for n in range(20)]
    results, after = await use_on({"f": text, "g": text}, call("read_file", path="g", limit=1), *edits)
    assert results[0].startswith("1\t<0>\n")
    assert after["f"] == "\ufeff" + "".join(f"{n}\r\nok\r\n" for n in range(20))


async def test_a_directorys_files_keep_their_encoding_and_mode(use, root):
    for encoding in ("utf-16", "cp1252"):
        (root / encoding).write_bytes("café tea".encode(encoding))
        (root / encoding).chmod(0o750)
    (root / "image").write_bytes(b"\x89PNG\0")
    os.mkfifo(root / "pipe")
    edits = [call("edit_file", path=name, old="café", new="thé") for name in ("utf-16", "cp1252")]
    results, _ = await use(FileTools(root), *edits, call("read_file", path="image"), call("read_file", path="pipe"))
    assert [text[:5] for text in results] == ["Edite", "Edite", "ERROR", "ERROR"]
    for encoding in ("utf-16", "cp1252"):
        assert (root / encoding).read_bytes() == "thé tea".encode(encoding)
        assert (root / encoding).stat().st_mode & 0o777 == 0o750


async def test_a_repository_and_a_store_in_the_root_cannot_be_changed(use, root):
    for folder in ".git", ".greenroom":
        (root / folder).mkdir()
        (root / folder / "kept").write_text("old")
    (root / "link").symlink_to(root / ".git")
    calls = [call("write_file", path=path, content="new") for path in (".greenroom/kept", "link/kept", "a/.GIT/new")]
    calls.append(call("edit_file", path=".git/kept", old="old", new="new"))
    results, _ = await use(FileTools(root), *calls, call("write_file", path=".gitignore", content=""))
    assert [text[:5] for text in results] == [*["ERROR"] * 4, "Wrote"]
    assert [(root / folder / "kept").read_text() for folder in (".git", ".greenroom")] == ["old", "old"]


async def test_no_path_leaves_the_root(use, root, tmp_path):
    sibling = tmp_path / "root-sibling"
    sibling.mkdir()
    (sibling / "note").write_text("private")
    (root / "link").symlink_to(sibling)
    (root / "shortcut").symlink_to(sibling / "note")
    calls = [call("ls", path="link"), call("write_file", path="link/new/file", content="x")]
    for path in ("link/note", "shortcut", str(sibling / "note"), "../root-sibling/note"):
        calls += [
            call("read_file", path=path),
            call("write_file", path=path, content="x"),
            call("edit_file", path=path, old="private", new="x"),
            call("grep", pattern=".", path=path),
        ]
    allowed = [call("grep", pattern="private"), call("write_file", path="a..b.md", content="fine")]
    results, _ = await use(FileTools(root), *allowed, *calls)
    assert results[:2] == ["(No lines match.)", "Wrote a..b.md."]
    assert all(text.startswith("ERROR") and "outside the workspace" in text for text in results[2:])
    assert [(each.name, each.read_text()) for each in sibling.iterdir()] == [("note", "private")]
    assert (root / "a..b.md").read_text() == "fine"


async def test_a_file_that_is_stored_but_not_in_the_folder_is_explained(use, root):
    calls = (
        call("read_file", path="a.md"),
        call("edit_file", path="a.md", old="x", new="y"),
        call("read_file", path="a"),
    )
    results, _ = await use(FileTools(root), *calls, files={"a.md": "x"})
    assert all(each.startswith("ERROR") for each in results)
    assert ["files=" in each for each in results] == [True, True, False]


async def test_a_file_is_not_rewritten_from_its_redacted_text(runner_for, root):
    (root / "card.txt").write_text("pin 1234\nnam: Bo\n")
    (root / "plain.txt").write_text("old")
    writes = [
        call("write_file", path=path, content="pin [redacted]\nname: Bo\n") for path in ("card.txt", "plain.txt", "new")
    ]
    model = ScriptedModel(writes, call("edit_file", path="card.txt", old="nam:", new="name:"), "Done.")
    async with runner_for(Agent("clerk", model, middleware=[FileTools(root), Redact(r"\d{4}")])) as runner:
        refused, *written = (await runner.messages((await runner.run("go")).run_id))[2].tool_results
    assert (root / "card.txt").read_text() == "pin 1234\nname: Bo\n"
    assert "edit_file" in refused.text
    assert not any(each.is_error for each in written)
