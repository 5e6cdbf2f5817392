"""Keeping chosen text from the model, the store and events."""

import re
from collections.abc import Callable

from greenroom.agents.middleware.base import Middleware
from greenroom.schema.errors import DefinitionError

# Such as [CARD], <email>, ***, XXXX-XXXX or REDACTED.
_PLACEHOLDER = re.compile(
    r"[\[<{]+[a-z]{2,}([-_ ]\w{2,})*[\]>}]+|\[?(\*+|[*#x]{3}[-*#x ]*)\]?|redacted|", re.IGNORECASE
)


class Redact(Middleware):
    """Each rule is a regular expression, or a function from text to text. It covers the agent's whole tree."""

    def __init__(self, *rules: str | re.Pattern[str] | Callable[[str], str], replacement: str = "[redacted]") -> None:
        if not rules or not all(isinstance(rule, str | re.Pattern) or callable(rule) for rule in rules):
            raise DefinitionError(r'Give Redact patterns or functions, one an argument: Redact(r"\d{16}", scrub).')
        for rule in rules[1:]:
            if isinstance(rule, str) and _PLACEHOLDER.fullmatch(rule):
                raise DefinitionError(
                    f"Redact would take {rule!r} for another pattern. Write replacement={rule!r}, "
                    "or pass it through re.compile if it is a pattern."
                )
        self._replacement = replacement
        self._rules = [rule if callable(rule) else _compiled(rule, replacement) for rule in rules]

    def screen(self, text: str) -> str:
        for rule in self._rules:
            text = rule(text) if callable(rule) else rule.sub(lambda _: self._replacement, text)
        return text


def _compiled(rule: str | re.Pattern[str], replacement: str) -> re.Pattern[str]:
    try:
        pattern = re.compile(rule)
    except re.error as error:
        raise DefinitionError(f"A Redact pattern is no regular expression ({error}). Try re.escape.") from None
    if pattern.search(""):
        raise DefinitionError("A Redact pattern matches empty text. Make it need a character, as + does.")
    if pattern.search(replacement):
        raise DefinitionError(f"A Redact pattern matches {replacement!r}. Choose another replacement=.")
    return pattern
