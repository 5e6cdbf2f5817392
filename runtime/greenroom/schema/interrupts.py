"""The questions that pause a run, and the answers to them."""

from dataclasses import dataclass, field
from itertools import groupby
from posixpath import commonpath
from typing import Any, ClassVar, Literal

InterruptKind = Literal["approval", "question", "breakpoint", "unknown_outcome"]


@dataclass(frozen=True, slots=True)
class Interrupt:
    """`schema` is the JSON Schema of a question's answer, of `Approve.arguments` or of `Completed.result`."""

    id: str
    run_id: str
    address: str
    kind: InterruptKind
    info: Any
    schema: dict[str, Any] = field(repr=False)
    expires_at: float | None = None


@dataclass(frozen=True, slots=True)
class CompositeInterrupt:
    """Every open interrupt at or below `address`."""

    address: str
    interrupts: tuple[Interrupt, ...]

    @property
    def children(self) -> tuple["Interrupt | CompositeInterrupt", ...]:
        """The next level of the tree: interrupts that share a longer address form a composite."""
        depth = self.address.count("/") + 1
        ordered = sorted(self.interrupts, key=lambda interrupt: interrupt.address.split("/"))
        children: list[Interrupt | CompositeInterrupt] = []
        for branch, members in groupby(ordered, lambda each: each.address.split("/")[depth : depth + 1]):
            group = tuple(members)
            if branch and len(group) > 1:
                shared = commonpath([interrupt.address for interrupt in group])
                children.append(CompositeInterrupt(shared, group))
            else:
                children.extend(group)
        return tuple(children)


@dataclass(frozen=True, slots=True)
class Approve:
    """Let a gated call run, with `arguments` in place of the model's if given. Also passes a breakpoint.

    With `always`, the same agent's later calls of that tool with those arguments need no approval in this session.
    """

    kind: ClassVar[Literal["approve"]] = "approve"
    arguments: dict[str, Any] | None = None
    by: str | None = None
    always: bool = field(default=False, kw_only=True)


@dataclass(frozen=True, slots=True)
class StandingApproval:
    """The `Approve(always=True)` that let a later call through: the interrupt that it answered, and who gave it."""

    run_id: str
    interrupt_id: str
    by: str | None = None


@dataclass(frozen=True, slots=True)
class Reject:
    """Refuse a gated call, or give up on a step whose outcome is unknown. The model is told `reason`."""

    kind: ClassVar[Literal["reject"]] = "reject"
    reason: str = ""
    by: str | None = None


@dataclass(frozen=True, slots=True)
class Retry:
    """The step with the unknown outcome did not take effect: run it again."""

    kind: ClassVar[Literal["retry"]] = "retry"
    by: str | None = None


@dataclass(frozen=True, slots=True)
class Completed:
    """The step with the unknown outcome did take effect: carry on with this result."""

    result: Any = None
    by: str | None = None
