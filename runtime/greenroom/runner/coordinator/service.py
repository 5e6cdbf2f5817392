"""The coordinator: the runs that one Runner owns, and their upkeep."""

import asyncio
import logging
from collections.abc import Awaitable, Callable, Coroutine, Mapping, Sequence
from contextlib import suppress
from functools import partial
from typing import Any, Self
from weakref import WeakValueDictionary

from greenroom.core.callbacks.handlers import PickledCallbacks
from greenroom.core.codec import pack
from greenroom.core.journal.inbox import LateOutcome
from greenroom.core.journal.protocol import RunIdentity
from greenroom.core.journal.records import Created, Done, Record
from greenroom.core.placement import Placement
from greenroom.core.steps.step import unknown_outcome_key
from greenroom.limits.relay import CoordinatorPermits
from greenroom.runner.coordinator.active_run import ActiveRun
from greenroom.runner.coordinator.ledger import Ledger, Superseded, Writer
from greenroom.runner.coordinator.pools import Pools
from greenroom.runner.coordinator.subscriptions import RunName, Subscriptions
from greenroom.runner.coordinator.tasks import Tasks
from greenroom.runner.coordinator.worker_connection import WorkerConnection
from greenroom.runner.wire.mailbox import Mailbox
from greenroom.runner.wire.protocol import Ending, Settings, ToCaller, ToCoordinator
from greenroom.schema.errors import GreenroomError, StoreError
from greenroom.schema.events import RunStatus
from greenroom.stores.protocol import LEASE_SECONDS, NewRun, RunRow, Store

logger = logging.getLogger("greenroom")
INBOX_POLL_SECONDS = 0.2


class Coordinator(ToCoordinator):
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

    async def start(self, run: NewRun, callbacks: PickledCallbacks | None = None) -> RunRow | None:
        async with self._claiming.setdefault((run.tenant, run.run_id), asyncio.Lock()):
            row = await asyncio.shield(self._writer.create(run))
            if row:
                self._activate(row, run.created, [run.created, *run.inherited], None)
                self._active[run.tenant, run.run_id][0].callbacks = callbacks
        return row

    async def drive(
        self, tenant: str, run_id: str, claim: Sequence[RunStatus], callbacks: PickledCallbacks | None = None
    ) -> Ending | None:
        name = tenant, run_id
        async with self._claiming.setdefault(name, asyncio.Lock()):
            # An ending that is already on its way to the store has not seen the caller's answers.
            while name in self._active and self._active[name][0].settling:
                await asyncio.wait([self._active[name][1]], timeout=0.01)
            if claim and name not in self._active:
                await self._claim(name, claim)
                if name in self._active:
                    self._active[name][0].callbacks = callbacks
            if name not in self._active:
                return None
            ending = self._active[name][1]
        return await asyncio.shield(ending)

    def nudge(self, tenant: str, run_id: str) -> None:
        if active := self._active.get((tenant, run_id)):
            self._spawn(active[0].read_inbox())

    def watch(self, tenant: str, run_id: str, watching: bool) -> None:
        name = tenant, run_id
        self._subscriptions.watch(name, watching)
        if active := self._active.get(name):
            active[0].tasks.subscription = self._subscriptions.number(name)
            active[0].tasks.send_updates()

    def report_endings(self) -> None:
        self._reports_endings = True

    def warm(self, placements: Sequence[Placement]) -> None:
        for placement in placements:
            self._pools.warm(placement)

    def rescale(self, loads: Mapping[str, float], spare_cores: int) -> None:
        if not self._closed:
            self._pools.rescale(loads, spare_cores)

    def note_throttling(self, endpoint: str) -> None:
        self._permits.note_throttling(endpoint)

    def dismiss(self, worker: str) -> None:
        self._pools.dismiss(worker)

    async def close(self) -> None:
        self._closed = True
        for run, _ in self._active.values():
            run.close()
        await asyncio.gather(*(ending for _, ending in self._active.values()), return_exceptions=True)
        await self._pools.settle()
        for task in self._background:
            task.cancel()
        await asyncio.gather(*self._background, return_exceptions=True)
        try:
            # If the store is out of reach, the lease runs out by itself.
            with suppress(StoreError, TimeoutError):
                await asyncio.wait_for(self._store.release(self._settings.owner), 3)
        finally:
            await self._store.close()

    async def _claim(self, name: RunName, statuses: Sequence[RunStatus]) -> None:
        found = await self._store.find(*name)
        if self._closed or not found or found.status not in statuses:
            return
        if row := await self._store.claim(found.key, self._settings.owner, statuses):
            self._abandoned[name] = row.key
            records = await self._store.records(row.key, after=max(row.cursor - 1, 0))
            created = records[0] if records[0].seq == 1 else (await self._store.records(row.key, limit=1))[0]
            last = next((each for each in reversed(records) if each.kind == "run" and each.seq > 1), None)
            self._activate(row, created, [each for each in records if each.seq > row.cursor], last)

    def _activate(self, row: RunRow, created: Record, recent: list[Record], last: Record | None) -> None:
        name, about = (row.tenant, row.run_id), created.read(Created)
        identity = RunIdentity(row.run_id, about.salt, row.tenant, row.session, about.version, pack(about.values or {}))
        ledger = Ledger(row, self._writer, partial(self._subscriptions.publish, name))
        ledger.recall(recent)
        tasks = Tasks(identity, ledger, self._store, self._pools, partial(self._settle_late, row))
        tasks.subscription = self._subscriptions.number(name)
        ledger.broken.add_done_callback(lambda _: tasks.fence())
        run = ActiveRun(tasks, self._store, self._settings.root, about, last)
        self._abandoned.pop(name, None)
        self._active[name] = run, asyncio.create_task(self._drive(name, run))
        self._subscriptions.publish(name, [created] if row.epoch == 1 else [])
        if self._closed:
            run.close()

    async def _drive(self, name: RunName, run: ActiveRun) -> Ending | None:
        try:
            if (ending := await run.drive()) and self._reports_endings:
                self._caller.tell(ToCaller.ended, run.ledger.row, ending.record.seq)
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
            await self._store.answer(row.key, {interrupt: LateOutcome(outcome.read(Done))})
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
