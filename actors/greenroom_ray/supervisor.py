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
from greenroom.runner.wire.mailbox import Mailbox
from greenroom.runner.wire.protocol import Settings
from greenroom.schema.errors import Failure, HostError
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

    def __init__(self, kind: type, label: str, **options: Any) -> None:
        name = f"greenroom:{label}:{uuid4().hex[:8]}"
        self._handle = (
            _remote(kind, ray.get_runtime_context().get_job_id()).options(name=name, num_cpus=0, **options).remote()
        )
        self._watch: asyncio.Task[None] | None = None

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
                ping, silent = (self._handle.ping.remote().future(), 0) if ping.done() else (ping, silent + 1)
                await asyncio.sleep(PING_SECONDS)
            self._watch = None
            self.kill()
            on_lost()

        self._watch = asyncio.create_task(watch())

    def kill(self) -> None:
        if self._watch:
            self._watch.cancel()
        with suppress(RayError):
            ray.kill(self._handle)


@cache
def _remote(kind: type, job: str) -> Any:
    return ray.remote(kind)


class Supervisor:
    def __init__(self, catalog: Catalog, on_worker_lost: Callable[[str], None]) -> None:
        for placement in catalog.placements():
            _require_node_for(placement)
        self._parcel = ray.put(pack_parcel(catalog))
        self._on_worker_lost = on_worker_lost
        self._here = NodeAffinitySchedulingStrategy(ray.get_runtime_context().get_node_id(), soft=False)
        self._runner: _Actor | None = None
        self._door: asyncio.Future[Door] = asyncio.get_running_loop().create_future()
        self._workers: dict[str, _Actor] = {}
        self._ready: set[str] = set()

    async def start_coordinator(self, settings: Settings, mailbox: Mailbox) -> None:
        if self._door.done():
            self._door = asyncio.get_running_loop().create_future()
        for _ in range(START_TRIES):
            if self._runner:
                self._runner.kill()
            # Beside the caller, it reaches a SQLite file, and shares the one fate that it cannot avoid.
            self._runner = runner = _Actor(RunnerActor, "runner", scheduling_strategy=self._here)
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
        strategy = self._here if placement.on_caller_node else "SPREAD"
        for tries_left in reversed(range(START_TRIES)):
            label = f"{placement.role}:{placement.name}"
            actor = self._workers[name] = _Actor(
                _WORKERS[placement.role], label, scheduling_strategy=strategy, **options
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
        for name in list(self._workers):
            self.stop_worker(name)
        if self._runner:
            self._runner.kill()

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
