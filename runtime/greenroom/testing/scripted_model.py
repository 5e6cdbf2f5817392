"""A chat model that plays a script."""

import asyncio
from collections.abc import AsyncGenerator, Sequence

from greenroom.components.models.base import ChatModel
from greenroom.schema.errors import ModelError
from greenroom.schema.messages import Block, Chunk, Message
from greenroom.schema.usage import Price
from greenroom.testing.api_rules import check_pairing, check_tool_names
from greenroom.testing.replies import Reply, Wait
from greenroom.testing.script import Decide, Script, turn_of


class ScriptedModel(ChatModel):
    """Gives reply N to a history with N assistant messages, or asks one function of the messages.

    It keeps no state, so its copies in other actors and processes all agree.
    """

    def __init__(self, *replies: Reply | Decide, name: str = "scripted", price: Price | None = None) -> None:
        self.name, self.price = name, price
        self._script = Script(replies)

    def unused(self, history: Sequence[Message]) -> list[Reply]:
        """The replies that this conversation has not reached."""
        return list(self._script.replies[turn_of(history) :])

    async def stream(self, messages: Sequence[Message]) -> AsyncGenerator[Chunk, None]:
        check_tool_names(tool.name for tool in self.tools)
        check_pairing(messages)
        started = False
        for attempt in await self._script.attempts(messages):
            if started:
                yield Chunk(restart=True)
                started = False
            for index, step in attempt.steps:
                if isinstance(step, Block):
                    # Let other tasks, and a cancel, in between chunks as a network would.
                    await asyncio.sleep(0)
                    started = True
                    yield Chunk(((index, step),))
                elif isinstance(step, Wait):
                    await step.elapse()
                else:
                    failure = step if isinstance(step, Exception) else ModelError(f"Scripted fault: {step}")
                    break
            else:
                yield Chunk(finish_reason=attempt.finish_reason, usage=attempt.usage)
                return
        raise failure.with_traceback(None)
