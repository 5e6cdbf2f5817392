"""Starting, watching and killing a Runner's actors. The caller's process owns them, so none outlives it."""

import asyncio
import logging
import os
import time
from collections.abc import Callable
from contextlib import suppress
from functools import cache
from typing import Any
from uuid import uuid4

import ray
from ray import cloudpickle
from ray.exceptions import RayActorError, RayError
from ray.util.scheduling_strategies import NodeAffinitySchedulingStrategy

from greenroom.core.placement import Placement
from greenroom.runner.host import OnLoad
from greenroom.runner.wire import SATURATED, Mailbox, Settings
from greenroom.runner.worker import Catalog
from greenroom.schema.errors import Failure, HostError
from greenroom_ray.nodes import Nodes, Seat
from greenroom_ray.runner_actor import RunnerActor
from greenroom_ray.shipping import bundle_program
from greenroom_ray.sockets import ListenAddress
from greenroom_ray.worker_actor import AgentActor, ToolsNodeActor, ToolWorkerActor

PING_SECONDS = 1.0
# An actor that answers no ping for this many is frozen or cut off, and is replaced.
SILENT_PINGS = 20
START_TRIES = 4
RECONNECT_SECONDS = 3.0
NODE_WAIT_SECONDS = 600
logger = logging.getLogger("greenroom")
_WORKERS = {"agent": AgentActor, "tools": ToolsNodeActor, "timed": ToolWorkerActor, "isolated": ToolWorkerActor}


class _Actor:
    """A handle on one Ray actor, through which every call to Ray about it goes."""

    def __init__(self, kind: type, label: str, nodes: Nodes, seat: Seat | None, **options: Any) -> None:
        name = f"greenroom:{label}:{uuid4().hex[:8]}"
        self._handle = (
            _remote(kind, ray.get_runtime_context().get_job_id()).options(name=name, num_cpus=0, **options).remote()
        )
        self._watch: asyncio.Task[None] | None = None
        self._killed = False
        self._nodes, self.seat = nodes, seat
        if seat:
            nodes.seats.add(seat)

    async def call(self, method: Callable[..., Any], *args: Any) -> Any:
        if self._killed:
            raise RayActorError
        reply = asyncio.wrap_future(getattr(self._handle, method.__name__).remote(*args).future())
        try:
            while not (await asyncio.wait([reply], timeout=PING_SECONDS))[0]:
                if self._killed:
                    raise RayActorError
                await self._nodes.head.require()
        finally:
            reply.cancel()
        if isinstance(result := reply.result(), Failure):
            raise result.exception()
        return result

    def watch(self, on_lost: Callable[[], None]) -> None:
        async def watch() -> None:
            # Silence is counted in ticks, not by the clock, in case this process was the frozen one.
            ping, silent = self._handle.ping.remote().future(), 0
            while silent < SILENT_PINGS and not (ping.done() and ping.exception()):
                if self.seat and self.seat.pool and ping.done() and not ping.exception():
                    self.seat.load = ping.result()
                ping, silent = (self._handle.ping.remote().future(), 0) if ping.done() else (ping, silent + 1)
                await asyncio.sleep(PING_SECONDS)
            self._watch = None
            self.kill()
            on_lost()

        self._watch = asyncio.create_task(watch())

    def kill(self) -> None:
        """Only once: by a second time Ray may have been shut down, and a call to it would start another."""
        if self._killed:
            return
        self._killed = True
        if self._watch:
            self._watch.cancel()
        if self.seat in self._nodes.seats:
            self._nodes.seats.remove(self.seat)
            # Its node may be what died.
            self._nodes.shun(self.seat.node)
        with suppress(RayError):
            ray.kill(self._handle)


@cache
def _remote(kind: type, job: str) -> Any:
    return ray.remote(kind)


def ship(catalog: Catalog, private: bool) -> object:
    """Put the program where every actor can fetch it. A private Ray will never get another node."""
    for placement in catalog.placements():
        if private and (needs := _unmet_needs(placement)):
            raise _no_node(placement, needs, "")
    return ray.put(bundle_program(catalog, with_sources=not private))


