"""The caller's connections to its coordinators, which outlive any one Runner actor."""

import asyncio
import time
from collections import deque
from collections.abc import Awaitable, Callable, Iterable, Sequence
from contextlib import suppress
from ipaddress import ip_address
from typing import Any, TypeVar, TypeVarTuple
from urllib.parse import parse_qs, unquote, urlsplit
from uuid import uuid4

from greenroom.core.callbacks.handlers import PickledCallbacks, Registered
from greenroom.core.futures import error_of
from greenroom.core.journal.records import Record
from greenroom.core.placement import Placement
from greenroom.runner.client.monitor import Monitor
from greenroom.runner.coordinator.service import Coordinator
from greenroom.runner.host import Host
from greenroom.runner.reports import Crashed, Report
from greenroom.runner.wire import Delta, Disconnected, Ending, Mailbox, Settings, ToCaller
from greenroom.schema.errors import DefinitionError, Failure, HostError
from greenroom.stores.urls import is_url

Args = TypeVarTuple("Args")
R = TypeVar("R")
MAX_RESTARTS_A_MINUTE = 10
_KEEPS_DYING = "The Runner actor keeps dying. See Ray's logs, then resume the run."
MAX_SHARDS = 64
# Someone who follows a run.
Reader = Callable[[Sequence[Record | Delta]], None]
# Someone who follows a job, and is given the arguments of `row_left`.
JobFollower = Callable[[str, str, str, Ending | Failure], None]


