"""How a command that serves is stopped."""

import asyncio
import os
import signal
from collections.abc import Iterator
from contextlib import contextmanager

from greenroom.cli.exits import ExitCode

_SIGNALS = signal.SIGINT, signal.SIGTERM


@contextmanager
def stop_requests() -> Iterator[asyncio.Event]:
    """The first Ctrl-C or SIGTERM sets the event. A second ends the process, even while its loop is blocked."""
    loop, requested = asyncio.get_running_loop(), asyncio.Event()

    def request(*_: object) -> None:
        for number in _SIGNALS:
            signal.signal(number, lambda *_: os._exit(ExitCode.INTERRUPTED))
        loop.call_soon_threadsafe(requested.set)

    before = [signal.signal(number, request) for number in _SIGNALS]
    try:
        yield requested
    finally:
        for number, handler in zip(_SIGNALS, before, strict=True):
            signal.signal(number, handler)
