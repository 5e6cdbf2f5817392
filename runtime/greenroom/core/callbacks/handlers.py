"""Handlers that watch steps where they run, and the sets in which they are registered."""

import asyncio
import pickle
from collections.abc import AsyncGenerator, AsyncIterator, Callable, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass
from typing import Any, NamedTuple
from uuid import uuid4
from weakref import WeakValueDictionary

from greenroom.schema.errors import DefinitionError, Failure
from greenroom.schema.events import StepKind
from greenroom.schema.interrupts import Interrupt

# How a host turns handlers into bytes for its actors. A host with one process needs none.
Serialise = Callable[[object], bytes]
# Sets of handlers on their way to a worker, by uid. The coordinator passes them on unread.
PickledCallbacks = dict[str, bytes]


@dataclass(frozen=True, slots=True)
class RunInfo:
    """Which step this is. `type` names the class or function that does its work."""

    name: str
    type: str
    kind: StepKind
    address: str
    run_id: str
    tenant: str


class StepInfo(NamedTuple):
    """What a step tells handlers about itself."""

    name: str
    type: str
    kind: StepKind
    input: Any


class StreamCopy:
    """One handler's chunks: `async for` in an async handler, `for` in any other."""

    def __init__(self, chunks: AsyncGenerator[Any, None]) -> None:
        self._chunks, self._loop, self._closed = chunks, asyncio.get_running_loop(), False

    def __aiter__(self) -> AsyncIterator[Any]:
        return self

    async def __anext__(self) -> Any:
        if self._closed:
            raise StopAsyncIteration
        return await anext(self._chunks)

    def __iter__(self) -> Iterator[Any]:
        if asyncio._get_running_loop():
            raise DefinitionError("An async handler reads its chunks with `async for`.")
        with suppress(StopAsyncIteration):
            while not self._closed:
                yield asyncio.run_coroutine_threadsafe(self.__anext__(), self._loop).result()

    async def aclose(self) -> None:
        self._closed = True
        # If a read is under way, that is the last.
        with suppress(RuntimeError):
            await self._chunks.aclose()


class Callback:
    """Override the moments you want, each sync or async. They run beside the step, on copies of its values."""

    # Seconds that one call may take. For a stream they count from the end of its step.
    timeout: float = 30

    def on_start(self, info: RunInfo, input: Any) -> Any:
        """What this returns is `started` in the one call that closes the step: end, error or pause."""

    def on_end(self, info: RunInfo, output: Any, started: Any) -> Any:
        """The step gave its whole output."""

    def on_error(self, info: RunInfo, error: Failure, started: Any) -> Any:
        """The step failed or was cancelled."""

    def on_pause(self, info: RunInfo, interrupts: Sequence[Interrupt], started: Any) -> Any:
        """The step waits for answers. It starts again when they come."""

    def on_stream_in(self, info: RunInfo, chunks: StreamCopy) -> Any:
        """The step's input is a stream, so `on_start` got None."""

    def on_stream_out(self, info: RunInfo, chunks: StreamCopy) -> Any:
        """The step has produced its first chunk."""


class CallbackSet:
    """The handlers of one registration. A process holds one copy of it, however often it is sent there."""

    def __init__(self, handlers: Sequence[Callback], uid: str) -> None:
        self.handlers, self.uid = tuple(handlers), uid
        self.pickled: bytes | None = None
        _known[uid] = self

    def __reduce__(self) -> tuple[Any, ...]:
        return CallbackSet, (self.handlers, self.uid)

    def pack(self, serialise: Serialise | None) -> bytes:
        if self.pickled is None:
            try:
                self.pickled = serialise(self) if serialise else None
            except Exception as error:
                raise DefinitionError(
                    f"The callbacks cannot be sent to an actor ({error}). One holds a client, a lock or the like: "
                    "make that on first use, inside the handler."
                ) from None
        return self.pickled or b""

    @staticmethod
    def unpack(uid: str, pickled: bytes) -> "CallbackSet | None":
        if (found := _known.get(uid)) is None and pickled:
            found = pickle.loads(pickled)
        if found and pickled:
            found.pickled = pickled
        return found


_known: WeakValueDictionary[str, CallbackSet] = WeakValueDictionary()
Registered = tuple[CallbackSet, ...]


def register(handlers: Sequence[Callback] | None) -> Registered:
    if handlers is None:
        return ()
    if not isinstance(handlers, Sequence) or not all(isinstance(each, Callback) for each in handlers):
        raise DefinitionError("callbacks is a list of instances of Callback subclasses: write callbacks=[Mine()].")
    for handler in handlers:
        if unknown := [name for name in dir(handler) if name.startswith("on_") and not hasattr(Callback, name)]:
            moments = ", ".join(name for name in vars(Callback) if name.startswith("on_"))
            raise DefinitionError(f"{type(handler).__name__}.{unknown[0]} would never be called. Use {moments}.")
    return (CallbackSet(handlers, uuid4().hex),) if handlers else ()
