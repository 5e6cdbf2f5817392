"""The Runner: durable runs of one root agent or graph."""

import asyncio
import logging
import secrets
import time
from collections.abc import AsyncIterable, Callable, Iterable, Mapping, Sequence
from contextlib import AsyncExitStack, suppress
from copy import copy
from dataclasses import replace
from importlib import import_module
from os import PathLike
from typing import Any, Generic, Literal, Self, Unpack
from uuid import uuid4

from typing_extensions import TypeVar

from greenroom.compose.runnable import Runnable
from greenroom.core.callbacks.handlers import Callback, Registered, register
from greenroom.core.codec import MESSAGE
from greenroom.core.journal.inbox import LimitsNote, SteeringNote
from greenroom.core.journal.protocol import DEFAULT_TENANT
from greenroom.core.journal.recorder import Migration
from greenroom.core.options import require_known
from greenroom.runner.client.answers import AnswerChecker
from greenroom.runner.client.job import Job, JobRuns, MapOptions
from greenroom.runner.client.link import Link, on_all, shard_count
from greenroom.runner.client.monitor import Monitor, Observer
from greenroom.runner.client.notifier import OnInterrupt
from greenroom.runner.client.operations import Operations, check_names
from greenroom.runner.client.run import Result, Run, RunStart
from greenroom.runner.client.submit import OnBusy, RunOptions, checked_limits, new_run, record_fork, require_same
from greenroom.runner.coordinator.service import Coordinator
from greenroom.runner.host import Host, LocalHost
from greenroom.runner.wire import Settings
from greenroom.runner.worker import Catalog
from greenroom.schema.errors import Conflict, DefinitionError, InvalidInput, Misfit, SessionBusy, StoreError
from greenroom.schema.messages import Message
from greenroom.schema.usage import Limits
from greenroom.stores.protocol import UNFINISHED, WORKING, NewRun, RunFilter, RunRow, Store

In = TypeVar("In", default=Any)
Out = TypeVar("Out", default=Any)
logger = logging.getLogger("greenroom")
# Beyond the root's own, this many pools start in the background. The rest start on first use.
WARM_POOLS = 6
WAKE_POLL_SECONDS = 0.5
HostName = Literal["ray", "local"]


