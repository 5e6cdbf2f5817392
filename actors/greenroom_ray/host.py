"""The Ray host. Importing this does not import Ray, whose settings must be made first."""

from collections.abc import Iterator
from contextlib import contextmanager

from greenroom.runner.host import Host
from greenroom.runner.worker import Catalog
from greenroom_ray.cluster import ray_cluster

MAX_DEFAULT_SHARDS = 8
# An actor takes about a second of a core to start, so all of them are up within a few seconds.
ACTORS_PER_CORE = 3
MIN_DEFAULT_ACTORS = 4


@contextmanager
def ray_hosts(catalog: Catalog, address: str | None, shards: int | None) -> Iterator[list[Host]]:
    """A host for each shard. Without a number, each node that has cores gets one."""
    with ray_cluster(address) as private:
        from greenroom_ray.nodes import Nodes, total_cores, working_nodes
        from greenroom_ray.supervisor import Supervisor, ship

        bundle, nodes = ship(catalog, private), Nodes()
        count = shards or max(1, min(working_nodes(), MAX_DEFAULT_SHARDS))
        max_actors = max(MIN_DEFAULT_ACTORS, ACTORS_PER_CORE * total_cores() // count)
        yield [Supervisor(bundle, nodes, max_actors, beside_caller=shard == 0) for shard in range(count)]
