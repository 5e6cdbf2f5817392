"""How long to wait for a server, and when to try again."""

import random
from dataclasses import dataclass

from greenroom.components.models.transport.failures import RequestFailed
from greenroom.schema.errors import DefinitionError

_LONGEST_BACKOFF = 8.0
_LONGEST_RETRY_AFTER = 120.0


@dataclass(frozen=True)
class RetryPolicy:
    """The limits on how long to wait for a server and how often to try again."""

    max_retries: int
    idle_timeout: float

    def __post_init__(self) -> None:
        if self.max_retries < 0 or not self.idle_timeout > 0:
            raise DefinitionError("max_retries must be 0 or more, and idle_timeout more than 0.")

    def delay(self, failure: RequestFailed, attempts: int) -> float | None:
        """Seconds until the next attempt, or None to give up. Jitter spreads the callers out."""
        if not failure.retryable or attempts > self.max_retries:
            return None
        return pause_after(failure, attempts)


def pause_after(failure: RequestFailed, attempts: int) -> float | None:
    """None if the server asks for longer than is worth waiting."""
    if failure.retry_after is None:
        return min(0.125 * 2.0 ** min(attempts, 10), _LONGEST_BACKOFF) * random.uniform(0.75, 1)
    if failure.retry_after > _LONGEST_RETRY_AFTER:
        return None
    return failure.retry_after * random.uniform(1, 1.25)
