import asyncio
import pickle
from dataclasses import replace
from pathlib import Path

import pytest

from greenroom import (
    Agent,
    Approve,
    BrokerTools,
    DefinitionError,
    Failover,
    ModelError,
    ModelProfile,
    Summarize,
    TenantModels,
    ToolGrant,
    ToolSpec,
)
from greenroom.testing import ScriptedModel, ScriptedServer, call

local = pytest.mark.parametrize("host", ["local"], indirect=True)
KEY = "sk-tenant-secret"


class Broker:
    def __init__(self, names=("read", "pay", "wipe"), down=()):
        self.names, self.down, self.listed, self.invoked = names, down, [], []

    async def list_tools(self, ctx):
        if "list" in self.down:
            raise ConnectionError(KEY)
        self.listed.append(ctx.tenant)
        return [ToolSpec(name, f"For {ctx.tenant}.", {"type": "object"}) for name in self.names]

    async def invoke(self, name, arguments, ctx):
        if "invoke" in self.down:
            raise ConnectionError(KEY)
        self.invoked.append(name)
        return f"{name} for {ctx.tenant}"


def obey(messages):
    return "".join(result.text for result in messages[-1].tool_results) or call(messages[-1].text)


def clerk(broker, grants, tools=(), **options):
    return Agent("clerk", ScriptedModel(obey), tools=[BrokerTools("shop", broker, grants, **options), *tools])


def stored_bytes(store):
    return b"".join(path.read_bytes() for path in Path(store).parent.glob("runs.db*"))


async def test_tenants_get_their_own_model_key_and_tools(runner_for, store):
    class Shop:
        async def list_tools(self, ctx):
            return [ToolSpec(name, "", {"type": "object"}) for name in ("read", "pay", "wipe")]

        async def invoke(self, name, arguments, ctx):
            return f"{name} for {ctx.tenant}"

    with ScriptedServer(obey, api_key=KEY + "a") as a, ScriptedServer(obey, api_key=KEY + "b") as b:
        servers, tools = {"a": a, "b": b}, {"a": "read", "b": "pay"}
        profiles = {t: ModelProfile(f"model-{t}", base_url=s.url, api_key=KEY + t) for t, s in servers.items()}
        toolset = BrokerTools("shop", Shop(), {tenant: ToolGrant([name]) for tenant, name in tools.items()})
        async with runner_for(Agent("clerk", TenantModels(profiles), tools=[toolset])) as runner:
            results = await asyncio.gather(*(runner.run(tools[tenant], tenant=tenant) for tenant in "abab"))
            assert [each.output for each in results] == ["read for a", "pay for b"] * 2
            assert "pay for" not in (await runner.run("pay", tenant="a")).output
            assert "'c' has no" in (await runner.run("read", tenant="c")).error.message
    for tenant, server in servers.items():
        assert {(each.body["model"], *each.tool_names) for each in server.requests} == {
            (f"model-{tenant}", tools[tenant])
        }
    assert b"read for a" in stored_bytes(store) and KEY.encode() not in stored_bytes(store)
    assert KEY not in repr(profiles)


@local
async def test_models_are_cached_by_tenant_and_profile_within_a_bound(runner_for):
    profiles, built = dict.fromkeys("ab", ModelProfile("m", api_key="old")), []

    def build(profile):
        built.append(profile.api_key)
        return ScriptedModel(profile.api_key)

    models = TenantModels(lambda ctx: profiles[ctx.tenant], build=build, cache_size=2)
    async with runner_for(Agent("clerk", models)) as runner:
        for tenant in "abab":
            await runner.run("Hi", tenant=tenant)
        assert built == ["old", "old"]
        profiles["b"] = ModelProfile("m", api_key="new")
        assert [(await runner.run("Hi", tenant=tenant)).output for tenant in "ba"] == ["new", "old"]
        assert built == ["old", "old", "new", "old"]


