"""Which of a model's endpoints a run uses."""

from collections.abc import Sequence
from time import monotonic

from greenroom.components.models.transport.endpoint import Endpoint
from greenroom.core.addresses import digest

AVOID_SECONDS = 10.0
# By URL, when this process may next try an endpoint that has failed.
_avoided: dict[str, float] = {}


def rank(endpoints: Sequence[Endpoint], affinity: str) -> list[Endpoint]:
    """Rendezvous hashing: every process agrees, and losing an endpoint moves only its own runs."""
    return sorted(endpoints, key=lambda endpoint: digest(affinity, endpoint.url, size=8))


def first_alive(ranked: Sequence[Endpoint]) -> Endpoint:
    now = monotonic()
    for endpoint in ranked:
        if endpoint.url not in _avoided:
            return endpoint
        if _avoided[endpoint.url] <= now:
            # One call finds out whether it is back, while the rest stay away.
            avoid(endpoint)
            return endpoint
    return min(ranked, key=lambda each: _avoided.get(each.url, 0))


def avoid(endpoint: Endpoint) -> None:
    _avoided[endpoint.url] = monotonic() + AVOID_SECONDS


def trust(endpoint: Endpoint) -> None:
    _avoided.pop(endpoint.url, None)
