"""The coordinator: the runs that one Runner owns, each from its claim to its ending."""

import asyncio
import logging
import math
import time
from collections.abc import Awaitable, Callable, Coroutine, Mapping, Sequence
from contextlib import suppress
from dataclasses import replace
from functools import partial
from typing import Any, Self
from weakref import WeakValueDictionary

from greenroom.core.addresses import ROOT_SCOPE, segment
from greenroom.core.callbacks.handlers import PickledCallbacks
from greenroom.core.codec import pack, unpack
from greenroom.core.journal import records
from greenroom.core.journal.inbox import (
    CancelMode,
    CancelNote,
    DeadlineNote,
    LateOutcome,
    LimitsNote,
    PauseNote,
    SteeringNote,
    TimedOut,
)
from greenroom.core.journal.protocol import RunIdentity
from greenroom.core.journal.records import Created, Done, Ended, Record
from greenroom.core.placement import Call, Placement
from greenroom.core.signals import cancel_and_wait
from greenroom.core.steps.step import MAX_LOSSES, unknown_outcome_key
from greenroom.limits.relay import CoordinatorPermits
from greenroom.runner.coordinator.ledger import Ledger, RunName, Subscriptions, Superseded, Writer
from greenroom.runner.coordinator.pools import Pools
from greenroom.runner.coordinator.tasks import Tasks, WorkerConnection
from greenroom.runner.wire import Ending, Mailbox, Settings, ToCaller
from greenroom.schema.errors import (
    Conflict,
    DeadlinePassed,
    Failure,
    GreenroomError,
    HostError,
    InvalidAnswer,
    StoreError,
)
from greenroom.schema.events import RunStatus
from greenroom.stores.protocol import LEASE_SECONDS, NewRun, RunRow, Store

QUEUE_POLL_SECONDS = 0.1
# How long an effect in progress gets to finish when its Runner closes.
CLOSE_GRACE_SECONDS = 5.0
logger = logging.getLogger("greenroom")
INBOX_POLL_SECONDS = 0.2