class Supervisor:
    """The host that runs one shard's coordinator and workers as Ray actors."""

    def __init__(self, bundle: object, nodes: Nodes, max_actors: int, beside_caller: bool) -> None:
        self.max_actors = max_actors
        self._bundle, self._nodes, self._beside_caller = bundle, nodes, beside_caller
        self._reporting: asyncio.Task[None] | None = None
        self._runner: _Actor | None = None
        self._address: asyncio.Future[ListenAddress] = asyncio.get_running_loop().create_future()
        self._workers: dict[str, _Actor] = {}
        self._wanted: set[str] = set()
        self._ready: set[str] = set()
        self._closed = False
        self._mailbox = Mailbox()
        # Requests then go to a successor, which cannot start, and so each gets the reason. No run is failed for it.
        nodes.head.on_lost.append(lambda: self._mailbox.close())

    def serialise(self, value: object) -> bytes:
        pickled: bytes = cloudpickle.dumps(value)
        return pickled

    async def open(self, on_worker_lost: Callable[[str], None], on_load: OnLoad) -> None:
        self._on_worker_lost = on_worker_lost
        self._reporting = asyncio.create_task(self._report(on_load))

    async def start_coordinator(self, settings: Settings, mailbox: Mailbox) -> None:
        self._mailbox, is_first = mailbox, self._runner is None
        if self._address.done():
            self._address = asyncio.get_running_loop().create_future()
        for tries_left in reversed(range(START_TRIES)):
            await self._require_open()
            if self._runner:
                self._runner.kill()
            # Beside the caller, it reaches a SQLite file, and shares the one fate that it cannot avoid.
            seat = Seat(self._nodes.here if self._beside_caller else self._nodes.choose(None), None)
            strategy = NodeAffinitySchedulingStrategy(seat.node, soft=False)
            # A second thread answers pings while the first waits for the store.
            self._runner = runner = _Actor(
                RunnerActor, "runner", self._nodes, seat, scheduling_strategy=strategy, max_concurrency=2
            )
            try:
                await (await runner.call(RunnerActor.listen)).connect(mailbox)
                break
            except (RayError, OSError) as error:
                if not tries_left:
                    raise HostError(
                        f"The Runner actor does not start or cannot be reached ({_reason(error)}). "
                        "Check GREENROOM_PORT, any firewall, and Ray's logs."
                    ) from None
        runner.watch(mailbox.close)
        try:
            address = await runner.call(RunnerActor.open, settings)
        except RayError as error:
            mailbox.close()
            # The next request replaces a successor. No request can come before the Runner has opened.
            if is_first:
                raise HostError(f"The Runner actor died as it opened ({_reason(error)}). See Ray's logs.") from None
            return
        await asyncio.gather(*(_reconnect(self._workers[name], address) for name in self._ready))
        self._address.set_result(address)

    async def start_worker(self, name: str, placement: Placement) -> None:
        self._wanted.add(name)
        try:
            actor = await self._load_worker(name, placement)
        except BaseException:
            self._kill_worker(name)
            raise
        actor.watch(lambda: self._lost(name))
        address = await asyncio.shield(self._address)
        if name not in self._wanted:
            return
        self._ready.add(name)
        mailbox = self._mailbox
        try:
            await _connect(actor, address)
        except HostError as error:
            # If it was the Runner actor that died, its successor takes this worker on.
            if not mailbox.closed.done():
                self._kill_worker(name)
                raise HostError(
                    f"The actor for {placement.name!r} cannot reach the Runner actor at {address.host}:{address.port} "
                    f"({error}). Let every node reach that port, which GREENROOM_PORT can fix."
                ) from None

    async def _load_worker(self, name: str, placement: Placement) -> _Actor:
        options = {"num_gpus": placement.num_gpus, "resources": dict(placement.resources)}
        label, reason = f"{placement.role}:{placement.name}", "it was stopped"
        for _ in range(START_TRIES):
            await self._require_open()
            if name not in self._wanted:
                break
            seat, strategy = self._place(placement)
            actor = self._workers[name] = _Actor(
                _WORKERS[placement.role], label, self._nodes, seat, scheduling_strategy=strategy, **options
            )
            try:
                await self._wait_for_node(name, placement)
                await actor.call(AgentActor.load, name, placement, self._bundle)
                return actor
            except RayError as error:
                actor.kill()
                reason = str(error)
        raise HostError(f"The actor for {placement.name!r} does not start: {reason}")

    async def _wait_for_node(self, name: str, placement: Placement) -> None:
        """Ray would wait for ever for a resource that no node has. Meanwhile its autoscaler sees the waiting actor."""
        if not (needs := _unmet_needs(placement)):
            return
        seconds = _node_wait()
        logger.warning(
            "The tool %r needs %s, which no node has. Waiting up to %g s for one.", placement.name, needs, seconds
        )
        give_up_at = time.monotonic() + seconds
        while name in self._wanted and _unmet_needs(placement):
            if time.monotonic() >= give_up_at:
                raise _no_node(placement, needs, f" None came in {seconds:g} s (GREENROOM_NODE_WAIT).")
            await asyncio.sleep(PING_SECONDS)
            await self._require_open()

    async def stop_worker(self, name: str) -> None:
        self._kill_worker(name)

    def _kill_worker(self, name: str) -> None:
        self._wanted.discard(name)
        self._ready.discard(name)
        if actor := self._workers.pop(name, None):
            actor.kill()

    async def close(self) -> None:
        self._closed = True
        if self._reporting:
            self._reporting.cancel()
        for name in list(self._wanted):
            self._kill_worker(name)
        if self._runner:
            self._runner.kill()
        await self._nodes.head.settle()

    async def _require_open(self) -> None:
        """A call to Ray blocks if its head is lost, and starts a new Ray if ours has been shut down."""
        if not self._closed:
            await self._nodes.head.require()
        if self._closed:
            raise HostError("The Runner has closed. Resume the run with another.")

    def _place(self, placement: Placement) -> tuple[Seat | None, NodeAffinitySchedulingStrategy | str]:
        if placement.on_caller_node:
            return None, NodeAffinitySchedulingStrategy(self._nodes.here, soft=False)
        if placement.role == "isolated" or placement.num_gpus or placement.resources:
            return None, "SPREAD"
        seat = Seat(self._nodes.choose(placement), placement)
        # Given a soft affinity, Ray puts an actor that needs no resources on a random node.
        return seat, NodeAffinitySchedulingStrategy(seat.node, soft=False)

    async def _report(self, on_load: OnLoad) -> None:
        while True:
            await asyncio.sleep(PING_SECONDS)
            loads = {
                name: actor.seat.load for name, actor in self._workers.items() if actor.seat and name in self._ready
            }
            with suppress(RayError, HostError):
                await self._nodes.head.require()
                on_load(loads, self._nodes.spare_cores() if max(loads.values(), default=0) >= SATURATED else 0)

    def _lost(self, name: str) -> None:
        self._kill_worker(name)
        self._on_worker_lost(name)


