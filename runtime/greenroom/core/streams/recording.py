"""Recording a stream's chunks beside their joined value, which may have dropped some or run them together."""

from collections.abc import Sequence
from contextlib import suppress
from dataclasses import replace
from typing import Any, TypeVar

from greenroom.core.codec import IllTyped
from greenroom.core.frame import Frame
from greenroom.core.journal.records import Done
from greenroom.core.steps.step import Step
from greenroom.core.streams.joining import join
from greenroom.schema.chunks import Chunk

T = TypeVar("T")


def keeping_chunks(step: Step[T]) -> Step[T]:
    """The same step, for a reader who does not get its chunks as they come."""

    async def work(frame: Frame) -> T:
        streams, recorder = frame.scope.streams, frame.env.recorder
        streams.keeps_chunks = True
        value = await step.work(frame)
        if len(streams.chunks) < 2 or any(map(_is_from_model, streams.chunks)):
            return value
        # Chunks that do not fit the type by themselves are only fragments of the value.
        with suppress(IllTyped):
            kept = Done(chunks=recorder.checked([recorder.dump(step.codec, each) for each in streams.chunks]))
            # Apart, the chunks would give away a match that spans them.
            if not recorder.redactor or recorder.dump(step.codec, value) == recorder.dump(
                step.codec, join(kept_chunks(step, kept)), redact=False
            ):
                frame.scope.outcome.done.chunks = kept.chunks
        return value

    return replace(step, work=work)


def kept_chunks(step: Step[T], done: Done) -> Sequence[T]:
    return [step.frame.rebuild(step.codec, each) for each in done.chunks or ()]


def _is_from_model(chunk: Any) -> bool:
    """A Message holds all that its chunks did."""
    return any(map(_is_from_model, chunk.values())) if isinstance(chunk, dict) else isinstance(chunk, Chunk)
