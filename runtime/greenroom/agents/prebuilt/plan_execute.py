"""Plan, carry out the first step, and plan again in the light of its result."""

from collections.abc import Iterable, Mapping
from itertools import pairwise
from typing import Any, Self

from pydantic import BaseModel, Field, model_validator

from greenroom.agents.agent import Agent
from greenroom.agents.base import BaseAgent
from greenroom.agents.flow_agent import Report
from greenroom.agents.workflows import Progress, Turn, WorkflowAgent, require_rounds
from greenroom.components.models.base import ModelSource
from greenroom.compose.build.drawing import Arrow
from greenroom.compose.run.scheduler import END, START, Node
from greenroom.core.frame import Frame
from greenroom.schema.errors import LimitReached
from greenroom.schema.messages import Message

PLANNER = """\
Break the user's task into the fewest steps that will get it done, in order. Another agent will carry them out one at \
a time, so make each step a concrete instruction with a result that can be checked. Carry out no step yourself."""
REPLANNER = """\
The conversation holds a task, the plans so far and the result of each step taken. If those results settle the task, \
give the answer, written for the user, and no steps. Otherwise give only the steps that are still needed, in order, \
changed as the results demand, and no answer. Never count a step as done unless its result shows it."""
NEXT_STEP = "Carry out only this step of the plan, and report its result or what stopped you:\n{step}"


class Steps(BaseModel):
    steps: list[str] = Field(min_length=1, description="What to do, in order.")


class Review(BaseModel):
    steps: list[str] = Field(default=[], description="What is still to do, in order.")
    answer: str = Field(default="", description="The answer to the task, once nothing is left to do.")

    @model_validator(mode="after")
    def _one_or_the_other(self) -> Self:
        if bool(self.steps) == bool(self.answer):
            raise ValueError("give either the remaining steps or the answer")
        return self


class PlanExecuteAgent(WorkflowAgent[str]):
    """`model` plans and replans, and `executor` takes one step a round."""

    def __init__(
        self,
        name: str,
        model: ModelSource,
        executor: BaseAgent[Any],
        *,
        description: str = "",
        max_rounds: int = 10,
        output_key: str | None = None,
    ) -> None:
        about = getattr(executor, "description", "")
        about = f"\n\nThe agent that carries out the steps: {about}" if about else ""
        planner = Agent(f"{name}_planner", model, instruction=PLANNER + about, output_type=Steps)
        replanner = Agent(f"{name}_replanner", model, instruction=REPLANNER + about, output_type=Review)
        super().__init__(name, [planner, executor, replanner], description=description, output_key=output_key)
        self.max_rounds = require_rounds(name, max_rounds)

    def nodes(self, progress: Progress) -> Mapping[str, Node]:
        planner, executor, replanner = self.subagents

        async def execute(frame: Frame) -> None:
            steps = progress.report.output["steps"]
            if progress.turns // 2 >= self.max_rounds:
                raise LimitReached(
                    f"{self.name!r} took {self.max_rounds} steps without finishing (max_rounds). "
                    f"The last gave: {progress.report.said[-2][1][:1000]} Still to do: {'; '.join(steps)[:1000]}"
                )
            await progress.give_turn(executor, frame, Message.user(NEXT_STEP.format(step=steps[0])))

        def after_planning() -> list[str]:
            return [executor.name if progress.report.output["steps"] else END]

        def after_step() -> list[str]:
            return [END if progress.report.action else replanner.name]

        return {
            START: Turn(lambda: [planner.name]),
            planner.name: Turn(after_planning, lambda frame: progress.give_turn(planner, frame)),
            executor.name: Turn(after_step, execute),
            replanner.name: Turn(after_planning, lambda frame: progress.give_turn(replanner, frame)),
        }

    def order(self) -> Iterable[Arrow]:
        planner, executor, replanner = (agent.name for agent in self.subagents)
        yield from (Arrow(*pair, "flow") for pair in pairwise([START, planner, executor, replanner]))
        yield from (Arrow(replanner, executor, "branch", "steps left"), Arrow(replanner, END, "branch"))

    def conclude(self, report: Report) -> str:
        if not report.action:
            report.output = report.output["answer"]
        elif report.action == "break":
            report.action = None
        # Later agents read the answer, and not the planning behind it.
        output = super().conclude(report)
        report.said = []
        return output
