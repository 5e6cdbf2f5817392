"""What every agent provides, and an agent as a tool."""

from abc import abstractmethod
from collections.abc import Iterable, Sequence
from typing import Annotated, Any, Unpack

from pydantic import BaseModel, Field
from typing_extensions import TypeVar

from greenroom.agents.flow import FlowAgent
from greenroom.components.tools.typed_arguments import TypedArguments
from greenroom.compose.runnable import Runnable
from greenroom.compose.runnable_tool import AsToolOptions, RunnableTool
from greenroom.core.codec import MESSAGES, Codec
from greenroom.core.context import Context
from greenroom.core.frame import Frame
from greenroom.core.placement import Definition, Placement
from greenroom.schema.errors import DefinitionError, InvalidInput
from greenroom.schema.messages import Message

Out = TypeVar("Out", default=str)
AgentInput = str | Message | Sequence[Message] | BaseModel
_REQUEST: TypedArguments[str] = TypedArguments(
    Codec(Annotated[str, Field(description="The task, with all that is needed to do it.")]), "request"
)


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
    has_own_actor = True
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

    def as_tool(self, **options: Unpack[AsToolOptions]) -> "AgentTool":
        return AgentTool(self, _REQUEST, **options)


class AgentTool(RunnableTool):
    """A call goes to the agent's own actor, with a clean context. Its pauses pass up to the caller."""

    def placement(self, shared: Placement) -> Placement:
        return self.runnable.placement