class ActiveRun:
    """A run that this coordinator owns. It drives the root, reads the inbox, and decides how the run ends."""

    def __init__(
        self,
        tasks: Tasks,
        store: Store,
        root: Placement | None,
        created: Created,
        last: Record | None,
        callbacks: PickledCallbacks,
    ) -> None:
        """`last` is the run's latest record about itself, if it has been started before."""
        self.tasks, self.ledger, self.settling = tasks, tasks.ledger, False
        self._store, self._root, self._created, self._last = store, root, created, last
        self._address = segment(self.ledger.row.root)
        if created.limits:
            self.ledger.limit(created.limits)
        self.inbox_count, self._callbacks = 0, callbacks
        self._cancel: Failure | None = None
        self._escalate_at: float | None = None
        self._pause_by: float | None = None
        self._notes_read = 0
        self._closing = False

    async def drive(self) -> Ending | None:
        """Work until the run ends or pauses. None if the Runner closed first."""
        if self.ledger.row.inbox_count or self._last:
            await self.read_inbox(first=True)
        await self.keep_time()
        await self._wait_for_turn()
        inbox_count, outcome = self.inbox_count, await self._run_root()
        while True:
            await self.tasks.drained()
            body = outcome.body if outcome else None
            if (ended := self._judge(body)) is None:
                await self.ledger.durable()
                return None
            if ended.status == "paused" and self.tasks.pausing:
                self._hold()
            if ended.status in ("completed", "cancelled"):
                self.ledger.withdraw(self._address)
            # An agent that ended by itself has counted what it read, and makes one more call if more has come.
            read = body.steered if isinstance(body, Done) and not body.fallback else None
            if ended.status != "paused" and read is None:
                # The session keeps what it was sent, whether or not the agent got to read it.
                inbox_count, ended.steering = self.inbox_count, [unpack(each) for each in self.tasks.steering] or None
            ending = replace(outcome or self._intent(), phase=ended.phase, payload=ended)
            self.settling = True
            if await self.ledger.settle(ending, inbox_count, self._wake_at() if ended.status == "paused" else None):
                return Ending(ending, self.ledger.usage, self.ledger.open_interrupts())
            self.settling = False
            await self.read_inbox()
            inbox_count = self.inbox_count
            if ended.status == "paused" or (read is not None and read < len(self.tasks.steering)):
                outcome = await self._run_root()

    async def _wait_for_turn(self) -> None:
        while (row := self.ledger.row).status == "queued" and not (self._cancel or self._closing):
            assert row.owner is not None
            if not (claimed := await self._store.claim(row.key, row.owner, ["queued"])):
                raise Superseded
            self.ledger.row = claimed
            if claimed.status == "queued":
                await asyncio.sleep(QUEUE_POLL_SECONDS)

    async def _run_root(self) -> Record | None:
        """The root's outcome, trying again when its worker dies."""
        self.tasks.pausing |= self._root is None
        for losses in range(MAX_LOSSES["none"]):
            if self._cancel or self._closing or self._root is None or self.ledger.broken.done():
                break
            if self.tasks.pausing or self._is_held():
                break
            self._last = replace(self._intent(), losses=losses)
            call = Call(self._root.uid, self._root, pack(self._created.input, limit=None), callbacks=self._callbacks)
            if outcome := (await self.tasks.dispatch(None, self._last, call)).outcome:
                return outcome
        self.tasks.stop(self._address, CLOSE_GRACE_SECONDS if self._closing else 0)
        return None

    def _intent(self) -> Record:
        attempt, failures = (self._last.attempt + 1, self._last.failures) if self._last else (1, 0)
        return Record(
            ROOT_SCOPE, 0, self._address, "run", "started", records.Started(), attempt=attempt, failures=failures
        )

    def _judge(self, outcome: records.Body | None) -> Ended | None:
        """None if the run is to be left as it is, for its next owner."""
        if isinstance(outcome, Done):
            return Ended("completed", outcome.value, fallback=outcome.fallback)
        if self._cancel:
            return Ended("cancelled", error=self._cancel, unstopped=self.tasks.unstopped or None)
        cut_short = outcome is None or (isinstance(outcome, records.Stopped) and not outcome.error)
        if isinstance(outcome, records.Suspended) or (cut_short and (self.tasks.pausing or self._is_held())):
            return Ended("paused")
        if self._closing and not isinstance(outcome, records.Failed):
            return None
        died = Failure(HostError.code, "The root's actor kept dying. See Ray's logs, then resume the run.")
        return Ended("failed", error=(outcome and records.error_in(outcome)) or died)

    def _hold(self) -> None:
        """A pause from outside is one breakpoint on the whole run."""
        if not self._is_held():
            hold = records.Asked(f"hold#{self.ledger.seq}", "breakpoint", {"from_outside": True}, {"type": "null"})
            hold.id, hold.from_outside = self.tasks.run.interrupt_id(self._address, hold.key), True
            self.ledger.append(Record.of(ROOT_SCOPE, self._address, "decision", hold))
        self.tasks.pausing, self._pause_by = False, None

    def _is_held(self) -> bool:
        return any(each.asked.from_outside for each in self.ledger.open_interrupts())

    def _wake_at(self) -> float | None:
        times = [self._created.deadline, *(each.asked.expires_at for each in self.ledger.open_interrupts())]
        return min((each for each in times if each is not None), default=None)

    async def read_inbox(self, *, first: bool = False) -> None:
        inbox = await self._store.inbox(self.ledger.row.key)
        # After the first reading, the open interrupts are better known here than in the store.
        self.ledger.interrupts |= {each.id: each for each in inbox.interrupts if first or not each.is_open}
        self.inbox_count = max(self.inbox_count, inbox.inbox_count)
        # Notes are only ever added, so each is acted on once.
        fresh, self._notes_read = inbox.notes[self._notes_read :], max(self._notes_read, len(inbox.notes))
        for note in fresh:
            match note:
                case SteeringNote(message):
                    self.tasks.steering = [*self.tasks.steering, pack(message)]
                case LimitsNote(limits):
                    self.ledger.limit(limits)
                case DeadlineNote(at):
                    self._created = replace(self._created, deadline=at)
                case CancelNote(mode, reason, escalate_at):
                    self.cancel(Failure.cancelled(reason), mode, escalate_at)
                case PauseNote(cursor, escalate_at) if cursor == self.ledger.row.cursor:
                    self.tasks.pausing, self._pause_by = True, escalate_at
        self.tasks.send_updates()

    async def keep_time(self) -> None:
        """Act on a deadline, a cancel's timeout or an interrupt's expiry that has come."""
        now, deadline = time.time(), self._created.deadline
        if deadline is not None and now >= deadline:
            self.cancel(Failure(DeadlinePassed.code, "The run passed its deadline."), "now", None)
        if self._cancel and self._escalate_at is not None and now >= self._escalate_at:
            self.cancel(self._cancel, "now", None)
        if self._pause_by is not None and now >= self._pause_by:
            self.tasks.stop(self._address)
        for raised in self.ledger.open_interrupts():
            if (raised.asked.expires_at or math.inf) <= now:
                with suppress(Conflict, InvalidAnswer):
                    await self._store.answer(self.ledger.row.key, {raised.id: TimedOut()})
                await self.read_inbox()

    def cancel(self, reason: Failure, mode: CancelMode, escalate_at: float | None) -> None:
        """A further cancel can only bring the end nearer."""
        if self.tasks.cancel_mode == "now":
            return
        if mode != "now" and self.tasks.cancel_mode not in (None, mode):
            mode = "safe_point"
        self._cancel, self.tasks.cancel_mode = reason, mode
        self.tasks.adopt_running_strays()
        self._escalate_at = min((each for each in (self._escalate_at, escalate_at) if each is not None), default=None)
        if mode == "now":
            self.tasks.stop(self._address)

    def close(self) -> None:
        self._closing = True
        self.tasks.stop(self._address, CLOSE_GRACE_SECONDS)


