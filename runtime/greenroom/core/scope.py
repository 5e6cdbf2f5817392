"""What belongs to one entry into a step. Each part has one job."""

import asyncio
from collections.abc import Awaitable, Callable, Sequence
from contextvars import ContextVar
from dataclasses import dataclass, field
from typing import Any, TypeVar

from greenroom.core.addresses import scope_key
from greenroom.core.journal.protocol import Journal
from greenroom.core.journal.records import Done, Record, Snapshot, Spending
from greenroom.core.signals import Paused
from greenroom.core.steps.matching import CallMatcher
from greenroom.core.steps.pending import Pending
from greenroom.core.streams.pipes import Pipe

T = TypeVar("T")

# The pause that this task or thread has run into. If it catches that, it still gets no further.
met_pause: ContextVar[Paused | None] = ContextVar("greenroom_pause", default=None)


class ChildRecords:
    """The records of the steps directly inside one step, by address. `latest` is in the order in which they ended."""

    def __init__(self) -> None:
        self.snapshot: Snapshot | None = None
        self.latest: dict[str, Record] = {}
        self.intents: dict[str, Record] = {}

    def note(self, record: Record) -> None:
        self.latest.pop(record.address, None)
        self.latest[record.address] = record
        if record.phase == "started":
            self.intents[record.address] = record

    def forget(self, address: str) -> None:
        self.latest.pop(address, None)
        self.intents.pop(address, None)


@dataclass(slots=True)
class OutcomeDraft:
    """What a step's outcome will record, as its work fills it in."""

    done: Done = field(default_factory=Done)
    usage: Spending | None = None
    # The text of a reply that was cut off.
    partial: str = ""
    # Whether the user's function has returned, so that a failure from here on does not mean that it had no effect.
    returned: bool = False
    # Whether it has been entered, is not idempotent, and has not shown that it expects to restart.
    cannot_restart: bool = False
    callee_failed: bool = False


@dataclass(slots=True)
class StreamEnds:
    """How a step is joined to the streams around it."""

    outlet: Pipe | None = None
    # Waits until the stream that the step reads is on record.
    upstream: Callable[[], Awaitable[Any]] | None = None
    # Whether the step's chunks are to be recorded; and, once it has returned, those that its value was joined from.
    keeps_chunks: bool = False
    chunks: Sequence[Any] = ()
    # Steps inside this one that have handed their output on and may still be producing it.
    pipes: list[Pipe] = field(default_factory=list)


class CallTracker:
    """The calls that a step's user code has under way. The step neither outruns them nor hides their pauses."""

    def __init__(self, streams: StreamEnds) -> None:
        self.own_task = asyncio.current_task()
        self.pauses: list[Paused] = []
        self.unawaited: list[Pending[Any]] = []
        self._streams, self._abandoned = streams, False
        self._unfinished: dict[asyncio.Future[None], tuple[asyncio.Task[Any] | None, Pipe | None]] = {}

    async def track(self, work: Callable[[], Awaitable[T]], outlet: Pipe | None = None) -> T:
        if (met := met_pause.get()) in self.pauses:
            raise met
        if self._abandoned:
            raise asyncio.CancelledError
        finished = asyncio.get_running_loop().create_future()
        self._unfinished[finished] = asyncio.current_task(), outlet
        try:
            if self._streams.upstream:
                await self._streams.upstream()
            return await work()
        except Paused as paused:
            pause = paused
        finally:
            del self._unfinished[finished]
            finished.set_result(None)
        self.pauses.append(pause)
        met_pause.set(pause)
        # A TaskGroup would cancel the work beside this, so that gets to start and to finish first.
        await asyncio.sleep(0)
        await self.settled()
        raise pause

    async def settled(self) -> None:
        while self._unfinished:
            for _, outlet in self._unfinished.values():
                # Its reader may be the very code that waits here.
                if outlet:
                    outlet.unleash()
            await asyncio.wait(self._unfinished)

    async def abandon(self) -> None:
        """The step will be entered again, so a task or thread that this entry left behind must take no more steps."""
        self._abandoned = True
        for task, _ in self._unfinished.values():
            if task and not task.cancelling():
                task.cancel()
        await self.settled()


class Scope:
    """One entry into a step.

    `generation` is how often the step has failed. A failure inside it is replayed within a generation,
    and tried again in the next.
    """

    __slots__ = ("_calls", "_key", "address", "generation", "is_restart", "outcome", "records", "streams", "tracker")

    def __init__(self, address: str, generation: int = 0, outlet: Pipe | None = None) -> None:
        self.address, self.generation = address, generation
        self.records, self.outcome, self.streams = ChildRecords(), OutcomeDraft(), StreamEnds(outlet)
        self.tracker = CallTracker(self.streams)
        self.is_restart = False
        self._key: int | None = None
        self._calls: CallMatcher | None = None

    @property
    def key(self) -> int:
        if self._key is None:
            self._key = scope_key(self.address)
        return self._key

    @property
    def calls(self) -> CallMatcher:
        if self._calls is None:
            self._calls = CallMatcher()
        return self._calls

    async def load(self, journal: Journal) -> None:
        """Read what earlier entries recorded."""
        self.records.snapshot, records = await journal.load(self.key)
        self.is_restart = True
        steps = [record for record in records if record.kind != "run"]
        for record in steps:
            if record.phase not in ("interrupt", "retracted"):
                self.records.note(record)
        self._calls = CallMatcher(steps, journal.interrupts)
