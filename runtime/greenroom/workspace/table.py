"""A workspace's files in memory, and the rules for paths, edits and sizes."""

import posixpath
import re
import stat
from collections import Counter
from collections.abc import Iterable, Mapping
from contextlib import suppress
from hashlib import blake2b
from typing import NamedTuple

from greenroom.core.addresses import ancestors
from greenroom.core.journal.records import FileChange
from greenroom.schema.errors import FileError, FileMissing

MAX_PATH_CHARS = 1024
MAX_FILE_CHARS = 8_000_000
MAX_WORKSPACE_CHARS = 64_000_000
MAX_FILES = 10_000
OFFLOADED = re.compile(r"results/[0-9a-f]{16}\.txt")
# The states of a sandbox's shells are kept with the files, under names that no file can have.
SHELLS = "/shells/"
_PLAIN_FILE = stat.S_IFREG | 0o644


class Entry(NamedTuple):
    """What a sandbox has at a path: a file, a folder, a link to `data`, or with mode 0, nothing.

    `original` is the fingerprint of what its folder had there.
    """

    mode: int
    data: bytes = b""
    original: bytes = b""

    @property
    def fingerprint(self) -> bytes:
        return blake2b(self.data, digest_size=16, salt=b"%d" % self.mode).digest() if self.mode else b""

    @property
    def text(self) -> str | None:
        with suppress(UnicodeDecodeError):
            if stat.S_ISREG(self.mode) and b"\0" not in self.data:
                return self.data.decode()
        return None


# A workspace in few bytes: by path, a text or the fields of an Entry.
Saved = Mapping[str, str | list[int | bytes]]


def as_bytes(content: str | bytes) -> bytes:
    return content.encode() if isinstance(content, str) else content


def is_file_path(path: str) -> bool:
    """Whether it names something inside a folder, in the one spelling."""
    return {"", ".", ".."}.isdisjoint(path.split("/"))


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
    """A workspace's files, by path. `texts` has the text files, and `entries` all else that a sandbox has changed."""

    def __init__(self, recorded: Iterable[FileChange] = ()) -> None:
        self.texts: dict[str, str] = {}
        # A text file's content is only in `texts`.
        self._entries: dict[str, Entry] = {}
        self._chars = 0
        self._files_below = Counter[str]()
        for change in recorded:
            self.replay(change)

    def read(self, path: str) -> str:
        if path not in self.texts:
            if path in self._entries and self._entries[path].mode:
                raise FileError(f"{path!r} is not a text file.")
            raise FileMissing(f"There is no file {path!r}. List the files to see what exists.")
        return self.texts[path]

    def paths(self, prefix: str) -> list[str]:
        return sorted(path for path in self.texts if path.startswith(prefix))

    def entry(self, path: str) -> Entry | None:
        entry = self._entries.get(path)
        if path not in self.texts:
            return entry
        return (entry or Entry(_PLAIN_FILE))._replace(data=self.texts[path].encode(errors="replace"))

    def entries(self) -> dict[str, Entry]:
        return {path: each for path in sorted({*self.texts, *self._entries}) if (each := self.entry(path))}

    def contents(self) -> dict[str, str | bytes]:
        """The files, with bytes for those that are not text."""
        files = {path: e.data for path, e in self._entries.items() if stat.S_ISREG(e.mode) and is_file_path(path)}
        return {path: self.texts[path] if path in self.texts else files[path] for path in sorted({*files, *self.texts})}

    def saved(self) -> Saved:
        """What the session's next run starts with. Of the shells, only the root agent's goes on."""
        kept = [path for path in self._entries if not (path.startswith(SHELLS) and "/" in path[len(SHELLS) :])]
        return {**self.texts, **{path: [*each] for path in kept if (each := self.entry(path))}}

    def apply(self, change: FileChange) -> None:
        """Make the whole change, or raise FileError and make none of it."""
        if change.op == "layer":
            self._admit_layer({path: Entry(*row) for path, row in (change.entries or {}).items()})
            self.replay(change)
            return
        path, text = change.path, self._outcome(change)
        if text is not None:
            self._admit(path, text)
        self._put(path, text)

    def replay(self, change: FileChange) -> None:
        """Make a change that is on record. Limits do not apply to the past."""
        if change.op == "layer":
            for path, row in (change.entries or {}).items():
                self._put_entry(path, Entry(*row))
        elif not change.refused:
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
        if is_new and (clash := next((folder for folder in ancestors(path) if folder in self.texts), None)):
            raise FileError(f"{clash!r} is a file, so it cannot hold {path!r}. Choose another path.")
        if is_new and self._files_below[path]:
            raise FileError(f"{path!r} is a folder. Name a file in it.")

    def _admit_layer(self, entries: Mapping[str, Entry]) -> None:
        growth = sum(len(each.data) - len((self.entry(path) or Entry(0)).data) for path, each in entries.items())
        new = sum(each.mode and path not in self.texts and path not in self._entries for path, each in entries.items())
        is_crowded = new and new + len({*self.texts, *(p for p, e in self._entries.items() if e.mode)}) > MAX_FILES
        if is_crowded or (growth > 0 and self._chars + growth > MAX_WORKSPACE_CHARS):
            raise FileError(
                f"A sandbox keeps at most {MAX_FILES:,} changed files and {MAX_WORKSPACE_CHARS:,} bytes. "
                "Delete some, or use /tmp."
            )

    def _put_entry(self, path: str, entry: Entry) -> None:
        # The first original stands, even if the folder has changed since, unless the folder has taken our version.
        if path in self._entries and (old := self.entry(path)) and old.fingerprint != entry.original:
            entry = entry._replace(original=old.original)
        self._put(path, text := entry.text if is_file_path(path) else None)
        self._entries.pop(path, None)
        if entry.mode or entry.original:
            self._entries[path] = entry = entry if text is None else entry._replace(data=b"")
            self._chars += len(entry.data)

    def _put(self, path: str, text: str | None) -> None:
        if old := self._entries.get(path):
            mode = 0 if text is None else old.mode if stat.S_ISREG(old.mode) else _PLAIN_FILE
            self._entries[path] = Entry(mode, b"", old.original)
            self._chars -= len(old.data)
        if gained := (text is not None) - (path in self.texts):
            for folder in ancestors(path):
                self._files_below[folder] += gained
        self._chars += len(text or "") - len(self.texts.pop(path, ""))
        if text is not None:
            self.texts[path] = text
