"""One claimed run: driving its root, reading its inbox, and ending it."""

import asyncio
from contextlib import suppress
from dataclasses import replace
from typing import Literal

from greenroom.core import clock
from greenroom.core.addresses import ROOT_SCOPE, segment
from greenroom.core.callbacks.handlers import PickledCallbacks
from greenroom.core.codec import pack, unpack
from greenroom.core.journal import records
from greenroom.core.journal.inbox import (
    CancelMode,
    CancelNote,
    DeadlineNote,
    LimitsNote,
    PauseNote,
    SteeringNote,
    TimedOut,
)
from greenroom.core.journal.records import Created, Done, Ended, Record
from greenroom.core.placement import Call, Placement
from greenroom.core.steps.step import MAX_LOSSES
from greenroom.runner.coordinator.tasks import Tasks
from greenroom.runner.wire import Ending
from greenroom.schema.errors import (
    Conflict,
    DeadlinePassed,
    Failure,
    HostError,
    InvalidAnswer,
)
from greenroom.stores.protocol import Store

# CONST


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
        tasks.deadline = created.deadline
        if created.limits:
            self.ledger.limit(created.limits)
        self.inbox_count, self._callbacks = 0, callbacks
        self._cancel: Failure | None = None
        self._escalate_at: float | None = None
        self._pause_by: float | None = None
        self._notes_read = 0
        # For each wait, the inbox count at which the mailbox had nothing for it.
        self._looked: dict[str, int] = {}
        self._closing, self._grace = False, 0.0

    async def drive(self) -> Ending | None:
        """Work until the run ends or pauses. None if the Runner closed first, or it is not yet the run's turn."""
        if self.ledger.row.inbox_count or self._last:
            await self.read_inbox(first=True)
        await self.keep_time()
        if self.ledger.row.status == "queued" and not self._cancel:
            return None
        inbox_count, outcome = self.inbox_count, await self._run_root()
        while True:
            await self.tasks.drained()
            body = outcome.body if outcome else None
            if (ended := self._judge(body)) is None:
                await self.ledger.durable()
                return None
            if ended.status == "paused" and self.tasks.pausing:
                self._hold()
            if is_paused := ended.status == "paused":
                ended.status = await self._pause_status()
            if ended.status in ("completed", "cancelled"):
                self.ledger.withdraw(self._address)
            # An agent that ended by itself has counted what it read, and makes one more call if more has come.
            read = body.steered if isinstance(body, Done) and not body.fallback else None
            if not is_paused and read is None:
                # The session keeps what it was sent, whether or not the agent got to read it.
                inbox_count, ended.steering = self.inbox_count, [unpack(each) for each in self.tasks.steering] or None
            ending = replace(outcome or self._intent(), phase=ended.phase, payload=ended)
            self.settling = True
            if await self.ledger.settle(ending, inbox_count, self._wake_at() if is_paused else None):
                return Ending(ending, self.ledger.usage, self.ledger.open_interrupts(), ended.status == "waiting")
            self.settling = False
            await self.read_inbox()
            inbox_count = self.inbox_count
            if is_paused or (read is not None and read < len(self.tasks.steering)):
                outcome = await self._run_root()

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
            return Ended("cancelled", error=self._cancel, unstopped=self.tasks.unstopped or None)
        cut_short = outcome is None or (isinstance(outcome, records.Stopped) and not outcome.error)
        if isinstance(outcome, records.Suspended) or (cut_short and (self.tasks.pausing or self._is_held())):
            return Ended("paused")
        if self._closing and not isinstance(outcome, records.Failed):
            return None
        died = Failure(HostError.code, "The root's actor kept dying. See Ray's logs, then resume the run.")
        return Ended("failed", error=(outcome and records.error_in(outcome)) or died)

    async def _pause_status(self) -> Literal["paused", "waiting"]:
        """A wait that can end already is ended here. That moves the inbox count, so the run goes on at once."""
        raised = self.ledger.open_interrupts()
        if not any(each.asked.wait for each in raised):
            return "paused"
        await self.ledger.durable()
        await self.keep_time()
        return "paused" if any(each.needs_person for each in raised) else "waiting"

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
                    self.tasks.deadline = at
                case CancelNote(mode, reason, escalate_at):
                    self.cancel(Failure.cancelled(reason), mode, escalate_at)
                case PauseNote(cursor, escalate_at) if cursor == self.ledger.row.cursor:
                    self.tasks.pausing, self._pause_by = True, escalate_at
        self.tasks.send_updates()

    async def keep_time(self) -> None:
        """Act on a deadline, a cancel's timeout, an interrupt's expiry or an awaited message that has come."""
        now, deadline = clock.now(), self.tasks.deadline
        if deadline is not None and now >= deadline:
            self.cancel(Failure(DeadlinePassed.code, "The run passed its deadline."), "now", None)
        if self._cancel and self._escalate_at is not None and now >= self._escalate_at:
            self.cancel(self._cancel, "now", None)
        if self._pause_by is not None and now >= self._pause_by:
            self.tasks.stop(self._address)
        for raised in self.ledger.open_interrupts():
            asked = raised.asked
            if asked.wait and asked.wait.signal and await self._receive(raised.id, asked.wait.signal):
                await self.read_inbox()
            elif asked.expires_at is not None and asked.expires_at <= now:
                with suppress(Conflict, InvalidAnswer):
                    await self._store.answer(self.ledger.row.key, {raised.id: TimedOut()})
                await self.read_inbox()

    async def _receive(self, wait: str, name: str) -> bool:
        """Whether the mailbox had a message for this wait."""
        if (inbox_count := self.inbox_count) == self._looked.get(wait, 0):
            return False
        # The wait must be in the store first. If the ledger has broken, `drive` deals with that.
        await asyncio.gather(self.ledger.durable(), return_exceptions=True)
        received = await self._store.receive(self.ledger.row.key, wait, name)
        self._looked[wait] = inbox_count
        return received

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

    def close(self, grace: float) -> None:
        """Start nothing more, and give the effects in progress this many seconds."""
        self._closing, self._grace = True, grace
        self.tasks.stop(self._address, grace)
