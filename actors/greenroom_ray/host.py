"""The Ray host. Importing this does not import Ray, whose settings must be made first."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import TYPE_CHECKING

from greenroom.core.placement import Placement
from greenroom.runner.host import OnLoad
from greenroom.runner.wire import Mailbox, Settings
from greenroom.runner.worker import Catalog
from greenroom_ray.cluster import ray_cluster

if TYPE_CHECKING:
    from greenroom_ray.supervisor import Supervisor


MAX_DEFAULT_SHARDS = 8
# An actor takes about a second of a core to start, so all of them are up within a few seconds.
ACTORS_PER_CORE = 3
MIN_DEFAULT_ACTORS = 4


@contextmanager
def ray_hosts(catalog: Catalog, address: str | None, shards: int | None) -> Iterator[list["RayHost"]]:
    """A host for each shard. Without a number, each node that has cores gets one."""
    with ray_cluster(address) as private:
        from greenroom_ray.nodes import Nodes, total_cores, working_nodes
        from greenroom_ray.supervisor import Supervisor, ship

        bundle, nodes = ship(catalog, private), Nodes()
        count = shards or max(1, min(working_nodes(), MAX_DEFAULT_SHARDS))
        max_actors = max(MIN_DEFAULT_ACTORS, ACTORS_PER_CORE * total_cores() // count)
        yield [RayHost(Supervisor(bundle, nodes, beside_caller=shard == 0), max_actors) for shard in range(count)]


class RayHost:
    """The host that runs one shard's coordinator and workers as Ray actors."""

    def __init__(self, supervisor: "Supervisor", max_actors: int) -> None:
        self._supervisor, self.max_actors = supervisor, max_actors

    def serialise(self, value: object) -> bytes:
        from ray import cloudpickle

        pickled: bytes = cloudpickle.dumps(value)
        return pickled

    async def open(self, on_worker_lost: Callable[[str], None], on_load: OnLoad) -> None:
        self._supervisor.open(on_worker_lost, on_load)

    async def start_coordinator(self, settings: Settings, mailbox: Mailbox) -> None:
        await self._supervisor.start_coordinator(settings, mailbox)

    async def start_worker(self, name: str, placement: Placement) -> None:
        await self._supervisor.start_worker(name, placement)

    async def stop_worker(self, name: str) -> None:
        self._supervisor.stop_worker(name)

    async def close(self) -> None:
        await self._supervisor.close()
