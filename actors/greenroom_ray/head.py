"""Noticing the loss of Ray's head. Without it Ray's calls block, and after a minute Ray ends the program."""

import asyncio
from collections.abc import Callable

from greenroom.schema.errors import HostError
from greenroom_ray.internals import probe_head

PROBE_SECONDS = 5.0
# Silence is counted in probes, not by the clock, in case this process was the frozen one.
SILENT_PROBES = 4


class Head:
    """A monitor of Ray's head node.

    `on_lost` is called before any waiter gets its error. A head that answers again is no longer lost.
    """

    def __init__(self) -> None:
        self.on_lost: list[Callable[[], None]] = []
        self._probe: asyncio.Future[object] | None = None
        self._silences = 0

    async def require(self) -> None:
        """Wait for an answer from the head. Do so before any Ray call that blocks."""
        while True:
            probe = self._probe or self._send_probe()
            if self._silences >= SILENT_PROBES:
                raise HostError(
                    "The Ray head does not answer. Close this Runner, start the cluster again, and resume its runs."
                )
            await asyncio.wait([probe])
            if not probe.exception():
                return

    async def settle(self) -> None:
        """Ray would hand a late answer to a loop that may have closed."""
        if self._probe:
            await asyncio.wait([self._probe])

    def _send_probe(self) -> "asyncio.Future[object]":
        probe = probe_head(PROBE_SECONDS)
        probe.add_done_callback(self._heard)
        self._probe = probe
        return probe

    def _heard(self, probe: "asyncio.Future[object]") -> None:
        self._probe = None
        self._silences = self._silences + 1 if probe.exception() else 0
        if self._silences == SILENT_PROBES:
            for tell in self.on_lost:
                tell()
