"""Agents that run other agents in a set order. Each builds a plan for the one scheduler."""

from abc import abstractmethod
from collections import Counter
from collections.abc import Awaitable, Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from itertools import pairwise
from typing import Any, get_args

from typing_extensions import TypeForm

from greenroom.agents.base import BaseAgent, Out
from greenroom.agents.flow_agent import Report
from greenroom.compose.build.drawing import Arrow
from greenroom.compose.run.scheduler import END, START, Arrivals, Node, Plan, Schedule
from greenroom.context import Context
from greenroom.core.frame import Frame
from greenroom.core.journal.records import Action
from greenroom.core.streams import Pipe
from greenroom.schema.errors import DefinitionError
from greenroom.schema.messages import Message


class Progress:
    """A workflow's state: all that its agents have reported, and how many turns they have taken."""

    def __init__(self, given: Sequence[Message]) -> None:
        self.report, self.turns = Report(), 0
        self._given, self._heard = given, list(given)

    async def ask(self, agent: BaseAgent[Any], frame: Frame, *more: Message) -> Report:
        frame = frame._replace(outputs={**frame.outputs, **self.report.outputs})
        return await agent.flow.take_turn([*self._heard, *more], frame)

    async def give_turn(self, agent: BaseAgent[Any], frame: Frame, *more: Message) -> None:
        report = await self.ask(agent, frame, *more)
        self.report.add(report)
        self._heard += report.messages()
        self.turns += 1

    def commit(self, node: str) -> None:
        """A node changes this directly, once nothing in it can pause."""

    def dump(self) -> Any:
        return {"report": vars(self.report), "turns": self.turns}

    def restore(self, data: Any, frame: Frame) -> None:
        self.report, self.turns = Report(**data["report"]), data["turns"]
        self._heard = [*self._given, *self.report.messages()]


@dataclass
class Turn(Node):
    """A node of a workflow agent's plan."""

    following: Callable[[], Iterable[str]]
    work: Callable[[Frame], Awaitable[None]] | None = None

    async def run(self, arrivals: Arrivals, frame: Frame, outlet: Pipe | None) -> None:
        if self.work:
            await self.work(frame)

    async def route(self, output: Any, frame: Frame) -> Mapping[str, Any]:
        return dict.fromkeys(self.following())


class WorkflowAgent(BaseAgent[Out]):
    """An agent whose work is a plan of turns for other agents."""

    def __init__(
        self,
        name: str,
        agents: Sequence[BaseAgent[Any]],
        *,
        description: str = "",
        output_type: TypeForm[Out] = str,  # type: ignore[assignment]
        output_key: str | None = None,
    ) -> None:
        super().__init__(
            name, description=description, output_type=output_type, subagents=agents, output_key=output_key
        )
        names = [START, END, *(agent.name for agent in self.subagents)]
        if not self.subagents:
            raise DefinitionError(f"{name!r} needs at least one agent to run.")
        if taken := _repeated(names):
            raise DefinitionError(f"The name {taken!r} is already taken in {name!r}. Give each agent its own.")

    @abstractmethod
    def nodes(self, progress: Progress) -> Mapping[str, Node]: ...

    @abstractmethod
    def order(self) -> Iterable[Arrow]:
        """For a drawing: the arrows between the names of its agents, START and END."""

    def conclude(self, report: Report) -> Out:
        return report.output_as(self.reply_codec, self.name)

    async def run(self, messages: Sequence[Message], ctx: Context) -> Out:
        frame, progress = ctx.frame, Progress(messages)

        async def finish(_: Arrivals) -> Out:
            output = self.conclude(progress.report)
            progress.report.file(frame)
            return output

        return await Schedule(Plan(self.nodes(progress)), frame, progress).run(None, finish)


class SequentialAgent(WorkflowAgent[Out]):
    """An agent that runs others in order. Each reads the input and the outputs before it. The last gives the output."""

    max_rounds = 1

    def nodes(self, progress: Progress) -> Mapping[str, Node]:
        agents = self.subagents

        def following() -> list[str]:
            rounds, position = divmod(progress.turns, len(agents))
            return [END if progress.report.action or rounds >= self.max_rounds else agents[position].name]

        turns = {agent.name: Turn(following, partial(progress.give_turn, agent)) for agent in agents}
        return {START: Turn(following), **turns}

    def order(self) -> Iterable[Arrow]:
        names = [agent.name for agent in self.subagents]
        yield from (Arrow(*pair, "flow") for pair in pairwise([START, *names, END]))
        if self.max_rounds > 1:
            yield Arrow(names[-1], names[0], "branch", f"up to {self.max_rounds} rounds")


class LoopAgent(SequentialAgent[Out]):
    """An agent that repeats its agents until one calls `break_loop`, or for `max_rounds` rounds."""

    def __init__(
        self,
        name: str,
        agents: Sequence[BaseAgent[Any]],
        *,
        max_rounds: int,
        description: str = "",
        output_type: TypeForm[Out] = str,  # type: ignore[assignment]
        output_key: str | None = None,
    ) -> None:
        super().__init__(name, agents, description=description, output_type=output_type, output_key=output_key)
        self.max_rounds = require_rounds(name, max_rounds)

    def conclude(self, report: Report) -> Out:
        if report.action == "break":
            report.action = None
        return super().conclude(report)


class ParallelAgent(WorkflowAgent[Out]):
    """An agent that runs others at once, on the same input. The output holds each one's, under its name."""

    def __init__(
        self,
        name: str,
        agents: Sequence[BaseAgent[Any]],
        *,
        description: str = "",
        output_type: TypeForm[Out] = str,  # type: ignore[assignment]
        output_key: str | None = None,
    ) -> None:
        super().__init__(name, agents, description=description, output_type=output_type, output_key=output_key)
        if shared := _repeated(key for agent in self.subagents for key in _output_keys(agent)):
            raise DefinitionError(f"Two branches of {name!r} would set the output_key {shared!r}. Give each its own.")

    def nodes(self, progress: Progress) -> Mapping[str, Node]:
        reports: dict[str, Report] = {}

        async def branch(agent: BaseAgent[Any], frame: Frame) -> None:
            reports[agent.name] = await progress.ask(agent, frame)
            if len(reports) == len(self.subagents):
                progress.report = self._joined(reports)

        turns = {agent.name: Turn(lambda: [END], partial(branch, agent)) for agent in self.subagents}
        return {START: Turn(lambda: turns), **turns}

    def order(self) -> Iterable[Arrow]:
        for agent in self.subagents:
            yield from (Arrow(START, agent.name, "flow"), Arrow(agent.name, END, "flow"))

    def _joined(self, reports: Mapping[str, Report]) -> Report:
        """In the order of definition, so that the order of finishing never shows."""
        joined = Report()
        for agent in self.subagents:
            joined.add(reports[agent.name])
        actions = {report.action for report in reports.values()}
        joined.action = next((action for action in get_args(Action) if action in actions), None)
        joined.output = {agent.name: reports[agent.name].output for agent in self.subagents}
        return joined


def require_rounds(owner: str, max_rounds: int) -> int:
    if not isinstance(max_rounds, int) or max_rounds < 1:
        raise DefinitionError(f"max_rounds of {owner!r} must be a whole number, at least 1.")
    return max_rounds


def _output_keys(agent: BaseAgent[Any]) -> set[str]:
    own = {agent.output_key} if agent.output_key else set()
    return own.union(*map(_output_keys, agent.subagents))


def _repeated(names: Iterable[str]) -> str | None:
    return next((name for name, count in Counter(names).items() if count > 1), None)
