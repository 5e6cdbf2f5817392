"""Everything that a worker needs from the user's program."""

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any, cast

from greenroom.compose.runnable import Runnable
from greenroom.core.callbacks.handlers import Registered
from greenroom.core.journal.protocol import Migration
from greenroom.core.placement import AnyUnit, Definition, Placement
from greenroom.core.streams.joining import JOINERS, MERGERS, Combiner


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
    units: dict[str, AnyUnit] = field(init=False)

    def __post_init__(self) -> None:
        self.combiners = JOINERS, MERGERS
        self.definitions = self.root.tree()
        self.units = {each.uid: cast(AnyUnit, each) for each in self.definitions if hasattr(each, "uid")}

    def install(self) -> None:
        JOINERS.update(self.combiners[0])
        MERGERS.update(self.combiners[1])

    def placements(self) -> list[Placement]:
        found = (each for definition in self.definitions for each in definition.placements())
        return list(dict.fromkeys([self.root.placement, *found]))
