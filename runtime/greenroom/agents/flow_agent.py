"""What surrounds every agent's own work, and how a turn passes from one agent to the next."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any, Generic, Literal, TypeVar

from pydantic import ValidationError
from pydantic_core import to_json

from greenroom.agents.attribution import said_by
from greenroom.agents.history import history_of
from greenroom.context import Context
from greenroom.core.codec import MESSAGES, Codec, explain, json_form
from greenroom.core.frame import Frame
from greenroom.schema.errors import DefinitionError
from greenroom.schema.messages import Message

if TYPE_CHECKING:
    from greenroom.agents.base import BaseAgent

Out = TypeVar("Out")
T = TypeVar("T")
# An action ends the agents above, up to one that takes it: a loop takes "break", and an agent that transferred "back".
Action = Literal["exit", "back", "break"]
_NOTE = "flow"


class FlowAgent(Generic[Out]):
    """Runs an agent under its name and path. At the root of a run, it puts the session's history first."""

    def __init__(self, agent: "BaseAgent[Out]") -> None:
        self._agent = agent

    async def run(self, messages: Sequence[Message], frame: Frame) -> Out:
        journal = frame.env.journal
        if journal and frame.env.run.session is not None and frame.is_root:
            history = history_of(past := await journal.earlier_turns())
            if session_snapshot := past.new_session_snapshot(lambda: MESSAGES.dump(history)):
                journal.save(session_snapshot)
            messages = [*history, *messages]
        frame.agent, frame.state = self._agent.name, None
        return await self._agent.run(messages, Context(frame))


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
        if told := {name: value for name, value in vars(self).items() if value and name != "output"}:
            frame.scope.notes[_NOTE] = told

    def output_as(self, codec: Codec[T], owner: str) -> T:
        try:
            return codec.load(as_text(self.output) if codec.annotation is str else self.output)
        except ValidationError as error:
            raise DefinitionError(
                f"{owner!r} ended after {self.said[-1][0]!r} with an output that is no {codec.name} "
                f"({explain(error)}). Make their output_types agree."
            ) from None


async def take_turn(agent: "BaseAgent[Any]", messages: Sequence[Message], frame: Frame) -> Report:
    """Run an agent on its own actor. What it is given is rebuilt on a replay, and so is never stored."""
    frame.state = None
    step = agent.step(frame, messages)
    output = agent.reply_codec.dump(await step.perform())
    told = step.notes.get(_NOTE, {})
    outputs = told.get("outputs", {}) | ({agent.output_key: output} if agent.output_key else {})
    return Report(told.get("said") or [[agent.name, as_text(output)]], outputs, told.get("action"), output)


def as_text(output: Any) -> str:
    return data if isinstance(data := json_form(output), str) else to_json(data, bytes_mode="base64").decode()
