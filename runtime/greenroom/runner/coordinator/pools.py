"""Pools of workers: which one gets a task, and when workers start, die and retire."""

import asyncio
import os
import time
from collections import deque
from collections.abc import Collection, Iterable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field, replace
from typing import Protocol
from uuid import uuid4

from greenroom.core.addresses import name_of
from greenroom.core.callbacks.handlers import SETTLE_SECONDS
from greenroom.core.futures import Background
from greenroom.core.journal.protocol import RunIdentity
from greenroom.core.journal.records import Record
from greenroom.core.placement import Call, Placement
from greenroom.runner import wire
from greenroom.runner.reports import Crashed
from greenroom.runner.wire import Assignment, Disconnected, Mailbox, Reply, TaskUpdate, ToCaller, ToWorker
from greenroom.schema.errors import Failure, GreenroomError

# Loads are reported once a second.
REPORTS_TO_GROW = 3
REPORTS_TO_SHRINK = 10
# A pool shrinks only if the workers that stay would be this far from saturated.
COMFORTABLE = 0.5
# How long a crash counts against the tools that were running in it.
MEMORY_SECONDS = 30.0
# How long a tool whose call did not stop when it was cancelled has a process for each call.
UNSTOPPED_SECONDS = 600.0
# How long a cancelled step gets to stop and say how far it came.
GRACE_SECONDS = 1.5
# An agent outlives many innocent crashes, and most have no user code to blame.
AGENT_LOSSES = 3
# A worker that has been quiet for longer must answer a ping before it is given an effect.
QUIET_SECONDS = 0.25
IDLE_SECONDS = 300.0
ISOLATED_IDLE_SECONDS = 60.0
ISOLATED_WORKERS = max(4, os.cpu_count() or 1)


