"""The runs whose events the caller is reading, and what is on its way to those readers."""

import asyncio
from collections.abc import Sequence
from itertools import count

from greenroom.core.journal.records import Record
from greenroom.runner.wire.mailbox import Mailbox
from greenroom.runner.wire.protocol import Delta, ToCaller

RunName = tuple[str, str]
# How long records may wait for company. Each message wakes the caller, which slows a run of quick steps.
GATHER_SECONDS = 0.003


class Subscriptions:
    """The runs that have readers, and the records and text that wait to be sent to them."""

    def __init__(self, caller: Mailbox) -> None:
        self._caller = caller
        self._numbers: dict[RunName, int] = {}
        self._next_number = count(1)
        self._gathered: dict[RunName, list[Record | Delta]] = {}
        self._timer: asyncio.TimerHandle | None = None

    def number(self, name: RunName) -> int:
        """0 while nobody reads. It changes whenever a reader joins."""
        return self._numbers.get(name, 0)

    def watch(self, name: RunName, watching: bool) -> None:
        self._numbers.pop(name, None)
        if watching:
            self._numbers[name] = next(self._next_number)

    def publish(self, name: RunName, items: Sequence[Record | Delta]) -> None:
        """Text, and a run's start and ending, go at once."""
        if not items or name not in self._numbers:
            return
        self._gathered.setdefault(name, []).extend(items)
        if any(isinstance(each, Delta) or each.kind == "run" for each in items):
            self._send(name)
        elif self._timer is None:
            self._timer = asyncio.get_running_loop().call_later(GATHER_SECONDS, self._send_all)

    def _send_all(self) -> None:
        self._timer = None
        for name in list(self._gathered):
            self._send(name)

    def _send(self, name: RunName) -> None:
        items = self._gathered.pop(name)
        # A reader notices a gap, and fills it from the store.
        if not self._caller.congested:
            self._caller.tell(ToCaller.publish, *name, items)
