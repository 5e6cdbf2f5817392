"""Searching small chunks, and returning the documents that they came from."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

from greenroom.components.retrieval.protocols import DocumentStore, Indexer, Retriever, Splitter
from greenroom.schema.documents import Document
from greenroom.schema.errors import DefinitionError


@dataclass(frozen=True)
class ParentIndexer:
    """An indexer that keeps each document in `parents`, indexes its chunks, and returns the chunks' ids."""

    splitter: Splitter
    indexer: Indexer
    parents: DocumentStore
    idempotent = True

    async def invoke(self, input: Sequence[Document]) -> list[str]:
        chunks = await self.splitter.invoke(input)
        # In this order, no search finds a chunk before its parent is there.
        await self.parents.put(input)
        return await self.indexer.invoke(chunks)


@dataclass(frozen=True)
class ParentRetriever:
    """A retriever that returns each matching chunk's parent once, with the rank and score of its best chunk."""

    retriever: Retriever
    parents: DocumentStore
    idempotent = True

    async def invoke(self, input: str) -> list[Document]:
        scores: dict[str, float | None] = {}
        for chunk in await self.retriever.invoke(input):
            scores.setdefault(chunk.origin.parent if chunk.origin else chunk.id, chunk.score)
        found = {parent.id: parent for parent in await self.parents.get(list(scores))}
        if missing := [name for name in scores if name not in found]:
            raise DefinitionError(f"The parent {missing[0]!r} of a match is not stored. Index it with a ParentIndexer.")
        return [replace(found[name], score=score) for name, score in scores.items()]
