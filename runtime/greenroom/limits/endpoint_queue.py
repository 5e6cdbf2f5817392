"""One endpoint's queue: who goes next, under the user's limits and what its 429s have taught."""

import asyncio
import math
from collections import OrderedDict, deque
from dataclasses import dataclass
from time import monotonic

from greenroom.limits.permits import Demand

MINUTE = 60.0
CALM_SECONDS = 30.0
_FIRST_WIDTH = 8.0
_NARROWING = 0.7


@dataclass(slots=True)
class _Charge:
    at: float
    amount: int


class _LastMinute:
    """A sliding window, since a bucket that starts full would let twice the limit through in its first minute."""

    def __init__(self) -> None:
        self._charges: deque[_Charge] = deque()
        self._total = 0

    def charge(self, amount: int) -> _Charge:
        self._expire()
        self._charges.append(charge := _Charge(monotonic(), amount))
        self._total += amount
        return charge

    def correct(self, charge: _Charge, amount: int) -> None:
        if self._charges and charge.at >= self._charges[0].at and amount <= charge.amount:
            self._total -= charge.amount - amount
            charge.amount = amount
        elif amount > charge.amount:
            self.charge(amount - charge.amount)

    def wait(self, amount: int, limit: int | None) -> float:
        """Seconds until it is worth asking again, or 0. More than the limit goes alone, in an empty minute."""
        self._expire()
        if limit is None or not self._total or self._total + amount <= limit:
            return 0
        return max(self._charges[0].at + MINUTE - monotonic(), 0.001)

    def _expire(self) -> None:
        horizon = monotonic() - MINUTE
        while self._charges and self._charges[0].at <= horizon:
            self._total -= self._charges.popleft().amount


class EndpointQueue:
    def __init__(self) -> None:
        # Requests that were throttled, then new ones, each in order of arrival.
        self._lines: tuple[OrderedDict[str, tuple[Demand, asyncio.Future[bool]]], ...] = OrderedDict(), OrderedDict()
        self._held: dict[str, tuple[_Charge, int]] = {}
        self._requests, self._tokens = _LastMinute(), _LastMinute()
        self._timer: asyncio.TimerHandle | None = None
        # The concurrency that the endpoint seems to bear. It doubles each round until a 429, then creeps.
        self._width = math.inf
        self._doubling = True
        self._narrowings = 0
        self._closed_until = -math.inf

    def join(self, permit: str, demand: Demand) -> "asyncio.Future[bool]":
        if self._calm and not any(self._lines) and len(self._held) < self._width:
            self._width = math.inf
        turn: asyncio.Future[bool] = asyncio.get_running_loop().create_future()
        self._lines[not demand.throttled][permit] = demand, turn
        self._admit()
        return turn

    def leave(self, permit: str, tokens: int | None, served: bool) -> None:
        for line in self._lines:
            if waiting := line.pop(permit, None):
                waiting[1].cancel()
        if served and len(self._held) >= self._width / 2:
            self._width += 1 if self._doubling or self._calm else 1 / self._width
        if (held := self._held.pop(permit, None)) and tokens is not None:
            self._tokens.correct(held[0], tokens)
        self._admit()

    def back_off(self, permit: str | None, seconds: float) -> bool:
        """Return whether the width narrowed. Requests that left together narrow it once between them."""
        self._closed_until = max(self._closed_until, monotonic() + seconds)
        held = self._held.get(permit or "")
        if held and held[1] == self._narrowings:
            self._width, self._doubling = max(1, min(self._width, len(self._held)) * _NARROWING), False
        elif self._width == math.inf:
            # Nobody has counted the calls in flight, so the width has to be found from below.
            self._width, self._doubling = _FIRST_WIDTH, True
        else:
            return False
        self._narrowings += 1
        return True

    @property
    def _calm(self) -> bool:
        return monotonic() > self._closed_until + CALM_SECONDS

    def _admit(self) -> None:
        if self._timer:
            self._timer.cancel()
            self._timer = None
        while line := self._lines[0] or self._lines[1]:
            permit, (demand, turn) = next(iter(line.items()))
            if not turn.cancelled():
                if len(self._held) + 1 > min(self._width, demand.concurrent or math.inf):
                    return
                if wait := self._wait(demand):
                    self._timer = turn.get_loop().call_later(wait, self._admit)
                    return
                self._requests.charge(1)
                self._held[permit] = self._tokens.charge(demand.tokens), self._narrowings
                turn.set_result(self._width < math.inf)
            del line[permit]

    def _wait(self, demand: Demand) -> float:
        return max(
            self._closed_until - monotonic(),
            self._requests.wait(1, demand.requests_per_minute),
            self._tokens.wait(demand.tokens, demand.tokens_per_minute),
        )
