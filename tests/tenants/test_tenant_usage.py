import pytest

from greenroom import Agent, InvalidInput, Runner, Usage
from greenroom.testing import ScriptedModel


@pytest.fixture(params=["store", "postgres_url"])
def location(request):
    return request.getfixturevalue(request.param)


async def test_usage_and_sessions_are_per_tenant(location, monkeypatch):
    monkeypatch.setattr("greenroom.stores.queries._USAGE_ROWS", 3)
    async with Runner(Agent("clerk", ScriptedModel(lambda _: "Done.")), host="local", store=location) as runner:
        turns = [("a", "s1"), ("a", "s2"), ("b", "s1"), ("a", "s1"), ("a", None)]
        used = [(await runner.run("Hello", tenant=tenant, session=session)).usage for tenant, session in turns]

        sessions = [(each.session, each.runs, each.usage) for each in await runner.sessions(tenant="a")]
        assert sessions == [("s1", 2, used[0] + used[3]), ("s2", 1, used[1])]
        assert [each.session for each in await runner.sessions(tenant="a", limit=1)] == ["s1"]
        assert await runner.usage(tenant="a") == used[0] + used[1] + used[3] + used[4]
        assert await runner.usage(tenant="b", session="s1") == used[2] != Usage()
        assert (await runner.usage(tenant="c"), await runner.sessions(tenant="c")) == (Usage(), [])
        with pytest.raises(InvalidInput, match="limit"):
            await runner.sessions(limit=-1)
