"""The Runner actor, which holds a coordinator."""

import asyncio

import ray

from greenroom.runner.coordinator.service import Coordinator
from greenroom.runner.wire.loop_thread import LoopThread
from greenroom.runner.wire.mailbox import Mailbox
from greenroom.runner.wire.protocol import Settings
from greenroom.schema.errors import Failure, GreenroomError
from greenroom_ray.garbage import collect_less_often
from greenroom_ray.sockets import Door, Listener


class RunnerActor:
    def __init__(self) -> None:
        self._thread = LoopThread("greenroom")
        self._listener = Listener()
        collect_less_often()

    def listen(self) -> Door:
        """Return the caller's door."""

        async def listen() -> Door:
            self._caller: asyncio.Future[Mailbox] = asyncio.get_running_loop().create_future()
            await self._listener.listen(ray.util.get_node_ip_address())
            return self._listener.door(self._caller.set_result)

        return self._thread.submit(listen()).result()

    def open(self, settings: Settings) -> Door | Failure:
        """Once the caller has connected, open the store and return the workers' door."""

        async def open_coordinator() -> Door:
            self._coordinator = await Coordinator.open(settings, await self._caller)
            return self._listener.door(self._coordinator.admit_worker)

        try:
            return self._thread.submit(open_coordinator()).result()
        except GreenroomError as error:
            return Failure.of(error)

    def ping(self) -> None:
        pass
