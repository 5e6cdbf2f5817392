"""Leave to send one request to a model endpoint, from whoever keeps its limits."""

from collections.abc import Awaitable
from dataclasses import dataclass
from typing import Protocol


@dataclass(slots=True)
class Demand:
    """`endpoint` is a name with no secret in it. A request that has been `throttled` has queued once already."""

    endpoint: str
    tokens: int = 0
    throttled: bool = False
    concurrent: int | None = None
    requests_per_minute: int | None = None
    tokens_per_minute: int | None = None


class PermitSource(Protocol):
    def acquire_permit(self, permit: str, demand: Demand) -> Awaitable[bool]:
        """Wait for a turn. The result is whether the endpoint is still being backed off from."""

    def release_permit(self, permit: str, tokens: int | None, served: bool) -> None:
        """Give back a permit, or leave the queue. With `tokens` None, the estimate stands."""

    def report_throttling(self, endpoint: str, permit: str | None, seconds: float) -> None:
        """The endpoint answered 429, and is to be left alone for this long."""


class Permits(PermitSource, Protocol):
    # Endpoints that have lately answered 429. Calls to these need a permit even with no limit set.
    throttling: set[str]