class Trend:
    """How long a pool has been too busy, or too idle."""

    def __init__(self) -> None:
        self._high = self._low = 0

    def change(self, loads: Sequence[float], tasks: int, spare_cores: int) -> int:
        """How many workers to add or, if negative, to drain. A pool at most doubles or halves."""
        size, total = len(loads), sum(min(load, 1) for load in loads)
        enough = int(total / COMFORTABLE) + 1
        # A task cannot be split, so more workers than tasks would help nobody.
        self._high = self._high + 1 if total >= wire.SATURATED * size and tasks > size else 0
        self._low = self._low + 1 if enough < size else 0
        if self._high >= REPORTS_TO_GROW and spare_cores:
            self._high = 0
            return min(size, tasks - size, spare_cores)
        if self._low >= REPORTS_TO_SHRINK:
            self._low = 0
            return -min(size // 2, size - enough)
        return 0


class CrashIsolation:
    """The record of recent crashes, by which the work that causes them is run further and further apart."""

    def __init__(self) -> None:
        self._crashes: dict[tuple[str, str], list[float]] = {}
        self._isolated_until: dict[tuple[str, str], float] = {}

    def note_unstopped(self, intent: Record, call: Call) -> None:
        self._isolated_until[call.unit, name_of(intent.address)] = time.monotonic() + UNSTOPPED_SECONDS

    def note_crash(self, running: Iterable[tuple[Record, Call]]) -> None:
        for tool in {(call.unit, name_of(intent.address)) for intent, call in running if call.is_effect}:
            self._crashes[tool] = [*self._recent(tool), time.monotonic()]

    def place(self, intent: Record, call: Call) -> Placement:
        """First the tool gets an actor of its own, which keeps its calls parallel. Then each call does."""
        placement = call.placement
        if placement.role == "isolated" or not (intent.losses or self._crashes or self._isolated_until):
            return placement
        if not call.is_effect:
            return replace(placement, role="isolated", replicas=None) if intent.losses >= AGENT_LOSSES else placement
        tool = name_of(intent.address)
        crashes = len(self._recent((call.unit, tool)))
        if placement.role == "timed":
            # A loss with no crash was a timeout, which harmed no other call.
            harmful = crashes > (not intent.losses) or time.monotonic() < self._isolated_until.get((call.unit, tool), 0)
            return replace(placement, name=tool, role="isolated", replicas=None) if harmful else placement
        suspicion = max(intent.losses, crashes - 1)
        if suspicion <= 0:
            return placement
        return replace(placement, name=tool, role="isolated" if suspicion > 1 else "tools", replicas=None)

    def _recent(self, tool: tuple[str, str]) -> list[float]:
        return [at for at in self._crashes.get(tool, ()) if time.monotonic() - at < MEMORY_SECONDS]


class TaskOwner(Protocol):
    """The run that a task belongs to."""

    def seated(self, task: "Task") -> None: ...

    def finished(self, task: "Task", outcome: Record | None) -> None: ...

    def end_unsent(self, task: "Task", cause: Failure) -> None: ...


@dataclass(slots=True, eq=False)
class Task:
    """One attempt at a step, on its way through a pool.

    It waits in a queue, has a `seat` on a worker while its intent commits, and is then sent to that `worker`.
    A task with no `owner` is a stray from a dead coordinator. It keeps its outcome in `held`.
    Its `parent` waits for it through `waiter`. An orphan keeps its `reply` for the next one.
    It is `overdue` once only a kill can end it, as when its `deadline` passes.
    """

    id: int
    run: RunIdentity
    intent: Record
    call: Call
    owner: TaskOwner | None = None
    seat: "WorkerHandle | None" = None
    worker: "WorkerHandle | None" = None
    held: tuple[Record | None] | None = None
    parent: "Task | None" = None
    waiter: "asyncio.Future[Reply] | None" = None
    reply: Reply | None = None
    recorded: bool = False
    stopping: bool = False
    grace: float = 0
    timers: list[asyncio.TimerHandle] = field(default_factory=list)
    deadline: asyncio.TimerHandle | None = None
    overdue: bool = False

    def update(self, update: TaskUpdate) -> None:
        if self.worker and self.worker.mailbox:
            self.worker.mailbox.tell(ToWorker.update, self.id, update)


@dataclass(slots=True, eq=False)
class WorkerHandle:
    """A worker, as the coordinator knows it. One that is `condemned` gets no new task, and is soon to be killed."""

    name: str
    pool: "_Pool"
    mailbox: Mailbox | None = None
    tasks: dict[int, Task] = field(default_factory=dict)
    idle_since: float = field(default_factory=time.monotonic)
    stopping: bool = False
    draining: bool = False
    condemned: bool = False
    heard_at: float = field(default_factory=time.monotonic)
    # An unanswered ping, and whether it has been so for long enough that other workers should get the tasks.
    ping: "asyncio.Task[None] | None" = None
    is_late: bool = False

    @property
    def takes_tasks(self) -> bool:
        return self.mailbox is not None and not (self.stopping or self.condemned or self.is_late)


@dataclass(slots=True, eq=False)
class _Pool:
    """The workers of one placement, and the tasks that wait for them."""

    placement: Placement
    workers: list[WorkerHandle] = field(default_factory=list)
    queue: deque[Task] = field(default_factory=deque)
    size: int = 1
    trend: Trend = field(default_factory=Trend)

    @property
    def elastic(self) -> bool:
        return not (self.placement.replicas or self.isolated or self.placement.on_caller_node or self.holds_resources)

    @property
    def isolated(self) -> bool:
        return self.placement.role == "isolated"

    @property
    def holds_resources(self) -> bool:
        return bool(self.placement.num_gpus or self.placement.resources)

    def free_worker(self) -> WorkerHandle | None:
        ready = (worker for worker in self.workers if worker.takes_tasks)
        worker = min(ready, key=lambda each: (each.draining, len(each.tasks)), default=None)
        return None if worker and worker.tasks and self.isolated else worker

    def wanted(self) -> int:
        if not self.isolated:
            leaving = sum(worker.draining or worker.condemned for worker in self.workers)
            return (self.placement.replicas or self.size) + leaving
        busy = sum(bool(worker.tasks) for worker in self.workers)
        return min(self.placement.replicas or ISOLATED_WORKERS, busy + len(self.queue))


class Pools:
    """All of a coordinator's workers."""

    def __init__(self, caller: Mailbox, settings: wire.Settings) -> None:
        self._caller, self.can_kill, self._shared = caller, settings.can_kill, settings.shared
        self._pools: dict[Placement, _Pool] = {}
        self._strays: dict[tuple[str, str, int], Task] = {}
        self._isolation = CrashIsolation()
        self._background = Background()

    def submit(self, task: Task) -> None:
        task.call.placement = self._shared.get(task.call.placement, task.call.placement)
        task.call.placement = self._isolation.place(task.intent, task.call)
        pool = self._pool(task.call.placement)
        pool.queue.append(task)
        self._assign(pool)

    def send(self, task: Task, update: TaskUpdate) -> None:
        assert task.seat is not None and task.seat.mailbox is not None
        task.seat.mailbox.tell(ToWorker.assign, Assignment(task.id, task.run, task.intent, task.call, update))
        task.worker, task.seat = task.seat, None
        self._set_deadline(task)

    def _set_deadline(self, task: Task) -> None:
        if timeout := task.call.timeout:
            # A timed worker cancels the call itself, unless its event loop is blocked.
            grace = GRACE_SECONDS if task.call.placement.role == "timed" else 0
            task.deadline = asyncio.get_running_loop().call_later(timeout + grace, self.kill, task)

    def withdraw(self, task: Task) -> None:
        """Take back a task that has not been sent."""
        pool = self._pool(task.call.placement)
        if task.seat:
            self._release(task.seat, task)
            task.seat = None
            # Later, because the next in the queue may be about to be withdrawn too.
            asyncio.get_running_loop().call_soon(self._assign, pool)
        else:
            with suppress(ValueError):
                pool.queue.remove(task)

    def kill(self, task: Task) -> bool:
        """Kill a task's worker, once its other tasks have ended or are overdue too. True if that is now."""
        if (worker := task.worker) is None or task.id not in worker.tasks:
            return False
        task.overdue = worker.condemned = True
        if not worker.pool.isolated:
            self._isolation.note_unstopped(task.intent, task.call)
        self._kill_if_due(worker)
        return worker.stopping

    def _kill_if_due(self, worker: WorkerHandle) -> None:
        if worker.condemned and all(task.overdue for task in worker.tasks.values()):
            self._retire(worker)

    def _release(self, worker: WorkerHandle, task: Task) -> None:
        del worker.tasks[task.id]
        if task.deadline:
            task.deadline.cancel()
        self._kill_if_due(worker)

    def warm(self, placements: Iterable[Placement]) -> None:
        for placement in placements:
            self._grow(self._pool(placement))

    async def settle(self) -> None:
        """Let the workers' callbacks finish. A worker that is stuck or gone is not waited for."""
        mailboxes = [each.mailbox for pool in self._pools.values() for each in pool.workers if each.mailbox]
        with suppress(TimeoutError):
            async with asyncio.timeout(SETTLE_SECONDS + 0.5):
                await asyncio.gather(*(each.ask(ToWorker.settle) for each in mailboxes), return_exceptions=True)

    def adopt(self, run: RunIdentity, intent: Record) -> Task | None:
        return self._strays.pop((run.salt, intent.address, intent.attempt), None)

    def running_strays(self, run: RunIdentity) -> list[Record]:
        return [task.intent for task in self._strays.values() if task.run.salt == run.salt and not task.held]

    def forget_strays(self, run: RunIdentity) -> None:
        self._strays = {key: task for key, task in self._strays.items() if key[0] != run.salt}

    def welcome(self, name: str, placement: Placement, mailbox: Mailbox, held: Sequence[Assignment]) -> WorkerHandle:
        pool = self._pool(placement)
        worker = next((each for each in pool.workers if each.name == name), None)
        if worker is None:
            pool.workers.append(worker := WorkerHandle(name, pool))
        worker.mailbox = mailbox
        worker.idle_since = worker.heard_at = time.monotonic()
        for each in held:
            stray = worker.tasks[each.task] = Task(each.task, each.run, each.intent, each.call, worker=worker)
            self._strays[each.run.salt, each.intent.address, each.intent.attempt] = stray
            self._set_deadline(stray)
        mailbox.closed.add_done_callback(lambda _: self._lost(worker))
        self._assign(pool)
        return worker

    def finish(self, worker: WorkerHandle, task: Task, outcome: Record | None) -> None:
        self._release(worker, task)
        worker.idle_since = worker.heard_at = time.monotonic()
        if task.owner:
            task.owner.finished(task, outcome)
        else:
            task.held = (outcome,)
        if worker.pool.queue:
            self._assign(worker.pool)

    def rescale(self, loads: Mapping[str, float], spare_cores: int) -> None:
        for pool in [each for each in self._pools.values() if each.elastic]:
            serving = [each for each in pool.workers if not (each.draining or each.stopping or each.condemned)]
            if not serving or not all(each.mailbox and each.name in loads for each in serving):
                continue
            draining = [each for each in pool.workers if each.draining and not each.stopping]
            tasks = sum(len(each.tasks) for each in serving)
            change = pool.trend.change([loads[each.name] for each in serving], tasks, spare_cores + len(draining))
            if not change:
                continue
            pool.size = len(serving) + change
            for worker in serving[change:] if change < 0 else draining[:change]:
                worker.draining = change < 0
            if change > 0:
                spare_cores -= max(0, change - len(draining))
                self._grow(pool)

    def retire_idle(self, keep: Collection[Placement]) -> None:
        """An idle worker also gives way when it holds resources and another pool is waiting for some."""
        now = time.monotonic()
        starved = any(pool.holds_resources and pool.queue and not pool.free_worker() for pool in self._pools.values())
        for pool in [each for each in self._pools.values() if not each.queue]:
            patience = ISOLATED_IDLE_SECONDS if pool.isolated else IDLE_SECONDS
            for worker in list(pool.workers):
                unwanted = pool.holds_resources and (starved or not worker.mailbox)
                staying = sum(bool(each.mailbox) and not each.stopping for each in pool.workers)
                # A worker that was slow to find a new coordinator may already have been replaced.
                surplus = not pool.isolated and staying > pool.wanted()
                stale = pool.placement not in keep and now - worker.idle_since > patience
                if not worker.tasks and (unwanted or surplus or stale or worker.draining):
                    self._retire(worker)

    def _pool(self, placement: Placement) -> _Pool:
        return self._pools.get(placement) or self._pools.setdefault(placement, _Pool(placement))

    def _assign(self, pool: _Pool) -> None:
        while pool.queue and (worker := pool.free_worker()):
            # Sent to a frozen worker, an effect would never begin, and yet its outcome would be unknown.
            if pool.queue[0].call.is_effect and time.monotonic() - worker.heard_at > QUIET_SECONDS:
                worker.ping = worker.ping or asyncio.create_task(self._ping(worker))
                break
            task = pool.queue.popleft()
            assert task.owner is not None
            task.seat, worker.tasks[task.id] = worker, task
            task.owner.seated(task)
        self._grow(pool)

    async def _ping(self, worker: WorkerHandle) -> None:
        def give_way() -> None:
            worker.is_late = True
            self._assign(worker.pool)

        assert worker.mailbox is not None
        timer = asyncio.get_running_loop().call_later(QUIET_SECONDS, give_way)
        with suppress(Disconnected):
            await worker.mailbox.ask(ToWorker.ping)
        timer.cancel()
        worker.ping, worker.is_late, worker.heard_at = None, False, time.monotonic()
        if worker.pool.queue:
            self._assign(worker.pool)

    def _grow(self, pool: _Pool) -> None:
        while len(pool.workers) < pool.wanted() and not self._caller.closed.done():
            pool.workers.append(worker := WorkerHandle(uuid4().hex[:12], pool))
            self._background.start(self._start(worker))

    async def _start(self, worker: WorkerHandle) -> None:
        pool = worker.pool
        try:
            await self._caller.ask(ToCaller.start_worker, worker.name, pool.placement)
        except Disconnected:
            # The caller has died. That is no failure of these runs, which their next owner will continue.
            return
        except GreenroomError as error:
            if worker.stopping or worker not in pool.workers:
                return
            pool.workers.remove(worker)
            pool.size = max(1, pool.size - 1)
            while pool.queue and not pool.workers:
                task = pool.queue.popleft()
                assert task.owner is not None
                task.owner.end_unsent(task, Failure.of(error))

    def _retire(self, worker: WorkerHandle) -> None:
        async def stop() -> None:
            with suppress(Disconnected):
                await self._caller.ask(ToCaller.stop_worker, worker.name)
            self._lost(worker)

        if not worker.stopping:
            worker.stopping = True
            self._background.start(stop())

    def dismiss(self, name: str) -> None:
        """The caller has seen this worker die or fall silent."""
        for worker in [each for pool in self._pools.values() for each in pool.workers if each.name == name]:
            self._lost(worker)

    def _lost(self, worker: WorkerHandle) -> None:
        if worker not in worker.pool.workers:
            return
        worker.pool.workers.remove(worker)
        if worker.mailbox:
            worker.mailbox.close()
        for task in [each for each in reversed(worker.tasks.values()) if each.seat]:
            self.withdraw(task)
            worker.pool.queue.appendleft(task)
        tasks = list(worker.tasks.values())
        if not worker.stopping:
            self._retire(worker)
            runs = sorted({(task.run.tenant, task.run.run_id) for task in tasks})
            self._caller.tell(ToCaller.report, Crashed(worker.pool.placement.role, worker.pool.placement.name, runs))
            self._isolation.note_crash((task.intent, task.call) for task in tasks)
        # Parents first, so that a child's outcome is kept for the parent's successor.
        for task in sorted(tasks, key=lambda each: len(each.intent.address)):
            self.finish(worker, task, None)
        if worker.pool.queue:
            self._assign(worker.pool)
