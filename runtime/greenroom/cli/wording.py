"""Values as text that is safe to show: no character from a model, a tool or a store can steer the terminal."""

import json
import re
import textwrap
import time
from collections.abc import Sequence
from decimal import Decimal
from typing import Any

from greenroom.core.addresses import name_of
from greenroom.core.codec import json_text
from greenroom.schema.events import Event
from greenroom.schema.usage import Usage

# Control characters but tab and newline, direction overrides, line separators and lone surrogates.
_STEERING = re.compile("[\x00-\x08\x0b-\x1f\x7f-\x9f\u2028-\u202e\u2066-\u2069\ud800-\udfff]")
_LINE = 80
_UNITS = {"d": 86400, "h": 3600, "m": 60, "s": 1}

# The steps in which a function and an agent wait for their children.
_WAITING_STEPS = "child:result", "history"


def harmless(text: str) -> str:
    return _STEERING.sub(lambda found: ascii(found[0])[1:-1], text.replace("\r\n", "\n"))


def one_line(text: str, limit: int | None = None) -> str:
    clipped = text if limit is None or len(text) <= limit else text[:limit] + "…"
    return " ".join(harmless(clipped).split())


def as_data(value: Any) -> Any:
    return json.loads(json_text(value))


def literal(value: Any, indent: int | None = None) -> str:
    """JSON with every invisible character spelled out, so that what is approved is what was seen."""
    text = json.dumps(as_data(value), ensure_ascii=False, indent=indent)
    return "".join(each if each.isprintable() or each == "\n" else json.dumps(each)[1:-1] for each in text)


def prose(value: Any, indent: int | None = None) -> str:
    return harmless(value) if isinstance(value, str) else literal(value, indent)


def arguments_of(arguments: dict[str, Any]) -> str:
    return f"({', '.join(f'{_keyword(key)}={literal(value)}' for key, value in arguments.items())})"


def arguments_in_full(arguments: dict[str, Any]) -> str:
    """On one line if they are short. Otherwise each has its own, and text has a line for each of its lines."""
    if len(line := arguments_of(arguments)) <= _LINE:
        return line
    lines = ["("]
    for key, value in arguments.items():
        if isinstance(value, str) and ("\n" in value or len(value) > _LINE):
            # The bar keeps text from passing for another argument, or for the next interrupt.
            lines += [f"  {_keyword(key)}=", *(f"    │ {_spelled_out(each)}" for each in value.split("\n"))]
        else:
            lines.append(textwrap.indent(f"{_keyword(key)}={spread(value)}", "  "))
    return "\n".join([*lines, ")"])


def spread(value: Any) -> str:
    """JSON, over several lines if it is long."""
    return line if len(line := literal(value)) <= _LINE else literal(value, indent=2)


def _keyword(key: str) -> str:
    return key if key.isidentifier() and key.isprintable() else literal(key)


def _spelled_out(line: str) -> str:
    """Not with a backslash, which the text itself may well hold."""
    return "".join(each if each.isprintable() or each == "\t" else f"<U+{ord(each):04X}>" for each in line)


def path_of(address: str) -> str:
    """The names in an address, without the nodes that every agent has."""
    root, *rest = map(name_of, address.split("/"))
    return one_line(" > ".join([root, *(name for name in rest if name not in ("model", "tools"))]))


def source_of(event: Event) -> str:
    """The address of the step that an event is about. What it emits, and a wait for children, are just below."""
    is_below = event.type == "custom" or (event.type == "waiting" and name_of(event.address) in _WAITING_STEPS)
    return event.address.rpartition("/")[0] if is_below else event.address


def awaited(name: str | None, until: float | None, children: Sequence[str]) -> str:
    """What a step waits for, after the word "waits"."""
    if children:
        return f"for run {children[0]}" if len(children) == 1 else f"for one of {len(children):,} children"
    parts = [name and f"for the message {name}", until is not None and f"until {moment(until)}"]
    return " ".join(part for part in parts if part)


def counted(count: int, noun: str) -> str:
    return f"{count:,} {noun}{'' if count == 1 else 's'}"


def none_in(tenant: str, nothing: str) -> str:
    """An empty list names its tenant, since a server's runs belong to the tenants of its keys."""
    return f"{nothing} in the tenant {tenant!r}. Choose another with --tenant."


def spending(usage: Usage) -> str:
    counts = {"model call": usage.model_calls, "tool call": usage.tool_calls, "token": usage.tokens}
    cost = [] if usage.cost is None else [dollars(usage.cost)]
    return " · ".join([*(counted(count, noun) for noun, count in counts.items()), *cost])


def dollars(cost: Decimal | None) -> str:
    """A small amount keeps two digits, so that it is never shown as nothing."""
    return "-" if cost is None else f"${cost:,.{max(2, 1 - cost.adjusted()) if cost else 2}f}"


def span(seconds: float) -> str:
    return next((f"{int(seconds // size)}{unit}" for unit, size in _UNITS.items() if seconds >= size), "0s")


def seconds_in(text: str) -> int | None:
    """The reverse of `span`."""
    found = re.fullmatch(r"(\d{1,6})([dhms])", text)
    return int(found[1]) * _UNITS[found[2]] if found else None


def moment(at: float, form: str = "%Y-%m-%d %H:%M:%S") -> str:
    return time.strftime(form, time.localtime(at))
