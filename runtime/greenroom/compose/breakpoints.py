"""Pauses that a graph is compiled with, before or after given nodes."""

from collections.abc import Collection, Mapping
from dataclasses import dataclass
from typing import Any

from greenroom.compose.plan import Arrivals
from greenroom.compose.state import GraphState
from greenroom.compose.wrappers import perform_on
from greenroom.core.asking import answer_to, asked, raise_interrupt
from greenroom.core.codec import PLAIN
from greenroom.core.frame import Frame
from greenroom.core.pipes import value_of
from greenroom.core.steps import Step

_KEY = "breakpoint"


@dataclass(frozen=True, slots=True)
class Breakpoints:
    before: Collection[str]
    after: Collection[str]

    async def __call__(self, starting: Mapping[str, Arrivals], frame: Frame) -> None:
        """Pause once for all the breakpoints between the nodes that have finished and those now starting."""
        before = sorted(name for name in starting if name in self.before)
        after = sorted({source for arrivals in starting.values() for source in arrivals if source in self.after})
        if not (before or after or asked(frame, _KEY)):
            return
        for arrivals in starting.values():
            for arrived in arrivals.values():
                await value_of(arrived)
        state: GraphState = frame.state
        inquiry = asked(frame, _KEY)
        if inquiry is None:
            shown = state.schema.dump(state.values) if state.schema and frame.env.journal else {}
            info = {"before": before, "after": after, "state": shown}
            inquiry = raise_interrupt(frame, _KEY, "breakpoint", info, _edit_schema(state, frame))
        if edit := answer_to(frame, inquiry)["arguments"]:

            async def record(inside: Frame) -> None:
                state.replace(edit, inside)

            place = frame.at(_KEY)
            if place.address not in state.applied:
                await perform_on(state, _KEY, Step(place, "decision", PLAIN, record))
                state.commit(_KEY)
                state.applied.add(place.address)
                state.mid_round = True


def _edit_schema(state: GraphState, frame: Frame) -> dict[str, Any]:
    """`Approve(arguments=...)` replaces any of the state's fields."""
    schema = state.schema.json_schema() if state.schema and frame.env.journal else {"type": "object"}
    return schema | {"additionalProperties": False}
