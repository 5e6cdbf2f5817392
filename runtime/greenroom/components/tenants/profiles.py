"""A model for each tenant."""

import json
from collections.abc import Awaitable, Callable, Mapping
from dataclasses import KW_ONLY, dataclass, field
from functools import partial
from typing import Any

from greenroom.components.models.base import MODEL_STRINGS, ChatModel, chat_model
from greenroom.components.models.openai.chat import OpenAIChat
from greenroom.components.tenants.cache import CACHE_SECONDS, CACHE_SIZE, TenantCache
from greenroom.components.tenants.lookup import PerTenant, look_up
from greenroom.context import Context
from greenroom.core.functions import call_anywhere
from greenroom.limits.rate_limit import RateLimit
from greenroom.schema.errors import DefinitionError


class _LeftOut(str):
    """The empty key of a profile that was given none. Unlike None, no failed look-up can produce it."""


@dataclass(frozen=True)
class ModelProfile:
    """One tenant's model settings.

    The fields are OpenAIChat's, and `model` may also be a model string.
    Those that can hold a secret are left out of the repr.
    """

    model: str
    _: KW_ONLY
    base_url: str | None = field(default=None, repr=False)
    api_key: str = field(default=_LeftOut(), repr=False)
    headers: Mapping[str, str] = field(default_factory=dict, repr=False)
    options: Mapping[str, Any] = field(default_factory=dict, repr=False)
    max_tokens: int | None = None
    rate_limit: RateLimit | None = None

    def __post_init__(self) -> None:
        is_given = isinstance(self.api_key, str) and self.api_key.strip()
        if not is_given and not isinstance(self.api_key, _LeftOut):
            raise DefinitionError(
                "The profile's api_key is None, blank or not text. "
                "Give the tenant's key, or leave api_key out to use your own OPENAI_API_KEY."
            )


def _chat_model(profile: ModelProfile) -> ChatModel:
    if profile.model.partition(":")[0] not in MODEL_STRINGS:
        return OpenAIChat(**vars(profile))
    return chat_model(
        profile.model, **{name: value for name, value in vars(profile).items() if value and name != "model"}
    )


class TenantModels:
    """An Agent's `model` that differs by tenant.

    The profile is read at each invocation, and `build` runs only for one not seen lately.
    """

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
