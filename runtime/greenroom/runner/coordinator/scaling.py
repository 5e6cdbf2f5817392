"""When a pool with no fixed size should have more workers, or fewer."""

from collections.abc import Sequence

from greenroom.runner.wire.protocol import SATURATED

# Loads are reported once a second.
REPORTS_TO_GROW = 3
REPORTS_TO_SHRINK = 10
# A pool shrinks only if the workers that stay would be this far from saturated.
COMFORTABLE = 0.5


class Trend:
    """How long a pool has been too busy, or too idle."""

    def __init__(self) -> None:
        self._high = self._low = 0

    def change(self, loads: Sequence[float], tasks: int, spare_cores: int) -> int:
        """How many workers to add or, if negative, to drain. A pool at most doubles or halves."""
        size, total = len(loads), sum(min(load, 1) for load in loads)
        enough = int(total / COMFORTABLE) + 1
        # A task cannot be split, so more workers than tasks would help nobody.
        self._high = self._high + 1 if total >= SATURATED * size and tasks > size else 0
        self._low = self._low + 1 if enough < size else 0
        if self._high >= REPORTS_TO_GROW and spare_cores:
            self._high = 0
            return min(size, tasks - size, spare_cores)
        if self._low >= REPORTS_TO_SHRINK:
            self._low = 0
            return -min(size // 2, size - enough)
        return 0
