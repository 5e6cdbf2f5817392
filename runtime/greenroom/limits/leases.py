"""Rate limits that hold across processes: room for each request is leased from the store."""

import asyncio
import math
import random
from collections import Counter
from time import monotonic
from uuid import uuid4

from greenroom.core.addresses import digest
from greenroom.core.futures import cancel_and_wait, wait_for_event
from greenroom.limits.permits import Demand
from greenroom.schema.errors import StoreError
from greenroom.stores.entities import LEASE_SECONDS, Lease, LimitUse
from greenroom.stores.protocol import Store

# How often a request that has to wait looks at the store again.
POLL_SECONDS = 0.05
RENEW_SECONDS = LEASE_SECONDS / 4
CLOSE_SECONDS = 1.0


class Leases:
    """One coordinator's part of every limit that it is using."""

    def __init__(self, store: Store) -> None:
        self._store, self._holder = store, uuid4().hex
        self._shares: dict[str, _Share] = {}
        self._share_of: dict[str, _Share] = {}

    def acquire(self, permit: str, demand: Demand) -> "asyncio.Future[None]":
        endpoint = demand.endpoint
        if (share := self._shares.get(endpoint)) is None or share.task.done():
            self._shares = {name: each for name, each in self._shares.items() if not each.task.done()}
            share = self._shares[endpoint] = _Share(self._store, digest(endpoint, size=16).hex(), self._holder)
        self._share_of[permit] = share
        return share.join(permit, demand)

    def release(self, permit: str, tokens: int | None) -> None:
        if share := self._share_of.pop(permit, None):
            share.leave(permit, tokens)

    def back_off(self, endpoint: str, seconds: float) -> None:
        if share := self._shares.get(endpoint):
            share.block(seconds)

    async def close(self) -> None:
        """Give everything back. If the store is out of reach, the leases run out by themselves."""
        while self._share_of:
            self.release(next(reversed(self._share_of)), None)
        if tasks := [share.task for share in self._shares.values()]:
            await asyncio.wait(tasks, timeout=CLOSE_SECONDS)
            await cancel_and_wait(tasks)


class _Share:
    """The requests to one endpoint, and a task that keeps the store up to date with them until none is left.

    Whatever has happened since the last write goes into the next, so a burst of requests costs one.
    """

    def __init__(self, store: Store, name: str, holder: str) -> None:
        self._store, self._name, self._holder = store, name, holder
        self._waiting: dict[str, tuple[Demand, asyncio.Future[None]]] = {}
        # For each request in flight, the second in which it was charged.
        self._held: dict[str, tuple[Demand, int]] = {}
        # Tokens used less tokens charged, by that second.
        self._corrections: Counter[int] = Counter()
        self._blocked_for = 0.0
        self._stored, self._stored_at = (0, 0), -math.inf
        self._held_at = -math.inf
        self._changed = asyncio.Event()
        self.task = asyncio.create_task(self._keep_up())

    def join(self, permit: str, demand: Demand) -> "asyncio.Future[None]":
        turn: asyncio.Future[None] = asyncio.get_running_loop().create_future()
        self._waiting[permit] = demand, turn
        self._changed.set()
        return turn

    def leave(self, permit: str, tokens: int | None) -> None:
        if waiting := self._waiting.pop(permit, None):
            waiting[1].cancel()
        if (held := self._held.pop(permit, None)) and tokens is not None and held[0].tokens_per_minute:
            self._corrections[held[1]] += tokens - held[0].tokens
        self._changed.set()

    def block(self, seconds: float) -> None:
        self._blocked_for = max(self._blocked_for, seconds)
        self._changed.set()

    async def _keep_up(self) -> None:
        while True:
            self._changed.clear()
            try:
                while not await self._try_lease():
                    pass
            except StoreError as error:
                waiting, self._waiting = self._waiting, {}
                for _, turn in waiting.values():
                    if not turn.done():
                        turn.set_exception(error)
            if not (self._waiting or self._held or self._changed.is_set()):
                return
            await wait_for_event(self._changed, POLL_SECONDS * random.uniform(1, 2) if self._waiting else RENEW_SECONDS)

    async def _try_lease(self) -> bool:
        """Admit the requests that there is room for. False if another process took that room first."""
        use = await self._store.limit_use(self._name, self._holder)
        corrections, blocked_for, second = self._corrections.copy(), self._blocked_for, int(use.now)
        lease = Lease(self._name, self._holder, second, blocked_until=use.now + blocked_for if blocked_for else 0)
        lease.held = sum(bool(demand.concurrent) for demand, _ in self._held.values())
        lease.wanted = lease.held + sum(bool(demand.concurrent) for demand, _ in self._waiting.values())
        # A refund goes to the second that was charged, so that the two expire together.
        lease.refunds = {at: -tokens for at, tokens in corrections.items() if tokens < 0}
        lease.tokens = sum(tokens for tokens in corrections.values() if tokens > 0)
        admitted = {} if max(use.blocked_until, lease.blocked_until) > use.now else self._admit(use, lease)
        is_stale = lease.wanted and monotonic() - self._stored_at >= RENEW_SECONDS
        if not (admitted or corrections or blocked_for or is_stale or (lease.held, lease.wanted) != self._stored):
            return True
        if not await self._store.lease(lease):
            return False
        if self._stored[0]:
            self._held_at = monotonic()
        self._stored, self._stored_at = (lease.held, lease.wanted), monotonic()
        self._corrections.subtract(corrections)
        self._corrections = Counter({at: tokens for at, tokens in self._corrections.items() if tokens})
        if self._blocked_for == blocked_for:
            self._blocked_for = 0
        for permit, demand in admitted.items():
            if waiting := self._waiting.pop(permit, None):
                self._held[permit] = demand, second
                if not waiting[1].done():
                    waiting[1].set_result(None)
            elif demand.tokens:
                self._corrections[second] -= demand.tokens
        return True

    def _admit(self, use: LimitUse, lease: Lease) -> dict[str, Demand]:
        """Add waiting requests to the lease, in order, for as long as they fit."""
        admitted, others_held = {}, sum(held for held, _ in use.others)
        for permit, (demand, _) in self._waiting.items():
            held, requests, tokens = lease.most_held, lease.most_requests, lease.most_tokens
            if limit := demand.concurrent:
                held = min(held, limit - lease.held - 1)
                if lease.held >= self._fair_share(limit, use):
                    break
            if limit := demand.requests_per_minute:
                requests = min(requests, limit - lease.requests - 1)
            if limit := demand.tokens_per_minute:
                # A request that is larger than the limit goes alone, in an empty minute.
                room = limit - lease.tokens - demand.tokens
                tokens = min(tokens, room if lease.tokens else max(room, 0))
            if others_held > held or use.requests > requests or use.tokens > tokens:
                break
            admitted[permit] = demand
            lease.most_held, lease.most_requests, lease.most_tokens = held, requests, tokens
            lease.held += bool(demand.concurrent)
            lease.requests += bool(demand.requests_per_minute)
            lease.tokens += demand.tokens
        return admitted

    def _fair_share(self, limit: int, use: LimitUse) -> int:
        """What is left once each other holder has what it wants, up to an equal part.

        With more holders than places they take turns: one that has just had a place lets the others look first.
        """
        part = max(limit // (len(use.others) + 1), 1)
        had_turn = self._stored[0] or monotonic() - self._held_at < 2 * POLL_SECONDS
        return max(limit - sum(max(held, min(wanted, part)) for held, wanted in use.others), 0 if had_turn else 1)
