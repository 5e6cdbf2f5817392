"""What the operating system says about Greenroom's actors."""

import threading
import time
from collections.abc import Iterable
from contextlib import suppress
from typing import Self

import psutil

_SAMPLE_SECONDS = 0.25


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
    times = max(_own_actors("Runner"), key=psutil.Process.create_time).cpu_times()
    return times.user + times.system


class CpuMeter:
    """A meter of the processor time that this process and its actors use."""

    def __init__(self) -> None:
        self._before = self._read()

    def seconds(self) -> float:
        return sum(used - self._before.get(pid, 0) for pid, used in self._read().items())

    def _read(self) -> dict[int, float]:
        used = {0: time.process_time()}
        for actor in _own_actors():
            # An actor of the previous workload may be exiting.
            with suppress(psutil.NoSuchProcess):
                used[actor.pid] = sum(actor.cpu_times()[:2])
        return used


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
