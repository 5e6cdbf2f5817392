"""Several wordings of a query, one retriever."""

import re
from collections.abc import Awaitable, Callable, Sequence

from greenroom.components.models.base import ChatModel
from greenroom.components.retrieval.protocols import Retriever
from greenroom.components.retrieval.searches import Fuse, fuse_ranks, place_for, search_all
from greenroom.core.codec import MESSAGE
from greenroom.core.frame import Frame, current_frame
from greenroom.core.steps import Step
from greenroom.core.threads import call_anywhere
from greenroom.schema.documents import Document
from greenroom.schema.errors import DefinitionError
from greenroom.schema.messages import Message
from greenroom.schema.usage import Usage

_INSTRUCTION = (
    "The user's message is a search query. Write {count} other queries that would find the same information "
    "in different words. Put each on its own line, and write nothing else."
)
_LIST_MARKER = re.compile(r"^\s*(?:[-*•]|\d{1,2}[.)])\s+")


class MultiQueryRetriever:
    """Searches for the query and for up to `max_rewrites` other wordings, and merges the results.

    `rewrite` is a model, or a function from the query to its other wordings.
    """

    idempotent = True

    def __init__(
        self,
        retriever: Retriever,
        rewrite: ChatModel | Callable[[str], Sequence[str] | Awaitable[Sequence[str]]],
        *,
        max_rewrites: int = 5,
        fuse: Fuse = fuse_ranks,
    ) -> None:
        if max_rewrites < 1:
            raise DefinitionError("max_rewrites must be 1 or more.")
        self._retriever, self._rewrite, self._max_rewrites, self._fuse = retriever, rewrite, max_rewrites, fuse

    async def invoke(self, input: str) -> list[Document]:
        wordings = (each.strip() for each in [input, *await self._rewrites(input)])
        queries = list(dict.fromkeys(filter(None, wordings)))[: self._max_rewrites + 1]
        return self._fuse(await search_all(input, {query: (self._retriever, query) for query in queries}))

    async def _rewrites(self, query: str) -> list[str]:
        if not isinstance(self._rewrite, ChatModel):
            wordings = await call_anywhere(self._rewrite, query)
            return [wordings] if isinstance(wordings, str) else list(wordings)
        reply = await _ask(self._rewrite, _INSTRUCTION.format(count=self._max_rewrites), query)
        return [_LIST_MARKER.sub("", line) for line in reply.text.splitlines()]


async def _ask(model: ChatModel, instruction: str, query: str) -> Message:
    """In a run the call is recorded and counted, but its text is not streamed to the run's readers."""
    messages, frame = [Message.system(instruction), Message.user(query)], current_frame.get()
    if frame is None:
        return await model.generate(messages)
    agent = frame.agent or MultiQueryRetriever.__name__

    async def call(inside: Frame) -> Message:
        reply = await model.generate(messages)
        inside.scope.usage = [agent, *(reply.usage or Usage(model_calls=1)).counts()]
        return reply

    step = Step(place_for(frame, "rewrite", query), "model", MESSAGE, call, about={"agent": agent})
    return await frame.scope.track(step.perform)
