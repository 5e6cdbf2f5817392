"""The actors that run user code. They differ only in which work they are given."""

import os
from concurrent.futures import wait

from ray import cloudpickle

from greenroom.core.placement import Placement
from greenroom.core.reaper import Reaper, descendants
from greenroom.runner.wire import LoopThread, Mailbox
from greenroom.runner.worker import Worker, make_deps
from greenroom.schema.errors import Failure, GreenroomError, HostError
from greenroom_ray.garbage import WORKER_THRESHOLD, collect_less_often
from greenroom_ray.load import LoadMeter
from greenroom_ray.shipping import ProgramBundle
from greenroom_ray.sockets import ListenAddress


class WorkerActor:
    """A Ray actor that runs user code.

    User code runs on the loop's thread, so `ping` is answered even while that code blocks.
    """

    def __init__(self) -> None:
        self._thread = LoopThread("greenroom")
        self._meter = LoadMeter()

    def load(self, name: str, placement: Placement, bundle: ProgramBundle) -> Failure | None:
        async def build() -> Worker:
            deps = await make_deps(catalog.deps)
            return Worker(name, placement, catalog, deps, cloudpickle.dumps, lambda: bool(descendants(os.getpid())))

        # Ray has read its token by now, and processes that tools start must not inherit it.
        os.environ.pop("RAY_AUTH_TOKEN", None)
        self._reaper = Reaper(group=os.getpid())
        os.environ[self._reaper.marker] = "1"
        try:
            catalog = bundle.open()
            self._worker = self._thread.submit(build()).result()
        except GreenroomError as error:
            return Failure.of(error)
        collect_less_often(WORKER_THRESHOLD)
        return None

    def connect(self, address: ListenAddress) -> None:
        """Returns at once: the loop may be busy in a tool, and pings must not wait behind that."""

        async def connect() -> None:
            await address.connect(mailbox := Mailbox())
            await self._worker.connect(mailbox)

        self._connecting = self._thread.submit(connect())

    def connected(self, seconds: float) -> bool | Failure:
        """False while it is still trying."""
        if not wait([self._connecting], seconds).done:
            return False
        if error := self._connecting.exception():
            return Failure(HostError.code, str(error) or type(error).__name__)
        return True

    def ping(self) -> float:
        return self._meter.read()


class AgentActor(WorkerActor):
    """The actor that runs one agent's loop, or a root graph, for many runs at once."""


class ToolsNodeActor(WorkerActor):
    """The actor that runs one ToolsNode's calls. A crash here takes no agent down."""


class ToolWorkerActor(WorkerActor):
    """The actor for a tool that is isolated or has a timeout. It is killed if a call cannot be stopped otherwise."""
