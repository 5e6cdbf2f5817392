"""Running several searches at once, and merging what they find."""

import asyncio
from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from functools import partial

from greenroom.components.retrieval.protocols import Retriever
from greenroom.core.addresses import digest
from greenroom.core.codec import Codec
from greenroom.core.frame import Frame, current_frame
from greenroom.core.futures import cancel_and_wait
from greenroom.core.steps.parallel import together
from greenroom.core.steps.step import Step
from greenroom.schema.documents import Document

Fuse = Callable[[Mapping[str, Sequence[Document]]], list[Document]]

_DOCUMENTS: Codec[list[Document]] = Codec(list[Document])
_RANK_OFFSET = 60


async def search_all(query: str, searches: Mapping[str, tuple[Retriever, str]]) -> dict[str, list[Document]]:
    """One failure fails them all. In a run each search is a step, which keeps the steps inside them apart."""
    if not searches:
        return {}
    if frame := current_frame.get():
        place = frame.at(frame.scope.calls.count(frame.address, f"search:{digest(query, size=8).hex()}"))
        steps = [
            Step(place.at(digest(label, size=8).hex()), "step", _DOCUMENTS, partial(_search, *search))
            for label, search in searches.items()
        ]
        found = await frame.scope.tracker.track(partial(together, frame, [step.perform for step in steps]))
    else:
        tasks = [asyncio.create_task(retriever.invoke(text)) for retriever, text in searches.values()]
        try:
            found = await asyncio.gather(*tasks)
        finally:
            await cancel_and_wait(tasks)
    return dict(zip(searches, found, strict=True))


async def _search(retriever: Retriever, query: str, _: Frame) -> list[Document]:
    return await retriever.invoke(query)


def fuse_ranks(rankings: Mapping[str, Sequence[Document]]) -> list[Document]:
    """Reciprocal rank fusion: each ranking adds 1 / (60 + rank from 0) to a document's score."""
    # Two indexes may use one id for different documents, so the text has to agree too.
    documents: dict[tuple[str, str], Document] = {}
    scores: defaultdict[tuple[str, str], float] = defaultdict(float)
    for ranking in rankings.values():
        for rank, (key, document) in enumerate({(each.id, each.text): each for each in ranking}.items()):
            documents.setdefault(key, document)
            scores[key] += 1 / (_RANK_OFFSET + rank)
    return [replace(documents[key], score=scores[key]) for key in sorted(scores, key=lambda key: -scores[key])]
