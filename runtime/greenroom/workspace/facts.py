"""What the runtime itself remembers for a session, or else for a run: standing approvals, and versions of files.

Facts are stored as the workspace is, as writes in the journals of the session's runs, but in a scope of their own.
"""

import asyncio
from dataclasses import dataclass

from greenroom.core.addresses import FACTS_SCOPE, digest
from greenroom.core.frame import Frame
from greenroom.core.journal.protocol import Request
from greenroom.core.journal.records import FileChange, Record
from greenroom.stores.protocol import Store
from greenroom.stores.queries import past_of
from greenroom.workspace.files import RunLog, files_after


@dataclass(slots=True)
class UseFact(Request[str | None]):
    """A request for a fact's value, which first becomes `value` if that is given."""

    service = "facts"
    key: str
    value: str | None = None


class Fact:
    """One piece of text, known by what it is about."""

    def __init__(self, frame: Frame, *about: object) -> None:
        self._journal, self._key = frame.env.journal, digest(*about, size=16).hex()

    async def get(self) -> str | None:
        return await self._journal.request(UseFact(self._key))

    async def set(self, value: str) -> None:
        await self._journal.request(UseFact(self._key, value))


class FactService:
    """Facts in memory."""

    def __init__(self) -> None:
        self._values: dict[str, str] = {}

    async def serve(self, request: UseFact) -> str | None:
        if request.value is not None and request.value != self._values.get(request.key):
            self._values[request.key] = request.value
            self._record(FileChange("write", request.key, request.value))
        return self._values.get(request.key)

    def _record(self, change: FileChange) -> None:
        """Facts that are only in memory have nowhere to."""


class StoredFacts(FactService):
    """Facts that are read from the journals of a session's runs, and whose changes go in this run's."""

    def __init__(self, store: Store, log: RunLog) -> None:
        super().__init__()
        self._store, self._run, self._loading, self._loaded = store, log, asyncio.Lock(), False

    async def load(self) -> None:
        async with self._loading:
            if self._loaded:
                return
            found = files_after(past := await past_of(self._store, self._run.row, FACTS_SCOPE))
            if snapshot := past.new_session_snapshot(lambda: found):
                self._run.save(snapshot)
            _, own = await self._store.scope(self._run.row.key, FACTS_SCOPE)
            self._values = {key: str(value) for key, value in found.items()}
            self._values |= {change.path: change.text for change in (each.read(FileChange) for each in own)}
            self._loaded = True

    async def serve(self, request: UseFact) -> str | None:
        value = await super().serve(request)
        if request.value is not None:
            # A tool can outlive this coordinator, and its result must not outlive the fact.
            await self._run.durable()
        return value

    def _record(self, change: FileChange) -> None:
        self._run.append(Record.of(FACTS_SCOPE, "", "decision", change))
