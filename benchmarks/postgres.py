"""A throwaway PostgreSQL server on loopback, for tests and the chaos command."""

import os
import secrets
import shutil
import signal
import socket
import subprocess
import tempfile
import time
from contextlib import ExitStack
from pathlib import Path
from typing import Any, Self

_NOBODY = 65534
_START_SECONDS = 60


def binaries() -> Path | None:
    """The folder that holds initdb and postgres. Debian keeps it off the PATH."""
    if initdb := shutil.which("initdb"):
        return Path(initdb).resolve().parent
    installed = Path("/usr/lib/postgresql").glob("*/bin/initdb")
    return max((each.parent for each in installed), key=lambda folder: float(folder.parent.name), default=None)


class Postgres:
    """`with Postgres() as server:` gives an empty database at `server.url`, and deletes it afterwards."""

    def __init__(self) -> None:
        folder = binaries()
        if folder is None:
            raise RuntimeError("PostgreSQL is not installed. On Debian: apt-get install postgresql")
        self._binaries = folder
        self._process: subprocess.Popen[bytes] | None = None

    def __enter__(self) -> Self:
        with ExitStack() as cleanup:
            self._home = Path(cleanup.enter_context(tempfile.TemporaryDirectory(prefix="greenroom-pg-")))
            cleanup.callback(self.stop)
            password = secrets.token_hex(12)
            (self._home / "password").write_text(password)
            if _is_real_root():
                for path in (self._home, self._home / "password"):
                    os.chown(path, _NOBODY, _NOBODY)
            setup = "-D data -U greenroom -A scram-sha-256 --pwfile password -E UTF8 --no-locale --no-sync"
            if self._launch("initdb", *setup.split()).wait():
                raise self._failure()
            with socket.create_server(("127.0.0.1", 0)) as probe:
                self._port = probe.getsockname()[1]
            self.url = f"postgresql://greenroom:{password}@127.0.0.1:{self._port}/postgres"
            self.start()
            self._cleanup = cleanup.pop_all()
        return self

    def __exit__(self, *exception: object) -> None:
        self._cleanup.close()

    def start(self) -> None:
        self._process = self._launch("postgres", "-D", "data", "-h", "127.0.0.1", "-p", str(self._port), "-k", "")
        ready = [str(self._binaries / "pg_isready"), "-q", "-h", "127.0.0.1", "-p", str(self._port)]
        give_up_at = time.monotonic() + _START_SECONDS
        while subprocess.run(ready, check=False).returncode:
            if self._process.poll() is not None or time.monotonic() > give_up_at:
                raise self._failure()
            time.sleep(0.02)

    def stop(self) -> None:
        """Stop with no checkpoint, as in a crash: the next start recovers from the write-ahead log."""
        if self._process:
            self._process.send_signal(signal.SIGQUIT)
            self._process.wait()
            self._process = None

    def restart(self) -> None:
        self.stop()
        self.start()

    def _launch(self, program: str, *arguments: str) -> "subprocess.Popen[bytes]":
        command = [str(self._binaries / program), *arguments]
        identity: dict[str, Any] = {}
        # PostgreSQL refuses to run as root, even as the root of a user namespace, which has no other user.
        if _is_real_root():
            identity = {"user": _NOBODY, "group": _NOBODY, "extra_groups": []}
        elif os.geteuid() == 0:
            command = ["unshare", f"--map-user={_NOBODY}", f"--map-group={_NOBODY}", *command]
        with (self._home / "log").open("ab") as log:
            return subprocess.Popen(command, cwd=self._home, stdout=log, stderr=log, **identity)

    def _failure(self) -> RuntimeError:
        return RuntimeError(f"PostgreSQL did not start:\n{(self._home / 'log').read_text()[-2000:]}")


def _is_real_root() -> bool:
    users = Path("/proc/self/uid_map")
    return os.geteuid() == 0 and not (users.exists() and users.read_text().split()[2:] == ["1"])
