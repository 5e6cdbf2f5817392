"""What every agent provides, and an agent as a tool."""

from abc import abstractmethod
from collections.abc import Iterable, Sequence
from typing import Any

from pydantic import BaseModel
from typing_extensions import TypeVar

from greenroom.agents.flow import FlowAgent
from greenroom.components.tools.base import Approval, Tool, ToolError, ToolOptions
from greenroom.compose.runnable import Runnable
from greenroom.core.codec import MESSAGES, Codec
from greenroom.core.context import Context
from greenroom.core.frame import Frame
from greenroom.core.placement import Definition, Placement
from greenroom.core.steps import Effect
from greenroom.schema.errors import DefinitionError, InvalidInput
from greenroom.schema.messages import Message

Out = TypeVar("Out", default=str)
AgentInput = str | Message | Sequence[Message] | BaseModel


def as_messages(input: object) -> list[Message]:
    if isinstance(input, str):
        return [Message.user(input)]
    if isinstance(input, Message):
        return [input]
    if isinstance(input, BaseModel):
        return [Message.user(input.model_dump_json())]
    if isinstance(input, Sequence) and input and all(isinstance(each, Message) for each in input):
        return list(input)
    raise InvalidInput(
        f"An agent takes text, a Message, a list of Messages or a pydantic model, not this {type(input).__name__}."
    )


class _InputCodec(Codec[AgentInput]):
    def dump(self, value: AgentInput) -> Any:
        return MESSAGES.dump(as_messages(value))

    def load(self, data: Any) -> AgentInput:
        return MESSAGES.load(data)


class BaseAgent(Runnable[AgentInput, Out]):
    """Subclass this for a custom agent. List the agents that it invokes to give each its own actor."""

    kind = "agent"
    request_codec = _InputCodec(AgentInput)

    def __init__(
        self,
        name: str,
        *,
        description: str = "",
        output_type: type[Out] = str,  # type: ignore[assignment]
        subagents: Sequence["BaseAgent[Any]"] = (),
        replicas: int | None = None,
    ) -> None:
        if not isinstance(name, str) or not name:
            raise DefinitionError('An agent takes its name first: Agent("clerk", model).')
        super().__init__(name, description, replicas)
        self.reply_codec = Codec(output_type)
        self.subagents = tuple(subagents)

    @abstractmethod
    async def run(self, messages: Sequence[Message], ctx: Context) -> Out:
        """Produce the output. This restarts after a pause or a crash, so effects belong in `ctx.step`."""

    def parts(self) -> Iterable[Definition]:
        return self.subagents

    async def serve(self, request: AgentInput, frame: Frame) -> Out:
        return await FlowAgent(self).run(as_messages(request), frame)

    def as_tool(
        self,
        *,
        name: str | None = None,
        description: str | None = None,
        approval: Approval = False,
        return_direct: bool = False,
    ) -> "AgentTool":
        options = ToolOptions(approval=approval, return_direct=return_direct)
        return AgentTool(self, name or self.name, description or self.description, options)


class AgentTool(Tool):
    """A call goes to the agent's own actor, with a clean context. Its pauses pass up to the caller."""

    parameters = {  # noqa: RUF012
        "type": "object",
        "properties": {"request": {"type": "string", "description": "The task, with all that is needed to do it."}},
        "required": ["request"],
        "additionalProperties": False,
    }

    def __init__(self, agent: BaseAgent[Any], name: str, description: str, options: ToolOptions) -> None:
        self.agent, self.name, self.options = agent, name, options
        self.description = description or f"Hand a task to the agent {agent.name}."

    @property
    def effect(self) -> Effect:
        return "none"

    def parts(self) -> Iterable[Definition]:
        return [self.agent]

    def placement(self, shared: Placement) -> Placement:
        return self.agent.placement

    def check(self, arguments: dict[str, Any]) -> dict[str, Any]:
        if arguments.keys() != {"request"} or not isinstance(arguments["request"], str):
            raise ToolError('Invalid arguments: give the task as {"request": "..."}.')
        return arguments

    async def run(self, arguments: dict[str, Any], ctx: Context) -> Any:
        return await self.agent.serve(arguments["request"], ctx.frame)
