"""A vector index in one file."""

import math
import os
import threading
from collections import Counter
from collections.abc import Mapping, Sequence
from copy import copy
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any, Self

from greenroom.components.models.step import current_run
from greenroom.components.retrieval.protocols import Embedder, Indexer, Retriever
from greenroom.core.codec import json_form, plain_data
from greenroom.core.functions import call_anywhere
from greenroom.core.journal.protocol import DEFAULT_TENANT
from greenroom.schema.documents import Document
from greenroom.schema.errors import DefinitionError, InvalidInput, ModelError

if TYPE_CHECKING:
    from greenroom.components.retrieval.index_file import IndexFile


class SQLiteIndex:
    """A vector index and DocumentStore in one SQLite file.

    Search is by exact cosine, through sqlite-vec. It holds nothing open, so it can go to any actor.

    Each call sees one collection of one tenant: that of its run, or else, in the main thread, the default one.
    """

    def __init__(self, path: str | os.PathLike[str], embedder: Embedder, *, collection: str = "default") -> None:
        if os.fspath(path) in ("", ":memory:"):
            raise DefinitionError("An index needs a file, which its actors share. Give it a path.")
        # An actor may have another working directory.
        self._path = Path(path).expanduser().absolute()
        self._embedder, self._collection = embedder, collection
        self._tenant: str | None = None

    def for_tenant(self, tenant: str) -> Self:
        """A view of this tenant's documents, whichever run uses it."""
        if not isinstance(tenant, str):
            raise InvalidInput(f"A tenant's name is text, not {tenant!r}.")
        view = copy(self)
        view._tenant = tenant
        return view

    def indexer(self, *, prune: bool = False) -> Indexer:
        """With `prune`, each call also removes every document that it was not given."""
        return IndexWriter(self, prune)

    def retriever(
        self, *, top_k: int = 4, threshold: float | None = None, where: Mapping[str, Any] | None = None
    ) -> Retriever:
        """The `top_k` nearest documents whose metadata matches `where` and whose score is at least `threshold`."""
        if not isinstance(top_k, int) or top_k < 1 or (threshold is not None and not -1 <= threshold <= 1):
            raise InvalidInput("top_k must be a whole number from 1, and threshold a similarity from -1 to 1.")
        return IndexSearch(self, top_k, threshold, json_form(plain_data(dict(where or {}))))

    async def delete(self, ids: Sequence[str]) -> None:
        """Remove these documents, and all chunks of those that are sources."""
        await call_anywhere(self._file().delete, _listed(ids))

    async def put(self, documents: Sequence[Document]) -> None:
        """Keep documents for `get`, without making them findable."""
        await call_anywhere(self._file().write, _checked(documents), None, False)

    async def get(self, ids: Sequence[str]) -> list[Document]:
        documents: list[Document] = await call_anywhere(self._file().get, _listed(ids))
        return documents

    def _file(self) -> "IndexFile":
        from greenroom.components.retrieval.index_file import IndexFile

        tenant = _present_tenant() if self._tenant is None else self._tenant
        return IndexFile(self._path, tenant, self._collection, self._embedder.name)

    async def _embed(self, texts: list[str]) -> list[list[float]]:
        vectors = await self._embedder.invoke(texts) if texts else []
        has_direction = all(0 < math.hypot(*vector) < math.inf for vector in vectors)
        if len(vectors) != len(texts) or len(set(map(len, vectors))) > 1 or not has_direction:
            raise ModelError(
                f"Embedder {self._embedder.name!r} must give each text one finite, non-zero vector, all of one length."
            )
        return vectors


@dataclass(frozen=True)
class IndexWriter:
    """The Indexer of a SQLiteIndex."""

    index: SQLiteIndex
    prune: bool
    idempotent = True

    async def invoke(self, input: Sequence[Document]) -> list[str]:
        file, documents = self.index._file(), _checked(input)
        texts = list(dict.fromkeys(each.text for each in documents if each.text.strip()))
        vectors = dict(zip(texts, await self.index._embed(texts), strict=True))
        await call_anywhere(file.write, documents, vectors, self.prune)
        return [each.id for each in documents if each.text in vectors]


@dataclass(frozen=True)
class IndexSearch:
    """The Retriever of a SQLiteIndex."""

    index: SQLiteIndex
    top_k: int
    threshold: float | None
    where: dict[str, Any]
    idempotent = True

    async def invoke(self, input: str) -> list[Document]:
        if not isinstance(input, str) or not input.strip():
            raise InvalidInput("A query is text that is not blank.")
        file, (vector,) = self.index._file(), await self.index._embed([input])
        found = await call_anywhere(file.nearest, vector, self.top_k, self._accepts if self.where else None)
        return [each for each in found if self.threshold is None or each.score >= self.threshold]

    def _accepts(self, metadata: dict[str, Any]) -> bool:
        return all(
            key in metadata and any(value in _listed(metadata[key]) for value in _listed(wanted))
            for key, wanted in self.where.items()
        )


def _present_tenant() -> str:
    env = current_run()
    if env and env.journal.durable:
        return env.run.tenant
    # A thread that a tool starts does not inherit its run. As the default tenant, all such would share documents.
    if threading.current_thread() is not threading.main_thread():
        raise InvalidInput(
            "The index cannot tell which tenant this thread works for. "
            'Use index.for_tenant(ctx.tenant), or index.for_tenant("default") if there is only one.'
        )
    return DEFAULT_TENANT


def _listed(value: Any) -> list[Any]:
    return list(value) if isinstance(value, list | tuple | set | frozenset) else [value]


def _checked(documents: Sequence[Document]) -> list[Document]:
    listed = list(documents)
    if not all(isinstance(each, Document) and isinstance(each.id, str) and each.id for each in listed):
        raise InvalidInput("An index takes a list of Documents, each with text for an id.")
    if repeated := [name for name, count in Counter(each.id for each in listed).items() if count > 1]:
        raise InvalidInput(f"Two documents have the id {repeated[0]!r}, so one would be lost. Give each its own.")
    return listed