class Runner(Operations, Generic[In, Out]):
    """The driver of durable runs of one agent or graph, on Ray or in this process.

    `deps` is a factory, called once in each actor. `version` is recorded with each run, for `migrate`.
    """

    def __init__(
        self,
        root: Runnable[In, Out],
        *,
        store: str | PathLike[str] | None = None,
        host: HostName = "ray",
        address: str | None = None,
        deps: Callable[[], Any] | None = None,
        callbacks: Sequence[Callback] | None = None,
        version: str | None = None,
        migrate: Migration | None = None,
        shards: int | None = None,
        limits: Limits | None = None,
        on_interrupt: OnInterrupt | None = None,
    ) -> None:
        if not isinstance(root, Runnable):
            fix = " Add .compile() to it." if hasattr(root, "compile") else ""
            raise DefinitionError(f"A Runner runs an agent or a compiled graph, not this {type(root).__name__}.{fix}")
        _check_host(host, address)
        if deps is not None and not callable(deps):
            raise DefinitionError("deps is a factory, which each actor calls: write deps=lambda: ...")
        if on_interrupt is not None and not callable(on_interrupt):
            raise DefinitionError("on_interrupt is a function, which is given each Interrupt.")
        super().__init__(store)
        shard_count(shards, host, self.location)
        self._shards, self._output_codec = shards, root.reply_codec
        self.root, self._host, self._address, self._version = root, host, address, version
        self._catalog = Catalog(root, deps, migrate, register(callbacks))
        self._wakes_since = 0.0
        self._limits, self.monitor = checked_limits(limits), Monitor(on_interrupt=on_interrupt)

    def elsewhere(
        self, *, store: str | PathLike[str] | None = None, host: HostName | None = None, address: str | None = None
    ) -> Self:
        """An unopened copy with another store, host or cluster. What is not given stays as it is."""
        if host is not None:
            _check_host(host, address)
        moved = copy(self)
        Operations.__init__(moved, store or self.location)
        moved._host = host or ("ray" if address else self._host)
        moved._address = address or self._address
        moved.monitor = self.monitor.copy()
        return moved

    async def _open_links(self, store: Store, cleanup: AsyncExitStack) -> list[Link]:
        hosts: list[Host]
        if on_ray := self._host == "ray":
            count, ray = shard_count(self._shards, self._host, self.location), import_module("greenroom_ray.host")
            hosts = cleanup.enter_context(ray.ray_hosts(self._catalog, self._address, count))
        else:
            hosts = [self._local_host()]
        links = [
            Link(
                host, Settings(self.location, uuid4().hex, self.root.placement, on_ray, limits=self._limits), self._wake
            )
            for host in hosts
        ]
        await cleanup.enter_async_context(self.monitor.opened(store, [self.root.name]))
        for link in links:
            link.monitor = self.monitor
        cleanup.push_async_callback(lambda: on_all(link.close() for link in links))
        shared = [each for each in self._catalog.placements() if each.role != "isolated"]
        first = [each for each in shared if each.uid == self.root.uid or each.name == self.root.name][:2]
        await on_all(link.open(first, shared[: len(first) + WARM_POOLS]) for link in links)
        self._wakes_since = time.time()
        cleanup.callback(asyncio.create_task(self._wake_when_due()).cancel)
        return links

    def _local_host(self) -> Host:
        return LocalHost(self._catalog, self._open_store)

    def observe(self, observer: Observer) -> None:
        """Show `observer` the records of each run that this Runner works on, as they commit."""
        self.monitor.observers += (observer,)
        for link in self._opened[1] if self._opened else ():
            link.observe()

    def run(self, input: In, **options: Unpack[RunOptions]) -> Run[Out]:
        """Start a run. A `run_id` that is already used gives that run, never a second one."""
        require_known("run", options, RunOptions.__annotations__, InvalidInput)
        callbacks = self._sendable(options.get("callbacks"))
        new, on_busy = new_run(self.root, self._version, input, options), options.get("on_busy", "reject")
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
        callbacks: Sequence[Callback] | None = None,
    ) -> Run[Out]:
        """Answer any of a run's interrupts and carry on. Without answers, continue a crashed or failed run."""
        registered = self._sendable(callbacks)
        checked_limits(limits)

        async def begin() -> RunStart:
            row = self._own(await self._find(tenant, run_id))
            if answers:
                await self._answer(row, answers)
            if limits:
                await self._send(row, LimitsNote(limits))
            if row.status == "failed":
                return RunStart(row, row.cursor, (*WORKING, "failed"), registered)
            due = row.wake_at and row.wake_at <= time.time()
            return RunStart(row, row.cursor, UNFINISHED if due else WORKING, registered)

        return self._handle(tenant, run_id, begin)

    def map(self, rows: Iterable[Any] | AsyncIterable[Any], *, job_id: str, **options: Unpack[MapOptions]) -> Job[Out]:
        """One run for each row. Mapping the same rows under the same `job_id` continues the job."""
        require_known("map", options, MapOptions.__annotations__, InvalidInput)
        tenant, limits = options.get("tenant", DEFAULT_TENANT), options.get("limits")
        check_names(tenant=tenant, job_id=job_id)
        checked_limits(limits)
        shared = RunOptions(tenant=tenant, limits=limits)
        runs = JobRuns(
            lambda run_id, input: new_run(self.root, self._version, input, shared | {"run_id": run_id}),
            lambda new: self._handle(tenant, new.run_id, lambda: self._start(new, "reject")),
            lambda run_id, retrying: self.resume(run_id, tenant=tenant, limits=limits if retrying else None),
        )
        return Job(job_id, tenant, rows, options, self.store, runs, self._output_codec)

    async def steer(self, session: str, message: str | Message, *, tenant: str = DEFAULT_TENANT) -> Run[Out]:
        """Add a user message to the session's unfinished run. The root agent reads it before its next model call."""
        check_names(tenant=tenant, session=session)
        if not self.root.steerable:
            raise InvalidInput(f"Only an Agent can be steered, and {self.root.name!r} is a {type(self.root).__name__}.")
        message = Message.user(message) if isinstance(message, str) else message
        if not isinstance(message, Message) or message.role != "user":
            raise InvalidInput("Steer with text or a user Message.")
        note = SteeringNote(MESSAGE.dump(self.root.redactor.message(message)))
        for row in await self.store.runs(RunFilter(tenant, ("running", "paused"), session)):
            if await self._send(self._own(row), note):
                return self.resume(row.run_id, tenant=tenant)
        raise Conflict(f"Session {session!r} has no run in progress. Send the message with runner.run.")

    def fork(self, run_id: str, *, at: int, fork_id: str | None = None, tenant: str = DEFAULT_TENANT) -> Run[Out]:
        """Start a new run that keeps another's outcomes up to the cursor `at`, and does the rest afresh."""
        check_names(tenant=tenant, run_id=run_id, fork_id=fork_id)
        if not isinstance(at, int) or at < 1:
            raise InvalidInput("at is the cursor of one of the run's events, or 1 for its start.")
        new_id = fork_id or secrets.token_hex(8)

        async def begin() -> RunStart:
            original = self._own(await self._find(tenant, run_id))
            return RunStart(await record_fork(self.store, original, at, new_id), 0, WORKING)

        return self._handle(tenant, new_id, begin)

    def attach(self, run_id: str, *, after: int = 0, tenant: str = DEFAULT_TENANT) -> Run[Out]:
        return super().attach(run_id, after=after, tenant=tenant)

    async def recover(self) -> list[Run[Out]]:
        """Continue this root's runs that nobody is driving, in all tenants, and wake its paused ones when due."""
        self._wakes_since = 0.0
        rows = await self.store.runs(RunFilter(None, WORKING, root=self.root.name, unowned=True, limit=1 << 30))
        return [self.resume(row.run_id, tenant=row.tenant) for row in reversed(rows) if row.job is None]

    def run_sync(self, input: In, **options: Unpack[RunOptions]) -> Result[Out]:
        """For a script: open the Runner, make one run, and close it."""

        async def once() -> Result[Out]:
            async with self:
                return await self.run(input, **options)

        with suppress(RuntimeError):
            asyncio.get_running_loop()
            raise InvalidInput("An event loop is running here. Use `async with runner:` and `await runner.run(...)`.")
        return asyncio.run(once())

    async def _checker_for(self, row: RunRow) -> AnswerChecker:
        if row.root != self.root.name:
            return await super()._checker_for(row)
        return AnswerChecker(self.root.redactor, self._catalog.answer_checks())

    def _sendable(self, callbacks: Sequence[Callback] | None) -> Registered:
        """Handlers that cannot reach an actor are refused before anything is recorded."""
        if registered := register(callbacks):
            self._require_open()[1][0].pickled(registered)
        return registered

    async def _start(self, new: NewRun, on_busy: OnBusy, callbacks: Registered = ()) -> RunStart:
        link = self.link(new.tenant, new.run_id)
        while not (row := await link.ask(Coordinator.start, new, link.pickled(callbacks))):
            if row := await self.store.find(new.tenant, new.run_id):
                await require_same(self.store, new, self._own(row))
                break
            for holder in await self.store.runs(RunFilter(new.tenant, session=new.session, unfinished=True)):
                if on_busy == "supersede":
                    await self.cancel(holder.run_id, tenant=new.tenant, reason="A newer turn superseded the run.")
                elif holder.status != "queued":
                    raise SessionBusy(
                        f"Session {new.session!r} is held by run {holder.run_id} ({holder.status}). "
                        'Resume or cancel it, or set on_busy (--on-busy) to "queue" or "supersede".'
                    )
        return RunStart(row, 0, WORKING, callbacks)

    def _own(self, row: RunRow) -> RunRow:
        if row.root != self.root.name:
            raise Misfit(f"Run {row.run_id} belongs to {row.root!r}, and this Runner runs {self.root.name!r}.")
        return row

    def _wake(self, tenant: str, run_id: str) -> None:
        self.resume(run_id, tenant=tenant).task.add_done_callback(_log_failure)

    async def _wake_when_due(self) -> None:
        """Act on the deadlines and expiries of runs that paused while this Runner was open."""
        while True:
            await asyncio.sleep(WAKE_POLL_SECONDS)
            where = RunFilter(None, ["paused"], root=self.root.name, updated_since=self._wakes_since)
            with suppress(StoreError):
                for row in await self.store.runs(replace(where, due_by=time.time())):
                    self._wake(row.tenant, row.run_id)


def _check_host(host: str, address: str | None) -> None:
    if host not in ("ray", "local") or (address and host == "local"):
        raise DefinitionError('host is "ray" or "local", and only "ray" takes an address.')


def _log_failure(task: "asyncio.Task[Any]") -> None:
    if not task.cancelled() and task.exception():
        logger.warning("A run could not be woken: %s", task.exception())
