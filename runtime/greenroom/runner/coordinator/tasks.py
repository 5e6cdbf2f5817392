"""The steps of one run that are out on workers, and what those workers ask on their behalf."""

import asyncio
import secrets
from collections import defaultdict
from collections.abc import Awaitable, Callable, Sequence
from functools import cached_property, partial
from typing import Any

from greenroom.components.models.reuse import ReplyService
from greenroom.core.addresses import FACTS_SCOPE, FILES_SCOPE, ROOT_SCOPE, is_within
from greenroom.core.journal.inbox import CancelMode, InterruptRecord, Signal
from greenroom.core.journal.protocol import RunIdentity
from greenroom.core.journal.records import Past, Record, Snapshot, Stopped, superseded
from greenroom.core.placement import Call, Placement
from greenroom.core.steps.children import ChildService
from greenroom.core.steps.waits import SignalService, WaitService
from greenroom.limits.budget import Budget
from greenroom.limits.limiter import LentPermits, Limiter
from greenroom.runner.coordinator.ledger import Ledger
from greenroom.runner.coordinator.pools import GRACE_SECONDS, Pools, Task, WorkerHandle
from greenroom.runner.coordinator.waits import Waits
from greenroom.runner.wire import Assignment, Delta, Mailbox, Reply, TaskUpdate, ToWorker, resolved
from greenroom.schema.errors import Conflict, Failure, InvalidInput, RunCancelled, RunNotFound
from greenroom.stores.entities import RunRow
from greenroom.stores.protocol import Store
from greenroom.stores.queries import created_of, past_of
from greenroom.workspace.facts import FactService
from greenroom.workspace.files import StoredChangeLog, WorkspaceService
from greenroom.workspace.memory import MemoryService


class Signals(SignalService):
    """The carrier of one run's messages to others, which it looks for only in that run's tenant."""

    def __init__(self, store: Store, sender: RunRow, deliver: Callable[[str, str], None]) -> None:
        self._store, self._sender, self._deliver = store, sender, deliver

    async def send(self, run_id: str, signal: Signal) -> Failure | None:
        if (row := await self._store.find(self._sender.tenant, run_id)) is None:
            return Failure(RunNotFound.code, f"There is no run {run_id!r} in this tenant.")
        # The sender has applied its own root's rules, and does not have another's.
        is_foreign = row.top_root != self._sender.top_root
        if is_foreign and (await created_of(self._store, row)).redacted:
            return Failure(InvalidInput.code, f"{row.root!r} redacts its input. Send the message through its Runner.")
        try:
            await self._store.signal(row.key, signal)
        except Conflict as refusal:
            return Failure.of(refusal)
        self._deliver(row.tenant, row.run_id)
        return None


