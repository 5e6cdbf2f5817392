"""What model and tool calls consume."""

import operator
from dataclasses import dataclass


@dataclass(frozen=True, slots=True)
class Usage:
    """Cached tokens are part of `input_tokens`, and reasoning tokens part of `output_tokens`."""

    input_tokens: int = 0
    output_tokens: int = 0
    cached_tokens: int = 0
    reasoning_tokens: int = 0
    model_calls: int = 0
    tool_calls: int = 0

    @property
    def tokens(self) -> int:
        return self.input_tokens + self.output_tokens

    def counts(self) -> tuple[int, ...]:
        """The fields in order, as they are stored."""
        tokens = self.input_tokens, self.output_tokens, self.cached_tokens, self.reasoning_tokens
        return *tokens, self.model_calls, self.tool_calls

    def __add__(self, other: "Usage") -> "Usage":
        return Usage(*map(operator.add, self.counts(), other.counts()))
