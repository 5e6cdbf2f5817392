"""Singling out the work that crashes its process, by running suspects further and further apart."""

import time
from collections.abc import Iterable
from dataclasses import replace

from greenroom.core.addresses import name_of
from greenroom.core.placement import Call, Placement
from greenroom.core.records import Record

# How long a crash counts against the tools that were running in it.
MEMORY_SECONDS = 30.0
# An agent outlives many innocent crashes, and most have no user code to blame.
AGENT_LOSSES = 3


class Suspects:
    def __init__(self) -> None:
        self._crashes: dict[tuple[str, str], list[float]] = {}

    def note_crash(self, running: Iterable[tuple[Record, Call]]) -> None:
        for tool in {(call.unit, name_of(intent.address)) for intent, call in running if call.is_effect}:
            self._crashes[tool] = [*self._recent(tool), time.monotonic()]

    def place(self, intent: Record, call: Call) -> Placement:
        """First the tool gets an actor of its own, which keeps its calls parallel. Then each call does."""
        placement = call.placement
        if placement.role == "isolated" or not (intent.losses or self._crashes):
            return placement
        if not call.is_effect:
            return replace(placement, role="isolated", replicas=None) if intent.losses >= AGENT_LOSSES else placement
        tool = name_of(intent.address)
        suspicion = max(intent.losses, len(self._recent((call.unit, tool))) - 1)
        if suspicion <= 0:
            return placement
        return replace(placement, name=tool, role="isolated" if suspicion > 1 else "tools", replicas=None)

    def _recent(self, tool: tuple[str, str]) -> list[float]:
        return [at for at in self._crashes.get(tool, ()) if time.monotonic() - at < MEMORY_SECONDS]