class Coordinator:
    """The owner of a Runner's runs. It claims them, writes their records and hands out their steps."""

    def __init__(self, settings: Settings, store: Store, caller: Mailbox) -> None:
        self._settings, self._store, self._caller = settings, store, caller
        self._writer, self._pools = Writer(store, settings.owner), Pools(caller, settings.can_kill)
        self._active: dict[RunName, tuple[ActiveRun, asyncio.Task[Ending | None]]] = {}
        self._claiming: WeakValueDictionary[RunName, asyncio.Lock] = WeakValueDictionary()
        self._subscriptions = Subscriptions(caller)
        self._abandoned: dict[RunName, int] = {}
        self._background: set[asyncio.Task[None]] = set()
        self._permits = CoordinatorPermits(caller)
        self._closed = self._reports_endings = False

    @classmethod
    async def open(cls, settings: Settings, caller: Mailbox, store: Store) -> Self:
        """The coordinator takes over `store`, and closes it."""
        try:
            await store.renew(settings.owner)
        except BaseException:
            await store.close()
            raise
        caller.handler = self = cls(settings, store, caller)
        self._spawn(self._writer.run())
        self._spawn(self._every(LEASE_SECONDS / 6, partial(store.renew, settings.owner)))
        self._spawn(self._every(INBOX_POLL_SECONDS, self._upkeep))
        return self

    def admit_worker(self, mailbox: Mailbox) -> None:
        mailbox.handler = WorkerConnection(mailbox, self._pools, self._store, self._permits)

    async def start(self, run: NewRun, callbacks: PickledCallbacks) -> RunRow | None:
        """Record a run and begin it. None if its id is taken or its session is busy."""
        async with self._claiming.setdefault((run.tenant, run.run_id), asyncio.Lock()):
            row = await asyncio.shield(self._writer.create(run))
            if row:
                self._activate(row, run.created, [run.created, *run.inherited], None, callbacks)
        return row

    async def drive(
        self, tenant: str, run_id: str, claim: Sequence[RunStatus], callbacks: PickledCallbacks
    ) -> Ending | None:
        """Claim a run whose status is in `claim`, and wait for its ending. None if it is not ours."""
        name = tenant, run_id
        async with self._claiming.setdefault(name, asyncio.Lock()):
            # An ending that is already on its way to the store has not seen the caller's answers.
            while name in self._active and self._active[name][0].settling:
                await asyncio.wait([self._active[name][1]], timeout=0.01)
            if claim and name not in self._active:
                await self._claim(name, claim, callbacks)
            if name not in self._active:
                return None
            ending = self._active[name][1]
        return await asyncio.shield(ending)

    def nudge(self, tenant: str, run_id: str) -> None:
        """There is something new in this run's inbox."""
        if active := self._active.get((tenant, run_id)):
            self._spawn(active[0].read_inbox())

    def watch(self, tenant: str, run_id: str, watching: bool) -> None:
        name = tenant, run_id
        self._subscriptions.watch(name, watching)
        if active := self._active.get(name):
            active[0].tasks.subscription = self._subscriptions.number(name)
            active[0].tasks.send_updates()

    def report_endings(self) -> None:
        """From now on, tell the caller whenever a run has `ended`."""
        self._reports_endings = True

    def warm(self, placements: Sequence[Placement]) -> None:
        self._pools.warm(placements)

    def rescale(self, loads: Mapping[str, float], spare_cores: int) -> None:
        """The share of a core that each worker wanted in the last second, and the room for more workers."""
        if not self._closed:
            self._pools.rescale(loads, spare_cores)

    def note_throttling(self, endpoint: str) -> None:
        """This model endpoint is throttling, so calls to it need a permit."""
        self._permits.note_throttling(endpoint)

    def dismiss(self, worker: str) -> None:
        """This worker has died or fallen silent, though its connection may not show it."""
        self._pools.dismiss(worker)

    async def close(self) -> None:
        """Stop all work so that it can be resumed."""
        self._closed = True
        for run, _ in self._active.values():
            run.close()
        await asyncio.gather(*(ending for _, ending in self._active.values()), return_exceptions=True)
        await self._pools.settle()
        await cancel_and_wait(list(self._background))
        try:
            # If the store is out of reach, the lease runs out by itself.
            with suppress(StoreError, TimeoutError):
                await asyncio.wait_for(self._store.release(self._settings.owner), 3)
        finally:
            await self._store.close()

    async def _claim(self, name: RunName, statuses: Sequence[RunStatus], callbacks: PickledCallbacks) -> None:
        found = await self._store.find(*name)
        if self._closed or not found or found.status not in statuses:
            return
        if row := await self._store.claim(found.key, self._settings.owner, statuses):
            self._abandoned[name] = row.key
            latest = await self._store.records(row.key, after=max(row.cursor - 1, 0))
            created = latest[0] if latest[0].seq == 1 else (await self._store.records(row.key, limit=1))[0]
            last = next((each for each in reversed(latest) if each.kind == "run" and each.seq > 1), None)
            self._activate(row, created, [each for each in latest if each.seq > row.cursor], last, callbacks)

    def _activate(
        self, row: RunRow, created: Record, recent: list[Record], last: Record | None, callbacks: PickledCallbacks
    ) -> None:
        name, about = (row.tenant, row.run_id), created.read(Created)
        identity = RunIdentity(row.run_id, about.salt, row.tenant, row.session, about.version, pack(about.values or {}))
        ledger = Ledger(row, self._writer, partial(self._subscriptions.publish, name))
        ledger.recall(recent)
        tasks = Tasks(identity, ledger, self._store, self._pools, partial(self._settle_late, row))
        tasks.subscription = self._subscriptions.number(name)
        ledger.broken.add_done_callback(lambda _: tasks.fence())
        run = ActiveRun(tasks, self._store, self._settings.root, about, last, callbacks)
        self._abandoned.pop(name, None)
        self._active[name] = run, asyncio.create_task(self._drive(name, run))
        self._subscriptions.publish(name, [created] if row.epoch == 1 else [])
        if self._closed:
            run.close()

    async def _drive(self, name: RunName, run: ActiveRun) -> Ending | None:
        try:
            if (ending := await run.drive()) and self._reports_endings:
                self._caller.tell(ToCaller.ended, run.ledger.row, ending.record.seq)
            run.tasks.paused = ending is not None and ending.record.read(Ended).status == "paused"
            return ending
        except Exception as error:
            run.ledger.fail(error)
            if not isinstance(error, Superseded):
                self._abandoned[name] = run.ledger.row.key
                raise
            for record in run.ledger.refused:
                if record.phase == "done" and record.kind in ("tool", "node", "step"):
                    self._settle_late(run.ledger.row, run.tasks.run, record)
            return None
        finally:
            del self._active[name]
            run.tasks.left.set()
            self._pools.forget_strays(run.tasks.run)

    def _settle_late(self, row: RunRow, run: RunIdentity, outcome: Record) -> None:
        """An outcome that came too late for the journal still answers the question of what happened."""

        async def settle() -> None:
            interrupt = run.interrupt_id(outcome.address, unknown_outcome_key(outcome.attempt))
            # An answer cannot carry the blobs that a model's request refers to.
            done = replace(outcome.read(Done), requests=None)
            await self._store.answer(row.key, {interrupt: LateOutcome(done)})
            self._caller.tell(ToCaller.wake, row.tenant, row.run_id)

        self._spawn(settle())

    async def _upkeep(self) -> None:
        self._pools.retire_idle(keep=self._settings.root)
        for name, key in list(self._abandoned.items()):
            async with self._claiming.setdefault(name, asyncio.Lock()):
                if name in self._abandoned:
                    await self._store.release(self._settings.owner, key)
                    del self._abandoned[name]
        runs = [(run, run.ledger.row) for run, _ in self._active.values() if not run.settling]
        owned = await self._store.owned(self._settings.owner) if runs else {}
        for run, row in runs:
            if run.settling:
                continue
            epoch, inbox_count = owned.get(row.key, (None, 0))
            if epoch != row.epoch and row.status != "queued":
                run.ledger.fail(Superseded())
                continue
            if inbox_count > run.inbox_count:
                await run.read_inbox()
            await run.keep_time()

    async def _every(self, seconds: float, chore: Callable[[], Awaitable[None]]) -> None:
        while True:
            await asyncio.sleep(seconds)
            try:
                await chore()
            except StoreError as error:
                logger.warning("%s", error)

    def _spawn(self, work: Coroutine[Any, Any, None]) -> None:
        async def run() -> None:
            # These tasks only hasten or add to what the store holds, so one that is refused loses nothing.
            with suppress(GreenroomError):
                await work

        task = asyncio.create_task(run())
        self._background.add(task)
        task.add_done_callback(self._background.discard)
        task.add_done_callback(lambda _: work.close())
