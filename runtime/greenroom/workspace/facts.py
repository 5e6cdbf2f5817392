"""What the runtime itself remembers for a session, or else for a run: standing approvals, and versions of files.

Facts are stored as the workspace is, as writes in the journals of the session's runs, but in a scope of their own.
"""

from collections.abc import Sequence

from greenroom.core.addresses import digest
from greenroom.core.frame import Frame
from greenroom.core.journal.records import FileChange, Record
from greenroom.workspace.files import ChangeLog
from greenroom.workspace.table import Saved


class Fact:
    """One piece of text, known by what it is about."""

    def __init__(self, frame: Frame, *about: object) -> None:
        self._journal, self._key = frame.env.journal, digest(*about, size=16).hex()

    async def get(self) -> str | None:
        return await self._journal.request(FactService.get, self._key)

    async def set(self, value: str) -> None:
        await self._journal.request(FactService.set, self._key, value)


class FactService:
    """The live copy of a session's facts."""

    def __init__(self, log: ChangeLog, found: Saved, own: Sequence[Record]) -> None:
        self._log = log
        self._values = {key: str(value) for key, value in found.items()}
        self._values |= {change.path: change.text for change in (each.read(FileChange) for each in own)}

    async def get(self, key: str) -> str | None:
        return self._values.get(key)

    async def set(self, key: str, value: str) -> None:
        if value != self._values.get(key):
            self._values[key] = value
            self._log.append("", FileChange("write", key, value))
        await self._log.durable()
