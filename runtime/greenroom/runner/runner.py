"""The Runner: durable runs of agents and graphs."""

import asyncio
import math
import os
import secrets
import socket
from collections.abc import AsyncIterator, Callable, Mapping, Sequence
from contextlib import AsyncExitStack, asynccontextmanager, suppress
from copy import copy
from dataclasses import replace
from datetime import datetime, timedelta
from functools import partial
from importlib import import_module
from itertools import product
from os import PathLike
from typing import Any, Generic, Literal, Self, Unpack
from uuid import uuid4

from typing_extensions import TypeVar

from greenroom.compose.runnable import Runnable
from greenroom.core import clock
from greenroom.core.callbacks.handlers import Callback, Registered, register
from greenroom.core.futures import cancel_and_wait, error_of
from greenroom.core.journal.inbox import DeadlineNote, LimitsNote, Note
from greenroom.core.journal.protocol import DEFAULT_TENANT
from greenroom.core.journal.recorder import Migration
from greenroom.core.options import check_names, require_known, require_whole
from greenroom.core.placement import share_pools
from greenroom.core.steps.waits import new_steering
from greenroom.jobs.definition import definition_digest
from greenroom.jobs.scoring import Scorer
from greenroom.jobs.sources import Rows
from greenroom.runner.client import submit
from greenroom.runner.client.fork import record_fork
from greenroom.runner.client.job import Job
from greenroom.runner.client.job_scoring import Scoring, ScoringRuns
from greenroom.runner.client.job_submission import MapOptions, Submission
from greenroom.runner.client.link import Link, on_all, shard_count
from greenroom.runner.client.monitor import Monitor, Observer
from greenroom.runner.client.notifier import OnInterrupt
from greenroom.runner.client.operations import Operations, check_run_options
from greenroom.runner.client.run import Result, Run, RunStart
from greenroom.runner.client.schedule import Schedule, Ticker
from greenroom.runner.client.submit import OnBusy, RunOptions, new_run
from greenroom.runner.host import Host, LocalHost, cluster_address
from greenroom.runner.sigterm import draining_on_sigterm
from greenroom.runner.wire import Settings
from greenroom.runner.worker import Catalog
from greenroom.schema.errors import Conflict, DefinitionError, GreenroomError, InvalidInput, Misfit
from greenroom.schema.messages import Message
from greenroom.schema.usage import Limits
from greenroom.stores.entities import UNFINISHED, WORKING, Claimant, NewRun, RunFilter, RunRow
from greenroom.stores.job_records import StoredJob
from greenroom.stores.protocol import Store

In = TypeVar("In", default=Any)
Out = TypeVar("Out", default=Any)
# Beyond the root's own, this many pools start in the background. The rest start on first use.
WARM_POOLS = 6
DRAIN_SECONDS = 300
MAX_RUNS = 256
HostName = Literal["ray", "local"]


