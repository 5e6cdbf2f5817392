"""One claimed run, from its claim to its ending."""

import asyncio
import math
import time
from contextlib import suppress
from dataclasses import replace
from typing import Any

from greenroom.core.addresses import ROOT_SCOPE, segment
from greenroom.core.callbacks.handlers import PickledCallbacks
from greenroom.core.codec import pack, unpack
from greenroom.core.journal.protocol import CancelMode
from greenroom.core.journal.records import Phase, Record, failure_data, failure_in
from greenroom.core.placement import Call, Placement
from greenroom.core.steps.interrupts import interrupt_body
from greenroom.core.steps.step import MAX_LOSSES
from greenroom.runner.coordinator.ledger import Superseded
from greenroom.runner.coordinator.tasks import Tasks
from greenroom.runner.wire.protocol import Ending
from greenroom.schema.errors import Conflict, DeadlinePassed, Failure, HostError, InvalidAnswer
from greenroom.schema.events import RunStatus
from greenroom.schema.usage import Limits
from greenroom.stores.protocol import Store

QUEUE_POLL_SECONDS = 0.1
# How long an effect in progress gets to finish when its Runner closes.
CLOSE_GRACE_SECONDS = 5.0
_HOLD = "hold"
_ENDING_PHASE: dict[RunStatus, Phase] = {
    "completed": "done",
    "paused": "paused",
    "failed": "failed",
    "cancelled": "stopped",
}


class ActiveRun:
    def __init__(
        self, tasks: Tasks, store: Store, root: Placement | None, created: dict[str, Any], last: Record | None
    ) -> None:
        """`last` is the run's latest record about itself, if it has been started before."""
        self.tasks, self.ledger, self.settling = tasks, tasks.ledger, False
        self._store, self._root, self._created, self._last = store, root, created, last
        self._address = segment(self.ledger.row.root)
        self.ledger.budget.limits = Limits(**created["limits"]) if created["limits"] else None
        self.inbox_count = 0
        self.callbacks: PickledCallbacks | None = None
        self._cancel: Failure | None = None
        self._escalate_at: float | None = None
        self._pause_by: float | None = None
        self._heeded: set[str] = set()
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
            status, body = self._judge(outcome)
            if self._closing and status == "running":
                await self.ledger.durable()
                return None
            if status == "paused" and self.tasks.pausing:
                self._hold()
            if status in ("completed", "cancelled"):
                self.ledger.withdraw(self._address)
            if status in ("failed", "cancelled"):
                # The session keeps what it was sent, whether or not the agent got to read it.
                inbox_count, body["steering"] = self.inbox_count, [unpack(each) for each in self.tasks.steering]
            ending = replace(
                outcome or self._intent(),
                phase=_ENDING_PHASE[status],
                body=pack(body | {"status": status}, limit=None),
            )
            self.settling = True
            if await self.ledger.settle(status, ending, inbox_count, self._wake_at(status)):
                return Ending(ending, self.ledger.usage, self.ledger.open_interrupts())
            self.settling = False
            await self.read_inbox()
            inbox_count, has_unheard_steering = (
                self.inbox_count,
                body.get("steered", math.inf) < len(self.tasks.steering),
            )
            if status == "paused" or has_unheard_steering:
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
            call = Call(self._root.uid, self._root, pack(self._created["input"], limit=None), callbacks=self.callbacks)
            if outcome := (await self.tasks.dispatch(None, self._last, call)).outcome:
                return outcome
        self.tasks.stop(self._address, CLOSE_GRACE_SECONDS if self._closing else 0)
        return None

    def _intent(self) -> Record:
        attempt, failures = (self._last.attempt + 1, self._last.failures) if self._last else (1, 0)
        return Record(ROOT_SCOPE, 0, self._address, "run", "started", attempt=attempt, failures=failures)

    def _judge(self, outcome: Record | None) -> tuple[RunStatus, dict[str, Any]]:
        body = outcome.read() if outcome else {}
        if outcome and outcome.phase == "done":
            return "completed", body
        if self._cancel:
            return "cancelled", {"error": failure_data(self._cancel), "unstopped": self.tasks.unstopped}
        cut_short = outcome is None or (outcome.phase == "stopped" and not failure_in(body))
        if (outcome and outcome.phase == "paused") or (cut_short and (self.tasks.pausing or self._is_held())):
            return "paused", {}
        if self._closing and not (outcome and outcome.phase == "failed"):
            return "running", {}
        died = Failure(HostError.code, "The root's actor kept dying. See Ray's logs, then resume the run.")
        return "failed", {"error": failure_data(failure_in(body) or died)}

    def _hold(self) -> None:
        """A pause from outside is one breakpoint on the whole run."""
        key = f"{_HOLD}#{self.ledger.seq}"
        if not self._is_held():
            body = interrupt_body(
                self.tasks.run, self._address, key, "breakpoint", {"from_outside": True}, {"type": "null"}
            )
            self.ledger.append(Record(ROOT_SCOPE, 0, self._address, "decision", "interrupt", body))
        self.tasks.pausing, self._pause_by = False, None

    def _is_held(self) -> bool:
        return any(each.record.read()["key"].startswith(_HOLD) for each in self.ledger.open_interrupts())

    def _wake_at(self, status: RunStatus) -> float | None:
        if status != "paused":
            return None
        times = [
            self._created["deadline"],
            *(each.record.read()["expires_at"] for each in self.ledger.open_interrupts()),
        ]
        return min((each for each in times if each is not None), default=None)

    async def read_inbox(self, *, first: bool = False) -> None:
        inbox = await self._store.inbox(self.ledger.row.key)
        # After the first reading, the open interrupts are better known here than in the store.
        self.ledger.interrupts |= {each.id: each for each in inbox.interrupts if first or each.answer is not None}
        self.inbox_count = max(self.inbox_count, inbox.inbox_count)
        steering = [pack(note["message"]) for note in inbox.notes if note["kind"] == "steer"]
        self.tasks.steering = max(self.tasks.steering, steering, key=len)
        for note in inbox.notes:
            if note["kind"] == "limits":
                self.ledger.budget.limits = Limits(**note["limits"])
            elif note["kind"] == "cancel":
                self.cancel(Failure.cancelled(note["reason"]), note["mode"], note["escalate_at"])
            elif (
                note["kind"] == "pause" and note["cursor"] == self.ledger.row.cursor and note["id"] not in self._heeded
            ):
                self._heeded.add(note["id"])
                self.tasks.pausing, self._pause_by = True, note["escalate_at"]
        self.tasks.send_updates()

    async def keep_time(self) -> None:
        """Act on a deadline, a cancel's timeout or an interrupt's expiry that has come."""
        now, deadline = time.time(), self._created["deadline"]
        if deadline is not None and now >= deadline:
            self.cancel(Failure(DeadlinePassed.code, "The run passed its deadline."), "now", None)
        if self._cancel and self._escalate_at is not None and now >= self._escalate_at:
            self.cancel(self._cancel, "now", None)
        if self._pause_by is not None and now >= self._pause_by:
            self.tasks.stop(self._address)
        for raised in self.ledger.open_interrupts():
            if (raised.record.read()["expires_at"] or float("inf")) <= now:
                with suppress(Conflict, InvalidAnswer):
                    await self._store.answer(self.ledger.row.key, {raised.id: pack({"kind": "expired"})})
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
