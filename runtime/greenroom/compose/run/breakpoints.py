"""Pauses that a graph is compiled with, before or after given nodes."""

from collections.abc import Collection, Mapping
from dataclasses import dataclass

from greenroom.compose.run.plan import Arrivals
from greenroom.compose.run.state import GraphState
from greenroom.core.codec import PLAIN
from greenroom.core.frame import Frame
from greenroom.core.steps.interrupts import asked
from greenroom.core.steps.step import Step
from greenroom.core.streams import value_of

_KEY = "breakpoint"


@dataclass(frozen=True, slots=True)
class Breakpoints:
    """The nodes before and after which a graph pauses."""

    before: Collection[str]
    after: Collection[str]

    async def __call__(self, starting: Mapping[str, Arrivals], sent: Mapping[str, Arrivals], frame: Frame) -> None:
        """Pause once for all the breakpoints between the nodes that have just `sent` values and those `starting`."""
        before = sorted(name for name in starting if name in self.before)
        after = sorted({source for arrivals in sent.values() for source in arrivals if source in self.after})
        if not (before or after or asked(frame, _KEY)):
            return
        for arrivals in (*starting.values(), *sent.values()):
            for arrived in arrivals.values():
                await value_of(arrived)
        state: GraphState = frame.state
        edit, _ = state.ask_for_edit(frame, _KEY, before, after)

        async def record(inside: Frame) -> None:
            inside.scope.outcome.done.state = state.override(edit)

        if edit and (place := frame.at(_KEY)).address not in state.applied:
            state.stage(_KEY, (await Step(place, "decision", PLAIN, record).run()).done.state, place)
            state.commit(_KEY)
            state.applied.add(place.address)
            state.mid_round = True
