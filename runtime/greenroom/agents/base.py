"""What every agent provides, and an agent as a tool."""

from abc import abstractmethod
from collections.abc import Iterable, Sequence
from typing import Annotated, Any, Unpack

from pydantic import BaseModel, Field
from typing_extensions import TypeForm, TypeVar

from greenroom.agents.attribution import attributed
from greenroom.agents.flow_agent import FlowAgent
from greenroom.agents.transfer import ConversationTool
from greenroom.components.tools.typed_arguments import TypedArguments
from greenroom.compose.runnable import AsToolOptions, Runnable, RunnableTool
from greenroom.context import Context
from greenroom.core.addresses import segment
from greenroom.core.codec import MESSAGES, Codec
from greenroom.core.frame import Frame
from greenroom.core.placement import Definition, Placement
from greenroom.schema.errors import DefinitionError
from greenroom.schema.messages import Message, as_messages

Out = TypeVar("Out", default=str)
AgentInput = str | Message | Sequence[Message] | BaseModel
_REQUEST: TypedArguments[str] = TypedArguments(
    Codec(Annotated[str, Field(description="The task, with all that is needed to do it.")]), "request"
)


class _InputCodec(Codec[AgentInput]):
    def dump(self, value: AgentInput) -> Any:
        return MESSAGES.dump(as_messages(value))

    def load(self, data: Any) -> AgentInput:
        return MESSAGES.load(data)


class BaseAgent(Runnable[AgentInput, Out]):
    """Subclass this for a custom agent. List the agents that it invokes to give each its own actor."""

    kind = "agent"
    has_own_actor = True
    request_codec = _InputCodec(AgentInput)

    def __init__(
        self,
        name: str,
        *,
        description: str = "",
        output_type: TypeForm[Out] = str,  # type: ignore[assignment]
        subagents: Sequence["BaseAgent[Any]"] = (),
        output_key: str | None = None,
        replicas: int | None = None,
    ) -> None:
        if not isinstance(name, str) or not name:
            raise DefinitionError('An agent takes its name first: Agent("clerk", model).')
        super().__init__(name, description, replicas)
        self.reply_codec = Codec(output_type)
        if not isinstance(subagents, Sequence) or not all(isinstance(each, BaseAgent) for each in subagents):
            raise DefinitionError(f"The agents under {name!r} must be a list of agents.")
        self.subagents, self.output_key = tuple(subagents), output_key

    @abstractmethod
    async def run(self, messages: Sequence[Message], ctx: Context) -> Out:
        """Produce the output. This restarts after a pause or a crash, so effects belong in `ctx.step`."""

    def parts(self) -> Iterable[Definition]:
        return self.subagents

    async def serve(self, request: AgentInput, frame: Frame) -> Out:
        return await FlowAgent(self).run(as_messages(request), frame)

    def as_tool(
        self, *, input_type: Any = str, history: bool = False, **options: Unpack[AsToolOptions]
    ) -> "AgentTool | HistoryAgentTool":
        """The tool's parameters are the fields of `input_type`. With `history`, the caller's messages come first."""
        arguments = _REQUEST if input_type is str else TypedArguments(Codec(input_type), "request")
        tool = AgentTool(self, arguments, **options)
        return HistoryAgentTool(tool) if history else tool


class AgentTool(RunnableTool):
    """A call goes to the agent's own actor, with a clean context. Its pauses pass up to the caller."""

    def placement(self, shared: Placement) -> Placement:
        return self.runnable.placement

    def request(self, arguments: dict[str, Any]) -> str:
        return self.arguments.as_text(arguments)


class HistoryAgentTool(ConversationTool):
    """The caller's messages travel with the call to the agent's actor. Only the call's own arguments are stored."""

    always_counted = True

    def __init__(self, tool: AgentTool) -> None:
        self._tool, self.name, self.description = tool, tool.name, tool.description
        self.parameters, self.options = tool.parameters, tool.options

    def parts(self) -> Iterable[Definition]:
        return self._tool.parts()

    def check(self, arguments: dict[str, Any]) -> dict[str, Any]:
        return self._tool.check(arguments)

    async def needs_approval(self, arguments: dict[str, Any], ctx: Context) -> bool:
        return await self._tool.needs_approval(arguments, ctx)

    async def run(self, arguments: dict[str, Any], ctx: Context) -> Any:
        frame, agent = ctx.frame, self._tool.runnable
        request = Message.user(self._tool.request(arguments))
        messages = [*attributed(frame.agent, self.conversation()[:-1]), request]
        return await agent.step(frame.at(segment(agent.name)), messages).perform()
