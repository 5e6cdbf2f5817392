"""A step's output while the step is still producing it."""

import asyncio
from collections.abc import AsyncGenerator, Awaitable, Callable, Sequence
from typing import Any

from greenroom.core.streams.joining import as_chunk
from greenroom.core.tasks import cancel_and_wait, error_of
from greenroom.schema.errors import ModelError

# How far a producer may run ahead of its fastest reader.
LEAD = 64


class StreamRestarted(ModelError, code="stream_restarted"):
    """The chunks read so far are void, because the work that made them is being tried again."""


class Pipe:
    """A stream from one step to others. It runs `produce`, which sends chunks and returns their recorded value.

    A step that is replayed sends nothing, and its readers get the chunks on record.
    """

    # Once it has ended, gives the chunks that were recorded with its value, if any were.
    kept: Callable[[], Awaitable[Sequence[Any]]] | None = None

    def __init__(self, produce: Callable[["Pipe"], Awaitable[Any]]) -> None:
        self._chunks: list[Any] = []
        self._asked_for = 0
        self.is_void = self._unleashed = False
        self._changed = asyncio.Event()
        self.task = asyncio.ensure_future(produce(self))
        self.task.add_done_callback(self._notify)

    @classmethod
    def of(cls, chunks: Sequence[Any], value: Any) -> "Pipe":
        """A stream that has ended already."""

        async def produce(pipe: Pipe) -> Any:
            pipe._chunks += chunks
            return value

        return cls(produce)

    def keep(self, chunks: Sequence[Any]) -> None:
        async def kept() -> Sequence[Any]:
            return chunks

        self.kept = kept

    async def send(self, chunk: Any) -> None:
        if self.is_void:
            return
        self._chunks.append(chunk)
        self._notify()
        while not self._unleashed and len(self._chunks) > self._asked_for + LEAD:
            await self._changed.wait()

    def push(self, chunk: Any) -> None:
        """Send without waiting for any reader."""
        self._chunks.append(chunk)
        self._notify()

    def void(self) -> None:
        if self._chunks:
            self.is_void = self._unleashed = True
            self._notify()

    async def flowing(self) -> bool:
        """Wait for the first chunk, or for the end if none comes."""
        while not (self._chunks or self.task.done()):
            await self._changed.wait()
        return not self.task.done()

    def unleash(self) -> None:
        """Let the producer run to its end, whether or not anyone reads on."""
        self._unleashed = True
        self._notify()

    async def value(self) -> Any:
        self.unleash()
        if not self.task.done():
            await asyncio.wait([self.task])
        return self.task.result()

    async def on_record(self) -> Sequence[Any]:
        """Wait for the end, and give the chunks that any replay would: those kept, or else the value as one."""
        value = await self.value()
        return (self.kept and await self.kept()) or [value]

    async def read(self, chunk_type: Any = Any) -> AsyncGenerator[Any, None]:
        position = 0
        while not self.is_void:
            if position < len(self._chunks):
                position += 1
                if position > self._asked_for:
                    self._asked_for = position
                    self._notify()
                yield as_chunk(self._chunks[position - 1], chunk_type)
            elif self.task.done():
                break
            else:
                await self._changed.wait()
        if self.is_void and position:
            raise StreamRestarted(
                "A stream was cut and began again, so the chunks already read are void. "
                "Only a reader that is a node with idempotent=True starts again by itself."
            )
        await self.value()
        for chunk in () if position else await self.on_record():
            yield as_chunk(chunk, chunk_type)

    async def overhear(self) -> AsyncGenerator[Any, None]:
        """The chunks, for one who must not set the producer's pace. They just end if it fails."""
        position = 0
        while not self.is_void:
            if position < len(self._chunks):
                position += 1
                yield self._chunks[position - 1]
            elif not self.task.done():
                await self._changed.wait()
            else:
                if not position and not error_of(self.task):
                    yield self.task.result()
                return

    async def close(self) -> None:
        await cancel_and_wait([self.task])
        error_of(self.task)

    def _notify(self, *_: object) -> None:
        self._changed.set()
        self._changed.clear()


async def value_of(output: Any) -> Any:
    return await output.value() if isinstance(output, Pipe) else output
