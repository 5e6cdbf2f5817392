"""The children of a claimed run. A tree has one owner, so it shares one budget and one live workspace."""

import asyncio
import secrets
import time
from collections.abc import AsyncIterator, Callable, Coroutine, Sequence
from contextlib import asynccontextmanager, nullcontext, suppress
from dataclasses import dataclass, field, replace
from typing import Any, Protocol, TypeVar, TypeVarTuple

from greenroom.agents.history import history_of
from greenroom.core import clock
from greenroom.core.addresses import CHILDREN_SCOPE, ROOT_SCOPE, child_id, name_of, segment, tag_of
from greenroom.core.codec import MESSAGES, pack, unpack
from greenroom.core.journal.inbox import STEERING, Answered, CancelMode, CancelNote, Signal, pack_entry
from greenroom.core.journal.protocol import ServiceMethod
from greenroom.core.journal.records import ChildNews, Created, Emitted, Ended, Origin, Record
from greenroom.core.steps.children import ENDED, ChildService, ChildState
from greenroom.runner.coordinator.ledger import Superseded
from greenroom.runner.coordinator.tasks import Tasks
from greenroom.runner.wire import Ending
from greenroom.schema.errors import Conflict, Failure, InvalidInput, LimitReached, RunNotFound
from greenroom.schema.events import StepKind
from greenroom.stores.entities import NewRun, RunRow, UsageByAgent
from greenroom.stores.protocol import Store

Args = TypeVarTuple("Args")
T = TypeVar("T")
MAX_CHILDREN = 10_000
MAX_DEPTH = 8
_RUNS_PER_READ = 500
# A step that waits for a child stays in memory while children end this often, rather than restart for each.
LINGER_SECONDS = 0.5


class Working(Protocol):
    """A child at work, as its parent directs it."""

    tasks: Tasks
    inbox_count: int

    async def read_inbox(self) -> None: ...

    def cancel_with_parent(self, reason: Failure, mode: CancelMode, escalate_at: float | None) -> None: ...

    def close(self, grace: float) -> None: ...

    def pause_with_parent(self, escalate_at: float | None) -> None: ...

    def end_with_parent(self, reason: Failure, gently: bool) -> None: ...


# Given its parent, a child's row, its first record, and the rest from its last ending on. It begins the work.
Begin = Callable[[Tasks, RunRow, Record, Sequence[Record]], tuple[Working, "asyncio.Task[Ending | None]"]]


@dataclass(slots=True, eq=False)
class _Child:
    """What a parent holds of one child. `counted` is the part of its usage that is in the parent's."""

    row: RunRow
    counted: UsageByAgent = field(default_factory=dict)
    created: Record | None = None
    ending: Record | None = None
    working: Working | None = None
    # Whether it stopped because its parent was pausing or closing, and so must wait until that is over.
    left: bool = False
    waiters: set[asyncio.Event] = field(default_factory=set)

    @property
    def origin(self) -> Origin:
        origin = self.created and self.created.read(Created).origin
        assert origin
        return origin

    @property
    def has_ended(self) -> bool:
        return self.working is None and self.row.status in ENDED

    @property
    def halt(self) -> Failure | None:
        """What it met that stops the whole tree, such as the end of the budget. Its parent cannot catch that."""
        end = self.ending.read(Ended) if self.ending and self.row.status == "failed" else None
        return end.error if end and end.with_parent else None

    @property
    def has_result(self) -> bool:
        return self.has_ended and not self.halt


def _served(method: ServiceMethod[*Args, T]) -> Callable[[Any, *Args], Coroutine[Any, Any, T | Failure]]:
    """A method as a step calls it. A step that is cancelled must not leave a child taken but not begun."""

    async def serve(self: Any, /, *args: *Args) -> T | Failure:
        try:
            return await asyncio.shield(method(self, *args))
        except Superseded:
            raise
        except (Conflict, InvalidInput, LimitReached, RunNotFound) as refusal:
            return Failure.of(refusal)

    return serve


