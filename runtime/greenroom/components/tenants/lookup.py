"""Finding a tenant's configuration."""

from collections.abc import Awaitable, Callable, Mapping
from typing import TypeVar

from greenroom.context import Context
from greenroom.core.functions import call_anywhere
from greenroom.schema.errors import DefinitionError

T = TypeVar("T")
PerTenant = Mapping[str, T] | Callable[[Context], T | Awaitable[T | None] | None]


async def look_up(source: PerTenant[T], kind: type[T], ctx: Context) -> T:
    """There is no fallback: an unknown tenant must not run on another's account."""
    found = source.get(ctx.tenant) if isinstance(source, Mapping) else await call_anywhere(source, ctx)
    if not isinstance(found, kind):
        raise DefinitionError(f"The tenant {ctx.tenant!r} has no {kind.__name__}. Give it one, then resume.")
    return found
