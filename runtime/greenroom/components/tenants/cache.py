"""What an actor has resolved for its tenants."""

import threading
from collections.abc import Awaitable, Callable, Hashable
from typing import Any, Generic, TypeVar

from cachetools import TTLCache

from greenroom.schema.errors import DefinitionError

T = TypeVar("T")
CACHE_SIZE = 1024
CACHE_SECONDS = 24 * 3600.0


class TenantCache(Generic[T]):
    """A cache of what was resolved for tenants, bounded in size and age.

    Failures are not kept, and a copy sent to an actor starts empty.
    """

    def __init__(self, size: int, seconds: float) -> None:
        if not (size >= 1 and seconds >= 0):
            raise DefinitionError("cache_size must be 1 or more, and cache_seconds 0 or more.")
        self._bounds = size, seconds
        self._entries: TTLCache[Hashable, T] = TTLCache(size, seconds)
        # Local Runners share one definition across their threads.
        self._lock = threading.Lock()

    def __reduce__(self) -> tuple[Any, ...]:
        return TenantCache, self._bounds

    async def get(self, tenant: str, configuration: Hashable, resolve: Callable[[], Awaitable[T]]) -> T:
        with self._lock:
            value = self._entries.get((tenant, configuration))
        if value is None:
            value = await resolve()
            with self._lock:
                self._entries[tenant, configuration] = value
        return value
