"""The steps of one run that are out on workers."""

import asyncio
import secrets
from collections.abc import Callable
from dataclasses import dataclass, field
from functools import partial

from greenroom.core.addresses import is_within
from greenroom.core.journal.inbox import CancelMode
from greenroom.core.journal.protocol import RunIdentity, Service, ServiceName
from greenroom.core.journal.records import Record, Stopped
from greenroom.core.placement import Call
from greenroom.runner.coordinator.ledger import Ledger
from greenroom.runner.coordinator.pools import Pools, Task
from greenroom.runner.wire.mailbox import resolved
from greenroom.runner.wire.protocol import Assignment, Reply, TaskUpdate
from greenroom.schema.errors import Failure
from greenroom.stores.protocol import Store
from greenroom.workspace.files import StoredWorkspace

# How long a cancelled step gets to stop and say how far it came.
GRACE_SECONDS = 1.5


@dataclass(slots=True, eq=False)
class _Entry:
    """A task and who waits for it: `parent`, through `waiter`. An orphan keeps its `reply` for the next one."""

    task: Task
    parent: Task | None = None
    waiter: "asyncio.Future[Reply] | None" = None
    reply: Reply | None = None
    recorded: bool = False
    stopping: bool = False
    grace: float = 0
    timers: list[asyncio.TimerHandle] = field(default_factory=list)


