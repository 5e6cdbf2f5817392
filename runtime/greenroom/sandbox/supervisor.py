"""The first process inside a sandbox. It runs commands, keeps their limits, and reads and writes their files.

It works from the inside, so no link can lead it to the host's files. It runs as a script, with only the standard
library, and answers each line of JSON on its input with one on its output.
"""

import ctypes
import json
import os
import resource
import select
import shutil
import signal
import stat
import subprocess
import sys
import time
from base64 import b64decode, b64encode
from collections.abc import Callable, Iterator
from contextlib import suppress
from hashlib import blake2b
from typing import Any

HOME, BASE, UPPER = "/workspace", "/run/greenroom/base", "/run/greenroom/upper"
WATCH_SECONDS, DISK_SECONDS = 0.05, 0.5
# A file can change twice within one tick of the clock, and so keep its timestamps.
TICK_NS = 20_000_000
PR_SET_DUMPABLE = 4
# The state of a shell is a script that brings it back.
SHELL = (
    'eval "$(</dev/fd/{state})"; _save() {{ {{ export -n PWD OLDPWD SHLVL; export -p; printf "cd %q\\n" "$PWD"; }} '
    '>|/dev/fd/{state}; }} 2>/dev/null; trap _save EXIT; eval "$(</dev/fd/{source})"; _code=$?; _save; exit $_code'
)
PYTHON = 'eval "$(</dev/fd/{state})"; exec "$1" -u -X utf8 - </dev/fd/{source}'