class Tasks:
    """The steps of one run that are out on workers, and the services that they share."""

    def __init__(
        self, run: RunIdentity, ledger: Ledger, store: Store, pools: Pools, late: Callable[[RunIdentity, Record], None]
    ) -> None:
        self.run, self.ledger, self._pools, self._late = run, ledger, pools, late
        self.cancel_mode: CancelMode | None = None
        self.subscription, self.pausing = 0, False
        self.deadline: float | None = None
        # The top of a child's tree, and what serves this run's own children while it is at work.
        self.top: Tasks | None = None
        self.children: Callable[[], object] | None = None
        self._store = store
        self._loaded: dict[str, object] = {}
        self._loading: defaultdict[str, asyncio.Lock] = defaultdict(asyncio.Lock)
        # Tells the coordinator that a run, by tenant and id, has been sent a message.
        self.deliver: Callable[[str, str], None] = lambda tenant, run_id: None
        self.unstopped: list[str] = []
        self._tasks: dict[str, Task] = {}
        self._working = 0
        self._idle = asyncio.Event()
        self.left, self.paused = asyncio.Event(), False
        self._loop = asyncio.get_running_loop()
        ledger.broken.add_done_callback(self._fence)

    @cached_property
    def waits(self) -> Waits:
        """Most runs never wait, and are sent nothing."""
        return Waits(self._store, self.ledger, self.send_updates, lambda: self.pausing or self.cancel_mode is not None)

    async def service(self, name: str) -> object:
        """By the name of its class. A whole tree has one budget, one workspace and one set of facts."""
        top = self.top or self
        match name:
            case Budget.__name__:
                assert top.ledger.budget is not None
                return top.ledger.budget
            case WaitService.__name__:
                return self.waits
            case ChildService.__name__:
                assert self.children is not None
                return self.children()
            case SignalService.__name__:
                return Signals(self._store, self.ledger.row, self.deliver)
            case MemoryService.__name__:
                return MemoryService(self._store, self.ledger.row)
        owner = self if name == ReplyService.__name__ else top
        async with owner._loading[name]:
            if name not in owner._loaded:
                owner._loaded[name] = await owner._load(name)
        return owner._loaded[name]

    async def _load(self, name: str) -> object:
        match name:
            case ReplyService.__name__:
                return await ReplyService().load(self._store, self.ledger.row, str(self.run.reuse))
            case FactService.__name__:
                log = StoredChangeLog(self.ledger, FACTS_SCOPE)
                return FactService(log, *await log.load(self._store))
            case WorkspaceService.__name__:
                log = StoredChangeLog(self.ledger, FILES_SCOPE)
                return WorkspaceService(log, *await log.load(self._store))
        raise LookupError(f"There is no service {name}.")

    def dispatch(self, parent: Task | None, intent: Record, call: Call) -> "asyncio.Future[Reply]":
        self._add(task := Task(secrets.randbits(63), self.run, intent, call))
        waiter = self._wait(task, parent)
        if parent and parent.stopping and not (parent.grace and call.within_once):
            # This crossed the order to stop. Begun now, it would be cut off with its outcome unknown.
            self._stop(task)
        else:
            self._pools.submit(task)
        return waiter

    def seated(self, task: Task) -> None:
        """The intent is recorded only now, so a crash leaves no doubt about work that was waiting for a worker."""
        if not self._record_intent(task):
            self._stop(task)
        elif task.parent is None:
            # The root's intent is the run's own row.
            self._send(task)
        else:
            self.ledger.durable().add_done_callback(partial(self._send_if_durable, task))

    def join(self, parent: Task, intent: Record) -> "asyncio.Future[Reply]":
        task = self._tasks.get(intent.address)
        if task and task.waiter:
            # A parent that timed out joins at once, before the callback of its cancelled wait has run.
            self._abandon_if_cancelled(task, task.waiter)
        task = task or self._adopt(intent)
        if task is None and self._pools.can_kill:
            # It went down with its coordinator, which it cannot have crashed, so this is no loss of its own.
            return resolved(Reply(intent.then(Stopped(entered=True)), []))
        if task is None or task.intent.attempt != intent.attempt:
            return resolved(Reply(None, []))
        if task.reply is None:
            return self._wait(task, parent)
        del self._tasks[intent.address]
        return resolved(self._reply(intent, task.reply.outcome))

    def adopt_running_strays(self) -> None:
        """A cancelled run replays nothing, and so would never join the effects that a dead coordinator began."""
        for intent in self._pools.running_strays(self.run):
            if intent.address not in self._tasks:
                self._adopt(intent)

    def is_current(self, task: Task) -> bool:
        """False once a task is fenced: nothing that it says is recorded any more."""
        return self._tasks.get(task.intent.address) is task and task.reply is None

    def finished(self, task: Task, outcome: Record | None) -> None:
        if not self.is_current(task):
            if outcome and outcome.phase == "done" and task.call.is_effect:
                self._late(self.run, outcome)
            return
        for timer in task.timers:
            timer.cancel()
        if outcome and outcome.kind != "run":
            self.ledger.append(outcome)
        task.reply = self._reply(task.intent, outcome)
        if task.waiter and not task.waiter.done():
            task.waiter.set_result(task.reply)
            if task.parent is None or self.is_current(task.parent):
                del self._tasks[task.intent.address]
        self._working -= 1
        if not self._working:
            self._idle.set()

    def end_unsent(self, task: Task, cause: Failure | None = None) -> None:
        """The step never began: it was stopped first, or no worker could be had."""
        self.finished(task, task.intent.then(Stopped(error=cause)) if self._record_intent(task) else None)

    def send_updates(self, answered: Sequence[InterruptRecord] = ()) -> None:
        for task in self._tasks.values():
            if task.reply is None:
                own = [each for each in answered if is_within(each.record.address, task.intent.address)]
                task.update(self._update(task, own))

    def stop(self, address: str, effect_grace: float = 0) -> None:
        """Cancel everything at or below an address. Effects get `effect_grace` seconds to finish first.

        So do the steps within an effect that cannot be repeated, since it cannot finish without them.
        """
        for task in [each for each in self._tasks.values() if is_within(each.intent.address, address)]:
            if effect_grace and task.reply is None and (task.call.within_once or (task.call.is_effect and task.worker)):
                task.timers.append(self._loop.call_later(effect_grace, self._stop, task))
                if not task.call.within_once:
                    task.waiter = None
            else:
                self._stop(task, effect_grace)

    def leave(self) -> None:
        """The run is no longer driven here. With these cycles cut, its memory is freed at once."""
        self.left.set()
        self._pools.forget_strays(self.run)
        self.ledger.broken.remove_done_callback(self._fence)
        self.children = None
        vars(self).pop("waits", None)

    def _fence(self, _: object) -> None:
        """The run is no longer ours. Effects run on, since their outcomes can still settle it."""
        for task in list(self._tasks.values()):
            if not (task.call.is_effect and task.worker):
                self._stop(task)
            self.finished(task, None)

    async def drained(self) -> None:
        while self._working:
            self._idle.clear()
            await self._idle.wait()

    def _add(self, task: Task) -> None:
        if earlier := self._tasks.get(task.intent.address):
            self._stop(earlier)
            self.finished(earlier, None)
        task.owner, self._tasks[task.intent.address] = self, task
        self._working += 1

    def _adopt(self, intent: Record) -> Task | None:
        if (stray := self._pools.adopt(self.run, intent)) is None:
            return None
        self._add(stray)
        stray.recorded = True
        if stray.held:
            self.finished(stray, stray.held[0])
        return stray

    def _record_intent(self, task: Task) -> bool:
        """False if the parent has gone. Its successor has not read of this call, and will make it anew."""
        if not task.recorded and (task.parent is None or self.is_current(task.parent)):
            self.ledger.append(task.intent)
            task.recorded = True
        return task.recorded

    def _send_if_durable(self, task: Task, durable: "asyncio.Future[None]") -> None:
        if durable.exception() is None and task.seat:
            self._send(task)

    def _send(self, task: Task) -> None:
        self._pools.send(task, self._update(task, self.ledger.interrupts.within(task.intent.address)))

    def _wait(self, task: Task, parent: Task | None) -> "asyncio.Future[Reply]":
        task.parent, task.waiter = parent, self._loop.create_future()
        task.waiter.add_done_callback(partial(self._abandon_if_cancelled, task))
        return task.waiter

    def _abandon_if_cancelled(self, task: Task, waiter: "asyncio.Future[Reply]") -> None:
        if waiter.cancelled() and task.waiter is waiter and not task.stopping:
            self.stop(task.intent.address)

    def _stop(self, task: Task, grace: float = 0) -> None:
        if task.reply is not None or task.stopping:
            return
        task.stopping, task.grace = True, grace
        if task.worker is None:
            self._pools.withdraw(task)
            self.end_unsent(task)
        elif task.call.placement.role == "isolated" and self._pools.can_kill:
            self._pools.kill(task)
        else:
            task.update(self._update(task, []))
            task.timers.append(self._loop.call_later(grace + GRACE_SECONDS, self._give_up_on, task))

    def _give_up_on(self, task: Task) -> None:
        if task.call.placement.role == "timed" and self._pools.can_kill and self._pools.kill(task):
            return
        self.unstopped.append(task.intent.address)
        self.finished(task, None)

    def _update(self, task: Task, interrupts: list[InterruptRecord]) -> TaskUpdate:
        cancel_mode = "now" if task.stopping else self.cancel_mode
        limited, deadline = self.ledger.top.budget is not None, (self.top or self).deadline
        return TaskUpdate(interrupts, cancel_mode, self.subscription, self.pausing, limited, task.grace, deadline)

    def _reply(self, intent: Record, outcome: Record | None) -> Reply:
        return Reply(outcome, self.ledger.interrupts.within(intent.address))


