"""One query, several retrievers."""

from collections.abc import Awaitable, Callable, Mapping, Sequence

from greenroom.components.retrieval.protocols import Retriever
from greenroom.components.retrieval.searches import Fuse, fuse_ranks, search_all
from greenroom.core.functions import call_anywhere
from greenroom.schema.documents import Document
from greenroom.schema.errors import DefinitionError


class RouterRetriever:
    """A retriever that searches those that `route` names for a query, or else all of them, and merges the results."""

    idempotent = True

    def __init__(
        self,
        retrievers: Mapping[str, Retriever],
        *,
        route: Callable[[str], Sequence[str] | Awaitable[Sequence[str]]] | None = None,
        fuse: Fuse = fuse_ranks,
    ) -> None:
        if not retrievers:
            raise DefinitionError("A RouterRetriever needs at least one retriever.")
        self._retrievers, self._route, self._fuse = dict(retrievers), route, fuse

    async def invoke(self, input: str) -> list[Document]:
        chosen = await call_anywhere(self._route, input) if self._route else self._retrievers
        names = [chosen] if isinstance(chosen, str) else list(chosen)
        if unknown := [name for name in names if name not in self._retrievers]:
            raise DefinitionError(f"The route chose {unknown[0]!r}, which is not one of {list(self._retrievers)}.")
        return self._fuse(await search_all(input, {name: (self._retrievers[name], input) for name in names}))
