"""Who is asking. A request's tenant comes from its key and from nothing else."""

import math
import time
from collections.abc import Mapping
from hashlib import sha256
from hmac import compare_digest
from typing import Annotated, Any

from fastapi import Depends, Request
from fastapi.security import HTTPAuthorizationCredentials, HTTPBearer
from limits import RateLimitItemPerMinute
from limits.storage import MemoryStorage
from limits.strategies import FixedWindowRateLimiter

from greenroom.runner.operations import check_names
from greenroom.runner.runner import Runner
from greenroom.schema.errors import InvalidInput
from greenroom.server.errors import Refusal

_Bearer = Annotated[HTTPAuthorizationCredentials | None, Depends(HTTPBearer(auto_error=False))]


class Access:
    def __init__(self, keys: Mapping[str, str], metrics_key: str | None, requests_per_minute: int) -> None:
        if not keys:
            raise InvalidInput("Give at least one API key: keys={key: tenant}.")
        if metrics_key in keys:
            raise InvalidInput("The metrics cover all tenants, so their key cannot be a tenant's. Choose another.")
        for tenant in keys.values():
            check_names(tenant=tenant)
        for key in [*keys, *([] if metrics_key is None else [metrics_key])]:
            if not (isinstance(key, str) and key and key.isascii() and key.isprintable() and " " not in key):
                raise InvalidInput("A key travels in a header, so it is printable ASCII text without spaces.")
        self._tenants = [(_digest(key), tenant) for key, tenant in keys.items()]
        self._metrics = None if metrics_key is None else _digest(metrics_key)
        self._rate, self._limiter = RateLimitItemPerMinute(requests_per_minute), FixedWindowRateLimiter(MemoryStorage())

    def admit(self, key: str) -> str:
        """The key's tenant, which is charged one request."""
        given = _digest(key)
        matches = [tenant for known, tenant in self._tenants if compare_digest(known, given)]
        if not matches:
            message = "Send a valid API key, as `Authorization: Bearer KEY`."
            raise Refusal(401, "unauthorized", message, {"WWW-Authenticate": "Bearer"})
        (tenant,) = matches
        if not self._limiter.hit(self._rate, tenant):
            wait = max(1, math.ceil(self._limiter.get_window_stats(self._rate, tenant).reset_time - time.time()))
            message = f"The limit is {self._rate.amount} requests a minute. Try again in {wait} s."
            raise Refusal(429, "rate_limited", message, {"Retry-After": str(wait)})
        return tenant

    def reads_metrics(self, key: str) -> bool:
        return self._metrics is not None and compare_digest(self._metrics, _digest(key))


def _digest(key: str) -> bytes:
    """Digests have one length, so that comparing them says nothing of a key's."""
    return sha256(key.encode()).digest()


async def _tenant(request: Request, bearer: _Bearer) -> str:
    access: Access = request.app.state.access
    return access.admit(bearer.credentials if bearer else "")


async def require_metrics_key(request: Request, bearer: _Bearer) -> None:
    if not (bearer and request.app.state.access.reads_metrics(bearer.credentials)):
        raise Refusal(403, "forbidden", "The metrics cover all tenants. Read them with the server's metrics key.")


async def _runner(request: Request) -> Runner[Any, Any]:
    runner: Runner[Any, Any] = request.app.state.runner
    return runner


async def _tracebacks(request: Request) -> bool:
    return bool(request.app.state.tracebacks)


Tenant = Annotated[str, Depends(_tenant)]
OpenRunner = Annotated[Runner[Any, Any], Depends(_runner)]
Tracebacks = Annotated[bool, Depends(_tracebacks)]
