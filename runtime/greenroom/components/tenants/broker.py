"""A service that holds each tenant's tools, as an item of `tools=`."""

import asyncio
from collections import Counter
from collections.abc import Collection, Sequence
from dataclasses import KW_ONLY, dataclass
from functools import partial
from typing import Any, Protocol

from greenroom.components.tenants.cache import CACHE_SECONDS, CACHE_SIZE, TenantCache
from greenroom.components.tenants.lookup import PerTenant, look_up
from greenroom.components.tools.base import Tool, ToolError, ToolOptions, legal_name
from greenroom.components.tools.toolset import Toolset
from greenroom.context import Context
from greenroom.core.signals import OutcomeLost
from greenroom.schema.errors import DefinitionError, GreenroomError
from greenroom.schema.messages import ToolSpec


class ToolBroker(Protocol):
    """A service that lists and runs each tenant's tools.

    It is sent to actors, so it keeps its clients in `ctx.deps` or opens them on first use.
    """

    async def list_tools(self, ctx: Context) -> Sequence[ToolSpec]:
        """The tools of `ctx.tenant`. The answer is stored, and is shared by all that tenant's runs."""

    async def invoke(self, name: str, arguments: dict[str, Any], ctx: Context) -> Any:
        """Raise ToolError for a known failure. After any other exception the call may have taken effect."""


@dataclass(frozen=True)
class ToolGrant:
    """The tools that a tenant may use, and which of them wait for a person. A new `revision` is listed afresh."""

    allow: Collection[str]
    _: KW_ONLY
    approval: Collection[str] = ()
    revision: str = ""

    def __post_init__(self) -> None:
        if isinstance(self.allow, str) or isinstance(self.approval, str):
            raise DefinitionError("A ToolGrant needs lists of names for allow and approval, not a string.")
        # A misspelt name would leave a tool ungated.
        if unknown := set(self.approval) - set(self.allow):
            raise DefinitionError(f"approval= names {', '.join(sorted(unknown))}, which the grant does not allow.")


class BrokerTools(Toolset):
    """A toolset that offers each tenant what its grant allows.

    Options name tools as the broker does, with no prefix.
    """

    def __init__(
        self,
        name: str,
        broker: ToolBroker,
        grants: PerTenant[ToolGrant],
        *,
        prefix: str = "",
        idempotent: Collection[str] = (),
        timeout: float = 60,
        cache_size: int = CACHE_SIZE,
        cache_seconds: float = CACHE_SECONDS,
    ) -> None:
        if isinstance(idempotent, str) or not timeout > 0:
            raise DefinitionError(f"The toolset {name!r} needs a list for idempotent=, and a timeout above zero.")
        self.name, self.broker, self.grants = name, broker, grants
        self.prefix, self.idempotent, self.timeout = prefix, idempotent, timeout
        self._discovery: TenantCache[Sequence[ToolSpec]] = TenantCache(cache_size, cache_seconds)

    async def list_tools(self, ctx: Context) -> Sequence[ToolSpec]:
        grant = await look_up(self.grants, ToolGrant, ctx)
        configuration = frozenset(grant.allow), grant.revision
        return await self._discovery.get(ctx.tenant, configuration, partial(self._ask_broker, grant, ctx))

    def tool(self, spec: ToolSpec) -> Tool:
        return _BrokeredTool(self, spec)

    async def _ask_broker(self, grant: ToolGrant, ctx: Context) -> Sequence[ToolSpec]:
        try:
            async with asyncio.timeout(self.timeout):
                allowed = [spec for spec in await self.broker.list_tools(ctx) if spec.name in grant.allow]
        except GreenroomError:
            raise
        except Exception as error:
            raise GreenroomError(f"{_failure(self, error)} listing its tools. Mend it, then resume.") from None
        # Refused before it is cached or recorded, so that the run can go on once the broker is mended.
        for name, count in Counter(legal_name(self.prefix + spec.name) for spec in allowed).items():
            if count > 1:
                raise DefinitionError(
                    f"The broker {self.name!r} lists {count} tools that a model would know as {name!r}. Rename one."
                )
        return allowed


class _BrokeredTool(Tool):
    """One tool that a broker runs for a tenant."""

    def __init__(self, toolset: BrokerTools, spec: ToolSpec) -> None:
        self._toolset, self._remote_name = toolset, spec.name
        self.name, self.description, self.parameters = toolset.prefix + spec.name, spec.description, spec.parameters
        self.options = ToolOptions(approval=True, idempotent=spec.name in toolset.idempotent)

    async def needs_approval(self, arguments: dict[str, Any], ctx: Context) -> bool:
        return self._remote_name in (await look_up(self._toolset.grants, ToolGrant, ctx)).approval

    async def run(self, arguments: dict[str, Any], ctx: Context) -> Any:
        toolset = self._toolset
        # The listing may be days old, so the grant is read again.
        if self._remote_name not in (await look_up(toolset.grants, ToolGrant, ctx)).allow:
            raise ToolError(f"The call was not made: {self.name!r} is no longer allowed.")
        try:
            async with asyncio.timeout(toolset.timeout):
                return await toolset.broker.invoke(self._remote_name, arguments, ctx)
        except (GreenroomError, OutcomeLost):
            raise
        except Exception as error:
            raise OutcomeLost(f"{_failure(toolset, error)}, and may have run {self._remote_name!r}.") from None


def _failure(toolset: BrokerTools, error: Exception) -> str:
    # Only the type: an HTTP client's message may quote a key, and this text is stored.
    return f"The broker {toolset.name!r} met {type(error).__name__}"
