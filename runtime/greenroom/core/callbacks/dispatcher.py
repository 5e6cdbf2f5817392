"""Calling handlers in the background, so that none can fail or hold up a step."""

import asyncio
import contextvars
import inspect
import logging
from collections import Counter, deque
from collections.abc import Awaitable, Callable, Coroutine
from concurrent.futures import ThreadPoolExecutor
from typing import Any

from greenroom.core.callbacks.handlers import Callback, CallbackSet, PickledCallbacks, Registered, Serialise
from greenroom.schema.errors import DefinitionError

logger = logging.getLogger("greenroom")
# How long unfinished handlers get when a Runner closes, or a call without one returns.
SETTLE_SECONDS = 2.0
MAX_BACKLOG = 50_000
# Apart from the tools' threads, which handlers that hang would use up.
_threads = ThreadPoolExecutor(256, "greenroom-callback")
Delivery = Callable[[], Awaitable[None]]


class CallbackDispatcher:
    """One worker's calls to handlers. Those of one handler and one run are made in order."""

    def __init__(self, everywhere: Registered = (), serialise: Serialise | None = None) -> None:
        self._everywhere, self._serialise = everywhere, serialise
        self._lanes: dict[tuple[int, str, str], deque[Delivery]] = {}
        self._backlogs: Counter[type] = Counter()
        self._overrun: set[type] = set()
        self._tasks: set[asyncio.Task[None]] = set()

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
                if found := CallbackSet.unpack(uid, data):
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
        task = asyncio.create_task(work, context=contextvars.Context())
        self._tasks.add(task)
        task.add_done_callback(self._tasks.discard)
        return task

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
            result = await asyncio.get_running_loop().run_in_executor(_threads, lambda: _call(method, args))
            return await result if inspect.iscoroutine(result) else result
    except (KeyboardInterrupt, GeneratorExit):
        raise
    except BaseException:
        if (task := asyncio.current_task()) and task.cancelling():
            raise asyncio.CancelledError from None
        logger.exception("The callback %s.%s failed. The run goes on.", type(handler).__name__, moment)
        return None


def _call(method: Callable[..., Any], args: tuple[Any, ...]) -> Any:
    try:
        return method(*args)
    except StopIteration as error:
        # A future cannot carry this one.
        raise RuntimeError("the handler raised StopIteration") from error
