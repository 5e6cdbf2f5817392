"""Showing a run's changes against a real folder, and making them there."""

import os
import secrets
import stat
from collections.abc import Collection, Iterator, Mapping
from difflib import unified_diff
from pathlib import Path

from greenroom.sandbox.supervisor import is_direct, load
from greenroom.schema.errors import Conflict, InvalidInput
from greenroom.workspace.table import Entry, is_file_path

# Git runs the hooks and commands that its folder names, and the other holds the default store.
_PROTECTED = frozenset({".git", ".greenroom"})
_KINDS = {
    0: "nothing",
    stat.S_IFDIR: "folder",
    stat.S_IFLNK: "link",
    stat.S_IFREG | 0o644: "file",
    stat.S_IFREG | 0o755: "executable file",
}
_MAX_NAMED = 10


class Patch:
    """The changes that a folder does not have yet. A model chose the paths, so no link is ever followed.

    `earlier` has the paths and fingerprints that earlier turns left. One that the folder has taken can be replaced.
    """

    def __init__(self, entries: Mapping[str, Entry], folder: Path, earlier: Collection[tuple[str, bytes]]) -> None:
        if not folder.is_dir():
            raise InvalidInput(f"{folder} is not a folder. Name the one that the sandbox started from.")
        self.folder = folder.resolve()
        paths = {*entries, *(path for path, _ in earlier)}
        allowed = [path for path in paths if is_file_path(path) and _PROTECTED.isdisjoint(path.casefold().split("/"))]
        self._before = {path: self._load(path) for path in sorted(allowed)}
        self.changes: dict[str, Entry] = {}
        for path, old in self._before.items():
            new = entries.get(path)
            if (path, old.fingerprint) in earlier:
                # A file that the session made and then deleted has no entry.
                new = (new or Entry(0))._replace(original=old.fingerprint)
            if new and new.fingerprint != old.fingerprint:
                self.changes[path] = new

    def _load(self, path: str) -> Entry:
        return Entry(*load(str(self.folder / path)))

    def diff(self) -> str:
        return "".join(line for path, new in self.changes.items() for line in _diff(path, self._before[path], new))

    def check(self) -> None:
        """Raises Conflict if applying would overwrite something that the run never saw."""
        if paths := [path for path, new in self.changes.items() if not self._fits(path, new)]:
            named = ", ".join(map(repr, paths[:_MAX_NAMED])) + ", and more" * (len(paths) > _MAX_NAMED)
            raise Conflict(
                f"Nothing was applied, because {self.folder} is not as the run found it at {named}. "
                "Put that back, or save the run's files with --out and merge them yourself."
            )

    def _fits(self, path: str, new: Entry) -> bool:
        old = self._load(path)
        if not old.fingerprint == self._before[path].fingerprint == new.original:
            return False
        if stat.S_ISDIR(old.mode):
            inside = (self.changes.get(f"{path}/{name}") for name in os.listdir(self.folder / path))
            if not all(each and not each.mode for each in inside):
                return False
        above = (self.changes.get(str(each)) or self._load(str(each)) for each in Path(path).parents[:-1])
        return not new.mode or all(each.mode in (0, stat.S_IFDIR) for each in above)

    def apply(self) -> None:
        self.check()
        for path, new in reversed(self.changes.items()):
            if stat.S_ISDIR(old_mode := self._before[path].mode):
                self._target(path).rmdir()
            elif old_mode and stat.S_IFMT(old_mode) != stat.S_IFMT(new.mode):
                self._target(path).unlink()
        for path, new in self.changes.items():
            if stat.S_ISDIR(new.mode):
                self._target(path).mkdir(parents=True, exist_ok=True)
            elif new.mode:
                _replace(self._target(path), new)

    def _target(self, path: str) -> Path:
        # Where letter case is ignored, a link that was just made can lie on the way under another name.
        if not is_direct(str(target := self.folder / path)):
            raise Conflict(f"A link is on the way to {path!r}, so applying stopped there. Check the folder.")
        return target


def _replace(target: Path, new: Entry) -> None:
    target.parent.mkdir(parents=True, exist_ok=True)
    draft = target.with_name(f".{secrets.token_hex()}.greenroom-draft")
    try:
        if stat.S_ISLNK(new.mode):
            os.symlink(new.data, draft)
        else:
            draft.touch(exist_ok=False)
            # A file keeps who may read and write it.
            access = (target if target.is_file() else draft).stat().st_mode & 0o666
            with draft.open("wb") as file:
                draft.chmod(access | (access & 0o444) >> 2 if new.mode & 0o100 else access)
                file.write(new.data)
        draft.replace(target)
    finally:
        draft.unlink(missing_ok=True)


def _diff(path: str, old: Entry, new: Entry) -> Iterator[str]:
    shown = path if path.isprintable() else ascii(path)
    if old.mode != new.mode or not stat.S_ISREG(new.mode):
        target = f" to {os.fsdecode(new.data)!a}" if stat.S_ISLNK(new.mode) else ""
        yield f"{shown}: {_KINDS[old.mode]} -> {_KINDS.get(new.mode, 'file')}{target}\n"
    before, after = (each.text if stat.S_ISREG(each.mode) else "" for each in (old, new))
    if before is None or after is None:
        yield f"{shown}: binary, {len(old.data):,} -> {len(new.data):,} bytes\n"
        return
    names = f"a/{shown}" if old.mode else "/dev/null", f"b/{shown}" if new.mode else "/dev/null"
    for line in unified_diff(_lines(before), _lines(after), *names):
        yield line if line.endswith("\n") else f"{line}\n\\ No newline at end of file\n"


def _lines(text: str) -> list[str]:
    """Only a newline ends a line, as for git."""
    *whole, rest = text.split("\n")
    return [f"{line}\n" for line in whole] + [rest] * bool(rest)
