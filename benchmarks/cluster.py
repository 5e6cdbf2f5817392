"""A real `ray start` cluster on one machine, for tests, chaos runs and benchmarks.

Such a cluster listens on every interface, so it is only ever started in a network namespace with loopback alone.
"""

import os
import secrets
import socket
import subprocess
import sys
import tempfile
import time
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from json import dumps
from pathlib import Path
from typing import Self

import psutil

HEAD = "127.0.0.2"
PORT = 6379
_START_SECONDS = 120


def loopback_only(command: Sequence[str | Path]) -> list[str]:
    """The same command, in a new network namespace."""
    as_root = [] if os.geteuid() == 0 else ["--map-root-user"]
    return ["unshare", "--net", *as_root, "sh", "-c", 'ip link set lo up && exec "$@"', "sh", *map(str, command)]


def can_isolate() -> bool:
    try:
        return subprocess.run(loopback_only(["true"]), capture_output=True).returncode == 0
    except FileNotFoundError:
        return False


@dataclass
class Node:
    ip: str
    process: subprocess.Popen[bytes]

    def processes(self) -> list[psutil.Process]:
        with suppress(psutil.NoSuchProcess):
            root = psutil.Process(self.process.pid)
            return [root, *root.children(recursive=True)]
        return []

    def kill(self) -> None:
        """End the node as a power cut would."""
        for process in self.processes():
            with suppress(psutil.NoSuchProcess):
                process.kill()
        self.process.wait()


class Cluster:
    """A program joins it by running with `environment`."""

    def __init__(self, workers: int = 0, health_timeout: float = 30) -> None:
        """A killed node is noticed at once. One that is frozen, or only slow, gets three `health_timeout`s."""
        self._workers, self._health_timeout = workers, health_timeout
        self.nodes: list[Node] = []

    def __enter__(self) -> Self:
        if [name for _, name in socket.if_nameindex() if psutil.net_if_stats()[name].isup] != ["lo"]:
            raise RuntimeError("Start this cluster only through loopback_only(...).")
        self._home = tempfile.TemporaryDirectory(prefix="ray", ignore_cleanup_errors=True)
        # With this file present, Ray does not ask cloud metadata addresses where it is running.
        Path(self._home.name, "ray_bootstrap_config.yaml").write_text("max_workers: 0\n")
        inherited = {name: value for name, value in os.environ.items() if not name.startswith("RAY_")}
        self.environment = inherited | {
            "HOME": self._home.name,
            "RAY_TMPDIR": self._home.name,
            "RAY_ADDRESS": f"{HEAD}:{PORT}",
            "RAY_USAGE_STATS_ENABLED": "0",
            "RAY_USAGE_STATS_REPORT_URL": "",
            "RAY_ENABLE_UV_RUN_RUNTIME_ENV": "0",
            "RAY_AUTH_MODE": "token",
            "RAY_AUTH_TOKEN": secrets.token_hex(32),
            # By default Ray runs actors at niceness 15, where any other load starves them.
            "RAY_worker_niceness": "0",
            "RAY_health_check_period_ms": "500",
            "RAY_health_check_failure_threshold": "3",
            "RAY_health_check_timeout_ms": str(int(self._health_timeout * 1000)),
            "RAY_health_check_initial_delay_ms": "0",
        }
        try:
            self._start(HEAD, "--head", f"--port={PORT}", "--include-dashboard=false")
            for _ in range(self._workers):
                self.add_node()
        except BaseException:
            self.__exit__()
            raise
        return self

    def __exit__(self, *exception: object) -> None:
        for node in reversed(self.nodes):
            node.kill()
        self._home.cleanup()

    def add_node(self, resources: Mapping[str, float] | None = None, gpus: int = 0) -> Node:
        ip = f"127.0.0.{len(self.nodes) + 2}"
        return self._start(
            ip, f"--address={HEAD}:{PORT}", f"--resources={dumps(resources or {})}", f"--num-gpus={gpus}"
        )

    def _start(self, ip: str, *options: str) -> Node:
        # Each node has its own working directory and ports, as it would on its own machine.
        folder = Path(self._home.name, ip)
        folder.mkdir()
        first_port = 10_002 + 400 * len(self.nodes)
        command = [
            *(str(Path(sys.executable).with_name("ray")), "start", "--block", f"--node-ip-address={ip}"),
            *("--num-cpus=1", f"--object-store-memory={100 << 20}", "--dashboard-agent-listen-port=0"),
            *(f"--min-worker-port={first_port}", f"--max-worker-port={first_port + 399}", *options),
        ]
        log = folder / "ray.log"
        with log.open("wb") as output:
            environment = self.environment | {"PYTHONUNBUFFERED": "1", "PYTHONPATH": ""}
            process = subprocess.Popen(command, env=environment, cwd=folder, stdout=output, stderr=output)
        self.nodes.append(node := Node(ip, process))
        give_up_at = time.monotonic() + _START_SECONDS
        while "Ray runtime started" not in log.read_text():
            if process.poll() is not None or time.monotonic() > give_up_at:
                raise RuntimeError(f"The node {ip} did not start:\n{log.read_text()}")
            time.sleep(0.05)
        return node
