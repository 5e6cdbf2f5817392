"""Where a Runner's coordinator and workers live. That is all a host decides."""

from collections.abc import Callable, Mapping
from typing import Protocol

from greenroom.core.callbacks.handlers import Serialise
from greenroom.core.placement import Placement
from greenroom.runner.wire.mailbox import Mailbox
from greenroom.runner.wire.protocol import Settings

OnLoad = Callable[[Mapping[str, float], int], None]


class Host(Protocol):
    """Methods raise HostError when an actor cannot be had."""

    @property
    def serialise(self) -> Serialise | None:
        """How a run's callbacks get to workers in other processes."""

    async def open(self, on_worker_lost: Callable[[str], None], on_load: OnLoad) -> None:
        """A host that never reports its workers' loads never has its pools grow."""

    async def start_coordinator(self, settings: Settings, mailbox: Mailbox) -> None:
        """Connect `mailbox` to a new coordinator, which replaces any earlier one and inherits its workers."""

    async def start_worker(self, name: str, placement: Placement) -> None:
        """Return once the worker has greeted the coordinator, which may still be starting."""

    async def stop_worker(self, name: str) -> None: ...

    async def close(self) -> None: ...
