"""The Ray host. Importing this does not import Ray, whose settings must be made first."""

from collections.abc import Callable
from contextlib import ExitStack
from typing import TYPE_CHECKING

from greenroom.core.placement import Placement
from greenroom.runner.catalog import Catalog
from greenroom.runner.wire.mailbox import Mailbox
from greenroom.runner.wire.protocol import Settings
from greenroom_ray.cluster import ray_cluster

if TYPE_CHECKING:
    from greenroom_ray.supervisor import Supervisor


class RayHost:
    _supervisor: "Supervisor"

    def __init__(self, catalog: Catalog, address: str | None) -> None:
        self._catalog, self._address = catalog, address
        self._cleanup = ExitStack()

    def serialise(self, value: object) -> bytes:
        from ray import cloudpickle

        pickled: bytes = cloudpickle.dumps(value)
        return pickled

    async def open(self, on_worker_lost: Callable[[str], None]) -> None:
        # On this thread, not another: Ray's processes die with the thread that starts them.
        self._cleanup.enter_context(ray_cluster(self._address))
        from greenroom_ray.supervisor import Supervisor

        self._supervisor = Supervisor(self._catalog, on_worker_lost)
        self._cleanup.callback(self._supervisor.close)

    async def start_coordinator(self, settings: Settings, mailbox: Mailbox) -> None:
        await self._supervisor.start_coordinator(settings, mailbox)

    async def start_worker(self, name: str, placement: Placement) -> None:
        await self._supervisor.start_worker(name, placement)

    async def stop_worker(self, name: str) -> None:
        self._supervisor.stop_worker(name)

    async def close(self) -> None:
        self._cleanup.close()
