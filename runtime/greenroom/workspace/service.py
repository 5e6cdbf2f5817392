"""The one live copy of a run's workspace. Changes are made here, one at a time."""

import asyncio
from collections import defaultdict
from collections.abc import Awaitable, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from typing import Protocol

from greenroom.core.addresses import FILES_SCOPE
from greenroom.core.journal.protocol import Request
from greenroom.core.journal.records import FileChange, Record, Snapshot
from greenroom.schema.errors import Failure, FileError
from greenroom.stores.protocol import RunRow, Store
from greenroom.stores.queries import past_of
from greenroom.workspace.records import file_record, files_after, fold, writes_of
from greenroom.workspace.table import FileTable

# What was read, and whether the reader saw the files as they now are.
Found = tuple[str | Sequence[str] | Failure, bool]


@dataclass(slots=True)
class ReadFiles(Request[Found]):
    """A request for a file's text, or for a listing. A `step` that may have restarted says what it has `made`."""

    service = "workspace"
    path: str
    listing: bool
    step: str
    made: Sequence[str] | None


@dataclass(slots=True)
class ChangeFile(Request[Failure | None]):
    """A request for the change at an address, which is made only once."""

    service = "workspace"
    address: str
    change: FileChange


class WorkspaceService:
    """A workspace in memory, with the changes that led to it."""

    def __init__(self) -> None:
        self._table = FileTable()
        # The workspace as this run found it, and this run's changes: in order, by address, and by who made them.
        self._found: list[FileChange] = []
        self._log: list[FileChange] = []
        self._positions: dict[str, int] = {}
        self._made_by: dict[str, list[str]] = defaultdict(list)
        self._rewound: tuple[list[int], FileTable] | None = None

    async def serve(self, request: ReadFiles | ChangeFile) -> Found | Failure | None:
        if isinstance(request, ChangeFile):
            return self._change(request.address, request.change)
        table = self._view(request.step, request.made)
        try:
            return table.paths(request.path) if request.listing else table.read(request.path), table is self._table
        except FileError as error:
            return Failure.of(error), table is self._table

    def _change(self, address: str, change: FileChange) -> Failure | None:
        if address not in self._positions:
            try:
                self._table.apply(change)
            except FileError as error:
                change = replace(change, text="", old="", refused=Failure.of(error))
            self._note(address, change)
            self._record(address, change)
        return self._log[self._positions[address]].refused

    def _record(self, address: str, change: FileChange) -> None:
        """A workspace that is only in memory has nowhere to."""

    def _note(self, address: str, change: FileChange) -> None:
        self._positions[address] = len(self._log)
        self._made_by[address.rpartition("/")[0]].append(address)
        self._log.append(change)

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
            self._rewound = [first, *since], fold([*self._found, *self._log[:first]])
            for position in since:
                with suppress(FileError):
                    self._rewound[1].replay(self._log[position])
        return self._rewound[1]


class RunLog(Protocol):
    """The journal of a claimed run, as its owner writes it."""

    row: RunRow

    def append(self, record: Record) -> None: ...

    def save(self, snapshot: Snapshot) -> None: ...

    def durable(self) -> Awaitable[None]: ...


class StoredWorkspace(WorkspaceService):
    """A workspace that is read from the journals of a session's runs, and whose changes go in this run's."""

    def __init__(self, store: Store, log: RunLog) -> None:
        super().__init__()
        self._store, self._run, self._loading, self._loaded = store, log, asyncio.Lock(), False

    async def load(self) -> None:
        async with self._loading:
            if self._loaded:
                return
            found = files_after(past := await past_of(self._store, self._run.row, FILES_SCOPE))
            if snapshot := past.new_session_snapshot(lambda: found):
                self._run.save(snapshot)
            _, own = await self._store.scope(self._run.row.key, FILES_SCOPE)
            self._found = writes_of(found)
            for record in own:
                self._note(record.address, record.read(FileChange))
            self._table, self._loaded = fold([*self._found, *self._log]), True

    async def serve(self, request: ReadFiles | ChangeFile) -> Found | Failure | None:
        reply = await super().serve(request)
        # A tool can outlive this coordinator, so it must hear of nothing that could still be lost.
        await self._run.durable()
        return reply

    def _record(self, address: str, change: FileChange) -> None:
        self._run.append(file_record(address, change))
