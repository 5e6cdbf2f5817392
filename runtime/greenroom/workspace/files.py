"""`ctx.files`: the text files that all agents and tools of a session, or of one run, share.

Changes are made one at a time in the one live copy, and stored as records in the journals of the session's runs.
"""

import builtins
import secrets
from collections import defaultdict
from collections.abc import Awaitable, Callable, Mapping, Sequence
from contextlib import suppress
from dataclasses import replace
from typing import Any, Protocol

from greenroom.core.addresses import FILES_SCOPE, digest
from greenroom.core.codec import PLAIN, unpack
from greenroom.core.frame import Frame
from greenroom.core.journal.protocol import unless_refused
from greenroom.core.journal.records import FileChange, Past, Record, Snapshot
from greenroom.core.steps.calls import DurableCall
from greenroom.core.steps.step import Step
from greenroom.schema.errors import Conflict, DefinitionError, Failure, FileError, InvalidInput
from greenroom.stores.entities import RunRow
from greenroom.stores.protocol import Store
from greenroom.stores.queries import past_of
from greenroom.workspace.table import OFFLOADED, Entry, FileTable, Saved, checked_text, clean_path, file_path

# What was read, and whether the reader saw the files as they now are.
Found = tuple[str | Sequence[str] | Failure, bool]
# The next cursor; whether these are all the entries; the entries, with None for one that is no more; and the change
# that is on record at the address.
LayerNews = tuple[str, bool, Mapping[str, Sequence[Any] | None], FileChange | None]


class Workspace:
    """A run's files. Each change is atomic, and durable when it returns. A restart does not make it twice."""

    def __init__(self, here: Callable[[], Frame]) -> None:
        self._here = here

    async def read(self, path: str) -> str:
        """Raises FileMissing, which is also a FileNotFoundError."""
        return str(await self._query(file_path(path), listing=False))

    async def list(self, prefix: str = "") -> builtins.list[str]:
        """The sorted paths that start with `prefix`."""
        clean = clean_path(prefix)
        return builtins.list(await self._query(f"{clean}/" if clean and prefix.endswith("/") else clean, listing=True))

    async def write(self, path: str, text: str, *, key: Any = None) -> None:
        """As in `ctx.step`, a `key` stands in for the text when the function restarts."""
        change = FileChange("write", file_path(path), self._redacted(text))
        await self._change(change, key, text=change.text)

    async def edit(self, path: str, old: str, new: str, replace_all: bool = False, *, key: Any = None) -> None:
        """Replace `old`, which must occur exactly once unless `replace_all`, in the file as it is by then."""
        change = FileChange("edit", file_path(path), self._redacted(new), self._redacted(old), bool(replace_all))
        await self._change(change, key, old=change.old, new=change.text, replace_all=change.replace_all)

    async def delete(self, path: str) -> None:
        await self._change(FileChange("delete", file_path(path)))

    def _redacted(self, text: str) -> str:
        return self._here().env.recorder.redactor.text(checked_text(text))

    async def _query(self, path: str, listing: bool) -> Any:
        frame, calls = self._here(), self._here().scope.calls
        # A function that skips ahead will not come to its earlier changes again.
        made = None if calls.saved or frame.address in calls.caught_up else [*map(frame.env.run.in_tree, calls.made)]
        found, is_live = await frame.env.journal.request(WorkspaceService.read, path, listing, frame.place, made)
        if is_live:
            calls.caught_up.add(frame.address)
        return unless_refused(found)

    async def _change(self, change: FileChange, key: Any = None, **input: Any) -> None:
        async def work(frame: Frame) -> None:
            unless_refused(await frame.env.journal.request(WorkspaceService.change, frame.place, change, {}))

        # The service knows a change by its address, so that has the content's digest in it.
        label = f"file:{digest(change.op, change.path, *input.values(), size=8).hex()}"
        call = DurableCall(self._here(), self._here().identify(f"{change.op} {change.path}", input, key), label)
        await call.perform(Step(call.frame, "decision", PLAIN, work, intent=call.intent))


class RunLog(Protocol):
    """The journal of a claimed run, as its owner writes it."""

    row: RunRow

    def append(self, record: Record) -> None: ...

    def save(self, snapshot: Snapshot) -> None: ...

    def durable(self) -> Awaitable[None]: ...


class ChangeLog:
    """The record of a run's changes to what its session shares. With no Runner it keeps nothing."""

    def append(self, address: str, change: FileChange) -> None: ...

    async def durable(self) -> None:
        """A tool can outlive its coordinator, so it must hear of nothing that could still be lost."""


class StoredChangeLog(ChangeLog):
    """One scope in the journals of a session's runs."""

    def __init__(self, run: RunLog, scope: int) -> None:
        self._run, self._scope = run, scope

    async def load(self, store: Store) -> tuple[Saved, Sequence[Record]]:
        """What the session's earlier runs left, and this run's own records."""
        found = files_after(past := await past_of(store, self._run.row, self._scope))
        if snapshot := past.new_session_snapshot(lambda: found):
            self._run.save(snapshot)
        _, own = await store.scope(self._run.row.key, self._scope)
        return found, own

    def append(self, address: str, change: FileChange) -> None:
        self._run.append(Record.of(self._scope, address, "decision", change))

    async def durable(self) -> None:
        await self._run.durable()


