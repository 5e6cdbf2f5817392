"""Who is asking. A request's tenant comes from its key and from nothing else."""

import math
import re
import secrets
import time
from collections.abc import Mapping
from hashlib import sha256
from typing import Annotated, Any

from cachetools import LRUCache
from fastapi import Depends, Request
from fastapi.security import HTTPAuthorizationCredentials, HTTPBearer
from limits import RateLimitItemPerMinute
from limits.storage import MemoryStorage
from limits.strategies import FixedWindowRateLimiter

from greenroom.core.options import check_names
from greenroom.runner.runner import Runner
from greenroom.schema.errors import InvalidInput
from greenroom.server.errors import Refusal

MIN_KEY_LENGTH = 16
_GUESSES, _ONCE = RateLimitItemPerMinute(20), RateLimitItemPerMinute(1)
_bearer = HTTPBearer(auto_error=False)
_Bearer = Annotated[HTTPAuthorizationCredentials | None, Depends(_bearer)]


def new_key() -> str:
    return secrets.token_urlsafe(24)


class Access:
    def __init__(self, keys: Mapping[str, str], metrics_key: str | None, requests_per_minute: int) -> None:
        if not (isinstance(keys, Mapping) and keys):
            raise InvalidInput("Give at least one API key: keys={key: tenant}.")
        if metrics_key in keys:
            raise InvalidInput("The metrics cover all tenants, so their key cannot be a tenant's. Choose another.")
        for key, tenant in keys.items():
            check_names(tenant=tenant)
            check_key(key, f"The key of tenant {tenant!r}")
        if metrics_key is not None:
            check_key(metrics_key, "The metrics key")
        self._tenants = {_digest(key): tenant for key, tenant in keys.items()}
        self._metrics = None if metrics_key is None else _digest(metrics_key)
        self._in_use: LRUCache[tuple[str, str], None] = LRUCache(100_000)
        self._rate, self._limiter = RateLimitItemPerMinute(requests_per_minute), FixedWindowRateLimiter(MemoryStorage())

    @property
    def has_one_tenant(self) -> bool:
        return len(set(self._tenants.values())) == 1

    def admit(self, key: str, address: str) -> str:
        """The key's tenant, which is charged one request."""
        if (tenant := self._tenants.get(self._attempt(key, address))) is None:
            message = "Send a valid API key, as `Authorization: Bearer KEY`."
            raise Refusal(401, "unauthorized", message, {"WWW-Authenticate": "Bearer"})
        if not self._limiter.hit(self._rate, "tenant", tenant):
            raise self._over(self._rate, "requests a minute", "tenant", tenant)
        return tenant

    def admit_operator(self, key: str, address: str) -> None:
        if self._attempt(key, address) != self._metrics:
            raise Refusal(403, "forbidden", "The metrics cover all tenants. Read them with the server's metrics key.")

    def _attempt(self, key: str, address: str) -> str:
        """The key's digest. A guesser is refused even a right key, or the reply would still tell it which that is."""
        given = _digest(key)
        # Clients that share an address with a guesser keep the keys that they were using there.
        if (given, address) not in self._in_use and not self._limiter.test(_GUESSES, "address", address):
            raise self._over(_GUESSES, "wrong keys a minute from one address", "address", address)
        if given in self._tenants or given == self._metrics:
            self._in_use[given, address] = None
        # A client that repeats one stale key is not guessing.
        elif key and self._limiter.hit(_ONCE, "key", given, address):
            self._limiter.hit(_GUESSES, "address", address)
        return given

    def _over(self, limit: RateLimitItemPerMinute, unit: str, *whose: str) -> Refusal:
        wait = max(1, math.ceil(self._limiter.get_window_stats(limit, *whose).reset_time - time.time()))
        message = f"The limit is {limit.amount} {unit}. Try again in {wait} s."
        return Refusal(429, "rate_limited", message, {"Retry-After": str(wait)})


def check_key(key: str, label: str) -> None:
    """The error never shows the key."""
    if not (isinstance(key, str) and re.fullmatch("[!-~]+", key) and len(key) >= MIN_KEY_LENGTH):
        raise InvalidInput(f"{label} must be {MIN_KEY_LENGTH} or more printable ASCII characters, without spaces.")


def _digest(key: str) -> str:
    """Keys are looked up by digest, so the time that takes says nothing of a key."""
    return sha256(key.encode()).hexdigest()


def _caller(request: Request, bearer: HTTPAuthorizationCredentials | None) -> tuple[str, str]:
    return bearer.credentials if bearer else "", request.client.host if request.client else ""


async def tenant_of(request: Request) -> str:
    """However often this is asked, the request is charged once."""
    if "greenroom.tenant" not in request.scope:
        access: Access = request.app.state.access
        request.scope["greenroom.tenant"] = access.admit(*_caller(request, await _bearer(request)))
    return str(request.scope["greenroom.tenant"])


async def _tenant(request: Request, _: _Bearer) -> str:
    return await tenant_of(request)


async def require_metrics_key(request: Request, bearer: _Bearer) -> None:
    request.app.state.access.admit_operator(*_caller(request, bearer))


async def _runner(request: Request) -> Runner[Any, Any]:
    runner: Runner[Any, Any] = request.app.state.runner
    return runner


async def _tracebacks(request: Request) -> bool:
    return bool(request.app.state.tracebacks)


Tenant = Annotated[str, Depends(_tenant)]
OpenRunner = Annotated[Runner[Any, Any], Depends(_runner)]
Tracebacks = Annotated[bool, Depends(_tracebacks)]
