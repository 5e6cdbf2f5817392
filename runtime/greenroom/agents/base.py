"""What every agent provides."""

from abc import abstractmethod
from collections.abc import Iterable, Sequence
from typing import Annotated, Any, Unpack

from pydantic import BaseModel, Field
from typing_extensions import TypeForm, TypeVar

from greenroom.agents.agent_tool import AgentTool, HistoryAgentTool
from greenroom.agents.chat import Chat
from greenroom.agents.flow_agent import FlowAgent
from greenroom.components.tools.typed_arguments import TypedArguments
from greenroom.compose.runnable import AsToolOptions, Runnable
from greenroom.context import Context
from greenroom.core.codec import MESSAGES, Codec
from greenroom.core.frame import Frame
from greenroom.core.placement import Definition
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
    """An agent: something that answers messages, on an actor of its own.

    Subclass this for a custom agent. List the agents that it invokes to give each its own actor.
    """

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

    @property
    def flow(self) -> FlowAgent[Out]:
        return FlowAgent(self)

    def parts(self) -> Iterable[Definition]:
        return self.subagents

    async def serve(self, request: AgentInput, frame: Frame) -> Out:
        return await self.flow.serve(as_messages(request), frame)

    def chat(self) -> Chat[Out]:
        """Begin a conversation of several turns with this agent, inside the run that is calling."""
        return Chat(self)

    def as_tool(
        self, *, input_type: Any = str, history: bool = False, **options: Unpack[AsToolOptions]
    ) -> AgentTool | HistoryAgentTool:
        """The tool's parameters are the fields of `input_type`. With `history`, the caller's messages come first."""
        arguments = _REQUEST if input_type is str else TypedArguments(Codec(input_type), "request")
        tool = AgentTool(self, arguments, **options)
        return HistoryAgentTool(tool) if history else tool
