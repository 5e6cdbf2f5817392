"""A workspace's files in memory, and the rules for paths, edits and sizes."""

import posixpath
import re
from collections import Counter
from collections.abc import Iterable, Iterator

from greenroom.core.journal.records import FileChange
from greenroom.schema.errors import FileError, FileMissing

MAX_PATH_CHARS = 1024
MAX_FILE_CHARS = 8_000_000
MAX_WORKSPACE_CHARS = 64_000_000
MAX_FILES = 10_000


def clean_path(path: str) -> str:
    """The one spelling of a path: relative to the root, which is ""."""
    if not isinstance(path, str) or len(path) > MAX_PATH_CHARS or not path.isprintable() or "\\" in path:
        raise FileError(f"A path is printable text of at most {MAX_PATH_CHARS} characters, with / between folders.")
    clean = posixpath.normpath(path.lstrip("/"))
    if clean.partition("/")[0] == "..":
        raise FileError(f"{path!r} is outside the workspace. Use a path inside it.")
    return "" if clean == "." else clean


def file_path(path: str) -> str:
    if clean := clean_path(path):
        return clean
    raise FileError(f"{path!r} is the workspace itself. Name a file in it.")


def checked_text(text: str) -> str:
    if not isinstance(text, str):
        raise FileError(f"A file holds text, not {type(text).__name__}. Decode or serialise it first.")
    _check_size(len(text))
    return text


def _check_size(chars: int) -> None:
    if chars > MAX_FILE_CHARS:
        raise FileError(f"A file holds at most {MAX_FILE_CHARS:,} characters, not {chars:,}. Split it.")


def edited(text: str, old: str, new: str, replace_all: bool) -> str:
    """A newline in `old` matches either line ending, and `new` takes the ending that the file mostly has."""
    if not old:
        raise FileError("The text to replace is empty. Quote some of the file, or write the whole file.")
    if "\r\n" in text:
        lines = old.replace("\r\n", "\n").split("\n")
        kept = re.split(r"\r?\n".join(map(re.escape, lines)), text)
        if text.count("\r\n") * 2 > text.count("\n"):
            new = new.replace("\r\n", "\n").replace("\n", "\r\n")
    else:
        kept = text.split(old)
    matches = len(kept) - 1
    if not matches:
        raise FileError("The text to replace is not in the file. Read the file again, and quote it exactly.")
    if matches > 1 and not replace_all:
        raise FileError(f"The text to replace occurs {matches} times. Quote more around it, or set replace_all.")
    _check_size(sum(map(len, kept)) + matches * len(new))
    return new.join(kept)


class FileTable:
    """A workspace's files, by path."""

    def __init__(self, recorded: Iterable[FileChange] = ()) -> None:
        self.texts: dict[str, str] = {}
        self._chars = 0
        self._files_below = Counter[str]()
        for change in recorded:
            self.replay(change)

    def read(self, path: str) -> str:
        if path not in self.texts:
            raise FileMissing(f"There is no file {path!r}. List the files to see what exists.")
        return self.texts[path]

    def paths(self, prefix: str) -> list[str]:
        return sorted(path for path in self.texts if path.startswith(prefix))

    def apply(self, change: FileChange) -> None:
        """Make the whole change, or raise FileError and make none of it."""
        path, text = change.path, self._outcome(change)
        if text is not None:
            self._admit(path, text)
        self._put(path, text)

    def replay(self, change: FileChange) -> None:
        """Make a change that is on record. Limits do not apply to the past."""
        if not change.refused:
            self._put(change.path, self._outcome(change))

    def _outcome(self, change: FileChange) -> str | None:
        if change.op == "write":
            return change.text
        text = self.read(change.path)
        return edited(text, change.old, change.text, change.replace_all) if change.op == "edit" else None

    def _admit(self, path: str, text: str) -> None:
        growth = len(text) - len(self.texts.get(path, ""))
        is_new = path not in self.texts
        if (growth > 0 and self._chars + growth > MAX_WORKSPACE_CHARS) or (is_new and len(self.texts) >= MAX_FILES):
            raise FileError(
                f"A workspace holds at most {MAX_FILES:,} files and {MAX_WORKSPACE_CHARS:,} characters. "
                "Delete or shorten some files."
            )
        if is_new and (clash := next((folder for folder in _folders_above(path) if folder in self.texts), None)):
            raise FileError(f"{clash!r} is a file, so it cannot hold {path!r}. Choose another path.")
        if is_new and self._files_below[path]:
            raise FileError(f"{path!r} is a folder. Name a file in it.")

    def _put(self, path: str, text: str | None) -> None:
        if gained := (text is not None) - (path in self.texts):
            for folder in _folders_above(path):
                self._files_below[folder] += gained
        self._chars += len(text or "") - len(self.texts.pop(path, ""))
        if text is not None:
            self.texts[path] = text


def _folders_above(path: str) -> Iterator[str]:
    while path := path.rpartition("/")[0]:
        yield path
