"""Which node an actor goes to, and how many cores the cluster has to spare. A Runner's shards share one view."""

import time
from dataclasses import dataclass, field

import ray

from greenroom.core.placement import Placement
from greenroom_ray.head import Head
from greenroom_ray.internals import free_cores

# Ray takes about this long to notice a dead node, and would leave a new actor waiting on it.
SHUN_SECONDS = 30.0
# A core counts as spare though idle actors take this much of it.
IDLE_SHARE = 0.25


@dataclass(eq=False)
class Seat:
    """An actor on a node. A Runner actor has no `pool`, and always counts as a whole core."""

    node: str
    pool: Placement | None
    load: float = 1.0


@dataclass
class Nodes:
    """A Runner's view of the cluster's nodes, and of the actors that it has put on each."""

    here: str = field(default_factory=lambda: ray.get_runtime_context().get_node_id())
    head: Head = field(default_factory=Head)
    seats: set[Seat] = field(default_factory=set)
    _shunned_until: dict[str, float] = field(default_factory=dict)

    def choose(self, pool: Placement | None) -> str:
        """The node with the fewest of this pool. A pool that grows by load looks for a spare core first."""
        cores = _cores()
        spare = self._spare() if len(cores) > 1 and pool and not pool.replicas else {}

        def crowding(node: str) -> tuple[int, ...]:
            pools = [seat.pool for seat in self.seats if seat.node == node]
            return self._shunned(node), not cores[node], not spare.get(node), pools.count(pool), len(pools)

        return min(cores, key=crowding)

    def shun(self, node: str) -> None:
        self._shunned_until[node] = time.monotonic() + SHUN_SECONDS

    def spare_cores(self) -> int:
        return sum(cores for node, cores in self._spare().items() if not self._shunned(node))

    def _spare(self) -> dict[str, int]:
        """What other Ray work has not reserved, less a core for the caller and what our actors use."""
        free = {node: cores - (node == self.here) for node, cores in free_cores().items()}
        for seat in self.seats:
            free[seat.node] = free.get(seat.node, 0) - seat.load
        return {node: max(0, int(cores + IDLE_SHARE)) for node, cores in free.items()}

    def _shunned(self, node: str) -> bool:
        return time.monotonic() < self._shunned_until.get(node, 0)


def working_nodes() -> int:
    return sum(map(bool, _cores().values()))


def total_cores() -> int:
    return int(sum(_cores().values()))


def _cores() -> dict[str, float]:
    return {node["NodeID"]: node["Resources"].get("CPU", 0) for node in ray.nodes() if node["Alive"]}
