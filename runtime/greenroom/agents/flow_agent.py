"""The pipeline that every agent runs through, and how a turn passes from one agent to the next."""

from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any, Generic, Protocol, TypeVar

from pydantic import ValidationError
from pydantic_core import to_json

from greenroom.agents.attribution import said_by
from greenroom.agents.history import EDIT, edit_between, with_calls_closed
from greenroom.agents.sessions import earlier_messages
from greenroom.context import Context
from greenroom.core.callbacks.handlers import StepInfo
from greenroom.core.codec import Codec, explain, json_form
from greenroom.core.frame import Frame
from greenroom.core.journal.records import Action, Handoff, Role, Started
from greenroom.core.signals import Halt
from greenroom.core.steps.step import Step, run_watched
from greenroom.redaction.redactor import Redactor
from greenroom.schema.errors import DefinitionError, Failure
from greenroom.schema.messages import Message

Out = TypeVar("Out")
T = TypeVar("T")


class Flowing(Protocol[Out]):
    """An agent, as its pipeline sees it."""

    name: str
    description: str
    output_key: str | None
    reply_codec: Codec[Out]

    @property
    def redactor(self) -> Redactor: ...

    async def run(self, messages: Sequence[Message], ctx: Context) -> Out: ...

    def step(self, frame: Frame, request: Any, intent: Started) -> Step[Out]: ...

    def describe(self, request: Any) -> StepInfo: ...


class FlowAgent(Generic[Out]):
    """The pipeline around an agent's own `run`, whoever calls it: a Runner, a graph, a tool or another agent.

    A caller comes in by `take_turn` or `answer_call`, which give the invocation its place in the run path and show it
    to callbacks. `serve` then names it, stops it if the run is being cancelled, and adds the session's history.
    """

    def __init__(self, agent: Flowing[Out]) -> None:
        self.agent = agent

    async def take_turn(self, messages: Sequence[Message], frame: Frame, role: Role | None = None) -> "Report":
        """Hand the agent a turn, as a step on its own actor. What it is given is rebuilt on a replay, not stored."""
        agent = self.agent
        value, done = await agent.step(frame, messages, Started(role=role)).run()
        output, told = agent.reply_codec.dump(value), done.handoff or Handoff()
        outputs = told.outputs | ({agent.output_key: output} if agent.output_key else {})
        return Report(told.said or [[agent.name, as_text(output)]], outputs, told.action, output)

    async def answer_call(self, request: str, frame: Frame) -> Out:
        """Run inside a tool call that is already on the agent's actor. The two share a record; callbacks see both."""
        work = partial(self.serve, [Message.user(request)])
        return await run_watched(frame, work, partial(self.agent.describe, request))

    async def serve(self, messages: Sequence[Message], frame: Frame) -> Out:
        journal = frame.env.journal
        if journal.cancel_mode == "safe_point" and not frame.scope.is_restart:
            raise Halt(Failure.cancelled("The run was cancelled."))
        if frame.env.run.session is not None and frame.is_top:
            messages = [*await earlier_messages(frame.env), *messages]
        own, given, draft = self._own(frame), tuple(messages), frame.scope.outcome
        output = await own.run(lambda inside: self.agent.run(messages, Context(inside)))
        if own.env.chat and draft.history:
            said = own.env.recorder.redactor.messages(with_calls_closed(draft.history))
            draft.done.history = EDIT.dump(edit_between(given, said))
        return output

    def _own(self, frame: Frame) -> Frame:
        """The frame under the agent's name, without the state of any graph around it."""
        env = frame.env
        # An agent that is built during the run is not in the Runner's tree, so its rules are not in force yet.
        if (rules := self.agent.redactor.rules) or env.recorder.redactor.rules:
            env = replace(env, recorder=replace(env.recorder, redactor=env.recorder.redactor.for_invocation(rules)))
        if (chat := frame.scope.intent.read(Started).chat if frame.scope.intent else None) != env.chat:
            env = replace(env, chat=chat)
        return frame._replace(env=env, agent=self.agent.name, state=None)


@dataclass
class Report:
    """What an agent's turn leaves for those after it.

    `said` holds the name and text of each agent that spoke, in order. `output` is the turn's own, as plain data.
    """

    said: list[list[str]] = field(default_factory=list)
    outputs: dict[str, Any] = field(default_factory=dict)
    action: Action | None = None
    output: Any = None

    def add(self, later: "Report") -> None:
        self.said += later.said
        self.outputs |= later.outputs
        self.action, self.output = later.action, later.output

    def messages(self) -> list[Message]:
        return [said_by(agent, text) for agent, text in self.said]

    def file(self, frame: Frame) -> None:
        """Commit this with the agent's outcome. Only `take_turn` reads it, so it never leaves an AgentTool."""
        if self.said or self.outputs or self.action:
            frame.scope.outcome.done.handoff = Handoff(self.said, self.outputs, self.action)

    def output_as(self, codec: Codec[T], owner: str) -> T:
        try:
            return codec.load(as_text(self.output) if codec.annotation is str else self.output)
        except ValidationError as error:
            raise DefinitionError(
                f"{owner!r} ended after {self.said[-1][0]!r} with an output that is no {codec.name} "
                f"({explain(error)}). Make their output_types agree."
            ) from None


def as_text(output: Any) -> str:
    return data if isinstance(data := json_form(output), str) else to_json(data, bytes_mode="base64").decode()