class Command:
    """A running command, with the start and the end of what it has printed."""

    def __init__(self, language: str, source: str, state: str, max_output: int) -> None:
        self._state, script = memory_file(state), memory_file(source)
        wrapper = (SHELL if language == "shell" else PYTHON).format(state=self._state, source=script)
        self.pipe, writer = os.pipe()
        self.process = subprocess.Popen(
            ["bash", "-c", wrapper, "bash", sys.argv[2]],
            stdin=subprocess.DEVNULL,
            stdout=writer,
            stderr=writer,
            pass_fds=(self._state, script),
            start_new_session=True,
        )
        self.exited = os.pidfd_open(self.process.pid)
        os.close(writer)
        os.close(script)
        os.set_blocking(self.pipe, False)
        self.limit, self.drained = "", False
        self._room, self._kept, self._dropped = max_output, bytearray(), 0

    def read(self) -> None:
        with suppress(BlockingIOError):
            data = os.read(self.pipe, 1 << 20)
            self.drained = not data
            self._kept += data
        if (excess := len(self._kept) - self._room) > 0:
            del self._kept[self._room // 2 : self._room // 2 + excess]
            self._dropped += excess

    def report(self) -> dict[str, Any]:
        code = self.process.poll()
        self.read()
        gap = f"\n[{self._dropped:,} bytes of output left out]\n".encode() if self._dropped else b""
        output = (self._kept[: self._room // 2] + gap + self._kept[self._room // 2 :]).decode(errors="replace")
        self._kept, self._dropped = bytearray(), 0
        state = os.pread(self._state, 1 << 20, 0).decode(errors="replace")
        if code is not None:
            for descriptor in self.pipe, self.exited, self._state:
                os.close(descriptor)
        return {"code": code, "output": output, "limit": self.limit, "state": state}


class Supervisor:
    def __init__(self, limits: dict[str, int]) -> None:
        self._limits = limits
        self._commands: dict[str, Command] = {}
        self._seen: dict[str, tuple[int, ...]] = {}
        self._scanned_at, self._measured_at = 0, time.monotonic()

    def serve(self) -> None:
        print("{}", flush=True)
        while self._wait(0, float("inf")) and (line := sys.stdin.readline()):
            method, *arguments = json.loads(line)
            try:
                reply = {"value": getattr(self, method)(*arguments)}
            except OSError as error:
                reply = {"errno": error.errno, "error": error.strerror or str(error)}
            print(json.dumps(reply), flush=True)

    def start(self, name: str, language: str, source: str, state: str) -> None:
        self._commands[name] = Command(language, source, state, self._limits["max_output"])

    def running(self) -> list[str]:
        return list(self._commands)

    def wait(self, name: str, seconds: float, stop: bool) -> dict[str, Any]:
        command = self._commands[name]
        if self._wait(command.exited, seconds) or stop:
            if command.process.poll() is None:
                command.limit = command.limit or "time"
                command.process.kill()
            command.process.wait()
            self._end_strays()
            self._watch()
        if (report := command.report())["code"] is not None:
            del self._commands[name]
        return report

    def _wait(self, descriptor: int, seconds: float) -> bool:
        """Whether the descriptor became ready in time. Meanwhile, collect output and keep the limits."""
        now = time.monotonic()
        give_up_at, watch_at = now + seconds, now + WATCH_SECONDS
        while True:
            pipes = {each.pipe: each for each in self._commands.values() if not each.drained}
            ready = select.select([descriptor, *pipes], [], [], WATCH_SECONDS if self._commands else None)[0]
            for pipe in pipes.keys() & ready:
                pipes[pipe].read()
            if descriptor in ready or (now := time.monotonic()) > give_up_at:
                return descriptor in ready
            if now > watch_at:
                watch_at = now + WATCH_SECONDS
                self._watch()

    def _watch(self) -> None:
        found = processes()
        used = {"processes": len(found), "memory": sum(memory for _, _, memory in found.values())}
        if time.monotonic() > self._measured_at + DISK_SECONDS:
            used["disk"] = sum(
                max(each.st_blocks * 512, 512) for top in (UPPER, "/run/greenroom/tmp") for _, each in walk(top)
            )
            self._measured_at = time.monotonic()
        if limit := next((name for name, amount in used.items() if amount > self._limits[name]), ""):
            for command in self._commands.values():
                if limit == "disk" or command.process.poll() is None:
                    command.limit = limit
            # In a namespace's first process, this reaches all the others there, and nothing outside.
            with suppress(ProcessLookupError):
                os.kill(-1, signal.SIGKILL)
        for orphan in found.keys() - {each.process.pid for each in self._commands.values()}:
            with suppress(ChildProcessError):
                os.waitpid(orphan, os.WNOHANG)

    def _end_strays(self) -> None:
        """End each process that belongs to no running command, so that nothing changes files unseen."""
        leaders = {each.process.pid for each in self._commands.values() if each.process.poll() is None}
        while True:
            found, kept = processes(), set(leaders)
            while more := {pid for pid, (parent, session, _) in found.items() if {parent, session} & kept} - kept:
                kept |= more
            if not (strays := found.keys() - kept):
                return
            for pid in strays:
                with suppress(ProcessLookupError, ChildProcessError):
                    os.kill(pid, signal.SIGKILL)
                    os.waitpid(pid, os.WNOHANG)

    def changes(self, max_bytes: int) -> list[tuple[str, int, str, str]] | None:
        """The paths that may have changed since the last call. Only the layer is searched, not the folder below it."""
        started, found = time.time_ns(), dict[str, tuple[int, ...]]()
        for path, status in walk(UPPER):
            is_folder = stat.S_ISDIR(status.st_mode)
            found[path] = (status.st_ctime_ns, status.st_ino, status.st_size) if mode_of(status) else ()
            if status.st_mode & (needed := 0o500 if is_folder else 0o400) != needed and mode_of(status):
                os.chmod(f"{HOME}/{path}", status.st_mode | needed)
            hides = not is_folder or "user.overlay.opaque" in os.listxattr(f"{UPPER}/{path}")
            if hides and os.path.isdir(below := f"{BASE}/{path}") and is_direct(f"{below}/x"):
                found |= {f"{path}/{name}": () for name, _ in walk(below)}
        recent = {path for path, marks in found.items() if marks and marks[0] > self._scanned_at - TICK_NS}
        paths = recent | {path for path, _ in found.items() ^ self._seen.items()}
        self._seen, self._scanned_at = found, started
        if sum(found[path][2] for path in paths if found.get(path)) > max_bytes:
            return None
        changes = []
        for path in paths:
            (mode, data), original = load(f"{HOME}/{path}"), load(f"{BASE}/{path}")
            changes.append((path, mode, b64encode(data).decode(), fingerprint(*original).hex()))
        return changes

    def put(self, entries: dict[str, tuple[int, str] | None]) -> None:
        for path, entry in sorted(entries.items()):
            mode, data = (entry[0], b64decode(entry[1])) if entry else load(f"{BASE}/{path}")
            if load(target := f"{HOME}/{path}") != (mode, data):
                store(target, mode, data)
            if marks := self._marks(path):
                self._seen[path] = marks

    def _marks(self, path: str) -> tuple[int, ...]:
        with suppress(OSError):
            if mode_of(status := os.lstat(f"{UPPER}/{path}")):
                return status.st_ctime_ns, status.st_ino, status.st_size
        return ()

    def read(self, path: str, max_bytes: int) -> str:
        if os.stat(path).st_size > max_bytes or not os.path.isfile(path):
            raise OSError(f"It is not a file of at most {max_bytes:,} bytes.")
        with open(path, "rb") as file:
            return b64encode(file.read(max_bytes)).decode()

    def write(self, path: str, data: str) -> None:
        if os.path.exists(path) and not os.path.isfile(path):
            raise OSError("It is not a file. Name a file.")
        os.makedirs(os.path.dirname(path) or ".", exist_ok=True)
        with open(path, "wb") as file:
            file.write(b64decode(data))

    def names(self, path: str, skipped: list[str] | None) -> list[str]:
        if skipped is None:
            return [each.name + "/" * each.is_dir() for each in os.scandir(path or ".")]
        if stat.S_ISREG(os.stat(path or ".").st_mode):
            return [path]
        found = walk(path or ".", lambda folder: os.path.basename(folder) not in skipped)
        return [os.path.join(path, name) for name, each in found if stat.S_ISREG(each.st_mode)]


def memory_file(text: str) -> int:
    os.write(descriptor := os.memfd_create("text"), text.encode(errors="replace"))
    return descriptor


def processes() -> dict[int, tuple[int, int, int]]:
    """Each other process's parent, session and bytes of memory."""
    found = {}
    for name in os.listdir("/proc"):
        if name.isdigit() and name != "1":
            with suppress(OSError, IndexError), open(f"/proc/{name}/stat", "rb") as file:
                fields = file.read().rpartition(b")")[2].split()
                found[int(name)] = int(fields[1]), int(fields[3]), int(fields[21]) * resource.getpagesize()
    return found


def walk(top: str, enters: Callable[[str], bool] = bool) -> Iterator[tuple[str, os.stat_result]]:
    """Everything below a folder, parents first. Links are not followed."""
    folders = [""]
    for folder in folders:
        with suppress(OSError), os.scandir(f"{top}/{folder}") as entries:
            for entry in entries:
                with suppress(FileNotFoundError):
                    yield folder + entry.name, entry.stat(follow_symlinks=False)
                    if entry.is_dir(follow_symlinks=False) and enters(folder + entry.name):
                        folders.append(f"{folder}{entry.name}/")


def mode_of(status: os.stat_result) -> int:
    """What is kept of a mode: the kind, and whether a file can be run. A socket, a pipe or a device counts as none."""
    if stat.S_ISREG(status.st_mode):
        return stat.S_IFREG | (0o755 if status.st_mode & 0o100 else 0o644)
    return kind if (kind := stat.S_IFMT(status.st_mode)) in (stat.S_IFDIR, stat.S_IFLNK) else 0


def fingerprint(mode: int, data: bytes) -> bytes:
    return blake2b(data, digest_size=16, salt=b"%d" % mode).digest() if mode else b""


def is_direct(path: str) -> bool:
    """Whether no link is on the way to it."""
    return os.path.realpath(folder := os.path.dirname(path)) == folder


def load(path: str) -> tuple[int, bytes]:
    """The mode and the content at an absolute path. The mode is 0 if nothing is there."""
    with suppress(FileNotFoundError, NotADirectoryError):
        mode = mode_of(os.lstat(path)) if is_direct(path) else 0
        if stat.S_ISREG(mode):
            with open(path, "rb") as file:
                return mode, file.read()
        return mode, os.fsencode(os.readlink(path)) if stat.S_ISLNK(mode) else b""
    return 0, b""


def store(path: str, mode: int, data: bytes) -> None:
    """Put this at an absolute path, in place of whatever is there or in the way."""
    if mode and load(folder := os.path.dirname(path))[0] != stat.S_IFDIR:
        store(folder, stat.S_IFDIR, b"")
    if os.path.isdir(path) and not os.path.islink(path):
        shutil.rmtree(path)
    elif os.path.lexists(path):
        os.unlink(path)
    if stat.S_ISDIR(mode):
        os.mkdir(path)
    elif stat.S_ISLNK(mode):
        os.symlink(data, path)
    elif mode:
        with open(os.open(path, os.O_WRONLY | os.O_CREAT | os.O_EXCL, stat.S_IMODE(mode)), "wb") as file:
            file.write(data)


def main() -> None:
    if os.getpid() != 1:
        sys.exit("This runs only as the first process of a sandbox.")
    limits = json.loads(sys.argv[1])
    # Not every event loop closes the host's files when it starts a process.
    os.closerange(3, os.sysconf("SC_OPEN_MAX"))
    # Commands run as the same user. This keeps them from tracing this process, or opening its pipes.
    ctypes.CDLL(None).prctl(PR_SET_DUMPABLE, 0, 0, 0, 0)
    signal.signal(signal.SIGINT, signal.SIG_DFL)
    # The kernel's limits hold between two looks of the watch.
    backstops = {resource.RLIMIT_FSIZE: limits["disk"], resource.RLIMIT_NPROC: limits["processes"] * 4}
    for kind, most in {**backstops, resource.RLIMIT_CORE: 0}.items():
        # A limit that is lower already stays.
        with suppress(ValueError):
            resource.setrlimit(kind, (most, most))
    Supervisor(limits).serve()


if __name__ == "__main__":
    main()
