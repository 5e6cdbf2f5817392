"""Several wordings of a query, one retriever."""

import re
from collections.abc import Awaitable, Callable, Sequence

from greenroom.components.models.base import ChatModel, chat_model
from greenroom.components.retrieval.protocols import Retriever
from greenroom.components.retrieval.searches import Fuse, fuse_ranks, search_all
from greenroom.core.functions import call_anywhere
from greenroom.schema.documents import Document
from greenroom.schema.errors import DefinitionError
from greenroom.schema.messages import Message

_INSTRUCTION = (
    "The user's message is a search query. Write {count} other queries that would find the same information "
    "in different words. Put each on its own line, and write nothing else."
)
_LIST_MARKER = re.compile(r"^\s*(?:[-*•]|\d{1,2}[.)])\s+")


class MultiQueryRetriever:
    """A retriever that searches for the query and up to `max_rewrites` other wordings, and merges the results.

    `rewrite` is a model, or a function from the query to its other wordings.
    """

    idempotent = True

    def __init__(
        self,
        retriever: Retriever,
        rewrite: ChatModel | str | Callable[[str], Sequence[str] | Awaitable[Sequence[str]]],
        *,
        max_rewrites: int = 5,
        fuse: Fuse = fuse_ranks,
    ) -> None:
        if max_rewrites < 1:
            raise DefinitionError("max_rewrites must be 1 or more.")
        self._retriever, self._max_rewrites, self._fuse = retriever, max_rewrites, fuse
        self._rewrite = chat_model(rewrite) if isinstance(rewrite, str) else rewrite

    async def invoke(self, input: str) -> list[Document]:
        wordings = (each.strip() for each in [input, *await self._rewrites(input)])
        queries = list(dict.fromkeys(filter(None, wordings)))[: self._max_rewrites + 1]
        return self._fuse(await search_all(input, {query: (self._retriever, query) for query in queries}))

    async def _rewrites(self, query: str) -> list[str]:
        if not isinstance(self._rewrite, ChatModel):
            wordings = await call_anywhere(self._rewrite, query)
            return [wordings] if isinstance(wordings, str) else list(wordings)
        instruction = Message.system(_INSTRUCTION.format(count=self._max_rewrites))
        reply = await self._rewrite.generate([instruction, Message.user(query)])
        return [_LIST_MARKER.sub("", line) for line in reply.text.splitlines()]
