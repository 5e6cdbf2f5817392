"""A handle on a run, and its result: await the handle for that, or iterate it for events."""

import asyncio
import logging
from collections.abc import AsyncGenerator, Awaitable, Callable, Generator, Sequence
from contextlib import aclosing
from dataclasses import dataclass, field, replace
from typing import TYPE_CHECKING, Any, Generic, Literal, NoReturn, Protocol, Self

from pydantic import ValidationError
from typing_extensions import TypeVar

from greenroom.core.callbacks.handlers import Registered
from greenroom.core.codec import PLAIN, Coder, explain
from greenroom.core.futures import error_of, wait_for_event
from greenroom.core.journal.inbox import CancelMode
from greenroom.core.journal.records import Ended, Record
from greenroom.runner.client.events import EventReader
from greenroom.runner.client.link import Link
from greenroom.runner.client.trees import interrupts_below
from greenroom.runner.coordinator.service import Coordinator
from greenroom.runner.wire import Delta, Ending
from greenroom.schema.errors import Conflict, Failure, HostError, Misfit, RunNotFound, RunPaused
from greenroom.schema.events import Event, RunStatus
from greenroom.schema.interrupts import CompositeInterrupt, Interrupt
from greenroom.schema.usage import Usage
from greenroom.stores.entities import UNDER_WAY, WORKING, RunRow
from greenroom.stores.protocol import Store

Out = TypeVar("Out", covariant=True, default=Any)
logger = logging.getLogger("greenroom")
# How long a reader that has heard nothing waits before it looks in the store.
SILENCE_SECONDS = 1.0
READER_BUFFER = 2048
RECORDS_PER_READ = 500


@dataclass(frozen=True)
class Result(Generic[Out]):
    """How a run stands when work on it stops.

    `unstopped` has the addresses of work that a cancel could not stop, and which may still take effect.
    `cancelled_children` has the ids of the children that were unfinished when it ended.
    """

    run_id: str
    status: Literal["completed", "paused", "failed", "cancelled"]
    interrupts: tuple[Interrupt, ...]
    error: Failure | None
    usage: Usage
    usage_by_agent: dict[str, Usage] = field(repr=False)
    unstopped: tuple[str, ...] = field(repr=False)
    cursor: int = field(repr=False)
    _root: str = field(repr=False)
    _data: Any = field(repr=False)
    _codec: Coder[Any] = field(repr=False, compare=False)
    cancelled_children: tuple[str, ...] = field(default=(), repr=False)

    @classmethod
    def of(cls, run_id: str, ending: Ending, codec: Coder[Any]) -> Self:
        record, body = ending.record, ending.record.read(Ended)
        interrupts = tuple(raised.interrupt(run_id) for raised in ending.open_interrupts if raised.needs_person)
        assert body.status != "waiting"
        by_agent = {agent: Usage.of(counts) for agent, counts in ending.usage.items()}
        details = by_agent, tuple(body.unstopped or ()), record.seq, record.address, body.value, codec
        cancelled = tuple(body.cancelled_children or ())
        return cls(run_id, body.status, interrupts, body.error, Usage.of(*ending.usage.values()), *details, cancelled)

    @classmethod
    def refused(cls, run_id: str, reason: Failure) -> Self:
        """For a job's row that could not become a run."""
        return cls(run_id, "failed", (), reason, Usage(), {}, (), 0, "", None, PLAIN)

    @property
    def output(self) -> Out:
        """Raises the reason if the run did not complete."""
        if self.error:
            raise self.error.exception()
        if self.status == "paused":
            waiting = ", ".join(f"{each.kind} {each.id} at {each.address}" for each in self.interrupts)
            raise RunPaused(f"Run {self.run_id} waits for {waiting}. Answer with runner.resume(run_id, answers).")
        try:
            output: Out = self._codec.load(self._data)
        except ValidationError as error:
            raise Misfit(f"The output of run {self.run_id} no longer fits its type: {explain(error)}") from None
        return output

    @property
    def interrupt_tree(self) -> CompositeInterrupt:
        return CompositeInterrupt(self._root, self.interrupts)


@dataclass(frozen=True, slots=True)
class RunSummary:
    """One run in a listing. Times are Unix times."""

    run_id: str
    root: str
    status: RunStatus
    session: str | None
    created_at: float
    updated_at: float
    usage: Usage
    parent: str | None = field(default=None, kw_only=True)

    @classmethod
    def of(cls, row: RunRow) -> Self:
        times, usage = (row.created_at, row.updated_at), Usage.of(*row.usage.values())
        return cls(row.run_id, row.root, row.status, row.session, *times, usage, parent=row.parent)


