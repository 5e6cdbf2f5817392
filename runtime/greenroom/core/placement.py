"""Definitions that can run on an actor of their own, and where they run."""

from collections.abc import Callable, Iterable
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, Literal, Protocol, TypeVar

from greenroom.core.callbacks.handlers import PickledCallbacks, StepInfo
from greenroom.core.codec import Coder
from greenroom.core.options import require_whole

if TYPE_CHECKING:
    from greenroom.core.frame import Frame

In = TypeVar("In")
Out = TypeVar("Out")


@dataclass(frozen=True, slots=True)
class Placement:
    """A pool of workers for the definition `uid`. An isolated worker takes one call at a time."""

    role: Literal["agent", "tools", "isolated"]
    name: str
    uid: str
    replicas: int | None = None
    num_gpus: float = 0
    resources: tuple[tuple[str, float], ...] = ()
    on_caller_node: bool = False

    def __post_init__(self) -> None:
        if self.replicas is not None:
            require_whole(f"replicas of {self.name!r}", self.replicas, 1)


class Definition:
    """A node in the tree that a Runner sends to its actors."""

    name: str

    def parts(self) -> Iterable["Definition"]:
        return ()

    def tree(self) -> list["Definition"]:
        """This definition and all below it, each once, parents first."""
        found, seen = [self], {id(self)}
        for definition in found:
            for part in definition.parts():
                if id(part) not in seen:
                    seen.add(id(part))
                    found.append(part)
        return found

    def placements(self) -> Iterable[Placement]:
        return ()

    def redaction_rules(self) -> Iterable[Callable[[str], str]]:
        """Rewrites of text that this definition asks of its whole tree."""
        return ()

    def prepare(self) -> None:
        """Do slow set-up while the actor that hosts this definition starts."""


class Unit(Protocol[In, Out]):
    """A definition that any worker can serve, given its `uid`."""

    uid: str

    @property
    def request_codec(self) -> Coder[In]: ...

    @property
    def reply_codec(self) -> Coder[Out]: ...

    def describe(self, request: In) -> StepInfo: ...

    async def serve(self, request: In, frame: "Frame") -> Out: ...


@dataclass(slots=True)
class Call:
    """Work for another worker."""

    unit: str
    placement: Placement
    request: bytes
    timeout: float | None = None
    is_effect: bool = False
    agent: str = ""
    callbacks: PickledCallbacks | None = None
    outputs: bytes | None = None


AnyUnit = Unit[Any, Any]
