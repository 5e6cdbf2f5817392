"""Asking again, or asking another model, when a model call fails."""

import asyncio
import random
from collections.abc import Awaitable, Callable
from copy import copy
from dataclasses import replace
from typing import Self

from greenroom.agents.middleware.base import AgentSetup, Middleware, ModelRequest
from greenroom.components.models.base import ModelSource, model_from, model_source
from greenroom.context import Context
from greenroom.core.functions import call_anywhere
from greenroom.core.options import require_whole
from greenroom.schema.errors import DefinitionError, Failure, ModelError
from greenroom.schema.messages import Message, ToolResult

_LONGEST_DELAY = 10.0
_CallNext = Callable[[ModelRequest], Awaitable[Message]]
_Objection = str | bool | None


class RetryModel(Middleware):
    """Asks up to `retries` more times after a ModelError, or after a reply to which `reject` objects.

    `reject(reply)` returns something false to accept, True to ask again, or a reason that the model is shown.
    """

    def __init__(
        self,
        retries: int = 2,
        *,
        reject: Callable[[Message], _Objection | Awaitable[_Objection]] | None = None,
        delay: float = 0.1,
    ) -> None:
        require_whole("retries of RetryModel", retries, 0)
        if not delay >= 0 or not (reject is None or callable(reject)):
            raise DefinitionError("RetryModel needs a delay of 0 or more, and reject= must be a function of the reply.")
        self.retries, self.reject, self.delay = retries, reject, delay

    async def wrap_model(self, request: ModelRequest, call_next: _CallNext, ctx: Context) -> Message:
        asking, delay = request, self.delay
        for retries_left in range(self.retries, -1, -1):
            try:
                reply = await call_next(asking)
            except ModelError:
                if not retries_left:
                    raise
                await asyncio.sleep(delay * random.uniform(1, 1.5))
                delay = min(delay * 2, _LONGEST_DELAY)
                continue
            objection = await call_anywhere(self.reject, reply) if self.reject else None
            if not objection:
                return reply
            if isinstance(objection, str):
                asking = replace(request, messages=[*request.messages, reply, _feedback(reply, objection)])
        reason = f": {objection}" if isinstance(objection, str) else "."
        raise ModelError(f"The model's reply was still rejected at attempt {self.retries + 1}{reason}")


def _feedback(reply: Message, objection: str) -> Message:
    text = f"That reply was rejected, and nothing in it was acted on. Try again. The reason: {objection}"
    if reply.tool_calls:
        return Message.tool(*(ToolResult.error(call, text) for call in reply.tool_calls))
    return Message.user(text)


class Failover(Middleware):
    """After a ModelError, tries each of `models` in turn. The one that answers goes first from then on.

    Each may be a function of the Context, which is called only when its turn comes.
    """

    def __init__(self, *models: ModelSource) -> None:
        if not models:
            raise DefinitionError('Failover needs one or more models: Failover("openai:gpt-5").')
        self.models = tuple(model_source("Failover", model) for model in models)
        self._last_good = 0

    def for_invocation(self, setup: AgentSetup) -> Self:
        return copy(self)

    async def wrap_model(self, request: ModelRequest, call_next: _CallNext, ctx: Context) -> Message:
        errors: dict[int, ModelError] = {}
        sources, names = [request.model, *self.models], {}
        for position in dict.fromkeys([self._last_good, *range(len(sources))]):
            model = await model_from("Failover", sources[position], ctx)
            # The step's first record names the agent's own model. Its last says which one answered.
            names[position] = ctx.frame.scope.outcome.done.model = model.name
            try:
                reply = await call_next(replace(request, model=model))
            except ModelError as error:
                errors[position] = error
            else:
                self._last_good = position
                return reply
        # A job stops at ModelUnavailable, so that kind is kept when every model reports it.
        kind = type(errors[0]) if len({type(error) for error in errors.values()}) == 1 else ModelError
        reasons = " ".join(f"({names[position]}) {error}" for position, error in errors.items())
        raise Failure(kind.code, f"Every model failed. {reasons}").exception()
