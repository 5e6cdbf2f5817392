"""Running a command within limits on time and output, and leaving none of its processes behind."""

import asyncio
import os
import secrets
import signal
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from subprocess import PIPE, STDOUT

import psutil

from greenroom.core.futures import wait_for_event
from greenroom.core.reaper import descendants, family_markers, reap

# Only a process that escaped the kill can hold the pipe open for this long.
_DRAIN_SECONDS = 2


@dataclass(frozen=True)
class Exit:
    """`code` is None if the time ran out, and negative if a signal ended the command."""

    code: int | None
    output: str


class _Capture(asyncio.SubprocessProtocol):
    """Keeps the start and the end of the output, so a flood costs no memory."""

    def __init__(self, limit: int) -> None:
        self.exited, self.drained = asyncio.Event(), asyncio.Event()
        self._limit, self._dropped, self._kept = limit, 0, bytearray()

    def pipe_data_received(self, fd: int, data: bytes) -> None:
        self._kept += data
        if (excess := len(self._kept) - self._limit) > 0:
            del self._kept[self._limit // 2 : self._limit // 2 + excess]
            self._dropped += excess

    def pipe_connection_lost(self, fd: int, exc: Exception | None) -> None:
        if fd == 1:
            self.drained.set()

    def process_exited(self) -> None:
        self.exited.set()

    def text(self) -> str:
        gap = f"\n[{self._dropped:,} bytes of output left out]\n".encode() if self._dropped else b""
        middle = self._limit // 2
        return (self._kept[:middle] + gap + self._kept[middle:]).decode(errors="replace")


async def run_command(
    command: Sequence[str], stdin: bytes, folder: Path, env: Mapping[str, str], seconds: float, max_output: int
) -> Exit:
    marker = f"GREENROOM_COMMAND_{secrets.token_hex(8)}"
    transport, capture = await asyncio.get_running_loop().subprocess_exec(
        lambda: _Capture(max_output),
        *command,
        stdin=PIPE,
        stdout=PIPE,
        stderr=STDOUT,
        cwd=folder,
        env={**env, **family_markers(), marker: "1"},
        start_new_session=True,
    )
    try:
        pipe = transport.get_pipe_transport(0)
        pipe.write(stdin)  # type: ignore[union-attr]
        pipe.write_eof()  # type: ignore[union-attr]
        await wait_for_event(capture.exited, seconds)
        code = transport.get_returncode()
    finally:
        await asyncio.shield(_end(transport, capture, marker))
    return Exit(code, capture.text())


async def _end(transport: asyncio.SubprocessTransport, capture: _Capture, marker: str) -> None:
    """Descendants are found by parentage, by process group and by the marker, since each way misses some."""
    leader = transport.get_pid()
    below = [] if capture.exited.is_set() else descendants(leader)
    with suppress(OSError):
        os.killpg(leader, signal.SIGKILL)
    for process in below:
        with suppress(psutil.Error):
            process.kill()
    await wait_for_event(capture.exited, _DRAIN_SECONDS)
    await asyncio.to_thread(reap, marker, leader)
    await wait_for_event(capture.drained, _DRAIN_SECONDS)
    transport.close()