@local
@pytest.mark.parametrize(("seconds", "listed"), [(3600, "aba"), (0, "ababab")])
async def test_listings_are_cached_by_tenant_and_grant(runner_for, seconds, listed):
    broker, grants = Broker(), dict.fromkeys("ab", ToolGrant(["read"]))
    async with runner_for(clerk(broker, grants, cache_seconds=seconds)) as runner:
        for revision in "112":
            grants["a"] = ToolGrant(["read"], revision=revision)
            for tenant in "ab":
                assert (await runner.run("read", tenant=tenant)).output == f"read for {tenant}"
    assert "".join(broker.listed) == listed


@local
@pytest.mark.parametrize("still_allowed", [True, False])
async def test_a_resume_needs_no_listing_but_obeys_the_present_grant(runner_for, still_allowed):
    grant = ToolGrant(["pay"], approval=["pay"])
    async with runner_for(clerk(Broker(), {"default": grant})) as runner:
        paused = await runner.run("pay")
    broker = Broker(down=["list"])
    async with runner_for(clerk(broker, {"default": grant if still_allowed else ToolGrant([])})) as runner:
        result = await runner.resume(paused.run_id, {paused.interrupts[0].id: Approve()})
    assert ("pay for default" if still_allowed else "no longer allowed") in result.output
    assert broker.invoked == ["pay"] * still_allowed


@local
async def test_a_broker_fault_is_recoverable_and_its_words_are_not_stored(runner_for, store):
    broker = Broker(down=["list", "invoke"])
    async with runner_for(clerk(broker, {"default": ToolGrant(["pay"])})) as runner:
        failed = await runner.run("pay")
        assert "ConnectionError" in failed.error.message
        broker.down = ["invoke"]
        assert [each.kind for each in (await runner.resume(failed.run_id)).interrupts] == ["unknown_outcome"]
    assert KEY.encode() not in stored_bytes(store)


@local
@pytest.mark.parametrize("names", [["a.b", "a_b"], ["read"]])
async def test_name_collisions_are_refused(runner_for, names):
    def read() -> str:
        """The agent's own tool."""

    async with runner_for(clerk(Broker(names), {"default": ToolGrant(names)}, [read])) as runner:
        assert "tools that a model would know as" in (await runner.run("read")).error.message


def test_a_misspelt_grant_is_refused():
    with pytest.raises(DefinitionError, match="pya"):
        ToolGrant(["pay"], approval=["pya"])
    with pytest.raises(DefinitionError, match="not a string"):
        ToolGrant("pay")


@pytest.mark.parametrize("key", [None, "", " "])
def test_a_missing_key_does_not_fall_back_to_the_operators(key):
    with pytest.raises(DefinitionError, match="leave api_key out"):
        ModelProfile("m", api_key=key)


@local
async def test_a_key_that_is_left_out_is_the_operators(runner_for, monkeypatch):
    with ScriptedServer("Hello.", api_key=KEY) as server:
        monkeypatch.setenv("OPENAI_BASE_URL", server.url)
        monkeypatch.setenv("OPENAI_API_KEY", KEY)
        profile = replace(pickle.loads(pickle.dumps(ModelProfile("m"))), model="other")
        async with runner_for(Agent("clerk", TenantModels({"a": profile}))) as runner:
            assert (await runner.run("Hi", tenant="a")).output == "Hello."


async def test_middleware_takes_each_tenants_model(runner_for):
    models = TenantModels(
        {tenant: ModelProfile(f"model of {tenant}") for tenant in "ab"},
        build=lambda profile: ScriptedModel(lambda _: profile.model),
    )
    middleware = [Summarize(context_tokens=1000, model=models), Failover(models)]
    async with runner_for(Agent("clerk", ScriptedModel(lambda _: ModelError("down")), middleware=middleware)) as runner:
        for tenant in "ab":
            for text in ("word " * 800, "Hi"):
                assert (await runner.run(text, tenant=tenant, session="s")).output == f"model of {tenant}"
            summary = (await runner.history("s", tenant=tenant))[0].text
            assert summary.startswith("[Summary") and summary.endswith(f"model of {tenant}")
