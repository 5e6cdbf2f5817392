"""One model call's way through its attempts: where each goes, when, under which permit, and within which limits."""

import asyncio
import random
from collections.abc import AsyncGenerator, AsyncIterator, Callable, Sequence
from contextlib import aclosing, asynccontextmanager
from dataclasses import astuple, dataclass
from time import monotonic
from typing import Protocol
from uuid import uuid4

from greenroom.components.models.step import current_run, is_answer
from greenroom.components.models.transport.balancing import avoid, first_alive, rank, trust
from greenroom.components.models.transport.endpoint import Endpoint
from greenroom.components.models.transport.failures import RequestFailed, too_large
from greenroom.core.codec import MAX_VALUE_BYTES
from greenroom.core.frame import Environment
from greenroom.limits.limiter import loop_limiter
from greenroom.limits.permits import Demand, worker_permits
from greenroom.limits.rate_limit import RateLimit
from greenroom.schema.errors import DefinitionError, ReplyLost
from greenroom.schema.messages import (
    Block,
    Chunk,
    Media,
    Message,
    Reasoning,
    Text,
    ToolCall,
    estimate_tokens,
    join_chunks,
)
from greenroom.schema.usage import Usage

MAX_THROTTLES = 20
MAX_THROTTLED_SECONDS = 600.0
_LONGEST_BACKOFF = 8.0
_LONGEST_RETRY_AFTER = 120.0
# Asking again would not change how these replies end. The others are whole only if they say something.
_FINAL_REASONS = ("pause", "length", "content_filter", "refusal")
_NORMAL_REASONS = ("stop", "tool_calls")
_NOTHING = Chunk()
_AFTER_EMPTY = "Your last reply was empty. Go on with the task, or give your answer."

Attempt = Callable[[Endpoint], AsyncGenerator[Chunk, None]]


class Settings(Protocol):
    """A model, as its route sees it."""

    name: str
    endpoints: Sequence[Endpoint]
    max_tokens: int | None
    rate_limit: RateLimit | None
    max_retries: int
    idle_timeout: float


def check_settings(model: Settings) -> None:
    if not isinstance(model.name, str) or not model.name.strip():
        raise DefinitionError(f"A model needs the name that its server knows it by, not {model.name!r}.")
    if model.max_tokens is not None and (type(model.max_tokens) is not int or model.max_tokens < 1):
        raise DefinitionError("max_tokens is a whole number, 1 or more, or None for the server's limit.")
    if not isinstance(model.rate_limit, RateLimit | None):
        raise DefinitionError("rate_limit is a RateLimit, such as RateLimit(concurrent=8).")
    if model.max_retries < 0 or not model.idle_timeout > 0:
        raise DefinitionError("max_retries must be 0 or more, and idle_timeout more than 0.")


@dataclass
class Spending:
    """What an attempt used, if its server said."""

    tokens: int | None = None


class _IdleTimeout:
    """A timeout for each of a series of waits. They share one timer, as `asyncio.timeout` costs more than a chunk."""

    def __init__(self, seconds: float) -> None:
        self._seconds, self._loop = seconds, asyncio.get_running_loop()
        self._timer = self._loop.call_later(seconds, self._check)
        self._waiter: asyncio.Task[object] | None = None
        self._since, self._cancels, self._expired = 0.0, 0, False

    def __enter__(self) -> None:
        self._waiter = waiter = asyncio.current_task(self._loop)
        assert waiter is not None
        self._since, self._cancels = self._loop.time(), waiter.cancelling()

    def __exit__(self, kind: type[BaseException] | None, *_: object) -> None:
        waiter, self._waiter, expired, self._expired = self._waiter, None, self._expired, False
        if expired and waiter and waiter.uncancel() <= self._cancels and kind is asyncio.CancelledError:
            raise TimeoutError

    def _check(self) -> None:
        left = self._since + self._seconds - self._loop.time() if self._waiter else self._seconds
        if self._waiter and left <= 0 and not self._expired:
            self._expired = self._waiter.cancel()
        self._timer = self._loop.call_later(left if left > 0 else self._seconds, self._check)

    async def aclose(self) -> None:
        self._timer.cancel()