class WorkerConnection(LentPermits):
    """The handler of one worker's requests. A task that has been fenced can record nothing and start nothing."""

    _worker: WorkerHandle

    def __init__(self, mailbox: Mailbox, pools: Pools, store: Store, permits: Limiter) -> None:
        super().__init__(permits, mailbox.closed)
        self._mailbox, self._pools, self._store = mailbox, pools, store

    def hello(self, name: str, placement: Placement, held: Sequence[Assignment]) -> Awaitable[None]:
        """`held` are effects that the worker began for a coordinator that has since died."""
        mailbox = self._mailbox
        self._limiter.keep_informed(lambda endpoint: mailbox.tell(ToWorker.note_throttling, endpoint), mailbox.closed)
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

    async def request(self, task: int, service: str, method: str, args: Sequence[Any]) -> Any:
        found = await self._required(task).service(service)
        # The task may have been fenced meanwhile.
        self._required(task)
        return await getattr(found, method)(*args)

    def commit(self, task: int) -> Awaitable[None]:
        return self._required(task).ledger.durable()

    async def load(self, task: int, scope: int, since: int) -> tuple[Snapshot | None, list[Record]]:
        ledger = self._required(task).ledger
        await ledger.durable()
        snapshot, records = await self._store.scope(ledger.row.key, scope, since)
        ledger.pass_over(superseded(records))
        return snapshot, records

    async def earlier_turns(self, task: int, since: str | None) -> Past:
        return await past_of(self._store, self._required(task).ledger.row, ROOT_SCOPE, since)

    def dispatch(self, task: int, intent: Record, call: Call) -> Awaitable[Reply]:
        return self._required(task).dispatch(self._worker.tasks[task], intent, call)

    def join(self, task: int, intent: Record) -> Awaitable[Reply]:
        return self._required(task).join(self._worker.tasks[task], intent)

    async def run_left(self, task: int) -> bool:
        """Resolves once the task's run is no longer being driven, to whether it has paused."""
        await (tasks := self._required(task)).left.wait()
        return tasks.paused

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