class Children(ChildService):
    """One run's children: it starts them, takes up those that have work, and answers the run's requests about them.

    `direct` gives a child the orders that its parent is under. `changed` is called when one stops.
    """

    def __init__(
        self,
        tasks: Tasks,
        store: Store,
        created: Created,
        begin: Begin,
        direct: Callable[[Working], None],
        changed: Callable[[], None],
    ) -> None:
        self._tasks, self._ledger, self._row, self._store = tasks, tasks.ledger, tasks.ledger.row, store
        self._created, self._begin, self._direct, self._changed = created, begin, direct, changed
        self._all: dict[str, _Child] = {}
        self._working: dict[_Child, asyncio.Task[None]] = {}
        # Held while rows are read and taken. `_busy` counts those who hold it or wait for it.
        self._lock, self._busy = asyncio.Lock(), 0
        # Spawns queue here first, so that children which have ended are not kept in memory behind all of them.
        self._spawns = asyncio.Lock()
        self._waiters: set[asyncio.Event] = set()
        self._wake_at: dict[_Child, float] = {}
        self._stops = 0
        self._halted_before: set[_Child] = set()
        # While the parent is letting go, no child may begin.
        self.frozen = False

    @property
    def at_work(self) -> bool:
        return bool(self._working or self._busy)

    @property
    def need_person(self) -> bool:
        return any(child.row.status == "paused" for child in self._all.values())

    @property
    def halt(self) -> Failure | None:
        return next((child.halt for child in self._all.values() if child.halt), None)

    @property
    def wake_at(self) -> float | None:
        return min(self._wake_at.values(), default=None)

    def end_waits(self) -> None:
        """Answer the parent's waits for children that have ended."""
        ended = [
            self._ledger.take(raised, pack_entry(Answered()))
            for raised in self._ledger.open_interrupts()
            if (wait := raised.asked.wait)
            and any(self._all[tag].has_result for tag in wait.children or () if tag in self._all)
        ]
        if ended:
            self._tasks.send_updates(ended)

    def direct_all(self) -> None:
        for child in self._working:
            assert child.working is not None
            self._direct(child.working)

    async def load(self) -> None:
        """Read the children, and count what they have used since their parent's last ending."""
        for row in await self._store.children(self._row.key):
            self._all[tag_of(row.run_id)] = child = _Child(row, row.usage)
            self._note(child, row)
            self._ledger.count_child(row.usage, {})
        await self._read([child for child in self._all.values() if child.row.status == "failed"])
        self._halted_before = {child for child in self._all.values() if child.halt}

    async def resume(self, *, reviving: bool) -> None:
        """Take up the children that have work. If `reviving`, so do those that stopped only with their parent."""
        async with self._changing():
            if reviving:
                halted, self._halted_before = self._halted_before, set()
                await self._take([*halted, *await self._cancelled_with_parent()])
            for child in self._all.values():
                child.left = False
        await self.look()

    async def look(self, only: _Child | None = None) -> None:
        """Something has been sent to the tree, or to this one child."""
        async with self._changing():
            if only is None:
                rows = await self._store.children(self._row.key, running=True)
            else:
                rows = [await self._find(only.row.run_id)]
            idle = []
            # A child that is just being created is begun by its own request.
            for child, row in [(self._all[tag], row) for row in rows if (tag := tag_of(row.run_id)) in self._all]:
                if child.working is None:
                    self._note(child, row)
                    idle += [child] if row.status == "running" and not child.left else []
                elif row.inbox_count > child.working.inbox_count:
                    await child.working.read_inbox()
            await self._take(idle)

    async def keep_time(self) -> None:
        if (wake_at := self.wake_at) is not None and wake_at <= (now := clock.now()):
            async with self._changing():
                await self._take([child for child, at in self._wake_at.items() if at <= now])

    async def end(self) -> list[str]:
        """Bring every child to its end, which `direct` now orders. The ids of those that this has cancelled."""
        self.direct_all()
        while self.at_work or not all(child.has_ended for child in self._all.values()):
            async with self._changing():
                await self._take([child for child in self._all.values() if not child.has_ended])
            await self.idle()
            if self._ledger.broken.done():
                raise self._ledger.broken.result()
        return [each.row.run_id for each in await self._cancelled_with_parent()]

    async def _cancelled_with_parent(self) -> list[_Child]:
        await self._read(cancelled := [child for child in self._all.values() if child.row.status == "cancelled"])
        return [each for each in cancelled if each.ending and each.ending.read(Ended).with_parent]

    async def idle(self) -> None:
        await self._until_ended(())

    def abandon(self) -> None:
        """The parent is no longer ours, and so neither are they."""
        self.frozen = True
        for child in self._working:
            assert child.working is not None
            child.working.tasks.ledger.fail(self._ledger.broken.result())

    @_served
    async def conversation(self, tag: str) -> bytes:
        child = await self._addressed(tag)
        return pack(MESSAGES.dump(history_of(await self._store.turn(child.row.key))), limit=None)

    @_served
    async def send(self, tag: str, signal: Signal) -> None:
        await self._read([child := await self._addressed(tag)])
        if signal.name == STEERING and not child.origin.steerable:
            raise InvalidInput(f"Only an Agent can be steered, and {name_of(child.row.root)!r} is not one.")
        await self._store.signal(child.row.key, signal)
        await self.look(child)

    @_served
    async def cancel(self, tag: str, reason: str) -> None:
        if not (child := await self._addressed(tag)).has_ended:
            await self._store.send(child.row.key, CancelNote("now", reason))
        await self.look(child)
        await self._until_ended([child])

    async def _addressed(self, tag: str) -> _Child:
        """What is said to a child is known by the address of its step, which must therefore be on record."""
        child = self._child(tag)
        await self._ledger.durable()
        return child

    def _child(self, tag: str) -> _Child:
        if tag not in self._all:
            raise RunNotFound(f"This run has no child {child_id(self._row.run_id, tag)!r}.")
        return self._all[tag]

    @_served
    async def start(
        self, tag: str, address: str, path: str, kind: StepKind, steerable: bool, input: bytes, traceparent: str | None
    ) -> None:
        # Once a child exists, a restart must find the step that made it.
        await self._ledger.durable()
        async with self._changing(self._spawns):
            if tag in self._all or self.frozen:
                return
            run, parent = self._tasks.run, self._row
            depth = 1 + (self._created.origin.depth if self._created.origin else 0)
            if depth > MAX_DEPTH:
                raise LimitReached(f"Children go at most {MAX_DEPTH} levels deep. Spawn this one from higher up.")
            if len(self._all) >= MAX_CHILDREN:
                raise LimitReached(f"A run has at most {MAX_CHILDREN:,} children. Let some of them spawn the rest.")
            about = Created(kind, unpack(input), secrets.token_urlsafe(12), self._created.values)
            about.version, about.redacted, about.sample = run.version, self._created.redacted, run.sample
            about.origin = Origin(address, run.in_tree(address), depth, steerable)
            about.traceparent, about.reuse = traceparent, run.reuse and child_id(run.reuse, tag)
            created = replace(Record.of(ROOT_SCOPE, segment(name_of(path)), "run", about), seq=1, at=time.time())
            new = NewRun(parent.tenant, child_id(parent.run_id, tag), path, created)
            new.version, new.parent, new.parent_epoch = parent.version, parent.run_id, parent.epoch
            (row,) = await self._store.create(None, [new])
            if not isinstance(row, RunRow):
                row = await self._created_before(new.run_id)
            row.parent, parent.has_children = parent.run_id, True
            self._all[tag] = child = _Child(row, created=created)
            self._work_on(child, row, [])

    async def _created_before(self, run_id: str) -> RunRow:
        """The write went through though its reply was lost, or else it was refused."""
        if (row := await self._find(run_id)).parent != self._row.run_id:
            raise Conflict(f"The run {run_id!r} exists, and is not this run's child. Leave such ids to children.")
        if not (taken := await self._store.take_children(self._row, [row])):
            raise self._superseded()
        return taken[0]

    @_served
    async def states(self, tags: Sequence[str] | None) -> list[ChildState]:
        return await self._states(list(self._all.values() if tags is None else map(self._child, tags)))

    @_served
    async def linger(self, tags: Sequence[str], retries: int) -> list[ChildState]:
        chosen = list(map(self._child, tags))
        if retries:
            async with self._changing():
                await self._read(failed := [each for each in chosen if each.row.status == "failed" and not each.halt])
                await self._take([each for each in failed if each.ending and each.ending.failures <= retries])
        stops = None
        while stops != self._stops:
            stops = self._stops
            with suppress(TimeoutError):
                async with asyncio.timeout(LINGER_SECONDS):
                    await self._until_ended(chosen)
                break
        return await self._states(chosen)

    async def _states(self, chosen: Sequence[_Child]) -> list[ChildState]:
        await self._read(chosen)
        return [_state_of(child) for child in chosen]

    async def _until_ended(self, chosen: Sequence[_Child]) -> None:
        """Until one of them has ended, or no child at all is at work."""
        stirred = asyncio.Event()
        for waiters in (lists := [self._waiters, *(child.waiters for child in chosen)]):
            waiters.add(stirred)
        try:
            while self.at_work and not any(child.has_ended for child in chosen):
                stirred.clear()
                await stirred.wait()
        finally:
            for waiters in lists:
                waiters.discard(stirred)

    @asynccontextmanager
    async def _changing(self, queue: asyncio.Lock | None = None) -> AsyncIterator[None]:
        self._busy += 1
        try:
            async with queue or nullcontext(), self._lock:
                yield
        finally:
            self._busy -= 1
            if not self.at_work:
                for waiter in self._waiters:
                    waiter.set()
                self._changed()

    async def _read(self, children: Sequence[_Child]) -> None:
        """Fetch the first and last records that are not yet here."""
        lacking = [each for each in children if each.created is None or (each.has_ended and each.ending is None)]
        for start in range(0, len(lacking), _RUNS_PER_READ):
            part = lacking[start : start + _RUNS_PER_READ]
            stored = await self._store.stored(self._row.tenant, [each.row.run_id for each in part])
            for child in part:
                found = stored[child.row.run_id]
                child.created = found.created
                child.ending = (child.ending or found.ending) if child.has_ended else None

    async def _take(self, children: Sequence[_Child]) -> None:
        if (
            self.frozen
            or self._ledger.broken.done()
            or not (idle := [each for each in children if each.working is None])
        ):
            return
        try:
            if (rows := await self._store.take_children(self._row, [each.row for each in idle])) is None:
                raise self._superseded()
            await self._read(idle)
            latest = await asyncio.gather(*(self._store.records(row.key, max(row.cursor - 1, 1)) for row in rows))
            for row, records in zip(rows, latest, strict=True):
                self._work_on(self._all[tag_of(row.run_id)], row, records)
            # An owner that has been superseded may have ended one since it was read.
            for child in [each for each in idle if each.working is None]:
                self._note(child, await self._find(child.row.run_id))
        except Exception as error:
            # Some may be taken and not begun, so the parent's next owner has to begin afresh.
            self._ledger.fail(error)

    def _work_on(self, child: _Child, row: RunRow, latest: Sequence[Record]) -> None:
        assert child.created is not None
        self._note(child, row)
        child.working, driving = self._begin(self._tasks, row, child.created, latest)
        self._ledger.count_child(child.working.tasks.ledger.usage, child.counted)
        self._working[child], child.ending = asyncio.create_task(self._see_out(child, child.working, driving)), None
        self._direct(child.working)
        self._report(child)
        if self._ledger.broken.done():
            self.abandon()

    async def _see_out(self, child: _Child, working: Working, driving: "asyncio.Task[Ending | None]") -> None:
        await asyncio.wait([driving])
        async with self._changing():
            try:
                ending, row = driving.result(), child.row
                child.counted, child.left = working.tasks.ledger.usage, ending is None
                if ending and (status := ending.record.read(Ended).status) in ENDED:
                    child.ending, row = ending.record, replace(row, status=status, cursor=ending.record.seq)
                elif ending:
                    # What was sent to it as it let go has been looked at while it still seemed to be at work.
                    row = await self._find(row.run_id)
                elif working.tasks.ledger.broken.done():
                    raise working.tasks.ledger.broken.result()
                child.working = None
                self._note(child, row)
                self._report(child)
            except Exception as error:
                self._ledger.fail(error)
            finally:
                child.working = None
                del self._working[child]
                self._stops += 1
                for waiter in child.waiters:
                    waiter.set()
                self._changed()
            if child.row.status == "running" and not child.left:
                await self._take([child])

    def _note(self, child: _Child, row: RunRow) -> None:
        child.row = row
        self._wake_at.pop(child, None)
        if row.wake_at is not None and row.status in ("paused", "waiting"):
            self._wake_at[child] = row.wake_at

    def _report(self, child: _Child) -> None:
        """For the parent's readers."""
        if (row := child.row).status != "running" or child.working:
            news = Emitted(child=ChildNews(tag_of(row.run_id), name_of(row.root), row.status))
            self._ledger.append(Record.of(CHILDREN_SCOPE, child.origin.address, "decision", news))

    async def _find(self, run_id: str) -> RunRow:
        if (row := await self._store.find(self._row.tenant, run_id)) is None:
            raise self._superseded()
        return row

    def _superseded(self) -> Superseded:
        self._ledger.fail(error := Superseded())
        return error


def _state_of(child: _Child) -> ChildState:
    row = child.row
    end = child.ending.read(Ended) if child.ending and child.has_result else Ended("waiting")
    status, output = "paused" if child.halt else row.status, pack(end.value, limit=None)
    return ChildState(tag_of(row.run_id), name_of(row.root), child.origin.place, status, output, end.error)