class Route:
    """One model call's progress through its attempts. `endpoint` is where the next attempt goes."""

    def __init__(self, model: Settings, messages: Sequence[Message]) -> None:
        self._model, self._messages, self._limit = model, messages, model.rate_limit
        self._permits = worker_permits.get() or loop_limiter()
        self._ranked = rank(model.endpoints, _affinity(current_run(), messages)) if len(model.endpoints) > 1 else None
        self.endpoint: Endpoint = (first_alive(self._ranked) if self._ranked else model.endpoints[0]).settled()
        # Such a request is not sent again after it may have been received.
        self.has_effects = False
        # What the model should be told about its last attempt.
        self.correction = ""
        self._accepted = False
        self._failures = self._moves = self._throttles = 0
        self._first_throttled = 0.0

    async def stream(self, attempt: Attempt) -> AsyncGenerator[Chunk, None]:
        """The chunks of each attempt in turn, until one gives a whole reply."""
        attempts = silent = 0  # Silent attempts reached the model and yielded nothing, so no restart counts them.
        while True:
            attempts += 1
            self._accepted = started = False
            endpoint = await self.endpoint.with_fresh_key()
            chunks = self._bounded(attempt(endpoint))
            try:
                async with aclosing(self._read_ahead(chunks) if self._needs_permit else chunks) as admitted:
                    async for chunk in admitted:
                        if silent:
                            yield Chunk(usage=Usage(model_calls=silent + 1))
                        started, silent = True, 0
                        yield chunk
                return
            except RequestFailed as caught:
                failure = caught
            delay = self.delay_after(failure)
            self.correction = endpoint.redact(failure.correction) or self.correction
            # Raised out here, the error has no context that could quote the key.
            if self.has_effects and (self._accepted or not failure.turned_away):
                failure.mend = "The approved hosted calls may have been made, so the request was not sent again."
                raise ReplyLost(str(failure.for_user(self._model.name, endpoint, attempts)))
            if delay is None:
                raise failure.for_user(self._model.name, endpoint, attempts)
            if started:
                yield Chunk(restart=True)
            elif self._accepted:
                silent += 1
            await asyncio.sleep(delay)

    async def _bounded(self, attempt: AsyncGenerator[Chunk, None]) -> AsyncGenerator[Chunk, None]:
        """The attempt's chunks. It fails if it falls idle, outgrows the store, or does not end as a whole reply."""
        seconds, size, reason, answered = self._model.idle_timeout, 0, None, False
        async with aclosing(attempt), aclosing(_IdleTimeout(seconds)) as timeout:
            while True:
                try:
                    # Only the wait for the server is timed, so a slow reader is not taken for a silent server.
                    with timeout:
                        chunk = await anext(attempt, None)
                except TimeoutError:
                    mend = "Raise idle_timeout if the model needs longer."
                    raise RequestFailed(f"was idle for {seconds:g} s", mend, retryable=True) from None
                if chunk is None:
                    break
                if not self._accepted:
                    self.answered()
                for _, block in chunk.parts:
                    size += _size(block)
                    answered = answered or is_answer(block)
                if size > MAX_VALUE_BYTES:
                    raise too_large()
                reason = chunk.finish_reason or reason
                if chunk.parts or chunk != _NOTHING:
                    yield chunk
        if reason is None:
            raise RequestFailed("sent a truncated reply", retryable=True)
        if reason not in _FINAL_REASONS + _NORMAL_REASONS:
            raise RequestFailed("did not finish its reply", detail=reason, retryable=True)
        if reason in _NORMAL_REASONS and not answered:
            if not self.has_effects:
                raise RequestFailed("sent an empty reply", retryable=True, correction=_AFTER_EMPTY)
            # The approved calls were made, and that must be recorded before the model is asked to go on.
            yield Chunk(finish_reason="pause")

    @asynccontextmanager
    async def permit(self) -> AsyncIterator[Spending]:
        """Wait for a turn, if the attempt needs one, and hold it for the block."""
        if not self._needs_permit:
            yield Spending()
            return
        permit, limit = uuid4().hex, self._limit or RateLimit()
        expected = estimate_tokens(self._messages) + (self._model.max_tokens or 0) if limit.tokens_per_minute else 0
        demand = Demand(self._name, expected, self._throttles > 0, *astuple(limit))
        spending, served = Spending(0), False
        try:
            if not await self._permits.acquire(permit, demand):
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
            self._permits.release(permit, spending.tokens, served)

    def answered(self) -> None:
        self._accepted = True
        if self._ranked:
            trust(self.endpoint)

    def delay_after(self, failure: RequestFailed) -> float | None:
        """Seconds until the next attempt, or None to give up."""
        if self._report(failure, None):
            self._first_throttled = self._first_throttled or monotonic()
            self._throttles += 1
            patient = monotonic() - self._first_throttled < MAX_THROTTLED_SECONDS
            if self._model.max_retries and self._throttles <= MAX_THROTTLES and patient:
                return 0  # The limiter does the waiting.
        elif self._ranked and failure.retryable and (failure.unavailable or not failure.status):
            avoid(self.endpoint)
            self.endpoint = first_alive(self._ranked).settled()
            self._moves += 1
            if self._moves < len(self._ranked):
                return 0
        self._failures += 1
        if not failure.retryable or self._failures > self._model.max_retries:
            return None
        return _pause_after(failure, self._failures)

    @property
    def _needs_permit(self) -> bool:
        throttling = self._permits.throttling
        return bool(self._limit or (throttling and self._name in throttling))

    @property
    def _name(self) -> str:
        """Providers limit each account apart, and one tenant's 429 must not hold up another."""
        return f"{self._model.name} at {str(self.endpoint).rstrip('/')} for {self.endpoint.account}"

    def _report(self, failure: RequestFailed, permit: str | None) -> bool:
        """Return whether the failure is throttling, which the limiter then knows of."""
        if not failure.throttled or (seconds := _pause_after(failure, self._throttles + 1)) is None:
            return False
        if not failure.reported:
            failure.reported = True
            self._permits.throttling.add(self._name)
            self._permits.back_off(self._name, permit, seconds)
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


def _size(block: Block) -> int:
    if isinstance(block, Text | Reasoning):
        return len(block.text) + 1
    if isinstance(block, ToolCall):
        return len(block.name) + len(block.arguments) + 1
    return len(block.data or b"") if isinstance(block, Media) else len(repr(block))


def _pause_after(failure: RequestFailed, attempts: int) -> float | None:
    """None if the server asks for longer than is worth waiting. Jitter spreads the callers out."""
    if failure.retry_after is None:
        return min(0.125 * 2.0 ** min(attempts, 10), _LONGEST_BACKOFF) * random.uniform(0.75, 1)
    if failure.retry_after > _LONGEST_RETRY_AFTER:
        return None
    return failure.retry_after * random.uniform(1, 1.25)


def _affinity(env: Environment | None, messages: Sequence[Message]) -> str:
    if env:
        return f"{env.run.tenant}/{env.run.session or env.run.run_id}"
    # Outside a run, a conversation is known by how it opens.
    return next((message.text for message in messages if message.role == "user"), "").encode(errors="replace").hex()
