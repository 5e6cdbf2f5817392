"""A model for each tenant."""

import json
from collections.abc import Awaitable, Callable, Mapping
from dataclasses import KW_ONLY, dataclass, field
from functools import partial
from typing import Any

from greenroom.components.models.base import ChatModel
from greenroom.components.models.limits.rate_limit import RateLimit
from greenroom.components.models.openai_chat import OpenAIChat
from greenroom.components.tenants.cache import CACHE_SECONDS, CACHE_SIZE, TenantCache
from greenroom.components.tenants.lookup import PerTenant, look_up
from greenroom.core.context import Context
from greenroom.core.threads import call_anywhere
from greenroom.schema.errors import DefinitionError


@dataclass(frozen=True)
class ModelProfile:
    """The fields are OpenAIChat's. Those that can hold a secret are left out of the repr."""

    model: str
    _: KW_ONLY
    base_url: str | None = field(default=None, repr=False)
    api_key: str | None = field(default=None, repr=False)
    headers: Mapping[str, str] = field(default_factory=dict, repr=False)
    options: Mapping[str, Any] = field(default_factory=dict, repr=False)
    max_tokens: int | None = None
    rate_limit: RateLimit | None = None

    def __post_init__(self) -> None:
        if isinstance(self.api_key, str) and not self.api_key.strip():
            raise DefinitionError("The profile's api_key is blank. Give the tenant's key, or None for OPENAI_API_KEY.")


def _chat_model(profile: ModelProfile) -> ChatModel:
    return OpenAIChat(**vars(profile))


class TenantModels:
    """An Agent's `model`. The profile is read at each invocation, and `build` runs only for one not seen lately."""

    def __init__(
        self,
        profiles: PerTenant[ModelProfile],
        *,
        build: Callable[[ModelProfile], ChatModel | Awaitable[ChatModel]] = _chat_model,
        cache_size: int = CACHE_SIZE,
        cache_seconds: float = CACHE_SECONDS,
    ) -> None:
        self._profiles, self._build = profiles, build
        self._models: TenantCache[ChatModel] = TenantCache(cache_size, cache_seconds)

    async def __call__(self, ctx: Context) -> ChatModel:
        profile = await look_up(self._profiles, ModelProfile, ctx)
        configuration = json.dumps(vars(profile), default=repr)
        return await self._models.get(ctx.tenant, configuration, partial(call_anywhere, self._build, profile))
