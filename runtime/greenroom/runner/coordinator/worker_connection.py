"""The coordinator's end of one worker's connection."""

from collections.abc import Awaitable, Sequence

from greenroom.core.addresses import ROOT_SCOPE
from greenroom.core.codec import pack, unpack
from greenroom.core.journal.records import Past, Record, Snapshot
from greenroom.core.placement import Call, Placement
from greenroom.limits.relay import CoordinatorPermits, PermitDesk
from greenroom.runner.coordinator.pools import Pools, Task, WorkerHandle
from greenroom.runner.coordinator.tasks import Tasks
from greenroom.runner.wire.mailbox import Mailbox, resolved
from greenroom.runner.wire.protocol import Assignment, Delta, FromWorker, Reply
from greenroom.schema.errors import RunCancelled
from greenroom.stores.protocol import Store
from greenroom.stores.queries import past_of


class WorkerConnection(PermitDesk, FromWorker):
    """A task that has been fenced can record nothing and start nothing."""

    _worker: WorkerHandle

    def __init__(self, mailbox: Mailbox, pools: Pools, store: Store, permits: CoordinatorPermits) -> None:
        self._mailbox, self._pools, self._store = mailbox, pools, store
        self._permits = permits
        self.lend_permits(permits, mailbox)

    def hello(self, name: str, placement: Placement, held: Sequence[Assignment]) -> Awaitable[None]:
        self._permits.welcome(self._mailbox)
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

    def reserve(self, task: int, address: str, counts: Sequence[int]) -> Awaitable[None]:
        ledger = self._required(task).ledger
        ledger.budget.reserve(address, counts, ledger.usage)
        return resolved(None)

    def commit(self, task: int) -> Awaitable[None]:
        return self._required(task).ledger.durable()

    async def load(self, task: int, scope: int) -> tuple[Snapshot | None, list[Record]]:
        ledger = self._required(task).ledger
        await ledger.durable()
        return await self._store.scope(ledger.row.key, scope)

    async def earlier_turns(self, task: int) -> Past:
        return await past_of(self._store, self._required(task).ledger.row, ROOT_SCOPE)

    async def files(self, task: int, request: bytes) -> bytes:
        await self._required(task).files.load(self._store)
        # The task may have been fenced meanwhile.
        return pack(await self._required(task).files.serve(unpack(request)), limit=None)

    def dispatch(self, task: int, intent: Record, call: Call) -> Awaitable[Reply]:
        return self._required(task).dispatch(self._task(task), intent, call)

    def join(self, task: int, intent: Record) -> Awaitable[Reply]:
        return self._required(task).join(self._task(task), intent)

    async def run_left(self, task: int) -> None:
        await self._required(task).left.wait()

    def finish(self, task: int, outcome: Record | None) -> Awaitable[None]:
        if finished := self._worker.tasks.get(task):
            self._pools.finish(self._worker, finished, outcome)
            if finished.call.is_effect and finished.owner and not finished.owner.ledger.broken.done():
                return finished.owner.ledger.durable(hurry=False)
        return resolved(None)

    def _task(self, task: int) -> Task:
        return self._worker.tasks[task]

    def _current(self, task: int) -> Tasks | None:
        known = self._worker.tasks.get(task)
        return known.owner if known and known.owner and known.owner.is_current(known) else None

    def _required(self, task: int) -> Tasks:
        if tasks := self._current(task):
            return tasks
        raise RunCancelled("This attempt has been superseded.")
