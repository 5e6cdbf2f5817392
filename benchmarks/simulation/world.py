"""The world outside Greenroom: a ledger of effects, and an operator who answers truthfully from it.

Programs pass tokens such as `@name.0badf00d`, each a hash of those that it was made from. A wrong value at any
depth therefore changes the output, and the words that Greenroom puts around a token do not.
"""

import re
from collections import Counter
from dataclasses import dataclass
from hashlib import blake2b
from typing import Any, Literal

from greenroom import Approve, Completed, Context, Interrupt, Message, Reject, Retry

# "caller" is an effect in a function that goes on to call an agent, so the ledger cannot know that one's result.
EffectKind = Literal["once", "idempotent", "caller"]
# The operator sometimes edits the calls of tools whose names start with this.
EDITABLE = "editable"
FORK = "fork"
_TOKEN = re.compile(r"@\w+\.[0-9a-f]{12}")


def tokens(text: str) -> list[str]:
    return _TOKEN.findall(text)


def digest(*texts: str) -> str:
    return blake2b(" ".join(tokens(" ".join(texts))).encode(), digest_size=6).hexdigest()


def mix(name: str, *texts: str) -> str:
    return f"@{name}.{digest(*texts)}"


def reply_to(question: str) -> str:
    return mix("answer", question)


def top_of(run_id: str) -> str:
    """A child's id starts with its parent's. The ledger is kept by tree."""
    return run_id.partition(".")[0]


def ruling(tool: str, text: str) -> str | None:
    """The argument with which the operator lets a gated call run: its own, an edited one, or None to reject it."""
    return [None, mix("edited", text) if tool.startswith(EDITABLE) else text, text, text][int(digest(text), 16) % 4]


@dataclass(frozen=True)
class Effect:
    run_id: str
    label: str
    key: str
    kind: EffectKind


class World:
    """The ledger of effects outside the runtime, and the operator who answers interrupts."""

    def __init__(self) -> None:
        self.reset()

    def reset(self) -> None:
        self.effects: list[Effect] = []
        self.complaints: list[str] = []
        self.tool_errors: dict[str, None] = {}
        self.audit: list[dict[str, Any]] = []
        self.last_prompts: dict[str, list[Message]] = {}
        # By interrupt id, the key of each effect that the operator knowingly let happen again.
        self.repeats_allowed: dict[str, str] = {}
        self.unknown_outcomes: dict[str, str] = {}
        # By run and name, the messages that a function expects from outside.
        self.awaited: dict[tuple[str, str], list[str]] = {}
        self._approved: set[tuple[str, str]] = set()
        self._visits: Counter[tuple[str, str]] = Counter()

    def act(self, label: str, ctx: Context, kind: EffectKind = "once") -> str:
        """Have an effect, whose result is its label."""
        self.effects.append(Effect(top_of(ctx.run_id), label, ctx.idempotency_key, kind))
        return label

    def has_done(self, label: str, ctx: Context) -> bool:
        return any(effect.label == label and effect.run_id == top_of(ctx.run_id) for effect in self.effects)

    def visit(self, label: str, ctx: Context) -> int:
        """How often this place has been reached before."""
        self._visits[top_of(ctx.run_id), label] += 1
        return self._visits[top_of(ctx.run_id), label] - 1

    def require_approval(self, label: str, ctx: Context) -> None:
        if (top_of(ctx.run_id), label) not in self._approved:
            self.complaints.append(f"unapproved effect: {label} at {ctx.address}")

    def answer(self, interrupt: Interrupt) -> Any:
        match interrupt.kind:
            case "question":
                return reply_to(interrupt.info)
            case "breakpoint":
                return Approve()
            case "approval":
                asked = interrupt.info["arguments"]["text"]
                if (allowed := ruling(interrupt.info["tool"], asked)) is None:
                    return Reject("Not this one.")
                self._approved.add((top_of(interrupt.run_id), mix(interrupt.info["tool"], allowed)))
                return Approve() if allowed == asked else Approve({"text": allowed})
        self.unknown_outcomes[interrupt.id] = interrupt.address
        effect = next((each for each in self.effects if each.key == interrupt.info["idempotency_key"]), None)
        if effect is None:
            return Retry()
        if effect.kind == "caller":
            self.repeats_allowed[interrupt.id] = effect.key
            return Retry()
        return Completed(effect.label)

    def counted(self, run_id: str) -> list[str]:
        """A run's effects, less the idempotent ones tried again under one key and the repeats that were allowed."""
        allowed, seen, labels = Counter(self.repeats_allowed.values()), set(), []
        for effect in self.effects:
            if effect.run_id != run_id or (effect in seen and effect.kind == "idempotent"):
                continue
            if effect in seen and allowed[effect.key]:
                allowed[effect.key] -= 1
            else:
                labels.append(effect.label)
            seen.add(effect)
        return labels
