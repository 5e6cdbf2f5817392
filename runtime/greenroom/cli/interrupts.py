"""Interrupts, as a person reads them."""

import textwrap
import time
from dataclasses import replace
from typing import Any

from rich.text import Text

from greenroom.cli.program import Program
from greenroom.cli.wording import arguments_in_full, harmless, literal, one_line, path_of, span, spread
from greenroom.runner.client.answers import Decision
from greenroom.schema.interrupts import Interrupt

_HEADINGS = {
    "approval": "Approval",
    "question": "Question",
    "breakpoint": "Breakpoint",
    "unknown_outcome": "Unknown outcome",
}
_DECIDED = {
    "approve": "approved",
    "reject": "rejected",
    "value": "answered",
    "retry": "retried",
    "completed": "marked completed",
    "expired": "expired",
    "late": "settled by its own late outcome",
}


def subject(interrupt: Interrupt) -> str:
    """What is being asked, in full: a clipped call could hide what is being approved."""
    info = interrupt.info
    refused = (
        f"\nThe last answer was refused: {one_line(str(info['refused']))}"
        if isinstance(info, dict) and "refused" in info
        else ""
    )
    if interrupt.kind == "approval":
        return one_line(info["tool"]) + arguments_in_full(info["arguments"]) + refused
    if interrupt.kind == "unknown_outcome":
        call = _call(info) if "name" in info else "This step"
        lines = [f"{call} may or may not have taken effect. Its idempotency key is {info['idempotency_key']}."]
        lines += [
            f"Recorded: {_call(each)}" + (f", which gave {literal(each['result'])}" if "result" in each else "")
            for each in info.get("recorded", ())
        ]
        return "\n".join([*lines, *([harmless(info["reason"])] if "reason" in info else [])]) + refused
    return "" if info is None else harmless(info) if isinstance(info, str) else spread(info)


def _call(info: dict[str, Any]) -> str:
    return one_line(info["name"]) + arguments_in_full(info.get("arguments") or info.get("input") or {})


def card(interrupt: Interrupt) -> Text:
    heading = Text.assemble(
        (f"{_HEADINGS[interrupt.kind]} {interrupt.id}", "bold yellow"), (f"  {path_of(interrupt.address)}", "dim")
    )
    if interrupt.expires_at is not None:
        left = interrupt.expires_at - time.time()
        heading.append(f"  expires in {span(left)}" if left > 0 else "  expired", "red")
    lines = [heading, *(Text(f"  {line}", "bold") for line in subject(interrupt).splitlines())]
    if interrupt.kind == "question" and interrupt.schema not in ({}, {"type": "string"}):
        lines.append(Text(f"  The answer must fit {literal(interrupt.schema)}", "dim"))
    return Text("\n").join(lines)


def card_with_decision(decision: Decision) -> Text:
    words = _DECIDED[decision.kind] + " for the session" * decision.always
    words += f" by {one_line(str(decision.by))}" if decision.by else ""
    if decision.arguments is not None:
        words += f", edited to {arguments_in_full(decision.arguments)}"
    elif decision.reason:
        words += f": {literal(decision.reason)}"
    elif decision.kind in ("value", "completed"):
        words += f": {spread(decision.value)}"
    # How long is left, and what an answer must fit, no longer matter.
    asked = card(replace(decision.interrupt, expires_at=None, schema={}))
    return Text.assemble(asked, "\n", (textwrap.indent(words, "  "), "cyan"))


def answering_flags(interrupt: Interrupt) -> dict[str, list[str]]:
    """The flags of `resume` for each way to answer. VALUE and RESULT are for the reader to fill in."""
    approve, reject = ["--approve", interrupt.id], ["--reject", interrupt.id]
    return {
        "approval": {"approve": approve, "reject": reject},
        "question": {"answer": ["--answer", f"{interrupt.id}=VALUE"]},
        "breakpoint": {"approve": approve},
        "unknown_outcome": {
            "retry": ["--retry", interrupt.id],
            "completed": ["--completed", f"{interrupt.id}=RESULT"],
            "reject": reject,
        },
    }[interrupt.kind]


def card_with_flags(interrupt: Interrupt) -> Text:
    ways = " | ".join(" ".join(flags) for flags in answering_flags(interrupt).values())
    return Text.assemble(card(interrupt), (f"\n  {ways}", "cyan"))


def answering_commands(interrupt: Interrupt, program: Program) -> dict[str, str]:
    return {way: program.resume_command(interrupt.run_id, *flags) for way, flags in answering_flags(interrupt).items()}


def card_with_commands(interrupt: Interrupt, program: Program) -> Text:
    commands = (offered(f"{way}: ", command) for way, command in answering_commands(interrupt, program).items())
    return Text("\n").join([card(interrupt), *commands])


def offered(label: str, command: str) -> Text:
    return Text.assemble("  ", (label, "dim"), (harmless(command), "cyan"))
