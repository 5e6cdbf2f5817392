"""Handlers that watch steps where they run. They are called in the background, so none can fail or hold up a step."""

import asyncio
import contextvars
import inspect
import logging
import pickle
from collections import Counter, deque
from collections.abc import AsyncIterator, Awaitable, Callable, Coroutine, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from typing import Any, NamedTuple
from uuid import uuid4
from weakref import WeakValueDictionary

from greenroom.core.futures import Background, call_in_thread
from greenroom.core.streams import Stream
from greenroom.schema.errors import DefinitionError, Failure
from greenroom.schema.events import StepKind
from greenroom.schema.interrupts import Interrupt

# How a host turns handlers into bytes for its actors. A host with one process needs none.
Serialise = Callable[[object], bytes]
# Sets of handlers on their way to a worker, by uid. The coordinator passes them on unread.
PickledCallbacks = dict[str, bytes]
logger = logging.getLogger("greenroom")
# How long unfinished handlers get when a Runner closes, or a call without one returns.
SETTLE_SECONDS = 2.0
MAX_BACKLOG = 50_000
# Apart from the tools' threads, which handlers that hang would use up.
_threads = ThreadPoolExecutor(256, "greenroom-callback")
Delivery = Callable[[], Awaitable[None]]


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


class StreamCopy(Stream[Any]):
    """One handler's chunks: `async for` in an async handler, `for` in any other."""

    def __init__(self, chunks: AsyncIterator[Any]) -> None:
        super().__init__(chunks)
        self._loop = asyncio.get_running_loop()

    def __iter__(self) -> Iterator[Any]:
        if asyncio._get_running_loop():
            raise DefinitionError("An async handler reads its chunks with `async for`.")
        with suppress(StopAsyncIteration):
            while not self._closed:
                yield asyncio.run_coroutine_threadsafe(self.__anext__(), self._loop).result()

    async def aclose(self) -> None:
        # If a read is under way, that is the last.
        with suppress(RuntimeError):
            await super().aclose()


class Callback:
    """Override the moments you want, each sync or async. They run beside the step, on copies of its values."""

    # Seconds that one call may take. For a stream they count from the end of its step.
    timeout: float = 30

    def on_start(self, info: RunInfo, input: Any) -> Any:
        """What this returns is `started` in the one call that closes the step: end, error or suspend."""

    def on_end(self, info: RunInfo, output: Any, started: Any) -> Any:
        """The step gave its whole output."""

    def on_error(self, info: RunInfo, error: Failure, started: Any) -> Any:
        """The step failed or was cancelled."""

    def on_pause(self, info: RunInfo, interrupts: Sequence[Interrupt], started: Any) -> Any:
        """There are new interrupts. Each is told once, by the innermost step around it, before `on_suspend`."""

    def on_suspend(self, info: RunInfo, started: Any) -> Any:
        """The step has stopped for a pause, in it or below it. It starts again when the run is resumed."""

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
        try:
            if self.pickled is None and serialise:
                self.pickled = serialise(self)
        except Exception as error:
            raise DefinitionError(
                f"The callbacks cannot be sent to an actor ({error}). One holds a client, a lock or the like: "
                "make that on first use, inside the handler."
            ) from None
        return self.pickled or b""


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


class CallbackDispatcher:
    """One worker's calls to handlers. Those of one handler and one run are made in order."""

    def __init__(self, everywhere: Registered = (), serialise: Serialise | None = None) -> None:
        self._everywhere, self._serialise = everywhere, serialise
        self._lanes: dict[tuple[int, str, str], deque[Delivery]] = {}
        self._backlogs: Counter[type] = Counter()
        self._overrun: set[type] = set()
        self._tasks = Background()

    def pack(self, registered: Registered) -> PickledCallbacks:
        pickled = {}
        for each in registered:
            if each not in self._everywhere:
                try:
                    pickled[each.uid] = each.pack(self._serialise)
                except DefinitionError as error:
                    # A node's handlers came with the definitions, so there the uid is enough.
                    logger.warning("%s", error)
                    pickled[each.uid] = each.pickled = b""
        return pickled

    def unpack(self, pickled: PickledCallbacks | None) -> Registered:
        registered = self._everywhere
        for uid, data in (pickled or {}).items():
            try:
                if found := _known.get(uid) or (data and pickle.loads(data)):
                    found.pickled = data or found.pickled
                    registered += (found,)
            except Exception:
                logger.exception("An actor cannot load some callbacks, and goes on without them.")
        return registered

    def has_room(self, handler: Callback) -> bool:
        kind = type(handler)
        if self._backlogs[kind] < MAX_BACKLOG:
            return True
        if kind not in self._overrun:
            self._overrun.add(kind)
            logger.warning("%s is %d calls behind, and misses steps until it catches up.", kind.__name__, MAX_BACKLOG)
        return False

    def post(self, handler: Callback, tenant: str, run_id: str, delivery: Delivery) -> None:
        key = id(handler), tenant, run_id
        if key not in self._lanes:
            self._lanes[key] = deque()
            self.spawn(self._deliver(key, type(handler)))
        self._lanes[key].append(delivery)
        self._backlogs[type(handler)] += 1

    def spawn(self, work: Coroutine[Any, Any, None]) -> "asyncio.Task[None]":
        # With the step's context, a Runnable that a handler invokes would become a step of the run.
        return self._tasks.start(work, contextvars.Context())

    async def settle(self) -> None:
        """Give handlers a last while to finish, and leave no task behind."""
        if not self._tasks:
            return
        try:
            async with asyncio.timeout(SETTLE_SECONDS):
                while self._tasks:
                    await asyncio.wait(self._tasks)
        except TimeoutError:
            logger.warning("Some callbacks had not finished after %s s, and were dropped.", SETTLE_SECONDS)
        finally:
            if cancelled := [task for task in self._tasks if task.cancel()]:
                await asyncio.wait(cancelled, timeout=0.1)

    async def _deliver(self, key: tuple[int, str, str], kind: type) -> None:
        lane = self._lanes[key]
        try:
            while lane:
                await lane[0]()
                lane.popleft()
                self._backlogs[kind] -= 1
        finally:
            self._backlogs[kind] -= len(self._lanes.pop(key))


async def call_handler(handler: Callback, moment: str, timeout: float | None, *args: Any) -> Any:
    """What the handler returns, or None if it fails."""
    method = getattr(handler, moment)
    try:
        async with asyncio.timeout(timeout):
            if inspect.iscoroutinefunction(method):
                return await method(*args)
            result = await asyncio.get_running_loop().run_in_executor(_threads, call_in_thread, partial(method, *args))
            return await result if inspect.iscoroutine(result) else result
    except (KeyboardInterrupt, GeneratorExit):
        raise
    except BaseException:
        if (task := asyncio.current_task()) and task.cancelling():
            raise asyncio.CancelledError from None
        logger.exception("The callback %s.%s failed. The run goes on.", type(handler).__name__, moment)
        return None
