"""What every chat model provides, and the ways to give one to an agent."""

import copy
from abc import ABC, abstractmethod
from collections.abc import AsyncGenerator, Awaitable, Callable, Sequence
from dataclasses import replace
from typing import Self

from greenroom.components.models.step import model_step
from greenroom.context import Context
from greenroom.core.addresses import digest
from greenroom.core.codec import MESSAGES
from greenroom.core.frame import current_frame
from greenroom.core.functions import call_anywhere
from greenroom.core.journal.records import CallId
from greenroom.core.steps.calls import DurableCall
from greenroom.schema.chunks import Chunk, join_chunks
from greenroom.schema.errors import DefinitionError
from greenroom.schema.messages import Message, ToolSpec


class ChatModel(ABC):
    """A chat model. A subclass implements `stream`. It is sent to actors, so it opens its clients on first use."""

    name: str
    tools: Sequence[ToolSpec] = ()
    # The longest reply, which a run with a token budget reserves before each call.
    max_tokens: int | None = None

    @abstractmethod
    def stream(self, messages: Sequence[Message]) -> AsyncGenerator[Chunk, None]:
        """Yield the reply as it is produced. A reply that was cut short raises ModelError."""

    async def generate(self, messages: Sequence[Message]) -> Message:
        """The whole reply. Inside a run this is a recorded step, known by its messages and counted in usage."""
        if (frame := current_frame.get()) is None:
            return join_chunks([chunk async for chunk in self.stream(messages)])
        asked = digest(MESSAGES.adapter.dump_python(list(messages), exclude_none=True), size=6)
        call = DurableCall(frame, CallId(f"generate:{asked.hex()}", digest(self.name, size=8)))
        step = model_step(call.frame, self, messages, replace(call.intent, speaker=f"{frame.agent}:generate"))
        return await call.perform(step, has_effects=False)

    def bind_tools(self, tools: Sequence[ToolSpec]) -> Self:
        """Return a copy that offers these tools."""
        bound = copy.copy(self)
        bound.tools = tuple(tools)
        return bound

    def prepare(self) -> None:  # noqa: B027
        """Do slow set-up, such as imports, while an actor starts rather than in its first run."""


ModelSource = ChatModel | Callable[[Context], ChatModel | Awaitable[ChatModel]]


def require_model_source(owner: str, source: object) -> None:
    if isinstance(source, type):
        raise DefinitionError(f"{owner} needs a model object, not a class: write {source.__name__}(...).")
    if not (isinstance(source, ChatModel) or callable(source)):
        example = f"OpenAIChat({source if isinstance(source, str) else 'name'!r})"
        raise DefinitionError(f"{owner} needs a model object, such as {example}, or a function of the Context.")


async def model_from(owner: str, source: ModelSource, ctx: Context) -> ChatModel:
    model = source if isinstance(source, ChatModel) else await call_anywhere(source, ctx)
    if not isinstance(model, ChatModel):
        raise DefinitionError(f"The function given to {owner} must return a model object, not {type(model).__name__}.")
    return model