async def _connect(worker: _Actor, address: ListenAddress) -> None:
    """A worker that is dead is found by its watch."""
    with suppress(RayError):
        await worker.call(AgentActor.connect, address)
        while not await worker.call(AgentActor.connected, PING_SECONDS):
            pass


async def _reconnect(worker: _Actor, address: ListenAddress) -> None:
    """A worker that is slow or unable to connect is not waited for: the coordinator asks for another."""
    with suppress(HostError, TimeoutError):
        await asyncio.wait_for(_connect(worker, address), RECONNECT_SECONDS)


def _reason(error: Exception) -> str:
    cause = getattr(error, "cause", None) or error
    return str(cause).partition("\n")[0] or type(cause).__name__


def _unmet_needs(placement: Placement) -> dict[str, float]:
    """The resources that a placement asks for, if no node has them all."""
    needs = dict(placement.resources) | ({"GPU": placement.num_gpus} if placement.num_gpus else {})
    is_met = not needs or any(
        node["Alive"] and all(node["Resources"].get(name, 0) >= amount for name, amount in needs.items())
        for node in ray.nodes()
    )
    return {} if is_met else needs


def _no_node(placement: Placement, needs: dict[str, float], waited: str) -> HostError:
    return HostError(
        f"The tool {placement.name!r} needs {needs}, which no node has.{waited} "
        "Add a node with `ray start --num-gpus=... --resources=...`, or change the tool."
    )


def _node_wait() -> int:
    seconds = os.environ.get("GREENROOM_NODE_WAIT") or str(NODE_WAIT_SECONDS)
    if not seconds.isdecimal():
        raise HostError(f"GREENROOM_NODE_WAIT is {seconds!r}. Set it to a whole number of seconds, or unset it.")
    return int(seconds)
