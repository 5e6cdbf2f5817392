"""Recording a stream's chunks beside their joined value, which may have dropped some or run them together."""

from collections.abc import Awaitable, Callable, Sequence
from contextlib import suppress
from typing import Any

from greenroom.core.codec import IllTyped, pack
from greenroom.core.frame import Frame
from greenroom.core.steps.step import Step
from greenroom.core.streams.joining import join
from greenroom.schema.chunks import Chunk

_NOTE = "chunks"


def keep_chunks(step: Step[Any]) -> Callable[[], Awaitable[Sequence[Any]]]:
    """Return what gives the step's chunks after it is performed, for a reader who does not get them as they come."""
    work, codec, journal = step.work, step.codec, step.frame.env.journal

    async def work_and_keep(frame: Frame) -> Any:
        frame.scope.keeps_chunks = True
        value = await work(frame)
        chunks, redactor = frame.scope.chunks, frame.env.redactor
        if len(chunks) < 2 or any(map(_is_from_model, chunks)):
            return value
        if journal is None:
            frame.scope.notes[_NOTE] = chunks
            return value
        # Chunks that do not fit the type by themselves are only fragments of the value.
        with suppress(IllTyped):
            chunks = [redactor.value(codec, each) for each in chunks]
            # Apart, the chunks would give away a match that spans them.
            if not redactor or codec.dump(join(chunks)) == codec.dump(redactor.value(codec, value)):
                frame.scope.notes[_NOTE] = dumped = [codec.dump(each) for each in chunks]
                # The chunks have a limit of their own, and take nothing from the value's.
                frame.scope.outcome_limit += len(pack(dumped))
        return value

    async def kept() -> Sequence[Any]:
        chunks: Sequence[Any] = step.notes.get(_NOTE, ())
        return [step.frame.rebuild(codec, each) for each in chunks] if journal else chunks

    step.work = work_and_keep
    return kept


def _is_from_model(chunk: Any) -> bool:
    """A Message holds all that its chunks did."""
    return any(map(_is_from_model, chunk.values())) if isinstance(chunk, dict) else isinstance(chunk, Chunk)
