"""What each kind of retrieval component does. Anything with a matching `invoke` fits, a compiled graph included."""

from collections.abc import Sequence
from typing import Protocol

from greenroom.schema.documents import Document

# The key, in a document's metadata, of the folder that its id is relative to.
LOADED_FROM = "loaded_from"


class Loader(Protocol):
    """A component that reads documents from a source."""

    async def invoke(self, input: str, /) -> list[Document]:
        """Read the documents at a path or URL."""


class Splitter(Protocol):
    """A component that cuts documents into chunks."""

    async def invoke(self, input: Sequence[Document], /) -> list[Document]:
        """Cut documents into chunks, each with an id of its own and an `origin`."""


class Embedder(Protocol):
    """A component that turns texts into vectors."""

    @property
    def name(self) -> str:
        """The model. An index refuses to compare the vectors of two."""

    async def invoke(self, input: Sequence[str], /) -> list[list[float]]:
        """One vector for each text, in order."""


class Indexer(Protocol):
    """A component that stores documents for a retriever to find."""

    async def invoke(self, input: Sequence[Document], /) -> list[str]:
        """Make documents findable, replacing their earlier versions, and return their ids."""


class Retriever(Protocol):
    """A component that finds documents for a query."""

    async def invoke(self, input: str, /) -> list[Document]:
        """The documents that match a query, best first."""


class DocumentStore(Protocol):
    """A store of whole documents by id, for a ParentRetriever."""

    async def put(self, documents: Sequence[Document], /) -> None: ...

    async def get(self, ids: Sequence[str], /) -> list[Document]:
        """Those that exist, in the order asked for."""
