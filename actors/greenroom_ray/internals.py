"""Every use of what Ray does not make public. Check these first when Ray's version changes.

Each function imports Ray itself, so that this module can load before Ray's environment is set.
"""

import asyncio
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any
from unittest import mock


def resolve_address(address: str) -> str:
    """The HOST:PORT that `ray.init(address)` would connect to."""
    from ray._private.services import canonicalize_bootstrap_address_or_die

    resolved: str = canonicalize_bootstrap_address_or_die(address)
    return resolved


@contextmanager
def warnings_on_stderr() -> Iterator[None]:
    """Ray prints its own warnings, such as that of many workers, among the program's results."""
    from ray._private import worker

    original = worker.print_to_stdstream

    def print_lines(data: dict[str, Any], ignore_prefix: bool) -> None:
        original(data | {"is_err": True} if data.get("pid") in ("raylet", "autoscaler") else data, ignore_prefix)

    with mock.patch.object(worker, "print_to_stdstream", print_lines):
        yield


@contextmanager
def init_patches(*, joining: bool) -> Iterator[None]:
    """What `ray.init` has no options for."""
    from ray._private import ray_constants, utils
    from ray._private.node import Node

    # Ray reads these two when it is imported, which the program may already have done.
    constants: dict[str, Any] = {"RAY_ENABLE_UV_RUN_RUNTIME_ENV": False, "ENABLE_RAY_CLUSTER": joining}
    with (
        mock.patch.multiple(ray_constants, **constants),
        # The API server probes cloud metadata addresses even when the dashboard and statistics are off.
        mock.patch.object(Node, "start_api_server"),
        # SIGTERM belongs to the program, which drains on it. Ray would take it, both in Python and in C++.
        mock.patch.object(utils, "set_sigterm_handler"),
        mock.patch.object(ray_constants, "RAY_DISABLE_FAILURE_SIGNAL_HANDLER", True),
    ):
        yield


def probe_head(seconds: float) -> asyncio.Future[object]:
    """A future that fails unless the head answers in time."""
    import ray

    probe: asyncio.Future[object] = ray.get_runtime_context().worker.gcs_client.async_check_alive([], seconds)
    return probe


def free_cores() -> dict[str, float]:
    """The cores that no Ray work has reserved, by node id."""
    from ray._private.state import available_resources_per_node

    return {node: resources.get("CPU", 0) for node, resources in available_resources_per_node().items()}


def session_folder() -> Path:
    """Where Ray keeps this session's files on this node."""
    import ray

    return Path(ray.get_runtime_context().worker.node.get_session_dir_path())
