"""The one live copy of a run's workspace. Changes are made here, one at a time."""

import asyncio
from collections import defaultdict
from typing import Any

from greenroom.core.addresses import FILES_SCOPE
from greenroom.runner.coordinator.ledger import Ledger
from greenroom.schema.errors import FileError
from greenroom.stores.protocol import Store
from greenroom.stores.queries import past_of
from greenroom.workspace.records import file_record, files_after, fold, writes_of
from greenroom.workspace.table import Change, FileTable


class RunFiles:
    def __init__(self, ledger: Ledger) -> None:
        self._ledger, self._loading, self._loaded = ledger, asyncio.Lock(), False
        self._table = FileTable()
        # The workspace as this run found it, and this run's changes by address and by the step that made them.
        self._found: list[Change] = []
        self._changes: dict[str, Change] = {}
        self._positions: dict[str, list[int]] = defaultdict(list)
        self._log: list[Change] = []
        self._past: tuple[int, FileTable] | None = None

    async def load(self, store: Store) -> None:
        async with self._loading:
            if self._loaded:
                return
            found = files_after(past := await past_of(store, self._ledger.row, FILES_SCOPE))
            if session_snapshot := past.new_session_snapshot(lambda: found):
                self._ledger.save(session_snapshot)
            _, own = await store.scope(self._ledger.row.key, FILES_SCOPE)
            self._found = writes_of(found)
            for record in own:
                self._note(record.address, record.read())
            self._table, self._loaded = fold([*self._found, *self._log]), True

    async def serve(self, request: dict[str, Any]) -> dict[str, Any]:
        reply = self._change(request["address"], request["change"]) if "change" in request else self._query(request)
        # A tool can outlive this coordinator, so it must hear of nothing that could still be lost.
        await self._ledger.durable()
        return reply

    def _change(self, address: str, change: Change) -> dict[str, Any]:
        if address not in self._changes:
            try:
                self._table.apply(change)
            except FileError as error:
                change = {"path": change["path"], "refused": [error.code, str(error)]}
            self._ledger.append(file_record(address, change))
            self._note(address, change)
        refused = self._changes[address].get("refused")
        return {"refused": refused} if refused else {}

    def _query(self, request: dict[str, Any]) -> dict[str, Any]:
        table = self._view(request["address"], request["made"])
        try:
            return {"value": table.read(request["read"]) if "read" in request else table.paths(request["list"])}
        except FileError as error:
            return {"refused": [error.code, str(error)]}

    def _view(self, step: str, made: int | None) -> FileTable:
        """A step that has restarted sees the files as they were before the change that it is about to repeat.

        Otherwise, one that reads a file and writes it back longer would add its part twice.
        """
        positions = self._positions.get(step, [])
        if made is None or made >= len(positions):
            return self._table
        if self._past is None or self._past[0] != positions[made]:
            self._past = positions[made], fold([*self._found, *self._log[: positions[made]]])
        return self._past[1]

    def _note(self, address: str, change: Change) -> None:
        self._changes[address] = change
        self._positions[address.rpartition("/")[0]].append(len(self._log))
        self._log.append(change)
