"""What surrounds every agent's own work."""

from collections.abc import Sequence
from typing import Generic, Protocol, TypeVar

from greenroom.agents.history import history_of
from greenroom.core.context import Context
from greenroom.core.frame import Frame
from greenroom.schema.messages import Message

Out = TypeVar("Out", covariant=True)


class Performer(Protocol[Out]):
    name: str

    async def run(self, messages: Sequence[Message], ctx: Context) -> Out: ...


class FlowAgent(Generic[Out]):
    """Runs an agent under its name and path. At the root of a run, it puts the session's history first."""

    def __init__(self, agent: Performer[Out]) -> None:
        self._agent = agent

    async def run(self, messages: Sequence[Message], frame: Frame) -> Out:
        journal = frame.env.journal
        if journal and frame.env.run.session is not None and "/" not in frame.address:
            messages = [*history_of(await journal.earlier_turns()), *messages]
        frame.agent, frame.state = self._agent.name, None
        return await self._agent.run(messages, Context(frame))
