"""What model and tool calls consume."""

import operator
from dataclasses import dataclass

from greenroom.schema.errors import InvalidInput


@dataclass(frozen=True, slots=True)
class Usage:
    """Tokens read from or written to a cache are part of `input_tokens`, and reasoning part of `output_tokens`."""

    input_tokens: int = 0
    output_tokens: int = 0
    cached_tokens: int = 0
    reasoning_tokens: int = 0
    model_calls: int = 0
    tool_calls: int = 0
    cache_write_tokens: int = 0

    @property
    def tokens(self) -> int:
        return self.input_tokens + self.output_tokens

    def counts(self) -> tuple[int, ...]:
        """The fields in order, as they are stored."""
        tokens = self.input_tokens, self.output_tokens, self.cached_tokens, self.reasoning_tokens
        return *tokens, self.model_calls, self.tool_calls, self.cache_write_tokens

    def __add__(self, other: "Usage") -> "Usage":
        return Usage(*map(operator.add, self.counts(), other.counts()))


@dataclass(frozen=True, slots=True, kw_only=True)
class Limits:
    """One budget for a run's whole tree, kept across resumes. None is no bound."""

    model_calls: int | None = None
    tool_calls: int | None = None
    tokens: int | None = None

    def __post_init__(self) -> None:
        bounds = self.model_calls, self.tool_calls, self.tokens
        if not all(each is None or (isinstance(each, int) and each >= 0) for each in bounds):
            raise InvalidInput("Each limit is a whole number, 0 or more, or None for no bound.")
