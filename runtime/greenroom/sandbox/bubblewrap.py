"""Boxes on Linux, made of namespaces and an overlay by bubblewrap."""

import asyncio
import json
import os
import secrets
import shutil
import stat
import subprocess
import sys
import tempfile
import time
from base64 import b64decode, b64encode
from collections.abc import Mapping, Sequence
from contextlib import ExitStack, suppress
from functools import cache
from pathlib import Path
from typing import Any

from greenroom.sandbox.protocol import HOME, Archive, BoxLost, BoxSpec, Language, Report
from greenroom.schema.errors import DefinitionError
from greenroom.workspace.table import Entry

_INSTALL = (
    "A Sandbox needs Linux 5.11 and bubblewrap 0.11, or later, on every node (apt-get install bubblewrap), and "
    "permission to make user namespaces. Ubuntu 24.04 grants that through an AppArmor profile for bwrap."
)
_SYSTEM = ("/usr", "/bin", "/sbin", "/lib", "/lib32", "/lib64")
# Never all of /etc, which holds keys.
_SETTINGS = ("alternatives", "ld.so.cache", "localtime", "os-release", "ssl/certs", "fonts", "mime.types")
_NETWORK_SETTINGS = ("resolv.conf", "hosts")
_SUPERVISOR = "/run/greenroom/supervisor.py"
_MAX_REPLY_BYTES = 128 << 20
_SHARED_MEMORY_BYTES = 64 << 20
_UNUSED_SECONDS = 3600


class Bubblewrap:
    """The default backend."""

    def __init__(self) -> None:
        if not shutil.which("bwrap"):
            raise DefinitionError(f"bwrap was not found. {_INSTALL}")

    async def open(self, spec: BoxSpec) -> "_Box":
        with ExitStack() as held:
            try:
                command = await asyncio.to_thread(_prepare, spec, held)
                pipe = subprocess.PIPE
                process = await asyncio.create_subprocess_exec(
                    *command, stdin=pipe, stdout=pipe, stderr=pipe, limit=_MAX_REPLY_BYTES, start_new_session=True
                )
            except OSError as error:
                raise BoxLost(f"The sandbox cannot start ({error}). {_INSTALL}") from None
            box = _Box(process, held.pop_all())
        await box.ready()
        return box

    async def check(self) -> None:
        """Start an empty box and close it, or raise why that cannot be done."""
        limits = {"max_output": 1, "memory": 1 << 30, "disk": 1 << 20, "processes": 16}
        await (await self.open(BoxSpec(Archive.of({}), {}, {}, {}, False, limits))).close()


class _Box:
    """The host's end of the pipes to a supervisor."""

    def __init__(self, process: asyncio.subprocess.Process, held: ExitStack) -> None:
        assert process.stdin and process.stdout and process.stderr
        self._process, self._held = process, held
        self._requests, self._replies, self._errors = process.stdin, process.stdout, process.stderr

    async def ready(self) -> None:
        try:
            if not await self._replies.readline():
                reason = (await self._errors.read()).decode(errors="replace").strip()
                raise BoxLost(f"The sandbox cannot start ({reason}). {_INSTALL}")
        except BaseException:
            await self.close()
            raise

    async def _call(self, *request: Any) -> Any:
        self._requests.write(json.dumps(request).encode() + b"\n")
        try:
            reply = json.loads(await self._replies.readline())
        except ValueError:
            raise BoxLost("The sandbox ended unexpectedly.") from None
        if "error" in reply:
            raise OSError(reply["errno"], reply["error"])
        return reply["value"]

    async def start(self, name: str, language: Language, source: str, state: str) -> None:
        await self._call("start", name, language, source, state)

    async def wait(self, name: str, seconds: float, stop: bool) -> Report:
        return Report(**await self._call("wait", name, seconds, stop))

    async def running(self) -> Sequence[str]:
        return list(await self._call("running"))

    async def changes(self, max_bytes: int) -> dict[str, Entry] | None:
        if (rows := await self._call("changes", max_bytes)) is None:
            return None
        return {path: Entry(mode, b64decode(data), bytes.fromhex(original)) for path, mode, data, original in rows}

    async def put(self, entries: Mapping[str, Entry | None]) -> None:
        await self._call("put", {path: e and (e.mode, b64encode(e.data).decode()) for path, e in entries.items()})

    async def read(self, path: str, max_bytes: int) -> bytes:
        return b64decode(await self._call("read", path, max_bytes))

    async def write(self, path: str, data: bytes) -> None:
        await self._call("write", path, b64encode(data).decode())

    async def names(self, path: str, skipped: Sequence[str] | None) -> list[str]:
        return list(await self._call("names", path, skipped))

    async def close(self) -> None:
        self._requests.close()
        with suppress(ProcessLookupError):
            self._process.kill()
        # The pipes close when the supervisor has gone.
        await self._process.communicate()
        await asyncio.to_thread(self._held.close)


