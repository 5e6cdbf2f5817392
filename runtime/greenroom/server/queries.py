"""Refusing a query parameter that a route does not have. Ignored, a misspelt filter would return everything."""

from fastapi import Request

from greenroom.schema.errors import InvalidInput
from greenroom.server.access import Tenant


async def require_known_query(request: Request, _: Tenant) -> None:
    """It depends on the tenant so that the key is checked first."""
    known = [each.alias for each in request.scope["route"].dependant.query_params]
    if unknown := request.query_params.keys() - known:
        raise InvalidInput(
            f"There is no query parameter {min(unknown)!r} here. It takes: {', '.join(known) or 'none'}."
        )
