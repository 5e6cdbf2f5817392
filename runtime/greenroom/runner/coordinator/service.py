"""The coordinator: the runs that one Runner owns, each from its claim to its ending."""

import asyncio
import logging
import time
from collections.abc import Awaitable, Callable, Coroutine, Mapping, Sequence
from contextlib import AsyncExitStack, suppress
from dataclasses import replace
from functools import partial
from typing import Any, Self

from greenroom.core import clock
from greenroom.core.callbacks.handlers import PickledCallbacks
from greenroom.core.codec import pack
from greenroom.core.futures import Background, cancel_and_wait, error_of
from greenroom.core.journal.inbox import LateOutcome
from greenroom.core.journal.protocol import RunIdentity
from greenroom.core.journal.records import Created, Done, Ended, Record
from greenroom.core.placement import Placement
from greenroom.core.steps.step import unknown_outcome_key
from greenroom.limits.leases import Leases
from greenroom.limits.limiter import Limiter
from greenroom.runner.coordinator.active_run import ActiveRun
from greenroom.runner.coordinator.claims import ClaimLoop
from greenroom.runner.coordinator.jobs import JobRows
from greenroom.runner.coordinator.ledger import Ledger, RunName, Subscriptions, Superseded, Writer
from greenroom.runner.coordinator.pools import Pools
from greenroom.runner.coordinator.remote import Broadcast, Followers
from greenroom.runner.coordinator.reporter import Reporter
from greenroom.runner.coordinator.tasks import Tasks, WorkerConnection
from greenroom.runner.reports import TakenOver
from greenroom.runner.wire import Delta, Ending, Mailbox, Settings, ToCaller
from greenroom.schema.errors import GreenroomError, StoreError
from greenroom.schema.events import RunStatus
from greenroom.stores.entities import LEASE_SECONDS, WORKING, NewRun, RunRow
from greenroom.stores.protocol import Store

logger = logging.getLogger("greenroom")
INBOX_POLL_SECONDS = 0.2
# How long a run that is held here but not at work is left to the caller who may be about to ask for it.
UNATTENDED_SECONDS = 1.0
# How long the claim loops leave a run alone that could not be read or written.
RETRY_SECONDS = 30.0


