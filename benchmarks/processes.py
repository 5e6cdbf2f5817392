"""What the operating system says about Greenroom's actors."""

import asyncio
import threading
import time
from collections.abc import Iterable
from contextlib import suppress
from typing import Self

import psutil

_SAMPLE_SECONDS = 0.25
# Of a core. Ray takes a little when it has nothing to do.
_IDLE_SHARE = 0.3


def actors(among: Iterable[psutil.Process], kind: str = "") -> list[psutil.Process]:
    found = []
    for process in among:
        with suppress(psutil.NoSuchProcess):
            title = "".join(process.cmdline())
            if title.startswith(f"ray::{kind}") and "Actor" in title:
                found.append(process)
    return found


def _own_actors(kind: str = "") -> list[psutil.Process]:
    return actors(psutil.Process().children(recursive=True), kind)


def runner_cpu_seconds() -> float:
    """So far, of the Runner actor in this process's private Ray."""
    # The actor of the previous workload may still be exiting.
    return _cpu_seconds(max(_own_actors("Runner"), key=psutil.Process.create_time))


class CpuMeter:
    """A meter of the processor time that this process and its actors use."""

    def __init__(self) -> None:
        self._before = self._read()

    def seconds(self) -> float:
        return sum(max(used - self._before.get(pid, 0), 0) for pid, used in self._read().items())

    def _read(self) -> dict[int, float]:
        return {0: time.process_time()} | {actor.pid: _cpu_seconds(actor) for actor in _own_actors()}


async def until_idle() -> None:
    """Wait for actors that are still starting in the background."""
    while True:
        family = psutil.Process().children(recursive=True)
        before = sum(map(_cpu_seconds, family))
        await asyncio.sleep(_SAMPLE_SECONDS)
        if sum(map(_cpu_seconds, family)) - before < _IDLE_SHARE * _SAMPLE_SECONDS and not any(map(_is_busy, family)):
            return


def _cpu_seconds(process: psutil.Process) -> float:
    """0 for one that has gone, as an actor of the previous workload may have."""
    with suppress(psutil.NoSuchProcess):
        return float(sum(process.cpu_times()[:2]))
    return 0


def _is_busy(process: psutil.Process) -> bool:
    with suppress(psutil.NoSuchProcess):
        return bool(process.status() == psutil.STATUS_RUNNING)
    return False


def memory_in_use() -> int:
    """The bytes of this process and all below it, Ray's included. On Linux, a page that they share counts once."""
    total = 0
    for process in psutil.Process(), *psutil.Process().children(recursive=True):
        with suppress(psutil.NoSuchProcess):
            total += getattr(sizes := process.memory_full_info(), "pss", sizes.uss)
    return total


class PeakMemory(threading.Thread):
    """The highest sampled sum of resident bytes, over this process and all its actors."""

    def __enter__(self) -> Self:
        self.bytes, self._done = 0, threading.Event()
        self.start()
        return self

    def __exit__(self, *exception: object) -> None:
        self._done.set()
        self.join()
        self._sample()

    def run(self) -> None:
        while not self._done.wait(_SAMPLE_SECONDS):
            self._sample()

    def _sample(self) -> None:
        with suppress(psutil.NoSuchProcess):
            self.bytes = max(self.bytes, sum(each.memory_info().rss for each in (psutil.Process(), *_own_actors())))
