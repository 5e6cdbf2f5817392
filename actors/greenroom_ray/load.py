"""How much of a core this process wants."""

import threading
import time
from contextlib import suppress
from pathlib import Path


class LoadMeter:
    """A meter of the processor time that this process uses or waits for."""

    def __init__(self) -> None:
        self._at, self._used, self._waited = time.monotonic(), time.process_time(), _waited()

    def read(self) -> float:
        """Since the last reading: 0 for a process that only waits on the network, 1 for one that computes."""
        at, used, waited = time.monotonic(), time.process_time(), _waited()
        longest_wait = max((seconds - self._waited.get(thread, 0) for thread, seconds in waited.items()), default=0)
        load = (used - self._used + longest_wait) / max(at - self._at, 0.1)
        self._at, self._used, self._waited = at, used, waited
        return load


def _waited() -> dict[int | None, float]:
    """Each thread's seconds in line for a core, where Linux tells. A crowded node must not look like a light load."""
    waited = {}
    for thread in threading.enumerate():
        with suppress(OSError, IndexError, ValueError):
            waited[thread.native_id] = (
                int(Path(f"/proc/self/task/{thread.native_id}/schedstat").read_bytes().split()[1]) / 1e9
            )
    return waited