class WorkspaceService:
    """The live copy of a workspace, with the changes that led to it. It knows a step by its place in the tree."""

    def __init__(self, log: ChangeLog, found: Saved, own: Sequence[Record]) -> None:
        # The workspace as this run found it, and this run's changes: in order, by address, and by who made them.
        self._log, self._found = log, _writes_of(found)
        self._changes: list[FileChange] = []
        self._positions: dict[str, int] = {}
        self._made_by: dict[str, list[str]] = defaultdict(list)
        for record in own:
            self._note(record.address, record.read(FileChange))
        self._table = FileTable([*self._found, *self._changes])
        self._rewound: tuple[list[int], FileTable] | None = None
        # A cursor into another service's changes means nothing here.
        self._id = secrets.token_hex(8)
        self._folder = ""

    async def read(self, path: str, listing: bool, step: str, made: Sequence[str] | None) -> Found:
        """A file's text, or a listing. A `step` that may have restarted says what it has `made`."""
        table = self._view(step, made)
        try:
            found: Found = table.paths(path) if listing else table.read(path), table is self._table
        except FileError as error:
            found = Failure.of(error), table is self._table
        await self._log.durable()
        return found

    async def change(self, address: str, change: FileChange, expected: Mapping[str, bytes]) -> Failure | None:
        """Make the change at an address, only once.

        It is turned down, and not recorded, unless each `expected` path has that fingerprint.
        """
        if address in self._positions:
            refusal = self._changes[self._positions[address]].refused
        else:
            refusal = self._clash(change, expected) or self._make(address, change)
        await self._log.durable()
        return refusal

    async def read_layer(self, cursor: str, address: str, folder: str) -> LayerNews | Failure:
        """What has changed since a sandbox's `cursor`, before it does the work at `address`.

        It is turned down if the changes are being laid over another `folder`.
        """
        self._folder = self._folder or folder
        if folder not in ("", self._folder):
            return Failure(
                DefinitionError.code,
                f"A run has one set of files, so its sandboxes cannot start from both {self._folder} and "
                f"{folder}. Give them a folder that holds both, or give one folder in mounts=.",
            )
        news = self._news(cursor, address)
        await self._log.durable()
        return news

    def _news(self, cursor: str, address: str) -> LayerNews:
        if address in self._positions:
            return "", False, {}, self._changes[self._positions[address]]
        source, _, position = cursor.partition(":")
        if is_whole := source != self._id:
            paths = set(self._table.entries())
        else:
            paths = {path for change in self._changes[int(position) :] for path in change.entries or [change.path]}
        entries = {path: self._table.entry(path) for path in paths if path and not OFFLOADED.fullmatch(path)}
        rows = {path: [*each] if each else None for path, each in entries.items()}
        return f"{self._id}:{len(self._changes)}", is_whole, rows, None

    def _clash(self, change: FileChange, expected: Mapping[str, bytes]) -> Failure | None:
        for path, fingerprint in expected.items():
            # Two agents may well make the same folder.
            wanted = Entry(*(change.entries or {})[path]).fingerprint
            if (entry := self._table.entry(path)) and entry.fingerprint not in (fingerprint, wanted):
                return Failure(Conflict.code, f"Another agent changed {path!r} meanwhile. Try again.")
        return None

    def _make(self, address: str, change: FileChange) -> Failure | None:
        try:
            self._table.apply(change)
        except FileError as error:
            if change.op == "layer":
                return Failure.of(error)
            change = replace(change, text="", old="", refused=Failure.of(error))
        self._note(address, change)
        self._log.append(address, change)
        return change.refused

    def _note(self, address: str, change: FileChange) -> None:
        self._positions[address] = len(self._changes)
        self._made_by[address.rpartition("/")[0]].append(address)
        self._changes.append(change)

    def _view(self, step: str, made: Sequence[str] | None) -> FileTable:
        """A step that has restarted sees the files without the changes that it has yet to come to again.

        Otherwise, one that reads a file and writes it back longer would add its part twice.
        """
        own, repeated = () if made is None else self._made_by.get(step, ()), set(made or ())
        first = next((self._positions[each] for each in own if each not in repeated), None)
        if first is None:
            return self._table
        since = [position for each in own if each in repeated and (position := self._positions[each]) > first]
        if self._rewound is None or self._rewound[0] != [first, *since]:
            self._rewound = [first, *since], FileTable([*self._found, *self._changes[:first]])
            for position in since:
                with suppress(FileError):
                    self._rewound[1].replay(self._changes[position])
        return self._rewound[1]


def checked_files(files: Mapping[str, str]) -> dict[str, str]:
    if not isinstance(files, Mapping):
        raise InvalidInput('files maps paths to text: files={"notes.md": "..."}.')
    table = FileTable()
    for path, text in files.items():
        try:
            if (clean := file_path(path)) in table.texts:
                raise FileError("Another of the paths names the same file. Keep one.")
            table.apply(FileChange("write", clean, checked_text(text)))
        except FileError as error:
            raise InvalidInput(f"files[{path!r:.80}]: {error}") from None
    return table.texts


def opening_records(created: Record, files: Saved) -> list[Record]:
    """The records, right after a run's first, that put these files in. They belong to no step."""
    records = [Record.of(FILES_SCOPE, "", "decision", change) for change in _writes_of(files)]
    for seq, record in enumerate(records, created.seq + 1):
        record.seq, record.at = seq, created.at
    return records


def _writes_of(files: Saved) -> list[FileChange]:
    return [
        FileChange("write", path, each) if isinstance(each, str) else FileChange("layer", "", entries={path: each})
        for path, each in files.items()
    ]


def files_after(past: Past) -> Saved:
    return table_after(past).saved()


def table_after(past: Past) -> FileTable:
    earlier = _writes_of(unpack(past.session_snapshot)) if past.session_snapshot else []
    return FileTable([*earlier, *(record.read(FileChange) for turn in past.turns for record in turn)])


async def stored_files(store: Store, row: RunRow) -> FileTable:
    past, (_, own) = await past_of(store, row, FILES_SCOPE), await store.scope(row.key, FILES_SCOPE)
    return table_after(replace(past, turns=[*past.turns, own]))
