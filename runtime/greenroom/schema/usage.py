"""What model and tool calls consume, and what that costs."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, fields
from decimal import Decimal
from itertools import zip_longest
from operator import attrgetter
from typing import Any, NamedTuple

from greenroom.schema.errors import DefinitionError, InvalidInput

Dollars = Decimal | float | str
PICODOLLARS = 10**12


class Counts(NamedTuple):
    """A Usage as it is stored: whole numbers, which add up exactly. Zeros after `tool_calls` may be left off."""

    input_tokens: int = 0
    output_tokens: int = 0
    cached_tokens: int = 0
    reasoning_tokens: int = 0
    model_calls: int = 0
    tool_calls: int = 0
    cache_write_tokens: int = 0
    priced_calls: int = 0
    picodollars: int = 0


def add_counts(*counts: Sequence[int]) -> list[int]:
    return list(map(sum, zip_longest(*counts, fillvalue=0)))


@dataclass(frozen=True, slots=True)
class Usage:
    """Counts of tokens and calls, and their cost in US dollars.

    Tokens read from a cache or written to it are part of `input_tokens`, and reasoning tokens part of `output_tokens`.
    `cost` is None unless there were model calls and the price of every one is known.
    """

    input_tokens: int = 0
    output_tokens: int = 0
    cached_tokens: int = 0
    reasoning_tokens: int = 0
    model_calls: int = 0
    tool_calls: int = 0
    cache_write_tokens: int = 0
    cost: Decimal | None = None

    @property
    def tokens(self) -> int:
        return self.input_tokens + self.output_tokens

    def counts(self) -> tuple[int, ...]:
        """The fields of its Counts."""
        tokens = self.input_tokens, self.output_tokens, self.cached_tokens, self.reasoning_tokens
        counts = *tokens, self.model_calls, self.tool_calls
        if self.cost is None:
            return (*counts, self.cache_write_tokens) if self.cache_write_tokens else counts
        return *counts, self.cache_write_tokens, self.model_calls, round(self.cost * PICODOLLARS)

    @classmethod
    def of(cls, *counts: Sequence[int]) -> "Usage":
        """The total of any number of stored counts."""
        total = Counts(*add_counts(*counts))
        is_priced = 0 < total.priced_calls == total.model_calls
        return cls(*total[:7], in_dollars(total.picodollars) if is_priced else None)

    @classmethod
    def highest(cls, reports: Iterable["Usage"]) -> "Usage":
        """What one call used. Servers report running totals, so a sum would count tokens twice."""
        *counts, costs = zip(*map(_FIELDS, reports), strict=True)
        most: list[Any] = [*map(max, counts), max([cost for cost in costs if cost is not None], default=None)]
        return cls(*most)

    def __add__(self, other: "Usage") -> "Usage":
        costs = [part.cost for part in (self, other) if part.cost is not None or part.model_calls or part.tokens]
        known = [cost for cost in costs if cost is not None]
        counts = Counts(*add_counts(self.counts(), other.counts()))
        return Usage(*counts[:7], sum(known, Decimal()) if 0 < len(known) == len(costs) else None)


_FIELDS = attrgetter(*(each.name for each in fields(Usage)))


def in_dollars(picodollars: int) -> Decimal:
    return Decimal(picodollars) / PICODOLLARS


def as_dollars(value: object) -> Decimal | None:
    """None unless it is an amount of money. A float counts as it is written, so 0.1 is a tenth."""
    if value is None:
        return None
    try:
        amount = Decimal(str(value))
    except ArithmeticError:
        return None
    return amount if amount.is_finite() and amount >= 0 else None


class Price:
    """What a model charges, in US dollars for a million tokens. Cache reads and writes cost `input` by default."""

    def __init__(
        self, *, input: Dollars, output: Dollars, cache_read: Dollars | None = None, cache_write: Dollars | None = None
    ) -> None:
        given = input, output, *(input if rate is None else rate for rate in (cache_read, cache_write))
        rates = [rate for rate in map(as_dollars, given) if rate is not None]
        if len(rates) < len(given):
            raise DefinitionError("Each rate of a Price is dollars for a million tokens, 0 or more, such as 2.5.")
        self.input, self.output, self.cache_read, self.cache_write = rates

    def __repr__(self) -> str:
        return f"Price({', '.join(f'{name}={rate}' for name, rate in vars(self).items())})"

    def of(self, usage: Usage) -> Decimal:
        read, written = usage.cached_tokens, usage.cache_write_tokens
        prompt = max(usage.input_tokens - read - written, 0) * self.input
        total = prompt + read * self.cache_read + written * self.cache_write + usage.output_tokens * self.output
        return in_dollars(round(total * (PICODOLLARS // 1_000_000)))


@dataclass(frozen=True, slots=True, kw_only=True)
class Limits:
    """One budget for a run's whole tree, kept across resumes. None is no bound. `cost` is in US dollars."""

    model_calls: int | None = None
    tool_calls: int | None = None
    tokens: int | None = None
    cost: Decimal | float | None = None

    def __post_init__(self) -> None:
        bounds = self.model_calls, self.tool_calls, self.tokens
        if not all(each is None or (isinstance(each, int) and each >= 0) for each in bounds):
            raise InvalidInput("Each limit is a whole number, 0 or more, or None for no bound.")
        if self.cost is not None:
            if (cost := as_dollars(self.cost)) is None:
                raise InvalidInput("A limit on cost is an amount of dollars, 0 or more, such as 2.50.")
            object.__setattr__(self, "cost", cost)
