"""Cutting documents into chunks."""

import re
from collections.abc import Sequence

from greenroom.core.addresses import digest
from greenroom.core.extras import needing_extra
from greenroom.core.functions import call_anywhere
from greenroom.schema.documents import Document, Origin
from greenroom.schema.errors import DefinitionError

_HEADINGS = re.compile(r"#{1,6} .*(?:\n+#{1,6} .*)*")


class TextSplitter:
    """A splitter that keeps each chunk within `size` characters.

    It cuts at the largest boundary that allows this: paragraph, line, sentence, word.

    Neighbours share up to `overlap` characters. With `markdown`, headings and blocks are boundaries too.
    """

    idempotent = True

    def __init__(self, size: int = 1000, *, overlap: int = 0, markdown: bool = False) -> None:
        if not 0 <= overlap < size:
            raise DefinitionError("overlap must be 0 or more, and less than size.")
        self._size, self._overlap, self._markdown = size, overlap, markdown

    async def invoke(self, input: Sequence[Document]) -> list[Document]:
        chunks: list[Document] = await call_anywhere(lambda: [chunk for each in input for chunk in self._split(each)])
        return chunks

    def _split(self, document: Document) -> list[Document]:
        text, earlier = document.text.encode(errors="replace").decode(), document.origin
        revision = digest([earlier.revision if earlier else text, self._size, self._overlap, self._markdown], size=8)
        origin = Origin(document.id, earlier.source if earlier else document.id, revision.hex())
        # One blank chunk tells an index that the document's earlier text is gone.
        pieces = self._join_headings(self._cut(text, self._size)) or [""]
        return [
            Document(f"{document.id}#{number}", piece, dict(document.metadata), origin=origin)
            for number, piece in enumerate(pieces, 1)
        ]

    def _cut(self, text: str, size: int) -> list[str]:
        with needing_extra("retrieval"):
            from semantic_text_splitter import MarkdownSplitter, TextSplitter

        return (MarkdownSplitter if self._markdown else TextSplitter)(size, min(self._overlap, size - 1)).chunks(text)

    def _join_headings(self, pieces: list[str]) -> list[str]:
        """A heading by itself would match queries well and answer none."""
        joined: list[str] = []
        for piece in pieces:
            room = self._size - len(joined[-1]) - 2 if joined else 0
            if self._markdown and room > self._size // 2 and _HEADINGS.fullmatch(joined[-1]):
                first, *rest = self._cut(piece, room) or [""]
                joined[-1:] = [f"{joined[-1]}\n\n{first}", *rest]
            else:
                joined.append(piece)
        return joined
