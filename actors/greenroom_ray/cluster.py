"""Finding or starting Ray. Nothing else in the package may import Ray before this has run."""

import logging
import os
import secrets
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any
from unittest import mock

from greenroom.schema.errors import HostError

_OBJECT_STORE_BYTES = 256 << 20
_QUIET: dict[str, Any] = {"logging_level": logging.ERROR, "configure_logging": True}
# Greenroom ships the user's code itself; under `uv run`, Ray would rebuild the environment for each worker.
_ALWAYS = {
    "RAY_USAGE_STATS_ENABLED": "0",
    "RAY_USAGE_STATS_REPORT_URL": "",
    "RAY_ENABLE_UV_RUN_RUNTIME_ENV": "0",
}

_users = 0
_started_here = False
_token = secrets.token_hex(32)


@contextmanager
def ray_cluster(address: str | None = None, **resources: Any) -> Iterator[None]:
    """Use the Ray that the program has, else join `address` or RAY_ADDRESS, else start a private one.

    Runners that overlap share it, and the last to leave stops what the first started.
    """
    global _users, _started_here
    if not ("ray" in sys.modules and sys.modules["ray"].is_initialized()):
        _connect(address or os.environ.get("RAY_ADDRESS"), resources)
        _started_here = True
    _users += 1
    try:
        yield
    finally:
        _users -= 1
        if _started_here and not _users:
            _started_here = False
            sys.modules["ray"].shutdown(wait_for_processes=True)


def _connect(address: str | None, resources: dict[str, Any]) -> None:
    private = address in (None, "", "local")
    if address and address.startswith("ray://"):
        raise HostError("Ray Client (ray://) is not supported. Run on a node of the cluster, with its HOST:PORT.")
    os.environ.update(_ALWAYS)
    if private:
        os.environ.update(RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER="0", RAY_AUTH_MODE="token", RAY_AUTH_TOKEN=_token)
    import ray
    from ray._private import ray_constants
    from ray._private.node import Node

    # Ray reads these two when it is imported, which the program may already have done.
    ray_constants.RAY_ENABLE_UV_RUN_RUNTIME_ENV = False
    if private:
        ray_constants.ENABLE_RAY_CLUSTER = False
    try:
        # The API server probes cloud metadata addresses even when the dashboard and statistics are off.
        with mock.patch.object(Node, "start_api_server"):
            if private:
                ray.init(
                    "local",
                    include_dashboard=False,
                    object_store_memory=_OBJECT_STORE_BYTES,
                    **resources,
                    **_QUIET,
                )
            else:
                ray.init(address, **_QUIET)
    except BaseException as error:
        ray.shutdown()
        if not isinstance(error, Exception):
            raise
        reason = str(error).strip().partition("\n")[0]
        if private:
            raise HostError(f"Ray did not start: {reason}") from error
        raise HostError(
            f"Cannot join the Ray cluster at {address}: {reason} Check the address and RAY_AUTH_TOKEN."
        ) from None
