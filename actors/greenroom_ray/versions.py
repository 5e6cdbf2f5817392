"""Asking a cluster what its nodes have installed."""

from greenroom_ray.cluster import ray_cluster

ANSWER_SECONDS = 60


def node_versions(address: str) -> list[tuple[str, str | None]]:
    """Each live node's address, and its version of Greenroom: empty if it has none, and None if it did not answer.

    Ray itself refuses a node, or this process, whose Python or Ray is not the head's.
    """

    # Being local, it is sent by value, and so runs on a node that lacks Greenroom.
    def installed() -> str:
        from importlib.metadata import distributions

        return next((each.version for each in distributions(name="greenroom")), "")

    with ray_cluster(address):
        import ray
        from ray.util.scheduling_strategies import NodeAffinitySchedulingStrategy

        nodes, task = [node for node in ray.nodes() if node["Alive"]], ray.remote(installed)
        places = [NodeAffinitySchedulingStrategy(node["NodeID"], soft=False) for node in nodes]
        asked = [task.options(num_cpus=0, max_retries=0, scheduling_strategy=place).remote() for place in places]
        ray.wait(asked, num_returns=len(asked), timeout=ANSWER_SECONDS)
        versions: list[tuple[str, str | None]] = []
        for node, answer in zip(nodes, asked, strict=True):
            try:
                versions.append((node["NodeManagerAddress"], ray.get(answer, timeout=0)))
            except ray.exceptions.RayError:
                versions.append((node["NodeManagerAddress"], None))
        return versions
