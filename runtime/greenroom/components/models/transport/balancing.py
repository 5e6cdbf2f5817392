"""A model's endpoints, and which of them a run uses."""

from collections.abc import Mapping, Sequence
from time import monotonic

from greenroom.components.models.transport.endpoint import Endpoint
from greenroom.core.addresses import digest
from greenroom.limits.rate_limit import RateLimit
from greenroom.schema.errors import DefinitionError

AVOID_SECONDS = 10.0
# By URL, when this process may next try an endpoint that has failed.
_avoided: dict[str, float] = {}


class Endpoints:
    """The endpoints that serve one model, and the order in which a run tries them."""

    def __init__(
        self,
        base_url: str | Sequence[str] | None,
        api_key: str | None,
        headers: Mapping[str, str] | None,
        limit: RateLimit | None,
    ) -> None:
        urls = base_url if isinstance(base_url, Sequence) and not isinstance(base_url, str) else [base_url]
        # A blank one would send the key and the prompts to the default server.
        if base_url is not None and not (urls and all(isinstance(url, str) and url.strip() for url in urls)):
            raise DefinitionError("base_url is a URL, or a list of one or more URLs, none of them blank.")
        if not isinstance(limit, RateLimit | None):
            raise DefinitionError("rate_limit is a RateLimit, such as RateLimit(concurrent=8).")
        self.all = [Endpoint.configured(url, api_key, headers) for url in urls]
        self.limit = limit

    def __repr__(self) -> str:
        names = [str(each) for each in self.all]
        return repr(names if len(names) > 1 else names[0])

    def ranked(self, affinity: str) -> list[Endpoint]:
        """Rendezvous hashing: every process agrees, and losing an endpoint moves only its own runs."""
        return sorted(self.all, key=lambda each: digest(affinity, each.url, size=8))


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
