"""The steps of one run that are out on workers, and what those workers ask on their behalf."""

import asyncio
import secrets
from collections.abc import Awaitable, Callable, Sequence
from dataclasses import dataclass, field
from functools import partial
from typing import Any, TypeVar

from greenroom.core.addresses import ROOT_SCOPE, is_within
from greenroom.core.journal.inbox import CancelMode
from greenroom.core.journal.protocol import Request, RunIdentity, Service, ServiceName
from greenroom.core.journal.records import Past, Record, Snapshot, Stopped
from greenroom.core.placement import Call, Placement
from greenroom.limits.relay import CoordinatorPermits, PermitService
from greenroom.runner.coordinator.ledger import Ledger
from greenroom.runner.coordinator.pools import Pools, Task, WorkerHandle
from greenroom.runner.wire import Assignment, Delta, Mailbox, Reply, Services, TaskUpdate, ToWorker, resolved
from greenroom.schema.errors import Failure, RunCancelled
from greenroom.stores.protocol import Store
from greenroom.stores.queries import past_of
from greenroom.workspace.service import StoredWorkspace

# How long a cancelled step gets to stop and say how far it came.
GRACE_SECONDS = 1.5
R = TypeVar("R")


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

    def end_unsent(self, task: Task, cause: Failure | None = None) -> None:
        """The step never began: it was stopped first, or no worker could be had."""
        recorded = self._record_intent(self._entries[task.intent.address])
        self.finished(task, task.intent.then(Stopped(error=cause)) if recorded else None)

    def send_updates(self) -> None:
        for entry in self._entries.values():
            if entry.reply is None:
                entry.task.update(self._update(entry))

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
        self._start_timeout(entry)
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
        self._start_timeout(entry)
        entry.task.send(self._update(entry))

    def _start_timeout(self, entry: _Entry) -> None:
        if timeout := entry.task.call.timeout:
            entry.timers.append(self._loop.call_later(timeout, self._pools.kill, entry.task))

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
            self.end_unsent(task)
        elif task.call.placement.role == "isolated" and self._pools.can_kill:
            self._pools.kill(task)
        else:
            task.update(self._update(entry))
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


class WorkerConnection(Services):
    """The handler of one worker's requests. A task that has been fenced can record nothing and start nothing."""

    _worker: WorkerHandle

    def __init__(self, mailbox: Mailbox, pools: Pools, store: Store, permits: CoordinatorPermits) -> None:
        self._mailbox, self._pools, self._store = mailbox, pools, store
        self._permits = permits
        self._lent: Service = PermitService(permits, mailbox.closed)

    def hello(self, name: str, placement: Placement, held: Sequence[Assignment]) -> Awaitable[None]:
        """`held` are effects that the worker began for a coordinator that has since died."""
        mailbox = self._mailbox
        self._permits.keep_informed(lambda endpoint: mailbox.tell(ToWorker.note_throttling, endpoint), mailbox.closed)
        self._worker = self._pools.welcome(name, placement, mailbox, held)
        return resolved(None)

    def append(self, task: int, record: Record) -> None:
        if tasks := self._current(task):
            tasks.ledger.append(record)

    def save(self, task: int, snapshot: Snapshot) -> None:
        if tasks := self._current(task):
            tasks.ledger.save(snapshot)

    def show(self, task: int, delta: Delta) -> None:
        if tasks := self._current(task):
            tasks.ledger.show(delta)

    def request(self, task: int | None, request: Request[R]) -> Awaitable[R]:
        return self._lent.serve(request) if task is None else self._serve(task, request)

    async def _serve(self, task: int, request: Request[Any]) -> Any:
        service = await self._required(task).service(request.service)
        # The task may have been fenced meanwhile.
        self._required(task)
        return await service.serve(request)

    def commit(self, task: int) -> Awaitable[None]:
        return self._required(task).ledger.durable()

    async def load(self, task: int, scope: int) -> tuple[Snapshot | None, list[Record]]:
        ledger = self._required(task).ledger
        await ledger.durable()
        return await self._store.scope(ledger.row.key, scope)

    async def earlier_turns(self, task: int) -> Past:
        return await past_of(self._store, self._required(task).ledger.row, ROOT_SCOPE)

    def dispatch(self, task: int, intent: Record, call: Call) -> Awaitable[Reply]:
        return self._required(task).dispatch(self._worker.tasks[task], intent, call)

    def join(self, task: int, intent: Record) -> Awaitable[Reply]:
        return self._required(task).join(self._worker.tasks[task], intent)

    async def run_left(self, task: int) -> None:
        """Resolves once the task's run is no longer being driven."""
        await self._required(task).left.wait()

    def finish(self, task: int, outcome: Record | None) -> Awaitable[None]:
        """Resolves once the outcome is safe, so that the worker can forget it."""
        if finished := self._worker.tasks.get(task):
            self._pools.finish(self._worker, finished, outcome)
            if finished.call.is_effect and isinstance(run := finished.owner, Tasks) and not run.ledger.broken.done():
                return run.ledger.durable(hurry=False)
        return resolved(None)

    def _current(self, task: int) -> Tasks | None:
        known = self._worker.tasks.get(task)
        return known.owner if known and isinstance(known.owner, Tasks) and known.owner.is_current(known) else None

    def _required(self, task: int) -> Tasks:
        if tasks := self._current(task):
            return tasks
        raise RunCancelled("This attempt has been superseded.")