class Tasks:
    """The steps of one run that are out on workers, and the services that they share."""

    def __init__(
        self, run: RunIdentity, ledger: Ledger, store: Store, pools: Pools, late: Callable[[RunIdentity, Record], None]
    ) -> None:
        self.run, self.ledger, self._pools, self._late = run, ledger, pools, late
        self.cancel_mode: CancelMode | None = None
        self.subscription, self.pausing = 0, False
        self.steering: list[bytes] = []
        self._store = store
        self._workspace: StoredWorkspace | None = None
        self.unstopped: list[str] = []
        self._entries: dict[str, _Entry] = {}
        self._working = 0
        self._idle = asyncio.Event()
        self.left = asyncio.Event()
        self._loop = asyncio.get_running_loop()

    async def service(self, name: ServiceName) -> Service:
        if name == "budget":
            assert self.ledger.budget is not None
            return self.ledger.budget
        self._workspace = self._workspace or StoredWorkspace(self._store, self.ledger)
        await self._workspace.load()
        return self._workspace

    def dispatch(self, parent: Task | None, intent: Record, call: Call) -> "asyncio.Future[Reply]":
        entry = self._add(Task(secrets.randbits(63), self.run, intent, call))
        waiter = self._wait(entry, parent)
        if parent and self._entries[parent.intent.address].stopping:
            # This crossed the order to stop. Begun now, it would be cut off with its outcome unknown.
            self._stop(entry)
        else:
            self._pools.submit(entry.task)
        return waiter

    def seated(self, task: Task) -> None:
        """The intent is recorded only now, so a crash leaves no doubt about work that was waiting for a worker."""
        entry = self._entries[task.intent.address]
        if not self._record_intent(entry):
            self._stop(entry)
        elif entry.parent is None:
            # The root's intent is the run's own row.
            self._send(entry)
        else:
            self.ledger.durable().add_done_callback(partial(self._send_if_durable, entry))

    def join(self, parent: Task, intent: Record) -> "asyncio.Future[Reply]":
        entry = self._entries.get(intent.address)
        if entry and entry.waiter:
            # A parent that timed out joins at once, before the callback of its cancelled wait has run.
            self._abandon_if_cancelled(entry, entry.waiter)
        entry = entry or self._adopt(intent)
        if entry is None and self._pools.can_kill:
            # It went down with its coordinator, which it cannot have crashed, so this is no loss of its own.
            return resolved(Reply(intent.then(Stopped(entered=True)), []))
        if entry is None or entry.task.intent.attempt != intent.attempt:
            return resolved(Reply(None, []))
        if entry.reply is None:
            return self._wait(entry, parent)
        del self._entries[intent.address]
        return resolved(self._reply(intent, entry.reply.outcome))

    def adopt_running_strays(self) -> None:
        """A cancelled run replays nothing, and so would never join the effects that a dead coordinator began."""
        for intent in self._pools.running_strays(self.run):
            if intent.address not in self._entries:
                self._adopt(intent)

    def is_current(self, task: Task) -> bool:
        """False once a task is fenced: nothing that it says is recorded any more."""
        entry = self._entries.get(task.intent.address)
        return entry is not None and entry.task is task and entry.reply is None

    def finished(self, task: Task, outcome: Record | None) -> None:
        if not self.is_current(task):
            if outcome and outcome.phase == "done" and task.call.is_effect:
                self._late(self.run, outcome)
            return
        entry = self._entries[task.intent.address]
        for timer in entry.timers:
            timer.cancel()
        if outcome and outcome.kind != "run":
            self.ledger.append(outcome)
        entry.reply = self._reply(task.intent, outcome)
        if entry.waiter and not entry.waiter.done():
            entry.waiter.set_result(entry.reply)
            if entry.parent is None or self.is_current(entry.parent):
                del self._entries[task.intent.address]
        self._working -= 1
        if not self._working:
            self._idle.set()

    def refused(self, task: Task, failure: Failure) -> None:
        """No worker could be had, so the step never began."""
        self._end_unsent(self._entries[task.intent.address], failure)

    def send_updates(self) -> None:
        for entry in self._entries.values():
            if entry.reply is None:
                self._pools.update(entry.task, self._update(entry))

    def stop(self, address: str, effect_grace: float = 0) -> None:
        """Cancel everything at or below an address. Effects get `effect_grace` seconds to finish first."""
        for entry in [each for each in self._entries.values() if is_within(each.task.intent.address, address)]:
            if effect_grace and entry.task.call.is_effect and entry.task.worker and entry.reply is None:
                entry.timers.append(self._loop.call_later(effect_grace, self._stop, entry))
                entry.waiter = None
            else:
                self._stop(entry, effect_grace)

    def fence(self) -> None:
        """The run is no longer ours. Effects run on, since their outcomes can still settle it."""
        for entry in list(self._entries.values()):
            if not (entry.task.call.is_effect and entry.task.worker):
                self._stop(entry)
            self.finished(entry.task, None)

    async def drained(self) -> None:
        while self._working:
            self._idle.clear()
            await self._idle.wait()

    def _add(self, task: Task) -> _Entry:
        if earlier := self._entries.get(task.intent.address):
            self._stop(earlier)
            self.finished(earlier.task, None)
        task.owner = self
        entry = self._entries[task.intent.address] = _Entry(task)
        self._working += 1
        return entry

    def _adopt(self, intent: Record) -> _Entry | None:
        if (stray := self._pools.adopt(self.run, intent)) is None:
            return None
        entry = self._add(stray)
        entry.recorded = True
        self._start_timeout(stray)
        if stray.held:
            self.finished(stray, stray.held[0])
        return entry

    def _record_intent(self, entry: _Entry) -> bool:
        """False if the parent has gone. Its successor has not read of this call, and will make it anew."""
        if not entry.recorded and (entry.parent is None or self.is_current(entry.parent)):
            self.ledger.append(entry.task.intent)
            entry.recorded = True
        return entry.recorded

    def _send_if_durable(self, entry: _Entry, durable: "asyncio.Future[None]") -> None:
        if durable.exception() is None and entry.task.seat:
            self._send(entry)

    def _send(self, entry: _Entry) -> None:
        task = entry.task
        self._start_timeout(task)
        self._pools.send(task, Assignment(task.id, self.run, task.intent, task.call, self._update(entry)))

    def _end_unsent(self, entry: _Entry, cause: Failure | None = None) -> None:
        stopped = entry.task.intent.then(Stopped(error=cause))
        self.finished(entry.task, stopped if self._record_intent(entry) else None)

    def _start_timeout(self, task: Task) -> None:
        if task.call.timeout:
            timer = self._loop.call_later(task.call.timeout, self._pools.kill, task)
            self._entries[task.intent.address].timers.append(timer)

    def _wait(self, entry: _Entry, parent: Task | None) -> "asyncio.Future[Reply]":
        entry.parent, entry.waiter = parent, self._loop.create_future()
        entry.waiter.add_done_callback(partial(self._abandon_if_cancelled, entry))
        return entry.waiter

    def _abandon_if_cancelled(self, entry: _Entry, waiter: "asyncio.Future[Reply]") -> None:
        if waiter.cancelled() and entry.waiter is waiter and not entry.stopping:
            self.stop(entry.task.intent.address)

    def _stop(self, entry: _Entry, grace: float = 0) -> None:
        task = entry.task
        if entry.reply is not None or entry.stopping:
            return
        entry.stopping, entry.grace = True, grace
        if task.worker is None:
            self._pools.withdraw(task)
            self._end_unsent(entry)
        elif task.call.placement.role == "isolated" and self._pools.can_kill:
            self._pools.kill(task)
        else:
            self._pools.update(task, self._update(entry))
            entry.timers.append(self._loop.call_later(grace + GRACE_SECONDS, self._give_up_on, task))

    def _give_up_on(self, task: Task) -> None:
        self.unstopped.append(task.intent.address)
        self.finished(task, None)

    def _update(self, entry: _Entry) -> TaskUpdate:
        interrupts = self.ledger.interrupts_within(entry.task.intent.address)
        cancel_mode = "now" if entry.stopping else self.cancel_mode
        limited, steering = self.ledger.budget is not None, () if entry.parent else self.steering
        return TaskUpdate(interrupts, cancel_mode, self.subscription, self.pausing, limited, steering, entry.grace)

    def _reply(self, intent: Record, outcome: Record | None) -> Reply:
        return Reply(outcome, self.ledger.interrupts_within(intent.address))
