"""What every chat model provides."""

import copy
from abc import ABC, abstractmethod
from collections.abc import AsyncGenerator, Sequence
from typing import Self

from greenroom.schema.chunks import Chunk, join_chunks
from greenroom.schema.messages import Message, ToolSpec


class ChatModel(ABC):
    """A subclass implements `stream`. It is sent to actors, so it opens its clients on first use."""

    name: str
    tools: Sequence[ToolSpec] = ()

    @abstractmethod
    def stream(self, messages: Sequence[Message]) -> AsyncGenerator[Chunk, None]:
        """Yield the reply as it is produced. A reply that was cut short raises ModelError."""

    async def generate(self, messages: Sequence[Message]) -> Message:
        return join_chunks([chunk async for chunk in self.stream(messages)])

    def bind_tools(self, tools: Sequence[ToolSpec]) -> Self:
        """Return a copy that offers these tools."""
        bound = copy.copy(self)
        bound.tools = tuple(tools)
        return bound

    def prepare(self) -> None:  # noqa: B027
        """Do slow set-up, such as imports, while an actor starts rather than in its first run."""
