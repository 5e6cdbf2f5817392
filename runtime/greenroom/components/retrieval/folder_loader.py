"""Reading a folder's files as documents."""

import codecs
import os
import unicodedata
from collections.abc import Callable, Iterator, Mapping, Sequence
from pathlib import Path

from greenroom.components.retrieval.protocols import LOADED_FROM
from greenroom.core.functions import call_anywhere
from greenroom.schema.documents import Document
from greenroom.schema.errors import DefinitionError, InvalidInput

MAX_FILE_BYTES = 16 << 20
# UTF-32's little-endian mark begins with UTF-16's, so it comes first.
_MARKS = {
    "utf-32": (codecs.BOM_UTF32_LE, codecs.BOM_UTF32_BE),
    "utf-16": (codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE),
    "utf-8-sig": (codecs.BOM_UTF8,),
}
# Hidden files, Office's lock files, and what macOS adds to an archive.
_CLUTTER = (".", "~$", "__MACOSX")


class FolderLoader:
    """A loader of a file or subfolder of `root`, or of all of it for ".".

    A document's id is its path from `root`.

    Args:
        suffixes: The text files to read, in any letter case.
        parsers: For other suffixes, such as ".pdf", a function from the file's bytes to its text.
        encoding: That of the files that are not Unicode. Without it, only Western text is recognised.
    """

    idempotent = True

    def __init__(
        self,
        root: str | os.PathLike[str],
        *,
        suffixes: Sequence[str] = (".md", ".markdown", ".rst", ".txt"),
        parsers: Mapping[str, Callable[[bytes], str]] | None = None,
        encoding: str | None = None,
    ) -> None:
        try:
            codecs.lookup(encoding or "utf-8")
        except LookupError:
            raise DefinitionError(f"{encoding!r} is not an encoding. Give a name such as 'cp1251'.") from None
        self._root = Path(root).expanduser().resolve()
        self._parsers = {_dotted(suffix): parser for suffix, parser in (parsers or {}).items()}
        self._suffixes = {*map(_dotted, [suffixes] if isinstance(suffixes, str) else suffixes), *self._parsers}
        self._encoding = encoding

    async def invoke(self, input: str = ".") -> list[Document]:
        documents: list[Document] = await call_anywhere(self._load, input)
        return documents

    def _load(self, part: str) -> list[Document]:
        try:
            start = Path(os.path.realpath(self._root / part))
            if not self._may_read(start):
                raise InvalidInput(f"{part!r} is hidden or outside {self._root}. Give a path within that folder.")
            paths = sorted(filter(self._is_wanted, [start] if start.is_file() else _files_under(start)))
            if not paths:
                kinds = ", ".join(sorted(self._suffixes))
                raise InvalidInput(f"{str(start)!r} has no {kinds} files. Check the path, or set suffixes or parsers.")
            return [self._read(path) for path in paths]
        except (OSError, ValueError) as error:
            raise InvalidInput(f"Cannot load {part!r} from {self._root}: {error}") from None

    def _is_wanted(self, path: Path) -> bool:
        return path.suffix.lower() in self._suffixes and path.is_file() and self._may_read(path.resolve())

    def _may_read(self, real: Path) -> bool:
        inside = real.is_relative_to(self._root)
        return inside and not any(name.startswith(_CLUTTER) for name in real.relative_to(self._root).parts)

    def _read(self, path: Path) -> Document:
        name = _as_text(path.relative_to(self._root))
        if path.stat().st_size > MAX_FILE_BYTES:
            raise InvalidInput(f"{name!r} is over the limit of {MAX_FILE_BYTES >> 20} MB. Divide it, or move it away.")
        content, parser = path.read_bytes(), self._parsers.get(path.suffix.lower())
        text = parser(content) if parser else _decode(content, self._encoding)
        if text is None:
            raise InvalidInput(f"Cannot read {name!r} as text. Save it as UTF-8, or set encoding or parsers.")
        text = unicodedata.normalize("NFC", text.replace("\r\n", "\n").replace("\r", "\n"))
        return Document(name, text, {"source": name, LOADED_FROM: _as_text(self._root)})


def _as_text(path: Path) -> str:
    return os.fsencode(path.as_posix()).decode(errors="backslashreplace")


def _dotted(suffix: str) -> str:
    return "." + suffix.lower().lstrip("*.")


def _files_under(folder: Path) -> Iterator[Path]:
    for path in folder.iterdir():
        if not path.name.startswith(_CLUTTER):
            yield from _files_under(path) if path.is_dir() and not path.is_symlink() else [path]


def _decode(content: bytes, legacy: str | None) -> str | None:
    marked = [encoding for encoding, marks in _MARKS.items() if content.startswith(marks)]
    for encoding in marked[:1] or ["utf-8", legacy or ("cp1252" if _looks_western(content) else "ascii")]:
        try:
            text = content.decode(encoding)
        except UnicodeError:
            continue
        if "\0" not in text:
            return text
    return None


def _looks_western(content: bytes) -> bool:
    """Nearly any bytes decode as Windows-1252, but other scripts and damaged UTF-8 would come out as nonsense."""
    has_runs = b"\1\1\1\1" in content.translate(bytes(128) + b"\1" * 128)
    return not has_runs and content.decode(errors="ignore").isascii()
