"""Streams of chunks: how they join into values, the Stream that users read, and the Pipe between steps."""

import asyncio
from collections import deque
from collections.abc import AsyncGenerator, AsyncIterable, AsyncIterator, Awaitable, Callable, Mapping, Sequence
from enum import Enum
from functools import partial
from itertools import chain
from operator import itemgetter
from typing import Any, Generic, Self, TypeVar

from greenroom.core.futures import cancel_and_wait, error_of
from greenroom.schema.errors import DefinitionError, LimitReached, ModelError
from greenroom.schema.messages import Chunk, Message, join_chunks

T = TypeVar("T")
Combiner = Callable[[Sequence[Any]], Any]
COPY_BUFFER = 10_000
# How far a producer may run ahead of its fastest reader.
LEAD = 64


def _join_mappings(chunks: Sequence[Mapping[Any, Any]]) -> dict[Any, Any]:
    by_key: dict[Any, list[Any]] = {}
    for chunk in chunks:
        for key, value in chunk.items():
            by_key.setdefault(key, []).append(value)
    return {key: join(values) for key, values in by_key.items()}


def _merge_mappings(values: Sequence[Mapping[Any, Any]]) -> dict[Any, Any]:
    merged: dict[Any, Any] = {}
    for value in values:
        if repeated := merged.keys() & value.keys():
            raise DefinitionError(f"Two inputs both have the key {min(map(repr, repeated))}. Give each its own.")
        merged |= value
    return merged


def _concatenate(lists: Sequence[list[Any]]) -> list[Any]:
    return list(chain.from_iterable(lists))


JOINERS: dict[type, Combiner] = {str: "".join, bytes: b"".join, dict: _join_mappings, list: _concatenate}
# Of numbers and choices, the last one stands.
JOINERS |= {Chunk: join_chunks, **dict.fromkeys([int, float, Enum], itemgetter(-1))}
MERGERS: dict[type, Combiner] = {dict: _merge_mappings, list: _concatenate}


def register_joiner(kind: type[T], joiner: Callable[[Sequence[T]], T]) -> None:
    """Say how the chunks of a stream of `kind` become one value. Do so before opening a Runner."""
    JOINERS[kind] = joiner


def register_merger(kind: type[T], merger: Callable[[Sequence[T]], T]) -> None:
    """Say how values of `kind` from several nodes, in the order of their names, become one input."""
    MERGERS[kind] = merger


def combiner_for(kind: type, registry: Mapping[type, Combiner]) -> Combiner | None:
    # An enum of text has `str` before `Enum` among its bases, but its members are not pieces of text.
    bases = [base for base in kind.__mro__ if issubclass(base, Enum)] if issubclass(kind, Enum) else kind.__mro__
    return next((registry[base] for base in bases if base in registry), None)


def join(chunks: Sequence[Any]) -> Any:
    present = [chunk for chunk in chunks if chunk is not None]
    if not chunks:
        raise DefinitionError("A stream ended without a chunk, so it has no value. Yield at least one.")
    if len(present) <= 1 and not any(isinstance(chunk, Chunk | dict) for chunk in present):
        return present[0] if present else None
    if joiner := combiner_for(type(present[0]), JOINERS):
        return joiner(present)
    name = type(present[0]).__name__
    raise DefinitionError(f"Chunks of {name} cannot be joined. Say how with register_joiner({name}, function).")


def merge(values: Sequence[Any]) -> Any:
    present = [value for value in values if value is not None]
    if len(present) <= 1:
        return present[0] if present else None
    if merger := combiner_for(type(present[0]), MERGERS):
        return merger(present)
    name = type(present[0]).__name__
    raise DefinitionError(
        f"Several values of {name} cannot be merged. "
        f"Give the nodes an output_key, or use register_merger({name}, function)."
    )


def joined_type(chunk_type: Any) -> Any:
    return Message if chunk_type is Chunk else chunk_type


def as_chunk(value: Any, chunk_type: Any) -> Any:
    """A whole value as a stream's only chunk."""
    if chunk_type is Chunk and isinstance(value, Message):
        return Chunk(tuple((None, block) for block in value.content), value.finish_reason, value.usage, value.provider)
    return value


