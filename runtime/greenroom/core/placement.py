"""Definitions that can run on an actor of their own, and where they run."""

from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass
from itertools import cycle, zip_longest
from typing import Any, Literal, NamedTuple

from greenroom.core.callbacks.handlers import PickledCallbacks
from greenroom.core.options import require_whole
from greenroom.schema.interrupts import InterruptKind


@dataclass(frozen=True, slots=True)
class Placement:
    """A pool of workers for the definition `uid`.

    An isolated worker takes one call at a time. A timed one takes only async calls that have a timeout, so that it can
    be killed at no cost to any other.
    """

    role: Literal["agent", "tools", "timed", "isolated"]
    name: str
    uid: str
    replicas: int | None = None
    num_gpus: float = 0
    resources: tuple[tuple[str, float], ...] = ()
    on_caller_node: bool = False

    @classmethod
    def of(cls, role: Literal["agent", "tools"], name: str, uid: str, replicas: int | None) -> "Placement":
        if replicas is not None:
            require_whole(f"replicas of {name!r}", replicas, 1)
        return cls(role, name, uid, replicas)


def share_pools(placements: Iterable[Placement], limit: int | None) -> dict[Placement, Placement]:
    """For each placement past the first `limit`, the earlier one whose workers serve it.

    Only like shares with like, so each kind keeps at least one pool. One that asks for its own is exempt.
    """
    kinds: dict[tuple[str, bool], list[Placement]] = {}
    for placement in placements:
        if placement.role != "isolated" and not placement.replicas:
            kinds.setdefault((placement.role, placement.on_caller_node), []).append(placement)
    in_turn = [placement for rank in zip_longest(*kinds.values()) for placement in rank if placement]
    kept = set(in_turn[: limit and max(limit, len(kinds))])
    shared: dict[Placement, Placement] = {}
    for kind in kinds.values():
        hosts = [placement for placement in kind if placement in kept]
        shared.update(zip(kind[len(hosts) :], cycle(hosts)))
    return shared


class Definition:
    """A node in the tree that a Runner sends to its actors."""

    name: str

    def parts(self) -> Iterable["Definition"]:
        return ()

    def tree(self) -> list["Definition"]:
        """This definition and all below it, each once, parents first."""
        found, seen = [self], {id(self)}
        for definition in found:
            found += (parts := {id(part): part for part in definition.parts() if id(part) not in seen}).values()
            seen.update(parts)
        return found

    def placements(self) -> Iterable[Placement]:
        return ()

    def redaction_rules(self) -> Iterable[Callable[[str], str]]:
        """Rewrites of text that this definition asks of its whole tree."""
        return ()

    def answer_checks(self) -> Iterable["AnswerCheck"]:
        """The types that answers to this definition's interrupts must fit."""
        return ()

    def prepare(self) -> None:
        """Do slow set-up while the actor that hosts this definition starts."""


class AnswerCheck(NamedTuple):
    """How to check the answers to interrupts of one kind and subject. `check` raises if it refuses one."""

    kind: InterruptKind
    subject: str
    schema: Callable[[], Mapping[str, Any]]
    check: Callable[[Any], object]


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
    must_finish: bool = False
    # Whether it has an effect that must happen only once, and whether a step around it has.
    is_once: bool = False
    within_once: bool = False
