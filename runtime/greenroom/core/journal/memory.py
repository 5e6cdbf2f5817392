"""The journal of a call that has no Runner."""

import asyncio
from collections import defaultdict
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any, TypeVar, cast

from greenroom.core.addresses import ROOT_SCOPE, scope_key
from greenroom.core.codec import Coder
from greenroom.core.journal.protocol import Channel, Journal, Request, Service, ServiceName
from greenroom.core.journal.recorder import Recorder
from greenroom.core.journal.records import Asked, Past, Record, Snapshot
from greenroom.core.signals import Halt
from greenroom.schema.errors import Failure, GreenroomError, NeedsRunner

T = TypeVar("T")


class MemoryJournal(Journal):
    """A journal that keeps the records of unfinished steps, so that a retry keeps what has finished inside them."""

    durable = False

    def __init__(self, services: Mapping[ServiceName, Service]) -> None:
        super().__init__()
        self._services = services
        self._scopes: dict[int, list[Record]] = defaultdict(list)

    def append(self, record: Record) -> None:
        if isinstance(asked := record.body, Asked):
            message = f"{record.address} needs an answer ({asked.kind}). Run it with Runner(...), which can pause."
            raise Halt(Failure(NeedsRunner.code, message, record.address))
        # Nothing tries the root again, or a step that is done.
        if record.scope != ROOT_SCOPE:
            self._scopes[record.scope].append(record)
        if record.phase == "done" and self._scopes:
            self._scopes.pop(scope_key(record.address), None)

    async def commit(self) -> None:
        pass

    async def keep_pace(self) -> None:
        pass

    def save(self, snapshot: Snapshot) -> None:
        pass

    async def load(self, scope: int) -> tuple[None, list[Record]]:
        return None, self._scopes.get(scope, [])

    async def earlier_turns(self) -> Past:
        return Past(ROOT_SCOPE)

    async def request(self, request: Request[T]) -> T:
        return cast(T, await self._services[request.service].serve(request))

    def show(self, address: str, agent: str, channel: Channel, offset: int, text: str) -> bool:
        return True

    async def run_left(self) -> None:
        await asyncio.Event().wait()

    def workers_for(self, uid: str) -> None:
        return None


class MemoryRecorder(Recorder):
    """A recorder whose records hold the values and errors themselves, which then need not be data."""

    def dump(self, codec: Coder[T], value: T, *, redact: bool = True) -> T:
        return value

    def checked(self, data: T) -> T:
        return data

    def load(self, codec: Coder[T], data: Any) -> T:
        return cast(T, data)

    def failure(self, error: BaseException | Failure, address: str = "") -> Failure:
        if isinstance(error, Failure):
            return error
        failure = Failure.of(error, address)
        return _Raised(failure.code, failure.message, failure.address, cause=error)

    def private(self, value: T) -> T:
        return value


@dataclass(frozen=True, slots=True)
class _Raised(Failure):
    """A failure that still has its exception."""

    cause: BaseException | None = field(default=None, compare=False, repr=False)

    def exception(self) -> GreenroomError:
        if isinstance(self.cause, GreenroomError):
            return self.cause
        error = Failure.exception(self)
        error.__cause__ = self.cause
        return error