class Link(ToCaller):
    """The caller's connection to one coordinator. When that dies, it starts another."""

    def __init__(self, host: Host, settings: Settings, monitor: Monitor) -> None:
        self._host, self._settings, self.claimant = host, settings, settings.claimant
        # Closed until there is a coordinator, so that nothing waits for a reply from it.
        self._mailbox = Mailbox()
        self._mailbox.close()
        self._restarting = asyncio.Lock()
        self._restarts: deque[float] = deque(maxlen=MAX_RESTARTS_A_MINUTE)
        # What callers are told once the restarts are used up.
        self._trouble = _KEEPS_DYING
        self._readers: dict[tuple[str, str], list[Reader]] = {}
        self._jobs: dict[str, JobFollower] = {}
        self._monitor = monitor
        self._closed = False
        self._standing_by: asyncio.Task[None] | None = None

    async def open(self, first: Sequence[Placement], later: Sequence[Placement]) -> None:
        """Start the coordinator and the `first` workers side by side, so that their faults show now."""
        await self._host.open(
            lambda name: self.tell(Coordinator.dismiss, name), lambda *load: self.tell(Coordinator.rescale, *load)
        )
        workers = [asyncio.create_task(self.start_worker(uuid4().hex[:12], placement)) for placement in first]
        try:
            await self._connect()
            await asyncio.gather(*workers)
        finally:
            for worker in workers:
                worker.cancel()
            await asyncio.gather(*workers, return_exceptions=True)
        self.tell(Coordinator.warm, later)

    async def ask(self, method: Callable[[Any, *Args], Awaitable[R]], *args: *Args) -> R:
        """Every request is safe to repeat, so one that a dying coordinator took is asked of the next."""
        while True:
            mailbox = self._mailbox
            with suppress(Disconnected):
                return await mailbox.ask(method, *args)
            await self._restart(mailbox)

    def pickled(self, callbacks: Registered) -> PickledCallbacks:
        return {each.uid: each.pack(self._host.serialise) for each in callbacks}

    def tell(self, method: Callable[[Any, *Args], object], *args: *Args) -> None:
        self._mailbox.tell(method, *args)

    def add_reader(self, tenant: str, run_id: str, reader: Reader) -> None:
        self._readers.setdefault((tenant, run_id), []).append(reader)
        self.tell(Coordinator.watch, tenant, run_id, True)

    def remove_reader(self, tenant: str, run_id: str, reader: Reader) -> None:
        self._readers[tenant, run_id].remove(reader)
        if not self._readers[tenant, run_id]:
            del self._readers[tenant, run_id]
            self.tell(Coordinator.watch, tenant, run_id, False)

    def follow_job(self, submission: str, follower: JobFollower | None) -> None:
        """Have the coordinator claim a job's rows now, and say how they end. None stops that."""
        self._jobs.pop(submission, None)
        if follower:
            self._jobs[submission] = follower
        self.claimant.submissions = list(self._jobs)
        self.tell(Coordinator.serve_jobs, self.claimant.submissions)

    def observe(self) -> None:
        """Let the coordinator know what the monitor's observers need."""
        if self._monitor.observers:
            self.tell(Coordinator.observe, any(each.makes_spans for each in self._monitor.observers))

    def stand_by(self) -> "asyncio.Task[None]":
        """Replace a dead coordinator even while no caller waits on it. The task fails when that is given up."""
        if self._standing_by is None or self._standing_by.done():
            self._standing_by = asyncio.create_task(self.ask(Coordinator.stand_by))
            self._standing_by.add_done_callback(error_of)
        return self._standing_by

    async def keep_standing_by(self) -> None:
        """For a worker, which may get no request to make it try again after a coordinator has failed to start."""
        while True:
            await asyncio.wait([self.stand_by()])
            await asyncio.sleep(1)

    async def follow(self, tenant: str, run_id: str, key: int, wanted: bool, callbacks: PickledCallbacks) -> None:
        try:
            await self.ask(Coordinator.follow, tenant, run_id, key, wanted, callbacks)
        except HostError:
            if self._closed:
                # Nothing has gone wrong with the run. Its handle is about to be cancelled, with the Runner's others.
                await asyncio.Event().wait()
            raise

    async def work(self, working: bool, definitions: dict[str, str]) -> None:
        """A successor to the coordinator starts in the state that is kept here."""
        if self.claimant.state in ("open", "working"):
            self.claimant.state = "working" if working else "open"
            self.claimant.definitions = definitions
            await self.ask(Coordinator.work, working, definitions)

    async def drain(self) -> None:
        self.claimant.state = "closing"
        with suppress(Disconnected):
            await self._mailbox.ask(Coordinator.drain)

    async def close(self) -> None:
        self._closed, self.claimant.state = True, "closing"
        if self._standing_by:
            self._standing_by.cancel()
        try:
            with suppress(Disconnected):
                await self._mailbox.ask(Coordinator.close)
        finally:
            self._mailbox.close()
            await self._host.close()

    async def _connect(self) -> None:
        mailbox = Mailbox()
        mailbox.handler = self
        await self._host.start_coordinator(self._settings, mailbox)
        self._mailbox = mailbox
        self.observe()
        for name in self._readers:
            self.tell(Coordinator.watch, *name, True)

    async def _restart(self, dead: Mailbox) -> None:
        async with self._restarting:
            if self._closed:
                raise HostError("The Runner has closed. Resume the run with another.")
            if dead is not self._mailbox:
                return
            if len(self._restarts) == MAX_RESTARTS_A_MINUTE and time.monotonic() - self._restarts[0] < 60:
                raise HostError(self._trouble)
            self._restarts.append(time.monotonic())
            self.report(Crashed("runner", self.claimant.name))
            try:
                await self._connect()
                self._trouble = _KEEPS_DYING
            except HostError as error:
                self._trouble = str(error)
                raise

    def publish(self, tenant: str, run_id: str, items: Sequence[Record | Delta]) -> None:
        for reader in self._readers.get((tenant, run_id), ()):
            reader(items)

    def report(self, report: Report) -> None:
        self._monitor.receive(report)

    def row_left(self, tenant: str, job: str, run_id: str, outcome: Ending | Failure) -> None:
        for follower in self._jobs.values():
            follower(tenant, job, run_id, outcome)

    async def start_worker(self, name: str, placement: Placement) -> None:
        await self._host.start_worker(name, placement)

    async def stop_worker(self, name: str) -> None:
        await self._host.stop_worker(name)


def shard_count(shards: int | None, host: str, location: str) -> int | None:
    """None leaves it to the size of the cluster."""
    if shards is None:
        return None if host == "ray" and _reachable_from_other_nodes(location) else 1
    if type(shards) is not int or not 1 <= shards <= MAX_SHARDS:
        raise DefinitionError(f"shards is a whole number from 1 to {MAX_SHARDS}, or None to follow the cluster.")
    if shards > 1 and not is_url(location):
        raise DefinitionError('Shards on several nodes cannot share a SQLite file. Use store="postgresql://...".')
    return shards if host == "ray" else 1


async def on_all(work: Iterable[Awaitable[None]]) -> None:
    """Side by side. One shard's error is raised only once the others have finished."""
    for outcome in await asyncio.gather(*work, return_exceptions=True):
        if outcome is not None:
            raise outcome


def _reachable_from_other_nodes(location: str) -> bool:
    if not is_url(location):
        return False
    url = urlsplit(location)
    server = unquote(url.hostname or parse_qs(url.query).get("host", [""])[0])
    try:
        return not ip_address(server).is_loopback
    except ValueError:
        return server not in ("", "localhost") and not server.startswith("/")
