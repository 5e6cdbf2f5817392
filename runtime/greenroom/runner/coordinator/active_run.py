"""One claimed run: driving its root, reading its inbox, and ending it."""

import asyncio
from contextlib import suppress
from dataclasses import replace
from typing import Literal

from greenroom.core import clock
from greenroom.core.addresses import ROOT_SCOPE, name_of, segment
from greenroom.core.callbacks.handlers import PickledCallbacks
from greenroom.core.codec import pack
from greenroom.core.journal import records
from greenroom.core.journal.inbox import UNTAKEN, CancelMode, CancelNote, DeadlineNote, LimitsNote, PauseNote, TimedOut
from greenroom.core.journal.records import Created, Done, Ended, Record
from greenroom.core.placement import Call, Placement
from greenroom.core.steps.step import MAX_LOSSES
from greenroom.runner.coordinator.children import Begin, Children, Working
from greenroom.runner.coordinator.tasks import Tasks
from greenroom.runner.wire import Ending, Settings
from greenroom.schema.errors import Conflict, DeadlinePassed, Failure, HostError, InvalidAnswer
from greenroom.stores.protocol import Store


class ActiveRun:
    """A run that this coordinator owns. It drives the root, reads the inbox, and decides how the run ends."""

    def __init__(
        self,
        tasks: Tasks,
        store: Store,
        settings: Settings,
        created: Created,
        last: Record | None,
        callbacks: PickledCallbacks,
        begin_child: Begin,
    ) -> None:
        """`last` is the run's latest record about itself, if it has been started before."""
        self.tasks, self.ledger, self.settling = tasks, tasks.ledger, False
        self._store, self._created, self._last, row = store, created, last, self.ledger.row
        self._root: Placement | None = settings.roots.get(tasks.run.root)
        self._address, self._unit = segment(row.root), self._root.uid if self._root else ""
        if created.origin:
            self._address, self._unit = segment(name_of(row.root)), row.root
            self._root = settings.children.get(row.root, self._root)
        self._begin_child, self._drain = begin_child, settings.drain
        self.children: Children | None = None
        tasks.children = self._own_children
        # Why the children are to end, and whether their effects may finish first.
        self._children_end: tuple[Failure, bool] | None = None
        self._with_parent = False
        self._stirred = asyncio.Event()
        tasks.deadline = created.deadline
        if created.limits:
            self.ledger.limit(created.limits)
        self.inbox_count, self.callbacks = 0, callbacks
        self._cancel: Failure | None = None
        self._escalate_at: float | None = None
        self._pause_by: float | None = None
        self._notes_read = 0
        self._reading = asyncio.Lock()
        self._closing, self._grace = False, 0.0

    async def drive(self) -> Ending | None:
        """Work until the run ends or pauses. None if the Runner closed first, or it is not yet the run's turn."""
        if self.ledger.row.inbox_count or self._last:
            await self.read_inbox(first=True)
        if self.ledger.row.has_children:
            await self._own_children().load()
        await self.keep_time()
        if self.ledger.row.status == "queued" and not self._cancel:
            return None
        while True:
            inbox_count, answers = self.inbox_count, self.ledger.latest_answer
            ending = await self._conclude(await self._run_root(), inbox_count, answers)
            if ending != "run_again":
                return ending

    async def _conclude(
        self, outcome: Record | None, inbox_count: int, answers: int
    ) -> Ending | Literal["run_again"] | None:
        """Let go of the run, unless its root has something new to act on. The counts are from when the root began."""
        body = outcome.body if outcome else None
        while True:
            await self.tasks.drained()
            if self.children and isinstance(body, records.Suspended):
                if await self._can_go_on(self.children, answers):
                    return "run_again"
                inbox_count = self.inbox_count
            ended = self._judge(body)
            if self.children:
                await self._stop_children(self.children, ended)
            # A parent that is closing has stopped its children, which the next owner must take up.
            is_cut_short = self._with_parent or (self._closing and self.children is not None)
            if ended is None or (ended.status == "paused" and is_cut_short):
                if self.children:
                    self.children.frozen = True
                await self.ledger.durable()
                return None
            if is_paused := ended.status == "paused":
                if self.tasks.pausing:
                    self._hold()
                ended.status = await self._pause_status()
                if answers < self.ledger.latest_answer:
                    return "run_again"
            else:
                inbox_count = self.inbox_count
                # A fallback stands for a failure, and the root would get no further a second time.
                is_final = ended.status != "completed" or ended.fallback
                if inbox_count and not is_final and await self.tasks.waits.has_missed():
                    return "run_again"
            if ended.status in ("completed", "cancelled"):
                self.ledger.withdraw(self._address)
            if self.children:
                # A child may have woken since the run was judged.
                if self.children.at_work or (is_paused and self.children.halt and isinstance(body, records.Suspended)):
                    continue
                ended.children_usage, self.children.frozen = self.ledger.children_usage, True
            ending = replace(outcome or self._intent(), phase=ended.phase, payload=ended)
            self.settling = True
            if await self.ledger.settle(ending, inbox_count, self._wake_at() if is_paused else None):
                return Ending(ending, self.ledger.usage, self.ledger.open_interrupts(), ended.status == "waiting")
            self.settling = False
            if self.children:
                self.children.frozen = False
            await self.read_inbox()
            if is_paused:
                await self.keep_time()
                return "run_again"

    async def _run_root(self) -> Record | None:
        """The root's outcome, trying again when its worker dies."""
        if self._root is None and (self.children or self._created.origin) and not self.tasks.pausing:
            # Without the code, only a cancel or a pause in the tree can be carried out.
            self._closing = True
        else:
            self.tasks.pausing |= self._root is None
        if self.children and not self._cancel:
            self._children_end = None
            await self.children.resume(reviving=self._root is not None and not self._is_held())
        for losses in range(MAX_LOSSES["none"]):
            if self._cancel or self._closing or self._root is None or self.ledger.broken.done():
                break
            if self.tasks.pausing or self._is_held():
                break
            self._last = replace(self._intent(), losses=losses)
            call = Call(self._unit, self._root, pack(self._created.input, limit=None), callbacks=self.callbacks)
            if outcome := (await self.tasks.dispatch(None, self._last, call)).outcome:
                return outcome
        self.tasks.stop(self._address, self._grace)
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
            unstopped = self.tasks.unstopped or None
            return Ended("cancelled", error=self._cancel, unstopped=unstopped, with_parent=self._with_parent)
        cut_short = outcome is None or (isinstance(outcome, records.Stopped) and not outcome.error)
        if isinstance(outcome, records.Suspended) and self.children and (halt := self.children.halt):
            return Ended("failed", error=halt, with_parent=self._created.origin is not None)
        if isinstance(outcome, records.Suspended) or (cut_short and (self.tasks.pausing or self._is_held())):
            return Ended("paused")
        if self._closing and not isinstance(outcome, records.Failed):
            return None
        died = Failure(HostError.code, "The root's actor kept dying. See Ray's logs, then resume the run.")
        halted = self._created.origin is not None and not isinstance(outcome, records.Failed)
        return Ended("failed", error=(outcome and records.error_in(outcome)) or died, with_parent=halted)

    def _own_children(self) -> Children:
        if self.children is None:
            orders = self._begin_child, self._direct, self._stirred.set
            self.children = children = Children(self.tasks, self._store, self._created, *orders)
            self.ledger.broken.add_done_callback(lambda _: children.abandon())
        return self.children

    def _direct(self, child: Working) -> None:
        """Give a child the orders that this run is under."""
        if self._children_end:
            child.end_with_parent(*self._children_end)
        elif self._cancel and self.tasks.cancel_mode:
            child.cancel_with_parent(self._cancel, self.tasks.cancel_mode, self._escalate_at)
        elif self._closing:
            child.close(self._grace)
        elif self.tasks.pausing or self._is_held():
            child.pause_with_parent(self._pause_by)
        child.tasks.send_updates()

    async def _can_go_on(self, children: Children, answers: int) -> bool:
        """Wait until the paused root has something new to act on. False if the whole tree comes to rest first."""
        while not self.ledger.broken.done():
            self._stirred.clear()
            await self.keep_time()
            is_stopping = self._cancel or self._closing or self.tasks.pausing
            if answers < self.ledger.latest_answer and not is_stopping:
                return True
            if not children.at_work:
                break
            await self._stirred.wait()
        return False

    async def _stop_children(self, children: Children, ended: Ended | None) -> None:
        if ended is None or ended.status == "paused" or (self._cancel and self.tasks.cancel_mode != "now"):
            await children.idle()
        if ended and ended.status != "paused":
            reason = self._cancel or Failure.cancelled(f"The run was cancelled because its parent {ended.status}.")
            # A failed run can be resumed, and then so are they.
            self._children_end = reason, ended.status == "failed"
            ended.cancelled_children = await children.end() or None

    def pause_with_parent(self, escalate_at: float | None) -> None:
        """Stop at a safe point. The breakpoint is the parent's."""
        self.tasks.pausing, self._pause_by, self._with_parent = True, escalate_at, True
        self._direct_children()

    def cancel_with_parent(self, reason: Failure, mode: CancelMode, escalate_at: float | None) -> None:
        self._with_parent |= self._cancel is None
        self.cancel(reason, mode, escalate_at)

    def end_with_parent(self, reason: Failure, gently: bool) -> None:
        """If `gently`, effects in progress get to finish."""
        if not gently:
            self.cancel_with_parent(reason, "now", None)
        elif not self._cancel:
            self._cancel, self._with_parent = reason, True
            self.close(self._drain)

    def _direct_children(self) -> None:
        if self.children:
            self.children.direct_all()
            self._stirred.set()

    async def _pause_status(self) -> Literal["paused", "waiting"]:
        """A wait that can end already is ended here, and the run goes on at once."""
        raised = self.ledger.open_interrupts()
        if not any(each.asked.wait for each in raised):
            return "paused"
        await self.keep_time()
        below = self.children is not None and self.children.need_person
        return "paused" if below or any(each.needs_person for each in raised) else "waiting"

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
        times = [self.tasks.deadline, *(each.asked.expires_at for each in self.ledger.open_interrupts())]
        times.append(self.children.wake_at if self.children else None)
        return min((each for each in times if each is not None), default=None)

    async def read_inbox(self, *, first: bool = False) -> None:
        async with self._reading:
            inbox = await self._store.inbox(self.ledger.row.key, "live" if first else "untaken")
            self.tasks.waits.alert()
            known, answered = self.ledger.interrupts, []
            for each in inbox.interrupts:
                # After the first reading, the open interrupts are better known here than in the store.
                if first:
                    known[each.id] = each
                if each.packed_answer and each.number == UNTAKEN and known.get(each.id, each).number == UNTAKEN:
                    answered.append(self.ledger.take(each, each.packed_answer))
            self.inbox_count = max(self.inbox_count, inbox.inbox_count)
            # Notes are only ever added, so each is acted on once.
            fresh, self._notes_read = inbox.notes[self._notes_read :], max(self._notes_read, len(inbox.notes))
            for note in fresh:
                match note:
                    case LimitsNote(limits):
                        self.ledger.limit(limits)
                    case DeadlineNote(at):
                        self.tasks.deadline = at
                    case CancelNote(mode, reason, escalate_at):
                        self._with_parent = False
                        self.cancel(Failure.cancelled(reason), mode, escalate_at)
                    case PauseNote(cursor, escalate_at) if cursor == self.ledger.row.cursor:
                        self.tasks.pausing, self._pause_by = True, escalate_at
            self.tasks.send_updates(answered)
            if self.children:
                self._direct_children()
                await self.children.look()

    async def keep_time(self) -> None:
        """Act on a deadline, a cancel's timeout, an interrupt's expiry or an awaited message that has come."""
        now, deadline = clock.now(), self.tasks.deadline
        if deadline is not None and now >= deadline:
            self.cancel(Failure(DeadlinePassed.code, "The run passed its deadline."), "now", None)
        if self._cancel and self._escalate_at is not None and now >= self._escalate_at:
            self.cancel(self._cancel, "now", None)
        if self._pause_by is not None and now >= self._pause_by:
            self.tasks.stop(self._address)
        if self.children:
            await self.children.keep_time()
        if not self.ledger.interrupts.open:
            return
        answers = self.ledger.latest_answer
        await self.tasks.waits.end_due()
        if self.children:
            self.children.end_waits()
        if answers < self.ledger.latest_answer:
            self._stirred.set()
        for raised in self.ledger.open_interrupts():
            asked = raised.asked
            if not asked.wait and asked.expires_at is not None and asked.expires_at <= now:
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
        self._direct_children()

    def close(self, grace: float) -> None:
        """Start nothing more, and give the effects in progress this many seconds."""
        self._closing, self._grace, self.tasks.waits.closing = True, grace, True
        self.tasks.stop(self._address, grace)
        self._direct_children()