class Stream(Generic[T]):
    """One reader's chunks, made only as they are asked for. Close it, or use `async with`, to leave early."""

    def __init__(self, source: AsyncIterable[T], on_close: Callable[[], Awaitable[None]] | None = None) -> None:
        self._source: AsyncIterator[T] = aiter(source)
        self._on_close = on_close
        self._closed = False

    @classmethod
    def of(cls, *chunks: T) -> "Stream[T]":
        async def each() -> AsyncGenerator[T, None]:
            for chunk in chunks:
                yield chunk

        return cls(each())

    @classmethod
    def merge(cls, *sources: AsyncIterable[T]) -> "Stream[T]":
        """Chunks as they come, with each source's in order."""
        streams = [Stream(source) for source in sources]
        return cls(_interleave(streams), lambda: _close_all(streams))

    def copy(self, count: int = 2, buffer: int = COPY_BUFFER) -> list["Stream[T]"]:
        """Readers that each get every chunk, in place of this one.

        None waits for another: one that falls `buffer` chunks behind fails. The last to close closes the source.
        """
        return _Copies(self, count, buffer).streams

    async def join(self) -> T:
        async with self:
            joined: T = join([chunk async for chunk in self])
        return joined

    def __aiter__(self) -> Self:
        return self

    async def __anext__(self) -> T:
        if self._closed:
            raise StopAsyncIteration
        try:
            return await anext(self._source)
        except Exception:
            await self.aclose()
            raise

    async def aclose(self) -> None:
        if not self._closed:
            self._closed = True
            if close := getattr(self._source, "aclose", None):
                await close()
            if self._on_close:
                await self._on_close()

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *exception: object) -> None:
        await self.aclose()


async def _close_all(streams: Sequence[Stream[T]]) -> None:
    for stream in streams:
        await stream.aclose()


async def _interleave(streams: Sequence[Stream[T]]) -> AsyncGenerator[T, None]:
    reading = {asyncio.ensure_future(anext(stream)): stream for stream in streams}
    try:
        while reading:
            await asyncio.wait(reading, return_when=asyncio.FIRST_COMPLETED)
            for read in [each for each in reading if each.done()]:
                stream = reading.pop(read)
                if not isinstance(read.exception(), StopAsyncIteration):
                    yield read.result()
                    reading[asyncio.ensure_future(anext(stream))] = stream
    finally:
        await cancel_and_wait(reading)
        await asyncio.gather(*reading, return_exceptions=True)


class _Copies(Generic[T]):
    def __init__(self, source: Stream[T], count: int, buffer: int) -> None:
        self._source, self._buffer = source, buffer
        self._backlogs: dict[int, deque[T]] = {number: deque() for number in range(count)}
        self._open = set(self._backlogs)
        self._read: asyncio.Task[None] | None = None
        self._end: BaseException | None = None
        self.streams = [Stream(self._chunks(number), partial(self._close, number)) for number in range(count)]

    async def _chunks(self, number: int) -> AsyncGenerator[T, None]:
        while (backlog := self._backlogs.get(number)) is not None:
            if backlog:
                yield backlog.popleft()
            elif isinstance(self._end, StopAsyncIteration):
                return
            elif self._end:
                raise self._end
            else:
                # In a task of its own, so that a reader who is cancelled spoils nothing for the others.
                self._read = self._read or asyncio.create_task(self._advance())
                await asyncio.shield(self._read)
        raise LimitReached(f"This copy fell {self._buffer} chunks behind another. Read copies side by side.")

    async def _advance(self) -> None:
        try:
            chunk = await anext(self._source)
        except BaseException as end:
            self._end = end
        else:
            self._backlogs = {number: each for number, each in self._backlogs.items() if len(each) < self._buffer}
            for backlog in self._backlogs.values():
                backlog.append(chunk)
        self._read = None

    async def _close(self, number: int) -> None:
        self._open.discard(number)
        self._backlogs.pop(number, None)
        if not self._open:
            await cancel_and_wait([self._read] if self._read else [])
            await self._source.aclose()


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
        self.push(chunk)
        while not self._unleashed and len(self._chunks) > self._asked_for + LEAD:
            await self._changed.wait()

    def push(self, chunk: Any) -> None:
        """Send without waiting for any reader."""
        self._chunks.append(chunk)
        self._notify()

    def void(self) -> None:
        if self._chunks:
            self.is_void = True
            self.unleash()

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

    async def overhear(self, copy: Callable[[Any], Any]) -> AsyncGenerator[Any, None]:
        """Copies of the chunks, for one who must not set the producer's pace. They just end if it fails."""
        position = 0
        while not self.is_void:
            if position < len(self._chunks):
                position += 1
                yield copy(self._chunks[position - 1])
            elif not self.task.done():
                await self._changed.wait()
            else:
                if not position and not error_of(self.task):
                    yield copy(self.task.result())
                return

    async def aclose(self) -> None:
        await cancel_and_wait([self.task])
        error_of(self.task)

    def _notify(self, *_: object) -> None:
        self._changed.set()
        self._changed.clear()


async def value_of(output: Any) -> Any:
    return await output.value() if isinstance(output, Pipe) else output