class Runner(Operations, Generic[In, Out]):
    """The driver of durable runs of an agent or a graph, or of several, on Ray or in this process.

    `deps` is a factory, called once in each actor. `version` is recorded with each run, for routing and `migrate`.
    When it stops, effects in progress get `drain` seconds. As a worker, it has at most `max_runs` runs at work.
    Past `max_actors`, agents and ToolsNodes share actors. The default fits the cluster.
    """

    def __init__(
        self,
        root: Runnable[In, Out] | Sequence[Runnable[Any, Any]],
        *,
        store: str | PathLike[str] | None = None,
        host: HostName = "ray",
        address: str | None = None,
        deps: Callable[[], Any] | None = None,
        callbacks: Sequence[Callback] | None = None,
        version: str | None = None,
        migrate: Migration | None = None,
        shards: int | None = None,
        max_actors: int | None = None,
        drain: float = DRAIN_SECONDS,
        max_runs: int = MAX_RUNS,
        limits: Limits | None = None,
        on_interrupt: OnInterrupt | None = None,
        schedules: Sequence[Schedule] = (),
    ) -> None:
        self.roots = _by_name(list(root) if isinstance(root, list | tuple) else [root])
        # The one that is meant when none is named.
        self.root: Runnable[In, Out] = next(iter(self.roots.values()))
        self._configure(version, drain, max_runs)
        _check_host(host, address)
        if deps is not None and not callable(deps):
            raise DefinitionError("deps is a factory, which each actor calls: write deps=lambda: ...")
        if on_interrupt is not None and not callable(on_interrupt):
            raise DefinitionError("on_interrupt is a function, which is given each Interrupt.")
        super().__init__(store)
        shard_count(shards, host, self.location)
        if max_actors is not None:
            require_whole("max_actors", max_actors, 1)
        self._shards, self._max_actors, self._host, self._address = shards, max_actors, host, address
        self._catalog = Catalog(self.roots, deps, migrate, register(callbacks))
        self._runs_here = True
        self._limits, self.monitor = submit.checked_limits(limits), Monitor(on_interrupt=on_interrupt)
        self.schedules = self._filled_in(schedules)

    def _filled_in(self, schedules: Sequence[Schedule]) -> list[Schedule]:
        """With their roots and names. A mistake shows now, and not at the first tick."""
        if not isinstance(schedules, Sequence) or not all(isinstance(each, Schedule) for each in schedules):
            raise DefinitionError('schedules is a list: schedules=[Schedule("0 9 * * *", input)].')
        named: dict[tuple[str, str], Schedule] = {}
        for each in schedules:
            root = self.root_named(each.root)
            schedule = replace(each, root=root.name, name=(name := each.name or root.name))
            check_names(tenant=each.tenant, name=schedule.run_id(0))
            new_run(root, self._version, each.input, {})
            if named.setdefault((each.tenant, name), schedule) is not schedule:
                raise DefinitionError(f"Two schedules are named {name!r}. Give each a name= of its own.")
        return list(named.values())

    def _configure(self, version: str | None, drain: float, max_runs: int) -> None:
        if not isinstance(version, str | None):
            raise DefinitionError('version is text, such as "v2" or the hash of a commit.')
        if not isinstance(drain, int | float) or not 0 <= drain < math.inf:
            raise DefinitionError("drain is a number of seconds, 0 or more.")
        require_whole("max_runs", max_runs, 1)
        self._version, self._drain, self._max_runs = version, drain, max_runs

    def elsewhere(
        self,
        *,
        store: str | PathLike[str] | None = None,
        host: HostName | None = None,
        address: str | None = None,
        version: str | None = None,
        drain: float | None = None,
        max_runs: int | None = None,
        worker: bool | None = None,
    ) -> Self:
        """An unopened copy with other settings. What is not given stays as it is.

        With `worker=False` it starts no actors and runs nothing: it checks and queues runs for workers.
        """
        if host is not None:
            _check_host(host, address)
        moved = copy(self)
        Operations.__init__(moved, store or self.location)
        moved._host = host or ("ray" if address else self._host)
        moved._address = address or self._address
        moved.monitor = self.monitor.copy()
        moved._runs_here = self._runs_here if worker is None else worker
        moved._configure(
            version or self._version,
            self._drain if drain is None else drain,
            self._max_runs if max_runs is None else max_runs,
        )
        return moved

    async def _open_links(self, store: Store, cleanup: AsyncExitStack) -> list[Link]:
        self._drained = asyncio.Event()
        await cleanup.enter_async_context(self.monitor.opened(store, list(self.roots) if self._runs_here else []))
        if not self._runs_here:
            return await super()._open_links(store, cleanup)
        hosts: list[Host]
        if on_ray := self._host == "ray":
            count, ray = shard_count(self._shards, self._host, self.location), import_module("greenroom_ray.host")
            hosts = cleanup.enter_context(ray.ray_hosts(self._catalog, self._address, count))
        else:
            hosts = [self._local_host()]
        name, share = f"{socket.gethostname()}:{os.getpid()}:{secrets.token_hex(2)}", -(-self._max_runs // len(hosts))
        roots = {each.name: each.placement for each in self.roots.values()}
        children = self._catalog.child_placements()
        shared = share_pools(pools := self._catalog.placements(), self._max_actors or hosts[0].max_actors)
        links = []
        for host in hosts:
            claimant = Claimant(uuid4().hex, name, list(self.roots), self._version, share, shards=len(hosts))
            settings = Settings(self.location, claimant, roots, on_ray, self._drain, self._limits, children, shared)
            links.append(Link(host, settings, self.monitor))
        cleanup.enter_context(draining_on_sigterm(lambda: on_all(link.drain() for link in links)))
        cleanup.callback(self._drained.set)
        cleanup.push_async_callback(lambda: on_all(link.close() for link in links))
        pools = [each for each in pools if each.role != "isolated" and each not in shared]
        first = [each for each in pools if each.uid == self.root.uid or each.name == self.root.name][:2]
        await on_all(link.open(first, pools[: len(first) + WARM_POOLS]) for link in links)
        for link in links:
            link.stand_by()
        return links

    def _local_host(self) -> Host:
        return LocalHost(self._catalog, self._open_store)

    @property
    def address(self) -> str | None:
        """The Ray cluster that it joins, if it has been told of one."""
        return cluster_address(self._host, self._address)

    def observe(self, observer: Observer) -> None:
        """Show `observer` the records of each run that this Runner works on, as they commit."""
        self.monitor.observers += (observer,)
        for link in self._opened[1] if self._opened else ():
            link.observe()

    def root_named(self, name: str | None) -> Runnable[Any, Any]:
        """The first root, for None."""
        if name is not None and not (isinstance(name, str) and name in self.roots):
            raise InvalidInput(f"There is no root {name!r} here. Name one of: {', '.join(self.roots)}.")
        return self.root if name is None else self.roots[name]

    async def work(self, *, scorers: Sequence[Callable[..., Any]] = ()) -> None:
        """Serve every run of these roots, in all tenants, until this is cancelled or the Runner stops.

        It scores the detached jobs whose `score` is among its `scorers`.
        """
        async with self.working(scorers=scorers):
            stopped = asyncio.create_task(self._drained.wait())
            lost = [link.stand_by() for link in self._require_open()[1]]
            try:
                ended, _ = await asyncio.wait([stopped, *lost], return_when=asyncio.FIRST_COMPLETED)
            finally:
                stopped.cancel()
            for task in () if self.draining else ended:
                task.result()

    @asynccontextmanager
    async def working(self, *, scorers: Sequence[Callable[..., Any]] = ()) -> AsyncIterator[None]:
        """Be a worker for the length of a block."""
        store, links = self._require_open()
        if not isinstance(scorers, Sequence):
            raise InvalidInput("scorers is a list of functions: scorers=[correct].")
        if not self._runs_here:
            yield
            return
        await store.save_roots([submit.root_info(each, self._version) for each in self.roots.values()])
        definitions = {name: definition_digest(root, self._version) for name, root in self.roots.items()}
        chores = [asyncio.create_task(link.keep_standing_by()) for link in links]
        async with AsyncExitStack() as cleanup:
            try:
                await on_all(link.work(True, definitions) for link in links)
                for schedule in self.schedules:
                    await (ticker := Ticker(schedule, store, self._start_tick)).advance()
                    chores.append(asyncio.create_task(ticker.run()))
                for score, root in product(scorers, self.roots.values()):
                    scoring = await cleanup.enter_async_context(self._scoring(Scorer(score, root)))
                    chores.append(asyncio.create_task(scoring.work(links[0].claimant.owner, lambda: self.draining)))
                yield
            finally:
                await cancel_and_wait(chores)
                with suppress(GreenroomError):
                    await on_all(link.work(False, {}) for link in links)

    async def _start_tick(self, schedule: Schedule, run_id: str) -> None:
        """It is queued like a submitted run, so any worker may take it."""
        options = RunOptions(run_id=run_id, tenant=schedule.tenant)
        new = new_run(self.root_named(schedule.root), self._version, schedule.input, options)
        await self._record(replace(new, submitted=True), "reject")

    async def drain(self) -> None:
        """Start nothing more, let effects in progress finish, and release the runs. They can still be read."""
        await on_all(link.drain() for link in self._require_open()[1])
        self._drained.set()

    @property
    def draining(self) -> bool:
        """Whether it has begun to stop, or is not open."""
        return not self._opened or self._opened[1][0].claimant.state == "closing"

    def run(self, input: In, *, root: str | None = None, **options: Unpack[RunOptions]) -> Run[Out]:
        """Start a run. A `run_id` that is already used gives that run, never a second one."""
        check_run_options("run", options)
        callbacks = self._sendable(options.get("callbacks"))
        new = new_run(self.root_named(root), self._version, input, options)
        on_busy = options.get("on_busy", "reject")
        run = self._handle(new.tenant, new.run_id, lambda: self._start(new, on_busy, callbacks))
        run.task.add_done_callback(run.warn_if_forgotten)
        return run

    def resume(
        self,
        run_id: str,
        answers: Mapping[str, Any] | None = None,
        *,
        tenant: str = DEFAULT_TENANT,
        limits: Limits | None = None,
        deadline: datetime | timedelta | None = None,
        callbacks: Sequence[Callback] | None = None,
    ) -> Run[Out]:
        """Answer any of a run's interrupts and carry on. Without answers, continue a crashed or failed run."""
        registered = self._sendable(callbacks)
        notes: list[Note] = [LimitsNote(limits)] if (limits := submit.checked_limits(limits)) else []
        if (ends_at := submit.deadline_at(deadline, clock.now())) is not None:
            notes.append(DeadlineNote(ends_at))

        async def begin() -> RunStart:
            row = self._own(await self._find(tenant, run_id))
            owner = self._owner_for(tenant, run_id, bool(registered or row.job))
            if row.parent is not None and (limits or row.status == "failed"):
                raise InvalidInput(f"Run {run_id} is a child. Resume the top of its tree, which has the budget.")
            if answers or notes:
                await self._answer(row, answers or {}, owner, notes)
            if owner is None:
                if row.status == "failed":
                    await self._queue_again(row)
                return RunStart(row, row.cursor, ())
            if row.status == "failed":
                return RunStart(row, row.cursor, (*WORKING, "failed"), registered)
            if row.status in ("paused", "waiting") and not (row.parent or answers or limits or ends_at):
                await self.store.keep(owner, row.key)
            due = row.wake_at and row.wake_at <= clock.now()
            return RunStart(row, row.cursor, UNFINISHED if due else WORKING, registered)

        return self._handle(tenant, run_id, begin)

    def map(self, rows: Rows, *, job_id: str, root: str | None = None, **options: Unpack[MapOptions]) -> Job[Out]:
        """One run for each row, or `samples` of them. Mapping the same rows under the same `job_id` continues the job.

        `rows` is an iterable, a table, or the Path of a file, a folder or a glob.
        """
        require_known("map", options, MapOptions.__annotations__, InvalidInput)
        check_names(tenant=(tenant := options.get("tenant", DEFAULT_TENANT)), job_id=job_id, reuse=options.get("reuse"))
        (store, links), mapped = self._require_open(), self.root_named(root)
        submission = Submission(store, StoredJob(tenant, job_id), mapped, self._version, rows, options)
        return Job(submission, store, links, mapped.reply_codec, self._scoring)

    @asynccontextmanager
    async def _scoring(self, scorer: Scorer) -> AsyncIterator[Scoring]:
        """The actors were given their definitions before the scorer was known, so it runs in this process."""
        deps, drain, limits = self._catalog.deps, self._drain, self._limits
        async with Runner(scorer, store=self.location, host="local", deps=deps, drain=drain, limits=limits) as runner:
            runs = ScoringRuns(
                lambda new: runner._handle(new.tenant, new.run_id, lambda: runner._start(new, "reject")),
                lambda tenant, run_id: runner.resume(run_id, tenant=tenant),
            )
            yield Scoring(scorer, self.store, runs)

    async def steer(
        self, session: str, message: str | Message, *, id: str | None = None, tenant: str = DEFAULT_TENANT
    ) -> Run[Out]:
        """Add a user message to the session's unfinished run. The root agent reads it before its next model call.

        A run takes only one message with each `id`.
        """
        check_names(tenant=tenant, session=session, id=id)
        rows = await self.store.runs(RunFilter(tenant, ("running", "waiting", "paused"), session))
        root = self.roots[self._own(rows[0]).root] if rows else self.root
        if not root.steerable and (rows or len(self.roots) == 1):
            raise InvalidInput(f"Only an Agent can be steered, and {root.name!r} is a {type(root).__name__}.")
        signal = new_steering(message, id or secrets.token_hex(16), root.redactor)
        if not rows:
            raise Conflict(f"Session {session!r} has no run in progress. Send the message with runner.run.")
        await self.store.signal(rows[0].key, signal, owner := self._owner_for(tenant, rows[0].run_id))
        self._nudge(rows[0], owner)
        return self.resume(rows[0].run_id, tenant=tenant)

    def fork(self, run_id: str, *, at: int, fork_id: str | None = None, tenant: str = DEFAULT_TENANT) -> Run[Out]:
        """Start a new run that keeps another's outcomes up to the cursor `at`, and does the rest afresh."""
        check_names(tenant=tenant, run_id=run_id, fork_id=fork_id)
        if not isinstance(at, int) or at < 1:
            raise InvalidInput("at is the cursor of one of the run's events, or 1 for its start.")
        new_id = fork_id or secrets.token_hex(8)

        async def begin() -> RunStart:
            original, owner = self._own(await self._find(tenant, run_id)), self._owner_for(tenant, new_id)
            return RunStart(await record_fork(self.store, original, at, new_id, owner), 0, WORKING if owner else ())

        return self._handle(tenant, new_id, begin)

    def attach(self, run_id: str, *, after: int = 0, tenant: str = DEFAULT_TENANT) -> Run[Out]:
        return super().attach(run_id, after=after, tenant=tenant)

    async def recover(self) -> list[Run[Out]]:
        """Continue the runs of these roots that nobody is driving, in all tenants, and give those.

        Others that are unfinished just now are taken up later: when they are answered or due, or their owner has died.
        """
        await self.store.keep(self._require_open()[1][0].claimant.owner)
        served = {(root, each.version) for each in await self.workers() if not each.draining for root in each.roots}
        found = []
        for root in self.roots:
            where = RunFilter(None, WORKING, root=root, limit=1 << 30)
            unowned = {row.key for row in await self.store.runs(replace(where, unowned=True))}
            for row in reversed(await self.store.runs(where)):
                if row.job is None and (row.version in (None, self._version) or (root, row.version) not in served):
                    run = self._handle(row.tenant, row.run_id, partial(self._continue, row))
                    run.task.add_done_callback(error_of)
                    found += [run] if row.key in unowned else []
        return found

    async def _continue(self, row: RunRow) -> RunStart:
        return RunStart(row, row.cursor, WORKING if self._owner_for(row.tenant, row.run_id) else ())

    def run_sync(self, input: In, *, root: str | None = None, **options: Unpack[RunOptions]) -> Result[Out]:
        """For a script: open the Runner, make one run, and close it."""

        async def once() -> Result[Out]:
            async with self:
                return await self.run(input, root=root, **options)

        with suppress(RuntimeError):
            asyncio.get_running_loop()
            raise InvalidInput("An event loop is running here. Use `async with runner:` and `await runner.run(...)`.")
        return asyncio.run(once())

    def _sendable(self, callbacks: Sequence[Callback] | None) -> Registered:
        """Handlers that cannot reach an actor are refused before anything is recorded."""
        if registered := () if callbacks is None else register(callbacks):
            self._require_open()[1][0].pickled(registered)
        return registered

    def _owner_for(self, tenant: str, run_id: str, only_here: bool = False) -> str | None:
        """Who here is to claim a run by name. A worker leaves that to the claim loops, which route and share out."""
        claimant = self.link(tenant, run_id).claimant
        by_name = claimant.state == "open" or (only_here and claimant.state == "working")
        return claimant.owner if by_name and self._runs_here else None

    async def _start(self, new: NewRun, on_busy: OnBusy, callbacks: Registered = ()) -> RunStart:
        row = await self._record(new, on_busy, callbacks)
        return RunStart(row, 0, WORKING if self._owner_for(new.tenant, new.run_id, bool(callbacks)) else (), callbacks)

    async def _queue_again(self, failed: RunRow) -> None:
        queued = await self.store.claim(failed.key, None, ["failed"])
        if not queued and (await self._find(failed.tenant, failed.run_id)).epoch == failed.epoch:
            raise Conflict(f"Session {failed.session} has moved on since run {failed.run_id} failed. Start a new run.")
        self._nudge(failed, None)

    def _own(self, row: RunRow) -> RunRow:
        if row.top_root not in self.roots:
            names = ", ".join(map(repr, self.roots))
            raise Misfit(f"Run {row.run_id} belongs to {row.root!r}, and this Runner runs {names}.")
        return row


def _by_name(roots: Sequence[Any]) -> dict[str, Runnable[Any, Any]]:
    for root in roots:
        if not isinstance(root, Runnable):
            fix = " Add .compile() to it." if hasattr(root, "compile") else ""
            raise DefinitionError(f"A Runner runs an agent or a compiled graph, not this {type(root).__name__}.{fix}")
    named = {root.name: root for root in roots}
    if not named or len(named) < len(roots):
        raise DefinitionError("A Runner needs at least one root, and each root needs a name of its own.")
    return named


def _check_host(host: str, address: str | None) -> None:
    if host not in ("ray", "local") or (address and host == "local"):
        raise DefinitionError('host is "ray" or "local", and only "ray" takes an address.')
