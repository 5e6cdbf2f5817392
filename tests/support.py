"""Helpers that tests and their tools share. Actors import this, so it stays light."""

import asyncio
import inspect
import time
from pathlib import Path


class Effects:
    """A file outside Greenroom that counts what really happened, from any process."""

    def __init__(self, path):
        self.path = Path(path)

    def add(self, entry):
        with self.path.open("a") as file:
            file.write(f"{entry}\n")

    def all(self):
        return self.path.read_text().splitlines() if self.path.exists() else []

    def count(self, entry):
        return self.all().count(entry)

    async def wait_for(self, entry, times=1):
        await until(lambda: self.count(entry) >= times)

    def block_until(self, entry, seconds=60):
        give_up_at = time.monotonic() + seconds
        while entry not in self.all():
            assert time.monotonic() < give_up_at, f"{entry} never came"
            time.sleep(0.01)


async def until(condition, seconds=60):
    """Return the condition's first true value. It may be async."""
    async with asyncio.timeout(seconds):
        while True:
            value = condition()
            if value := await value if inspect.isawaitable(value) else value:
                return value
            await asyncio.sleep(0.01)


def last_results(messages):
    """A scripted reply that repeats the results of the latest tool calls."""
    return " | ".join(result.text for result in messages[-1].tool_results)


def call_then_report(*calls):
    """A script for any turn of any session: make these calls, then repeat their results."""
    return lambda messages: last_results(messages) if messages[-1].role == "tool" else list(calls)
