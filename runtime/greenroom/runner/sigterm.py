"""Draining the open Runners before SIGTERM ends a program that has no handler of its own."""

import asyncio
import logging
import signal
import threading
from collections.abc import Callable, Coroutine, Iterator
from contextlib import contextmanager
from typing import Any

logger = logging.getLogger("greenroom")
Drain = Callable[[], Coroutine[Any, Any, None]]


class _Handler:
    """A SIGTERM handler that only puts the end off: the program dies of the signal once its Runners have drained."""

    def __init__(self) -> None:
        self.drains: list[Drain] = []
        self.received = False
        self._loop = asyncio.get_running_loop()

    def __call__(self, *_: object) -> None:
        # A second signal ends the program at once, even while its event loop is blocked.
        signal.signal(signal.SIGTERM, signal.SIG_DFL)
        self.received = True
        asyncio.run_coroutine_threadsafe(self._drain(), self._loop)

    async def _drain(self) -> None:
        logger.warning("Stopping once the tools at work have finished. A second SIGTERM stops at once.")
        await asyncio.gather(*(drain() for drain in self.drains), return_exceptions=True)
        signal.raise_signal(signal.SIGTERM)


@contextmanager
def draining_on_sigterm(drain: Drain) -> Iterator[None]:
    current = signal.getsignal(signal.SIGTERM)
    is_free = current is signal.SIG_DFL or isinstance(current, _Handler)
    if not is_free or threading.current_thread() is not threading.main_thread():
        yield
        return
    handler = current if isinstance(current, _Handler) else _Handler()
    handler.drains.append(drain)
    signal.signal(signal.SIGTERM, handler)
    try:
        yield
    finally:
        handler.drains.remove(drain)
        if not handler.drains and signal.getsignal(signal.SIGTERM) is handler:
            signal.signal(signal.SIGTERM, signal.SIG_DFL)
        if not handler.drains and handler.received:
            signal.raise_signal(signal.SIGTERM)
