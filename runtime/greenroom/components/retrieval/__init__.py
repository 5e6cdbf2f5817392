"""Loading, splitting, indexing and finding documents."""

from greenroom.components.retrieval.folder_loader import FolderLoader
from greenroom.components.retrieval.multi_query import MultiQueryRetriever
from greenroom.components.retrieval.parents import ParentIndexer, ParentRetriever
from greenroom.components.retrieval.protocols import DocumentStore, Embedder, Indexer, Loader, Retriever, Splitter
from greenroom.components.retrieval.router import RouterRetriever
from greenroom.components.retrieval.sqlite_index import SQLiteIndex
from greenroom.components.retrieval.text_splitter import TextSplitter
from greenroom.schema.documents import Document, Origin

__all__ = [
    "Document",
    "DocumentStore",
    "Embedder",
    "FolderLoader",
    "Indexer",
    "Loader",
    "MultiQueryRetriever",
    "Origin",
    "ParentIndexer",
    "ParentRetriever",
    "Retriever",
    "RouterRetriever",
    "SQLiteIndex",
    "Splitter",
    "TextSplitter",
]
