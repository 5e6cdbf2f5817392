"""Pauses that a graph is compiled with, before or after given nodes."""

from collections.abc import Collection, Mapping
from dataclasses import dataclass

from greenroom.compose.run.plan import Arrivals
from greenroom.compose.run.state import GraphState
from greenroom.core.codec import PLAIN
from greenroom.core.frame import Frame
from greenroom.core.steps.interrupts import answer_to, asked, raise_interrupt
from greenroom.core.steps.step import Step
from greenroom.core.streams.pipes import value_of

_KEY = "breakpoint"
_NO_EDITS = {"type": "object", "additionalProperties": False}


@dataclass(frozen=True, slots=True)
class Breakpoints:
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
        raised = asked(frame, _KEY)
        if raised is None:
            schema = state.schema if frame.env.journal else None
            info = {"before": before, "after": after, "state": schema.dump(state.values) if schema else {}}
            raised = raise_interrupt(frame, _KEY, "breakpoint", info, schema.edit_schema() if schema else _NO_EDITS)
        if edit := answer_to(frame, raised)["arguments"]:

            async def record(inside: Frame) -> None:
                state.replace(edit, inside)

            place = frame.at(_KEY)
            if place.address not in state.applied:
                step = Step(place, "decision", PLAIN, record)
                await step.perform()
                state.stage(_KEY, step.notes, place)
                state.commit(_KEY)
                state.applied.add(place.address)
                state.mid_round = True
