"""The Runner actor, which holds a coordinator."""

import asyncio
from collections.abc import Coroutine
from typing import Any

import ray

from greenroom.runner.coordinator.service import Coordinator
from greenroom.runner.wire import LoopThread, Mailbox, Settings
from greenroom.schema.errors import Failure, GreenroomError
from greenroom.stores import open_store
from greenroom_ray.garbage import RUNNER_THRESHOLD, collect_less_often
from greenroom_ray.sockets import ListenAddress, Listener


class RunnerActor:
    """The Ray actor that holds one shard's coordinator."""

    def __init__(self) -> None:
        self._thread = LoopThread("greenroom")
        self._listener = Listener()
        collect_less_often(RUNNER_THRESHOLD)

    def listen(self) -> ListenAddress | Failure:
        """Return the address for the caller."""

        async def listen() -> ListenAddress:
            self._caller: asyncio.Future[Mailbox] = asyncio.get_running_loop().create_future()
            await self._listener.listen(ray.util.get_node_ip_address())
            return self._listener.address(self._caller.set_result)

        return self._thread_result(listen())

    def open(self, settings: Settings) -> ListenAddress | Failure:
        """Once the caller has connected, open the store and return the address for workers."""

        async def open_coordinator() -> ListenAddress:
            self._coordinator = await Coordinator.open(settings, await self._caller, await open_store(settings.store))
            return self._listener.address(self._coordinator.admit_worker)

        return self._thread_result(open_coordinator())

    def ping(self) -> None:
        pass

    def _thread_result(self, work: Coroutine[Any, Any, ListenAddress]) -> ListenAddress | Failure:
        try:
            return self._thread.submit(work).result()
        except GreenroomError as error:
            return Failure.of(error)
