"""What routes share: query parameters, the run that a path names, and the pages of a list."""

from collections.abc import Awaitable, Callable, Iterator, Sequence
from typing import Annotated, Any, TypeVar
from urllib.parse import urlencode

from fastapi import Depends, Query, Request
from pydantic import AwareDatetime

from greenroom.core.options import check_names
from greenroom.runner.client.listing import Filters
from greenroom.runner.client.operations import Operations
from greenroom.schema.errors import InvalidInput, RunNotFound
from greenroom.schema.events import RunStatus
from greenroom.server.access import Tenant
from greenroom.server.bodies import MAX_WAIT_SECONDS
from greenroom.server.encoding import Json
from greenroom.stores.entities import StoredRun

T = TypeVar("T")
TOTAL_HEADER = "X-Total-Count"
Limit = Annotated[int, Query(ge=1, le=1000)]
Wait = Annotated[
    float,
    Query(ge=0, le=MAX_WAIT_SECONDS, description="Seconds to wait for the run to pause or end, and reply with it."),
]
_Time = Annotated[AwareDatetime | None, Query(description="Of the run's creation: Unix time, or ISO 8601 with a zone.")]


async def _filters(
    root: str | None = None,
    status: RunStatus | None = None,
    session: str | None = None,
    job: str | None = None,
    since: _Time = None,
    until: _Time = None,
) -> Filters:
    return Filters(root=root, status=status, session=session, job=job, since=since, until=until)


Filtered = Annotated[Filters, Depends(_filters)]


async def require_known_query(request: Request, _: Tenant) -> None:
    """Ignored, a misspelt filter would return everything. This depends on the tenant so that the key comes first."""
    known = list(_parameters(request.scope["route"].dependant))
    if unknown := request.query_params.keys() - known:
        raise InvalidInput(
            f"There is no query parameter {min(unknown)!r} here. It takes: {', '.join(known) or 'none'}."
        )
    if len(request.query_params.multi_items()) > len(request.query_params):
        raise InvalidInput("Give each query parameter once.")


def _parameters(dependant: Any) -> Iterator[str]:
    yield from (each.alias for each in dependant.query_params)
    for each in dependant.dependencies:
        yield from _parameters(each)


async def stored_run(client: Operations, tenant: str, run_id: str) -> StoredRun:
    check_names(tenant=tenant, run_id=run_id)
    if stored := (await client.store.stored(tenant, [run_id])).get(run_id):
        return stored
    raise RunNotFound(f"There is no run {run_id!r}. Check the id and the key.")


def page_headers(request: Request, total: int | None, **following: str | int | None) -> dict[str, str]:
    """`following` is the next page's cursor, or None on the last. The link is relative, so it holds behind a proxy."""
    headers = {} if total is None else {TOTAL_HEADER: str(total)}
    if None not in following.values():
        headers["Link"] = f'<?{urlencode({**request.query_params, **following})}>; rel="next"'
    return headers


async def page(
    request: Request,
    found: Sequence[T],
    limit: int,
    parameter: str,
    cursor: Callable[[T], str],
    count: Callable[[], Awaitable[int]] | None,
) -> Json:
    """`found` has an item more than `limit` if another page follows."""
    more = len(found) > limit
    whole = not more and parameter not in request.query_params
    total = len(found) if whole else await count() if count else None
    following = {parameter: cursor(found[limit - 1]) if more else None}
    return Json(found[:limit], headers=page_headers(request, total, **following))
