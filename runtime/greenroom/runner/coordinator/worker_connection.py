"""The coordinator's end of one worker's connection."""

from collections.abc import Awaitable, Sequence
from typing import Any, TypeVar

from greenroom.core.addresses import ROOT_SCOPE
from greenroom.core.journal.protocol import Request, Service
from greenroom.core.journal.records import Past, Record, Snapshot
from greenroom.core.placement import Call, Placement
from greenroom.limits.relay import CoordinatorPermits, PermitService
from greenroom.runner.coordinator.pools import Pools, Task, WorkerHandle
from greenroom.runner.coordinator.tasks import Tasks
from greenroom.runner.wire.mailbox import Mailbox, resolved
from greenroom.runner.wire.protocol import Assignment, Delta, FromWorker, Reply, ToWorker
from greenroom.schema.errors import RunCancelled
from greenroom.stores.protocol import Store
from greenroom.stores.queries import past_of

R = TypeVar("R")


class WorkerConnection(FromWorker):
    """The handler of one worker's requests. A task that has been fenced can record nothing and start nothing."""

    _worker: WorkerHandle

    def __init__(self, mailbox: Mailbox, pools: Pools, store: Store, permits: CoordinatorPermits) -> None:
        self._mailbox, self._pools, self._store = mailbox, pools, store
        self._permits = permits
        self._lent: Service = PermitService(permits, mailbox.closed)

    def hello(self, name: str, placement: Placement, held: Sequence[Assignment]) -> Awaitable[None]:
        self._permits.keep_informed(
            lambda name: self._mailbox.tell(ToWorker.note_throttling, name), self._mailbox.closed
        )
        self._worker = self._pools.welcome(name, placement, self._mailbox, held)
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
        reply: Awaitable[R] = self._lent.serve(request) if task is None else self._serve(task, request)
        return reply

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
        return self._required(task).dispatch(self._task(task), intent, call)

    def join(self, task: int, intent: Record) -> Awaitable[Reply]:
        return self._required(task).join(self._task(task), intent)

    async def run_left(self, task: int) -> None:
        await self._required(task).left.wait()

    def finish(self, task: int, outcome: Record | None) -> Awaitable[None]:
        if finished := self._worker.tasks.get(task):
            self._pools.finish(self._worker, finished, outcome)
            if finished.call.is_effect and isinstance(run := finished.owner, Tasks) and not run.ledger.broken.done():
                return run.ledger.durable(hurry=False)
        return resolved(None)

    def _task(self, task: int) -> Task:
        return self._worker.tasks[task]

    def _current(self, task: int) -> Tasks | None:
        known = self._worker.tasks.get(task)
        return known.owner if known and isinstance(known.owner, Tasks) and known.owner.is_current(known) else None

    def _required(self, task: int) -> Tasks:
        if tasks := self._current(task):
            return tasks
        raise RunCancelled("This attempt has been superseded.")
