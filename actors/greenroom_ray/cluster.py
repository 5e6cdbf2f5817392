"""Finding or starting Ray. Nothing else in the package may import Ray before this has run."""

import logging
import os
import secrets
import socket
import sys
import threading
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any

from greenroom.core.reaper import Reaper
from greenroom.schema.errors import HostError
from greenroom_ray.internals import init_patches, resolve_address, warnings_on_stderr
from greenroom_ray.tls import require_certificate_for, tls_context

_OBJECT_STORE_BYTES = 256 << 20
_CONNECT_SECONDS = 5
_HTTP2_PREFACE = b"PRI * HTTP/2.0\r\n\r\nSM\r\n\r\n"
_HTTP2_SETTINGS = b"\x04"
_ALWAYS = {
    "RAY_USAGE_STATS_ENABLED": "0",
    "RAY_USAGE_STATS_REPORT_URL": "",
    # Greenroom ships the user's code itself. Under `uv run`, Ray would rebuild the environment for each worker.
    "RAY_ENABLE_UV_RUN_RUNTIME_ENV": "0",
    # Ray would fold what several tools print into one line.
    "RAY_DEDUP_LOGS": "0",
}
_PRIVATE = {
    "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",
    "RAY_AUTH_MODE": "token",
    # Ray keeps the first token that it reads for the life of the process.
    "RAY_AUTH_TOKEN": secrets.token_hex(32),
    # At Ray's default of 15, actors starve on a busy machine and are taken for frozen.
    "RAY_worker_niceness": "0",
}

_lock = threading.Lock()
_users = 0
_is_private = False
_started_here = ExitStack()
# Ray's processes die with the thread that starts them, so that must be one that lasts.
_lasting_thread = ThreadPoolExecutor(1, "greenroom-ray")


@contextmanager
def ray_cluster(address: str | None = None, **resources: Any) -> Iterator[bool]:
    """Use the Ray that the program has, else join `address` or RAY_ADDRESS, else start a private one.

    Runners that overlap share it, and the last to leave stops what the first started. Yields whether it is private.
    """
    global _users, _is_private
    # Importing Ray in a notebook would advertise ipywidgets.
    logging.getLogger("ray.widgets").setLevel(logging.WARNING)
    with _lock:
        if not ("ray" in sys.modules and sys.modules["ray"].is_initialized()):
            address = address or os.environ.get("RAY_ADDRESS") or "local"
            _started_here.enter_context(_private(resources) if address == "local" else _joined(address))
            _is_private = address == "local"
        _users += 1
    try:
        yield _is_private
    finally:
        with _lock:
            _users -= 1
            if not _users:
                _is_private = False
                _started_here.close()


@contextmanager
def _private(resources: dict[str, Any]) -> Iterator[None]:
    require_certificate_for("127.0.0.1")
    # After kill -9, Ray's own agents would linger for a minute.
    reaper = Reaper()
    try:
        with _settings(_ALWAYS | _PRIVATE), ExitStack() as running:
            # SPT_NOENV keeps a process that renames itself from writing over the marker.
            with _settings({reaper.marker: "1", "SPT_NOENV": "1"}):
                options = {"include_dashboard": False, "object_store_memory": _OBJECT_STORE_BYTES, **resources}
                running.enter_context(_initialised("local", options, "Ray did not start: {}"))
            yield
    finally:
        reaper.release()


@contextmanager
def _joined(address: str) -> Iterator[None]:
    if address.startswith("ray://"):
        raise HostError("Ray Client (ray://) is not supported. Run on a node of the cluster, with its HOST:PORT.")
    complaint = "Cannot join the Ray cluster ({}). Check the address and RAY_AUTH_TOKEN."
    with _settings(_ALWAYS):
        _require_listener(address)
        with _initialised(address, {}, complaint):
            yield


def _require_listener(address: str) -> None:
    """Ray would keep trying a wrong address for minutes."""
    if tls := tls_context(server=False):
        tls.set_alpn_protocols(["h2"])
    try:
        host, _, port = resolve_address(address).rpartition(":")
        plain = socket.create_connection((host := host.strip("[]"), int(port)), _CONNECT_SECONDS)
        with tls.wrap_socket(plain, server_hostname=host) if tls else plain as connection:
            # Ray's usual port is also Redis's. A gRPC server's first frame is its settings.
            connection.sendall(_HTTP2_PREFACE)
            if connection.recv(4)[3:] != _HTTP2_SETTINGS:
                raise ConnectionError("another kind of server does")
    except (OSError, ValueError, OverflowError) as error:
        raise HostError(
            f"No Ray cluster answers at {address!r} ({error}). "
            "Give the HOST:PORT that `ray start --head` printed, and use the same TLS settings as its nodes."
        ) from None


@contextmanager
def _initialised(address: str, options: dict[str, Any], complaint: str) -> Iterator[None]:
    import ray

    with warnings_on_stderr():
        try:
            with init_patches(joining=address != "local"):
                on_main_thread = threading.current_thread() is threading.main_thread()
                init = partial(ray.init, address, logging_level=logging.ERROR, **options)
                try:
                    init() if on_main_thread else _lasting_thread.submit(init).result()
                except Exception as error:
                    if str(error).startswith("Version mismatch"):
                        versions = " ".join(str(error).split())
                        raise HostError(f"{versions}. Install the same Python and Ray on every node.") from error
                    raise HostError(complaint.format(str(error).strip().partition("\n")[0])) from error
            yield
        finally:
            ray.shutdown(wait_for_processes=True)


@contextmanager
def _settings(variables: dict[str, str]) -> Iterator[None]:
    """Set environment variables for a while, leaving all others as the program sets them."""
    earlier = {name: os.environ[name] for name in variables if name in os.environ}
    os.environ.update(variables)
    try:
        yield
    finally:
        for name in variables:
            os.environ.pop(name, None)
        os.environ.update(earlier)