def _prepare(spec: BoxSpec, held: ExitStack) -> list[str]:
    """Make a box's folders, and return the command that starts it."""
    base, layer = _unpacked(spec.folder, held), _claim(f"layer-{secrets.token_hex(8)}", held)
    held.callback(_remove, layer)
    upper, work, scratch, settings = folders = [layer / name for name in ("upper", "work", "tmp", "etc")]
    for folder in folders:
        folder.mkdir()
    own_settings = {
        "passwd": f"user:x:{os.getuid()}:{os.getgid()}::/tmp:/bin/bash\n",
        "group": f"user:x:{os.getgid()}:\n",
        **({} if spec.network else {"hosts": "127.0.0.1 localhost sandbox\n"}),
    }
    options: list[str | Path] = [shutil.which("bwrap") or "bwrap", "--unshare-all", *["--share-net"] * spec.network]
    options += ["--unshare-user", "--disable-userns", "--cap-drop", "ALL", "--hostname", "sandbox"]
    options += ["--die-with-parent", "--new-session", "--as-pid-1", "--clearenv", "--bind", scratch, "/tmp"]
    # Under root, a writable /proc would let a command change the kernel's settings.
    options += ["--proc", "/proc", "--remount-ro", "/proc", "--dev", "/dev"]
    options += ["--size", str(_SHARED_MEMORY_BYTES), "--tmpfs", "/dev/shm", "--remount-ro", "/dev"]
    options += ["--overlay-src", base, "--overlay", upper, work, HOME, "--chdir", HOME]
    for name, text in own_settings.items():
        (settings / name).write_text(text)
    for path in [*_SYSTEM, *_python(), *(f"/etc/{name}" for name in _SETTINGS + _NETWORK_SETTINGS * spec.network)]:
        options += ["--ro-bind-try", path, path]
    read_only = {
        **{f"/etc/{name}": settings / name for name in own_settings},
        "/run/greenroom/base": base,
        "/run/greenroom/upper": upper,
        # Disk use is measured here, as Python itself may be mounted under /tmp.
        "/run/greenroom/tmp": scratch,
        _SUPERVISOR: Path(__file__).with_name("supervisor.py"),
        **{inside: _unpacked(archive, held) for inside, archive in spec.included.items()},
        **spec.mounts,
    }
    for inside, outside in read_only.items():
        options += ["--ro-bind", str(outside), inside]
    search = f"{os.path.dirname(sys.executable)}:/usr/local/bin:/usr/bin:/bin"
    usual = {"PATH": search, "HOME": "/tmp", "LANG": "C.UTF-8", "TERM": "dumb", "PYTHONDONTWRITEBYTECODE": "1"}
    for name, value in {**usual, **spec.env}.items():
        options += ["--setenv", name, value]
    program = [os.path.realpath(sys.executable), "-ISBX", "utf8", _SUPERVISOR, json.dumps(spec.limits), sys.executable]
    return [*map(str, options), "--remount-ro", "/", *program]


def _python() -> list[str]:
    """This interpreter and its packages, without whatever else their folders hold."""
    prefixes = dict.fromkeys([sys.base_prefix, os.path.realpath(sys.base_prefix), sys.prefix])
    outside = [prefix for prefix in prefixes if not Path(prefix).is_relative_to("/usr")]
    return [f"{prefix}/{part}" for prefix in outside for part in ("bin", "lib", "lib64", "pyvenv.cfg")]


def _unpacked(archive: Archive, held: ExitStack) -> Path:
    """All boxes on a node share one copy. It is checked first, as systems clear old files out of temporary folders."""
    import fcntl

    home = _claim(archive.digest, held)
    with (home / "lock").open("w") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        for copy in home.glob("*.*"):
            if copy.suffix == f".{_count_entries(copy)}":
                return copy
        draft = Path(tempfile.mkdtemp(dir=home))
        for path, mode, data in archive.files():
            if stat.S_ISDIR(mode):
                (draft / path).mkdir()
            elif stat.S_ISLNK(mode):
                os.symlink(data, draft / path)
            else:
                (draft / path).write_bytes(data)
                (draft / path).chmod(stat.S_IMODE(mode))
        return draft.rename(draft.with_suffix(f".{_count_entries(draft)}"))


def _count_entries(folder: Path) -> int:
    return sum(len(folders) + len(files) for _, folders, files in os.walk(folder))


def _claim(name: str, held: ExitStack) -> Path:
    """A folder on this node, which is not swept away while it is held."""
    import fcntl

    (folder := _node_folder() / name).mkdir(parents=True, exist_ok=True)
    os.utime(folder)
    held.callback(os.close, descriptor := os.open(folder, os.O_RDONLY))
    fcntl.flock(descriptor, fcntl.LOCK_SH)
    return folder


@cache
def _node_folder() -> Path:
    """Where this user's boxes are. Each process first removes what crashes and older folders have left there."""
    import fcntl

    (top := Path(tempfile.gettempdir(), f"greenroom-sandbox-{os.getuid()}")).mkdir(0o700, exist_ok=True)
    found = top.lstat()
    if found.st_uid != os.getuid() or not stat.S_ISDIR(found.st_mode) or found.st_mode & (stat.S_IWGRP | stat.S_IWOTH):
        raise BoxLost(f"{top} is not a private folder of this user. Remove it, or set TMPDIR.")
    top.chmod(0o700)
    for folder in top.iterdir():
        with suppress(OSError), ExitStack() as held:
            if folder.stat().st_mtime < time.time() - _UNUSED_SECONDS:
                held.callback(os.close, descriptor := os.open(folder, os.O_RDONLY))
                fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
                _remove(folder)
    return top


def _remove(folder: Path) -> None:
    # A command, and the overlay itself, can leave folders that their owner may not enter.
    for command in ["chmod", "-R", "u+rwX"], ["rm", "-rf"]:
        subprocess.run([*command, folder], capture_output=True)
