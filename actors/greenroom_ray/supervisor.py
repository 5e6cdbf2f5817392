"""Starting, watching and killing a Runner's actors. The caller's process owns them, so none outlives it."""

import asyncio
from collections.abc import Callable
from contextlib import suppress
from functools import cache
from typing import Any
from uuid import uuid4

import ray
from ray.exceptions import RayError
from ray.util.scheduling_strategies import NodeAffinitySchedulingStrategy

from greenroom.core.placement import Placement
from greenroom.runner.catalog import Catalog
from greenroom.runner.host import OnLoad
from greenroom.runner.wire.mailbox import Mailbox
from greenroom.runner.wire.protocol import SATURATED, Settings
from greenroom.schema.errors import Failure, HostError
from greenroom_ray.nodes import Nodes, Seat
from greenroom_ray.runner_actor import RunnerActor
from greenroom_ray.shipping import pack_parcel
from greenroom_ray.sockets import Door
from greenroom_ray.worker_actor import AgentActor, ToolsNodeActor, ToolWorkerActor

PING_SECONDS = 1.0
# An actor that answers no ping for this many is frozen or cut off, and is replaced.
SILENT_PINGS = 20
START_TRIES = 4
RECONNECT_SECONDS = 2.0
_WORKERS = {"agent": AgentActor, "tools": ToolsNodeActor, "isolated": ToolWorkerActor}


class _Actor:
    """Every call to Ray about one actor."""

    def __init__(self, kind: type, label: str, nodes: Nodes, seat: Seat | None, **options: Any) -> None:
        name = f"greenroom:{label}:{uuid4().hex[:8]}"
        self._handle = (
            _remote(kind, ray.get_runtime_context().get_job_id()).options(name=name, num_cpus=0, **options).remote()
        )
        self._watch: asyncio.Task[None] | None = None
        self._nodes, self.seat = nodes, seat
        if seat:
            nodes.seats.add(seat)

    async def call(self, method: Callable[..., Any], *args: Any) -> Any:
        result = await getattr(self._handle, method.__name__).remote(*args)
        if isinstance(result, Failure):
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


def ship(catalog: Catalog) -> object:
    """Put the program where every actor can fetch it."""
    for placement in catalog.placements():
        _require_node_for(placement)
    return ray.put(pack_parcel(catalog))


class Supervisor:
    """The actors of one shard."""

    def __init__(self, parcel: object, nodes: Nodes, beside_caller: bool) -> None:
        self._parcel, self._nodes, self._beside_caller = parcel, nodes, beside_caller
        self._reporting: asyncio.Task[None] | None = None
        self._runner: _Actor | None = None
        self._door: asyncio.Future[Door] = asyncio.get_running_loop().create_future()
        self._workers: dict[str, _Actor] = {}
        self._ready: set[str] = set()

    def open(self, on_worker_lost: Callable[[str], None], on_load: OnLoad) -> None:
        self._on_worker_lost = on_worker_lost
        self._reporting = asyncio.create_task(self._report(on_load))

    async def start_coordinator(self, settings: Settings, mailbox: Mailbox) -> None:
        if self._door.done():
            self._door = asyncio.get_running_loop().create_future()
        for _ in range(START_TRIES):
            if self._runner:
                self._runner.kill()
            # Beside the caller, it reaches a SQLite file, and shares the one fate that it cannot avoid.
            seat = Seat(self._nodes.here if self._beside_caller else self._nodes.choose(None), None)
            strategy = NodeAffinitySchedulingStrategy(seat.node, soft=False)
            self._runner = runner = _Actor(RunnerActor, "runner", self._nodes, seat, scheduling_strategy=strategy)
            with suppress(RayError, OSError):
                await (await runner.call(RunnerActor.listen)).connect(mailbox)
                break
        else:
            raise HostError("The Runner actor does not start. See Ray's logs.")
        runner.watch(mailbox.close)
        try:
            door = await runner.call(RunnerActor.open, settings)
        except RayError:
            mailbox.close()
            return
        await asyncio.gather(*(self._connect(name, door) for name in self._ready))
        self._door.set_result(door)

    async def start_worker(self, name: str, placement: Placement) -> None:
        _require_node_for(placement)
        options = {"num_gpus": placement.num_gpus, "resources": dict(placement.resources)}
        for tries_left in reversed(range(START_TRIES)):
            label = f"{placement.role}:{placement.name}"
            seat, strategy = self._place(placement)
            actor = self._workers[name] = _Actor(
                _WORKERS[placement.role], label, self._nodes, seat, scheduling_strategy=strategy, **options
            )
            try:
                await actor.call(AgentActor.load, name, placement, self._parcel)
                break
            except BaseException as error:
                wanted = name in self._workers
                self.stop_worker(name)
                if not isinstance(error, RayError):
                    raise
                if not (tries_left and wanted):
                    raise HostError(f"The actor for {placement.name!r} does not start: {error}") from None
        actor.watch(lambda: self._lost(name))
        door = await asyncio.shield(self._door)
        self._ready.add(name)
        await self._connect(name, door, seconds=10)

    def stop_worker(self, name: str) -> None:
        self._ready.discard(name)
        if actor := self._workers.pop(name, None):
            actor.kill()

    def close(self) -> None:
        if self._reporting:
            self._reporting.cancel()
        for name in list(self._workers):
            self.stop_worker(name)
        if self._runner:
            self._runner.kill()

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
            with suppress(RayError):
                on_load(loads, self._nodes.spare_cores() if max(loads.values(), default=0) >= SATURATED else 0)

    async def _connect(self, name: str, door: Door, seconds: float = RECONNECT_SECONDS) -> None:
        """A worker that is slow to connect is not waited for. One that is dead is found by its watch."""
        if actor := self._workers.get(name):
            with suppress(RayError, TimeoutError):
                async with asyncio.timeout(seconds + 1):
                    await actor.call(AgentActor.connect, door)
                    await actor.call(AgentActor.connected, seconds)

    def _lost(self, name: str) -> None:
        self.stop_worker(name)
        self._on_worker_lost(name)


def _require_node_for(placement: Placement) -> None:
    """Ray would wait for ever for a resource that no node has."""
    needs = dict(placement.resources) | ({"GPU": placement.num_gpus} if placement.num_gpus else {})
    if needs and not any(
        node["Alive"] and all(node["Resources"].get(name, 0) >= amount for name, amount in needs.items())
        for node in ray.nodes()
    ):
        raise HostError(
            f"The tool {placement.name!r} needs {needs}, which no node has. "
            "Add a node with `ray start --num-gpus=... --resources=...`, or change the tool."
        )