@dataclass(slots=True)
class RunStart:
    """A run that is on record: the cursor to read on from, and the statuses in which to claim it."""

    row: RunRow
    after: int
    claim: Sequence[RunStatus]
    callbacks: Registered = ()


class Client(Protocol):
    """A Runner or Operations, as a Run sees it."""

    @property
    def store(self) -> Store: ...

    def link(self, tenant: str, run_id: str) -> Link: ...

    def output_codec(self, root: str) -> Coder[Any]: ...

    async def cancel(
        self, run_id: str, *, tenant: str, mode: CancelMode, timeout: float | None, reason: str
    ) -> Result[Any]: ...

    async def pause(self, run_id: str, *, tenant: str, timeout: float | None) -> Result[Any]: ...


class Run(Generic[Out]):
    """A handle on a run, which is already started and carries on whether or not anyone awaits it or reads it."""

    def __init__(self, client: Client, tenant: str, run_id: str, begin: Callable[[], Awaitable[RunStart]]) -> None:
        self.id, self.tenant = run_id, tenant
        self._client = client
        self._feeds: set[_Feed] = set()
        self._begun: asyncio.Future[RunStart] = asyncio.ensure_future(begin())
        self._owned_elsewhere = self._heeded = False
        self.task = asyncio.create_task(self._follow())

    def __await__(self) -> Generator[Any, None, Result[Out]]:
        self._heeded = True
        return asyncio.shield(self.task).__await__()

    if not TYPE_CHECKING:

        def __getattr__(self, name: str) -> NoReturn:
            fix = " Its Result has: `result = await run`." if name in ("output", *Result.__annotations__) else ""
            fix = " Its id is `run.id`." if name == "run_id" else fix
            raise AttributeError(f"A Run has no {name!r}.{fix}")

    def warn_if_forgotten(self, _: object) -> None:
        """For when `task` ends. A program that neither awaits nor reads a run may close its Runner under it."""
        if not self._heeded and (self.task.cancelled() or isinstance(self.task.exception(), HostError)):
            logger.warning("Run %s stopped with its Runner. Write `await runner.run(...)`, or resume it.", self.id)
        elif not self._heeded and (error := self.task.exception()):
            logger.error("Run %s was never awaited, and raised: %s", self.id, error)

    def warn_if_unrecorded(self, _: object) -> None:
        """The same for a submitted run, which needs no caller once it is on record."""
        if (error := error_of(self.task)) and not self._heeded and (not self._begun.done() or error_of(self._begun)):
            logger.error("Run %s may not be queued (%r). Write `await run.recorded()`.", self.id, error)

    async def recorded(self) -> None:
        """Wait until the input or the answers are in the store, where they survive any crash."""
        await self._start()

    async def _start(self) -> RunStart:
        self._heeded = True
        try:
            return await asyncio.shield(self._begun)
        except Exception:
            # `task` ends with the same error, which asyncio would report as never retrieved.
            self.task.add_done_callback(error_of)
            raise

    async def cancel(self, mode: CancelMode = "now", *, timeout: float | None = 30, reason: str = "") -> Result[Out]:
        """End the run for good, at once or at a safe point. After `timeout` seconds, it is at once."""
        await self.recorded()
        return await self._client.cancel(self.id, tenant=self.tenant, mode=mode, timeout=timeout, reason=reason)

    async def pause(self, *, timeout: float | None = None) -> Result[Out]:
        """Stop at a breakpoint once the running steps have finished, or cut them short after `timeout` seconds."""
        await self.recorded()
        return await self._client.pause(self.id, tenant=self.tenant, timeout=timeout)

    async def _follow(self) -> Result[Out]:
        begun = await self._begun
        link = self._client.link(self.tenant, self.id)
        # Every request carries them, since a new coordinator knows only what is stored.
        claim, callbacks = begun.claim, link.pickled(begun.callbacks)
        while True:
            self._owned_elsewhere = False
            ending = await link.ask(Coordinator.drive, self.tenant, self.id, claim, callbacks)
            ending = ending or await self._stored_ending(claim)
            if ending and not ending.is_waiting:
                result = Result.of(self.id, ending, self._client.output_codec(begun.row.root))
                if result.status == "paused" and ending.record.read(Ended).children_usage is not None:
                    below = await interrupts_below(self._client.store, replace(begun.row, has_children=True))
                    return replace(result, interrupts=(*result.interrupts, *below))
                return result
            # One request tries a failed or paused run once. From here on, it only waits or takes over.
            claim, self._owned_elsewhere = WORKING if claim else (), True
            for feed in self._feeds:
                feed.wake()
            await link.follow(self.tenant, self.id, begun.row.key, bool(claim) and not begun.row.parent, callbacks)

    async def _stored_ending(self, claim: Sequence[RunStatus]) -> Ending | None:
        store = self._client.store
        if (row := await store.find(self.tenant, self.id)) is None:
            raise RunNotFound(f"Run {self.id} has been pruned.")
        if row.status in UNDER_WAY:
            return None
        if row.status == "failed" and "failed" in claim and row.epoch == self._begun.result().row.epoch:
            raise Conflict(f"Session {row.session} has moved on since run {self.id} failed. Start a new run.")
        (record,) = await store.records(row.key, after=row.cursor - 1, limit=1)
        inbox = await store.inbox(row.key, "untaken") if row.status in ("paused", "failed") else None
        if inbox and inbox.inbox_count != row.inbox_count:
            return None
        return Ending(record, row.usage, [each for each in inbox.interrupts if each.is_open] if inbox else [])

    async def earlier_events(self) -> AsyncGenerator[Event, None]:
        """What happened before this handle's own events begin: after a resume, the run so far."""
        begun, reader = await self._start(), EventReader(self.id, 0)
        while (limit := min(begun.after - reader.cursor, RECORDS_PER_READ)) > 0 and (
            records := await self._client.store.records(begun.row.key, reader.cursor, limit)
        ):
            for record in records:
                for event in reader.read(record):
                    yield event

    async def __aiter__(self) -> AsyncGenerator[Event, None]:
        """Each iteration reads from the start of this handle, at its own pace, and ends with the run."""
        async with aclosing(self.event_batches()) as batches:
            async for batch in batches:
                for event in batch:
                    yield event

    async def event_batches(self) -> AsyncGenerator[list[Event], None]:
        """The same events, with those that are ready at one time together."""
        feed, link = _Feed(), self._client.link(self.tenant, self.id)
        link.add_reader(self.tenant, self.id, feed.offer)
        self.task.add_done_callback(feed.wake)
        self._feeds.add(feed)
        try:
            begun = await self._start()
            reader = EventReader(self.id, begun.after)
            # What was committed before this reader came is only in the store.
            first = feed.items[0] if feed.items else None
            behind = not (begun.row.epoch == 1 and isinstance(first, Record) and first.seq == 1)
            while not (self.task.done() and reader.cursor >= self.task.result().cursor):
                items, has_ended = feed.take(), self.task.done()
                if self._owned_elsewhere and not has_ended:
                    # Text first, so that the records which are read next include all that it follows.
                    items, behind = [*items, *await feed.saved_text(self._client.store, begun.row.key)], True
                if behind or (not items and has_ended):
                    stored = await self._client.store.records(begun.row.key, reader.cursor, RECORDS_PER_READ)
                    if has_ended and not stored:
                        raise RunNotFound(f"Run {self.id} has been pruned.")
                    items, behind = [*stored, *items], len(stored) == RECORDS_PER_READ
                ready: list[Event] = []
                for index, item in enumerate(items):
                    position = item.cursor if isinstance(item, Delta) else item.seq - 1
                    if position > reader.cursor:
                        # The store fills the gap. The rest must wait for that, as text is sent only once.
                        feed.items[:0], behind = items[index:], True
                        break
                    if isinstance(item, Delta) or position == reader.cursor:
                        ready += reader.hear(item) if isinstance(item, Delta) else reader.read(item)
                if ready:
                    yield ready
                if (self._owned_elsewhere or not items) and not (behind or self.task.done()):
                    await wait_for_event(feed.arrived, SILENCE_SECONDS)
                    behind = not feed.items
        finally:
            self._feeds.remove(feed)
            self.task.remove_done_callback(feed.wake)
            link.remove_reader(self.tenant, self.id, feed.offer)


class _Feed:
    """What has come for one reader. A reader that falls behind loses it, and fills the gap from the store."""

    def __init__(self) -> None:
        self.items: list[Record | Delta] = []
        self.arrived = asyncio.Event()
        self._text_read: int | None = None

    async def saved_text(self, store: Store, run: int) -> list[Delta]:
        """What an owner in another process has saved since the last call. The first call asks it to."""
        if self._text_read is None:
            await store.add_reader(run)
            self._text_read = 0
        if saved := await store.live_text(run, self._text_read):
            self._text_read = saved[-1][0]
        return [Delta(*fields) for _, deltas in saved for fields in deltas]

    def offer(self, items: Sequence[Record | Delta]) -> None:
        if len(self.items) > READER_BUFFER:
            self.items = []
        self.items += items
        self.wake()

    def wake(self, *_: object) -> None:
        self.arrived.set()

    def take(self) -> list[Record | Delta]:
        items, self.items = self.items, []
        self.arrived.clear()
        return items
