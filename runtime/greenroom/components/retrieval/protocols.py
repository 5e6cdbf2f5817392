"""What each kind of retrieval component does. Anything with a matching `invoke` fits, a compiled graph included."""

from collections.abc import Sequence
from typing import Protocol

from greenroom.schema.documents import Document

# The key, in a document's metadata, of the folder that its id is relative to.
LOADED_FROM = "loaded_from"


class Loader(Protocol):
    async def invoke(self, input: str, /) -> list[Document]:
        """Read the documents at a path or URL."""


class Splitter(Protocol):
    async def invoke(self, input: Sequence[Document], /) -> list[Document]:
        """Cut documents into chunks, each with an id of its own and an `origin`."""


class Embedder(Protocol):
    @property
    def name(self) -> str:
        """The model. An index refuses to compare the vectors of two."""

    async def invoke(self, input: Sequence[str], /) -> list[list[float]]:
        """One vector for each text, in order."""


class Indexer(Protocol):
    async def invoke(self, input: Sequence[Document], /) -> list[str]:
        """Make documents findable, replacing their earlier versions, and return their ids."""


class Retriever(Protocol):
    async def invoke(self, input: str, /) -> list[Document]:
        """The documents that match a query, best first."""


class DocumentStore(Protocol):
    """Holds whole documents by id, for a ParentRetriever."""

    async def put(self, documents: Sequence[Document], /) -> None: ...

    async def get(self, ids: Sequence[str], /) -> list[Document]:
        """Those that exist, in the order asked for."""
