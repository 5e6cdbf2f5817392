"""One model call's way through its attempts: where each goes, when, and under which permit."""

import asyncio
from collections.abc import AsyncGenerator, AsyncIterator, Sequence
from contextlib import aclosing, asynccontextmanager
from dataclasses import astuple, dataclass
from time import monotonic
from uuid import uuid4

from greenroom.components.models.step import current_run
from greenroom.components.models.transport.balancing import Endpoints, avoid, first_alive, trust
from greenroom.components.models.transport.endpoint import Endpoint
from greenroom.components.models.transport.failures import RequestFailed
from greenroom.components.models.transport.retries import RetryPolicy, pause_after
from greenroom.core.frame import Environment
from greenroom.limits.limiter import loop_limiter
from greenroom.limits.permits import Acquire, Demand, Release, Throttled, worker_permits
from greenroom.limits.rate_limit import RateLimit
from greenroom.schema.chunks import Chunk, join_chunks
from greenroom.schema.messages import Message, estimate_tokens

MAX_THROTTLES = 20
MAX_THROTTLED_SECONDS = 600.0


@dataclass
class Spending:
    """What an attempt used, if its server said."""

    tokens: int | None = None


class Route:
    """One model call's progress through its attempts. `endpoint` is where the next attempt goes."""

    def __init__(
        self, model: str, endpoints: Endpoints, policy: RetryPolicy, messages: Sequence[Message], max_tokens: int | None
    ) -> None:
        self.model, self.policy = model, policy
        self._limit, self._messages, self._max_tokens = endpoints.limit, messages, max_tokens
        env = current_run()
        self._permits = worker_permits.get() or loop_limiter()
        self._ranked = endpoints.ranked(_affinity(env, messages)) if len(endpoints.all) > 1 else None
        self.endpoint: Endpoint = (first_alive(self._ranked) if self._ranked else endpoints.all[0]).settled()
        self._failures = self._moves = self._throttles = 0
        self._first_throttled = 0.0

    def admit(self, attempt: AsyncGenerator[Chunk, None]) -> AsyncGenerator[Chunk, None]:
        """The attempt's chunks, under a permit if it needs one."""
        return self._read_ahead(attempt) if self._needs_permit else attempt

    @asynccontextmanager
    async def permit(self) -> AsyncIterator[Spending]:
        """Wait for a turn, if the attempt needs one, and hold it for the block."""
        if not self._needs_permit:
            yield Spending()
            return
        permit, limit = uuid4().hex, self._limit or RateLimit()
        expected = estimate_tokens(self._messages) + (self._max_tokens or 0) if limit.tokens_per_minute else 0
        demand = Demand(self._name, expected, self._throttles > 0, *astuple(limit))
        spending, served = Spending(0), False
        try:
            if not await self._permits.acquire(Acquire(permit, demand)):
                self._permits.throttling.discard(demand.endpoint)
            spending.tokens = None
            yield spending
            served = True
        except RequestFailed as failure:
            self._report(failure, permit)
            if failure.status == 429 or not failure.connected:
                spending.tokens = 0
            raise
        finally:
            self._permits.report(Release(permit, spending.tokens, served))

    def answered(self) -> None:
        if self._ranked:
            trust(self.endpoint)

    def delay_after(self, failure: RequestFailed) -> float | None:
        """Seconds until the next attempt, or None to give up."""
        if self._report(failure, None):
            self._first_throttled = self._first_throttled or monotonic()
            self._throttles += 1
            patient = monotonic() - self._first_throttled < MAX_THROTTLED_SECONDS
            if self.policy.max_retries and self._throttles <= MAX_THROTTLES and patient:
                return 0  # The limiter does the waiting.
        elif self._ranked and failure.retryable and (failure.unavailable or not failure.status):
            avoid(self.endpoint)
            self.endpoint = first_alive(self._ranked).settled()
            self._moves += 1
            if self._moves < len(self._ranked):
                return 0
        self._failures += 1
        return self.policy.delay(failure, self._failures)

    @property
    def _needs_permit(self) -> bool:
        throttling = self._permits.throttling
        return bool(self._limit or (throttling and self._name in throttling))

    @property
    def _name(self) -> str:
        """Providers limit each account apart, and one tenant's 429 must not hold up another."""
        return f"{self.model} at {str(self.endpoint).rstrip('/')} for {self.endpoint.account}"

    def _report(self, failure: RequestFailed, permit: str | None) -> bool:
        """Return whether the failure is throttling, which the limiter then knows of."""
        if not failure.throttled or (seconds := pause_after(failure, self._throttles + 1)) is None:
            return False
        if not failure.reported:
            failure.reported = True
            self._permits.throttling.add(self._name)
            self._permits.report(Throttled(self._name, permit, seconds))
        return True

    async def _read_ahead(self, attempt: AsyncGenerator[Chunk, None]) -> AsyncGenerator[Chunk, None]:
        """A reader may call the model between chunks, so the permit must never wait for the reader."""
        arrived: asyncio.Queue[Chunk | None] = asyncio.Queue()
        reading = asyncio.create_task(self._read_with_permit(attempt, arrived))
        reading.add_done_callback(lambda _: arrived.put_nowait(None))
        try:
            while (chunk := await arrived.get()) is not None:
                yield chunk
            reading.result()
        finally:
            reading.cancel()
            await asyncio.gather(reading, return_exceptions=True)

    async def _read_with_permit(
        self, attempt: AsyncGenerator[Chunk, None], arrived: "asyncio.Queue[Chunk | None]"
    ) -> None:
        counted = []
        async with self.permit() as spending, aclosing(attempt):
            async for chunk in attempt:
                arrived.put_nowait(chunk)
                if chunk.usage:
                    counted.append(Chunk(usage=chunk.usage))
            usage = join_chunks(counted).usage
            spending.tokens = (usage and usage.tokens) or None


def _affinity(env: Environment | None, messages: Sequence[Message]) -> str:
    if env:
        return f"{env.run.tenant}/{env.run.session or env.run.run_id}"
    # Outside a run, a conversation is known by how it opens.
    return next((message.text for message in messages if message.role == "user"), "").encode(errors="replace").hex()
