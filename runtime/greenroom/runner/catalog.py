"""Everything that a worker needs from the user's program."""

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any, Protocol, cast

from greenroom.compose.runnable import Runnable
from greenroom.core.callbacks.handlers import Registered, StepInfo
from greenroom.core.codec import Coder
from greenroom.core.frame import Frame
from greenroom.core.journal.recorder import Migration
from greenroom.core.placement import AnswerCheck, Definition, Placement
from greenroom.core.streams import JOINERS, MERGERS, Combiner


class Unit(Protocol):
    """A definition that any worker can serve, given its `uid`."""

    uid: str
    request_codec: Coder[Any]
    reply_codec: Coder[Any]

    def describe(self, request: Any) -> StepInfo: ...

    async def serve(self, request: Any, frame: Frame) -> Any: ...


@dataclass
class Catalog:
    """The definitions under a root, parents first. Each worker gets them once."""

    root: Runnable[Any, Any]
    deps: Callable[[], Any] | None = None
    migrate: Migration | None = None
    callbacks: Registered = ()
    # An actor that gets definitions by value has not run the program's register_ calls.
    combiners: tuple[dict[type, Combiner], ...] = field(init=False)
    definitions: list[Definition] = field(init=False)
    units: dict[str, Unit] = field(init=False)

    def __post_init__(self) -> None:
        self.combiners = JOINERS, MERGERS
        self.definitions = self.root.tree()
        self.units = {each.uid: cast(Unit, each) for each in self.definitions if hasattr(each, "uid")}

    def install(self) -> None:
        JOINERS.update(self.combiners[0])
        MERGERS.update(self.combiners[1])

    def answer_checks(self) -> list[AnswerCheck]:
        return [check for definition in self.definitions for check in definition.answer_checks()]

    def placements(self) -> list[Placement]:
        found = (each for definition in self.definitions for each in definition.placements())
        return list(dict.fromkeys([self.root.placement, *found]))
