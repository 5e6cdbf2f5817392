"""Streams of chunks that can be joined, copied, merged and closed."""

import asyncio
from collections import deque
from collections.abc import AsyncGenerator, AsyncIterable, AsyncIterator, Awaitable, Callable, Sequence
from typing import Any, Generic, Self, TypeVar

from greenroom.core.streams.joining import join
from greenroom.core.tasks import cancel_and_wait
from greenroom.schema.errors import LimitReached

T = TypeVar("T")
COPY_BUFFER = 10_000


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
        await cancel_and_wait(list(reading))
        await asyncio.gather(*reading, return_exceptions=True)


class _Copies(Generic[T]):
    def __init__(self, source: Stream[T], count: int, buffer: int) -> None:
        self._source, self._buffer = source, buffer
        self._backlogs: dict[int, deque[T]] = {number: deque() for number in range(count)}
        self._open = set(self._backlogs)
        self._read: asyncio.Task[None] | None = None
        self._end: BaseException | None = None
        self.streams = [Stream(self._chunks(number), self._closer(number)) for number in range(count)]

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

    def _closer(self, number: int) -> Callable[[], Awaitable[Any]]:
        async def close() -> None:
            self._open.discard(number)
            self._backlogs.pop(number, None)
            if not self._open:
                await cancel_and_wait([self._read] if self._read else [])
                await self._source.aclose()

        return close