class Coordinator:
    """The owner of a Runner's runs. It claims them, writes their records and hands out their steps."""

    def __init__(self, settings: Settings, store: Store, caller: Mailbox) -> None:
        self._settings, self._store, self._caller = settings, store, caller
        self._claimant, self._owner = replace(settings.claimant), settings.claimant.owner
        self._writer, self._pools = Writer(store, self._owner), Pools(caller, settings)
        self._active: dict[RunName, tuple[ActiveRun, asyncio.Task[Ending | None]]] = {}
        self._subscriptions = Subscriptions(caller)
        self._rows = JobRows(self._claimant, store, caller)
        self._claims = ClaimLoop(self._claimant, store, self._rows, self._is_here, self._load)
        self._followers = Followers(store, lambda name: caller.tell(ToCaller.publish, *name, ()))
        self._broadcast = Broadcast(store)
        # The callbacks of runs that have yet to be claimed.
        self._callbacks: dict[RunName, PickledCallbacks] = {}
        # Runs to release, each with whether something went wrong with it.
        self._leaving: dict[RunName, tuple[int, bool]] = {}
        self._idle_since: dict[int, float] = {}
        self._registering = asyncio.Lock()
        self._background = Background()
        self._permits = Limiter(Leases(store))
        self._reporter = Reporter(caller)
        self._listening = False

    @classmethod
    async def open(cls, settings: Settings, caller: Mailbox, store: Store) -> Self:
        """The coordinator takes over `store`, and closes it."""
        try:
            await store.renew(settings.claimant.owner)
            if settings.roots:
                await store.register(settings.claimant)
        except BaseException:
            await store.close()
            raise
        caller.handler = self = cls(settings, store, caller)
        for loop in self._writer, self._claims, self._followers, self._broadcast:
            self._spawn(loop.run())
        self._spawn(self._every(LEASE_SECONDS / 6, partial(store.renew, self._owner)))
        self._spawn(self._every(INBOX_POLL_SECONDS, self._upkeep))
        if settings.claimant.state == "working":
            self._listen()
        return self

    @property
    def _closed(self) -> bool:
        return self._claimant.state in ("closing", "draining")

    def admit_worker(self, mailbox: Mailbox) -> None:
        mailbox.handler = WorkerConnection(mailbox, self._pools, self._store, self._permits)

    async def start(self, run: NewRun, callbacks: PickledCallbacks) -> RunRow | None:
        """Record a run, and begin it unless it has to wait. None if its id is taken or its session is busy."""
        name, shares = (run.tenant, run.run_id), self._claims.shares
        async with self._claims.lock(name):
            # Callbacks exist only here, so a run that has some is not left to another worker.
            is_full = self._claimant.state == "working" and not (callbacks or shares.admits(run))
            run.submitted |= is_full or self._closed or run.root not in self._settings.roots
            if not run.submitted:
                shares.add(run)
            try:
                row = await asyncio.shield(self._writer.create(run))
                if row and row.owner:
                    self._activate(row, run.created, [run.created, *run.inherited], callbacks)
                elif row:
                    self._expect(name, callbacks)
            finally:
                if name not in self._active:
                    shares.remove(name)
        return row

    async def drive(
        self, tenant: str, run_id: str, claim: Sequence[RunStatus], callbacks: PickledCallbacks
    ) -> Ending | None:
        """Claim a run whose status is in `claim`, and wait for its ending. None if it is not ours."""
        name = tenant, run_id
        async with self._claims.lock(name):
            # An ending that is already on its way to the store has not seen the caller's answers.
            while name in self._active and self._active[name][0].settling:
                await asyncio.wait([self._active[name][1]], timeout=0.01)
            if claim and name not in self._active:
                await self._claim(name, claim, callbacks)
            if name not in self._active:
                return None
            ending = self._active[name][1]
        return await asyncio.shield(ending)

    async def follow(self, tenant: str, run_id: str, key: int, wanted: bool, callbacks: PickledCallbacks) -> None:
        """Wait until a run is at work here, or has paused or ended elsewhere. If `wanted`, claim it when it is free."""
        if (name := (tenant, run_id)) in self._active:
            return
        self._listen()
        if wanted:
            self._claims.wanted[key] += 1
            self._expect(name, callbacks)
        try:
            await self._followers.wait(name, key)
        finally:
            if wanted:
                self._callbacks.pop(name, None)
                self._claims.unwant(key)

    def serve_jobs(self, submissions: Sequence[str]) -> None:
        """The caller follows these jobs, which may have new rows."""
        self._claimant.submissions = submissions
        self._claims.wake()

    async def work(self, working: bool, definitions: dict[str, str]) -> None:
        """Begin or cease to claim every run of the roots."""
        if not self._closed:
            self._claimant.definitions = definitions
            self._claimant.state = "working" if working else "open"
            self._listen()
            await self._register()

    async def stand_by(self) -> None:
        """Never returns, so that the caller notices this coordinator's death though it waits for no run."""
        await asyncio.shield(self._caller.closed)

    def nudge(self, tenant: str, run_id: str, claim: bool = True) -> None:
        """There is something new in this run's inbox. Without `claim`, the caller will ask for the run itself."""
        if active := self._active.get((tenant, run_id)):
            self._spawn(active[0].read_inbox())
        elif claim:
            self._claims.wake()

    def deliver(self, tenant: str, run_id: str) -> None:
        """There is a new message for this run. Unlike a nudge, this reads nothing else."""
        if active := self._active.get((tenant, run_id)):
            active[0].tasks.waits.alert()
            self._spawn(active[0].tasks.waits.end_due())
        else:
            self._claims.wake()

    def watch(self, tenant: str, run_id: str, watching: bool) -> None:
        name = tenant, run_id
        self._subscriptions.watch(name, watching)
        if active := self._active.get(name):
            self._subscribe(active[0].tasks)

    def observe(self, traced: bool) -> None:
        """From now on, report how far each run has got. If `traced`, the caller makes spans of that."""
        self._reporter.observed, self._reporter.traced = True, traced

    def warm(self, placements: Sequence[Placement]) -> None:
        self._pools.warm(placements)

    def rescale(self, loads: Mapping[str, float], spare_cores: int) -> None:
        """The share of a core that each worker wanted in the last second, and the room for more workers."""
        if not self._closed:
            self._pools.rescale(loads, spare_cores)

    def dismiss(self, worker: str) -> None:
        """This worker has died or fallen silent, though its connection may not show it."""
        self._pools.dismiss(worker)

    async def drain(self) -> None:
        """Start nothing more, let effects in progress finish, and release each run as soon as its own have."""
        if not self._closed:
            self._claimant.state = "draining" if self._claimant.state == "working" else "closing"
            self._spawn(self._register())
            for run, _ in self._active.values():
                run.close(self._settings.drain)
        while self._active:
            await asyncio.wait([ending for _, ending in self._active.values()])
        await self._pools.settle()
        await self._permits.close()
        await self._rows.close()
        # If the store is out of reach, the lease runs out by itself.
        with suppress(StoreError, TimeoutError):
            async with asyncio.timeout(3):
                await self._broadcast.flush()
                await self._store.release(self._owner)

    async def close(self) -> None:
        """Stop all work so that it can be resumed."""
        try:
            await self.drain()
        finally:
            await cancel_and_wait(self._background)
            await self._store.close()

    async def _register(self) -> None:
        async with self._registering:
            await self._store.register(self._claimant)
        self._claims.wake()

    def _listen(self) -> None:
        """Only workers and followers spend a connection on this."""

        async def listen() -> None:
            while True:
                # Meanwhile everything is still found by asking.
                with suppress(StoreError):
                    await self._store.listen(lambda keys: self._followers.hear(keys) if keys else self._claims.wake())
                await asyncio.sleep(1)

        if not self._listening:
            self._listening = True
            self._spawn(listen())

    def _expect(self, name: RunName, callbacks: PickledCallbacks) -> None:
        if callbacks:
            self._callbacks[name] = callbacks
        self._claims.wake()

    def _is_here(self, name: RunName) -> bool:
        return name in self._active or name in self._leaving

    async def _claim(self, name: RunName, statuses: Sequence[RunStatus], callbacks: PickledCallbacks) -> None:
        found = await self._store.find(*name)
        if self._closed or not found or found.status not in statuses:
            return
        if found.parent is not None:
            # A child is worked on by the owner of its tree.
            if (top := (await self._store.lineage(found.key))[0]).status in WORKING:
                self._spawn(self.drive(top.tenant, top.run_id, WORKING, {}))
            return
        # A queued run is the claim loop's to take in its turn, unless it has been sent something, such as a cancel.
        if found.status == "queued" and not found.inbox_count:
            return
        if row := await self._store.claim(found.key, self._owner, statuses, self._claimant.version):
            await self._load(row, callbacks=callbacks)

    async def _load(
        self, row: RunRow, latest: Sequence[Record] = (), callbacks: PickledCallbacks | None = None
    ) -> None:
        """Begin work on a run that has just been claimed. Its `latest` records may have been read already."""
        self._leaving[name := (row.tenant, row.run_id)] = row.key, True
        latest = latest or await self._store.records(row.key, after=max(row.cursor - 1, 0))
        created = latest[0] if latest[0].seq == 1 else (await self._store.records(row.key, limit=1))[0]
        expected = self._callbacks.pop(name, {})
        self._activate(row, created, latest, callbacks or expected)

    def _begin_child(
        self, parent: Tasks, row: RunRow, created: Record, latest: Sequence[Record]
    ) -> tuple[ActiveRun, "asyncio.Task[Ending | None]"]:
        parent_run, _ = self._active[row.tenant, parent.run.run_id]
        self._activate(row, created, latest or [created], parent_run.callbacks, parent)
        return self._active[row.tenant, row.run_id]

    def _activate(
        self,
        row: RunRow,
        created: Record,
        latest: Sequence[Record],
        callbacks: PickledCallbacks,
        parent: Tasks | None = None,
    ) -> None:
        """`latest` has the run's records from its last ending on."""
        name, about = (row.tenant, row.run_id), created.read(Created)
        last = next((each for each in reversed(latest) if each.kind == "run" and each.seq > 1), None)
        version = row.version if about.version is None else about.version
        if about.time_limit is not None:
            about.deadline = row.created_at + about.time_limit
        values = pack(about.values or {})
        identity = RunIdentity(row.run_id, about.salt, row.tenant, row.session, version, values, row.root)
        identity.trace, about.limits = self._reporter.trace(row, about), about.limits or self._settings.limits
        identity.sample, identity.reuse = about.sample, about.reuse
        ledger = Ledger(row, self._writer, partial(self._publish, row))
        ledger.recall(latest)
        tasks = Tasks(identity, ledger, self._store, self._pools, partial(self._settle_late, row))
        if parent and about.origin:
            identity.root, identity.session = parent.run.root, parent.run.session
            identity.parent, identity.place = parent.run.run_id, about.origin.place
            ledger.above, ledger.in_tree = (*parent.ledger.above, parent.ledger), identity.in_tree
            tasks.top = parent.top or parent
        else:
            self._claims.shares.add(row)
        self._subscribe(tasks)
        tasks.deliver = self.deliver
        run = ActiveRun(tasks, self._store, self._settings, about, last, callbacks, self._begin_child)
        self._leaving.pop(name, None)
        self._active[name] = run, (driving := asyncio.create_task(self._drive(name, run)))
        if self._listening:
            self._followers.settle(row.key)
        self._reporter.follow(ledger, driving)
        # A fork begins with a copy of a start that is older than itself.
        if last and last.phase == "started" and last.at >= created.at:
            self._caller.tell(ToCaller.report, TakenOver(row, ledger.seq))
        self._subscriptions.publish(name, [created] if row.epoch == 1 else [])
        if self._closed:
            run.close(self._settings.drain)

    def _subscribe(self, tasks: Tasks) -> None:
        """The number changes whenever a reader joins, here or in another process."""
        row = tasks.ledger.row
        tasks.subscription = self._subscriptions.number((row.tenant, row.run_id)) + (row.readers << 32)
        tasks.send_updates()

    def _publish(self, row: RunRow, items: Sequence[Record | Delta]) -> None:
        self._subscriptions.publish((row.tenant, row.run_id), items)
        if row.readers:
            self._broadcast.publish(row.key, items)

    async def _drive(self, name: RunName, run: ActiveRun) -> Ending | None:
        row = run.ledger.row
        try:
            ending = await (self._rows.drive(run) if row.job else run.drive())
            if ending is None and row.parent is None:
                self._leaving[name] = row.key, False
            run.tasks.paused = ending is not None and ending.record.read(Ended).status in ("paused", "waiting")
            return ending
        except Exception as error:
            run.ledger.fail(error)
            # It is logged below, since nobody need be waiting for the run.
            self._active[name][1].add_done_callback(error_of)
            if run.children:
                run.children.abandon()
                await run.children.idle()
            if not isinstance(error, Superseded):
                if row.parent is None:
                    self._leaving[name] = row.key, True
                    logger.warning("Run %s was set aside: %s", row.run_id, error)
                raise
            for record in run.ledger.refused:
                if record.phase == "done" and record.kind in ("tool", "node", "step"):
                    self._settle_late(row, run.tasks.run, record)
            return None
        finally:
            del self._active[name]
            run.tasks.leave()
            self._claims.left(row)
            # A worker's run that was not begun here may well be awaited in another process.
            if row.readers or (row.epoch > 1 and self._claimant.state == "working"):
                self._broadcast.left(row)

    def _settle_late(self, row: RunRow, run: RunIdentity, outcome: Record) -> None:
        """An outcome that came too late for the journal still answers the question of what happened."""

        async def settle() -> None:
            interrupt = run.interrupt_id(outcome.address, unknown_outcome_key(outcome.attempt))
            # An answer cannot carry the blobs that a model's request refers to.
            done = replace(outcome.read(Done), requests=None)
            await self._store.answer(row.key, {interrupt: LateOutcome(done)})
            await self.drive(row.tenant, row.run_id, WORKING if self._claimant.state == "open" else (), {})

        self._spawn(settle())

    async def _upkeep(self) -> None:
        self._pools.retire_idle(keep=self._settings.roots.values())
        await self._release_leavers()
        runs = [(run, run.ledger.row) for run, _ in self._active.values() if not run.settling]
        owned = await self._store.owned(self._owner) if runs or self._settings.roots else {}
        idle, now = owned.keys() - {run.ledger.row.key for run, _ in self._active.values()}, time.monotonic()
        self._idle_since = {key: self._idle_since.get(key, now) for key in idle}
        self._claims.unattended = {key for key, since in self._idle_since.items() if now - since > UNATTENDED_SECONDS}
        for run, row in runs:
            if run.settling:
                continue
            # What is sent to a child is found through the top of its tree.
            epoch, inbox_count, readers = owned.get(row.key, (None if row.parent is None else row.epoch, 0, 0))
            if epoch != row.epoch:
                run.ledger.fail(Superseded())
                continue
            if readers > row.readers:
                row.readers = readers
                self._subscribe(run.tasks)
            if inbox_count > run.inbox_count:
                await run.read_inbox()
            await run.keep_time()

    async def _release_leavers(self) -> None:
        for faulty, retry_at in (False, None), (True, clock.now() + RETRY_SECONDS):
            async with AsyncExitStack() as locks:
                names = [name for name, (_, is_faulty) in self._leaving.items() if is_faulty == faulty]
                names = [name for name in names if not self._claims.lock(name).locked()]
                for name in names:
                    await locks.enter_async_context(self._claims.lock(name))
                # A caller may have claimed some again meanwhile.
                if leavers := {name: self._leaving[name][0] for name in names if name in self._leaving}:
                    await self._store.release(self._owner, list(leavers.values()), retry_at)
                    for name in leavers:
                        del self._leaving[name]
                        self._claims.shares.remove(name)

    async def _every(self, seconds: float, chore: Callable[[], Awaitable[None]]) -> None:
        while True:
            await asyncio.sleep(seconds)
            try:
                await chore()
            except StoreError as error:
                logger.warning("%s", error)

    def _spawn(self, work: Coroutine[Any, Any, object]) -> None:
        async def run() -> None:
            # These tasks only hasten or add to what the store holds, so one that is refused loses nothing.
            with suppress(GreenroomError):
                await work

        self._background.start(run()).add_done_callback(lambda _: work.close())
