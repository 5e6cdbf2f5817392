"""One model call's way through its attempts: where each goes, when, and with whose leave."""

import asyncio
from collections.abc import AsyncGenerator, Sequence
from contextlib import aclosing
from contextvars import ContextVar
from dataclasses import astuple
from time import monotonic
from uuid import uuid4

from greenroom.components.models.limits.limiter import loop_limiter
from greenroom.components.models.limits.rate_limit import RateLimit
from greenroom.components.models.transport.balancing import Endpoints, avoid, first_alive, trust
from greenroom.components.models.transport.endpoint import Endpoint
from greenroom.components.models.transport.failures import RequestFailed
from greenroom.components.models.transport.retries import RetryPolicy, pause_after
from greenroom.core.frame import Environment, current_frame
from greenroom.core.permits import Demand
from greenroom.schema.chunks import Chunk, join_chunks
from greenroom.schema.messages import Message, estimate_tokens

MAX_THROTTLES = 20
MAX_THROTTLED_SECONDS = 600.0

# The run that a model is streaming for, while its step hides the frame.
calling_run: ContextVar[Environment | None] = ContextVar("greenroom_calling_run", default=None)


class Route:
    """`endpoint` is where the next attempt goes."""

    def __init__(
        self, model: str, endpoints: Endpoints, policy: RetryPolicy, messages: Sequence[Message], max_tokens: int | None
    ) -> None:
        self.model, self.policy = model, policy
        self._limit, self._messages, self._max_tokens = endpoints.limit, messages, max_tokens
        env = frame.env if (frame := current_frame.get()) else calling_run.get()
        self._permits = (env and env.permits) or loop_limiter()
        self._ranked = endpoints.ranked(_affinity(env, messages)) if len(endpoints.all) > 1 else None
        self.endpoint: Endpoint = (first_alive(self._ranked) if self._ranked else endpoints.all[0]).settled()
        self._failures = self._moves = self._throttles = 0
        self._first_throttled = 0.0

    def admit(self, attempt: AsyncGenerator[Chunk, None]) -> AsyncGenerator[Chunk, None]:
        """The attempt's chunks, under a permit if it needs one."""
        throttling = self._permits.throttling
        if self._limit or (throttling and self._name in throttling):
            return self._read_ahead(attempt)
        return attempt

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
    def _name(self) -> str:
        return f"{self.model} at {str(self.endpoint).rstrip('/')}"

    def _report(self, failure: RequestFailed, permit: str | None) -> bool:
        """Return whether the failure is throttling, which the limiter then knows of."""
        if not failure.throttled or (seconds := pause_after(failure, self._throttles + 1)) is None:
            return False
        if not failure.reported:
            failure.reported = True
            self._permits.throttling.add(self._name)
            self._permits.report_throttling(self._name, permit, seconds)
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
        permit, limit = uuid4().hex, self._limit or RateLimit()
        expected = estimate_tokens(self._messages) + (self._max_tokens or 0) if limit.tokens_per_minute else 0
        demand = Demand(self._name, expected, self._throttles > 0, *astuple(limit))
        used: int | None = 0
        served, counted = False, []
        try:
            if not await self._permits.acquire_permit(permit, demand):
                self._permits.throttling.discard(demand.endpoint)
            used = None
            async with aclosing(attempt):
                async for chunk in attempt:
                    arrived.put_nowait(chunk)
                    if chunk.usage:
                        counted.append(Chunk(usage=chunk.usage))
            usage = join_chunks(counted).usage
            served, used = True, (usage and usage.tokens) or None
        except RequestFailed as failure:
            self._report(failure, permit)
            if failure.status == 429 or not failure.connected:
                used = 0
            raise
        finally:
            self._permits.release_permit(permit, used, served)


def _affinity(env: Environment | None, messages: Sequence[Message]) -> str:
    if env:
        return f"{env.run.tenant}/{env.run.session or env.run.run_id}"
    # Outside a run, a conversation is known by how it opens.
    return next((message.text for message in messages if message.role == "user"), "").encode(errors="replace").hex()
