import asyncio
import os
import socket
import sys
import threading
from collections import Counter
from dataclasses import replace
from io import BytesIO
from zipfile import ZipFile

import psutil
import pytest
from pydantic import BaseModel

from greenroom import Agent, Context, DefinitionError, HostError, tool
from greenroom.testing import ScriptedModel, call
from support import call_then_report, last_results, until

pytestmark = pytest.mark.parametrize("host", ["ray"], indirect=True)


def living_actors():
    import ray

    return [actor for actor in ray._private.state.actors().values() if actor["State"] == "ALIVE"]


async def test_each_part_is_one_actor_however_many_runs_there_are(runner_for):
    def where() -> int:
        return os.getpid()

    def speak_from_here(*calls):
        return lambda messages: f"{os.getpid()} {call_then_report(*calls)(messages)}" if len(messages) > 1 else [*calls]

    clerk = Agent("clerk", ScriptedModel(speak_from_here(call("where"))), tools=[where])
    lead_model = ScriptedModel(speak_from_here(call("where"), call("clerk", request="Where?")))
    async with runner_for(Agent("lead", lead_model, tools=[where, clerk.as_tool()])) as runner:
        first = (await runner.run("Where?")).output
        actors = living_actors()
        results = await asyncio.gather(*(runner.run("Where?") for _ in range(1000)))
        assert {result.output for result in results} == {first}
        assert len(living_actors()) == len(actors)

    names = {actor["Pid"]: actor["Name"].rpartition(":")[0] for actor in actors}
    assert [names[int(pid)] for pid in first.replace("|", "").split()] == [
        "greenroom:agent:lead",
        "greenroom:tools:lead",
        "greenroom:agent:clerk",
        "greenroom:tools:clerk",
    ]
    kinds = Counter(actor["ActorClassName"] for actor in actors)
    assert kinds == {"RunnerActor": 1, "AgentActor": 2, "ToolsNodeActor": 2}
    await until(lambda: not living_actors())


@pytest.mark.slow
async def test_past_max_actors_like_shares_with_like_unless_it_has_replicas(runner_for):
    def where() -> int:
        return os.getpid()

    def report(messages):
        return f"{os.getpid()} {last_results(messages)}" if len(messages) > 1 else call("where")

    clerks = [Agent(f"clerk{n}", ScriptedModel(report), tools=[where], replicas=None if n else 1) for n in range(9)]
    model = ScriptedModel(call_then_report(*(call(clerk.name, request="Where?") for clerk in clerks)))
    async with runner_for(Agent("lead", model, tools=[clerk.as_tool() for clerk in clerks]), max_actors=3) as runner:
        apart, *sharing = [each.split() for each in (await runner.run("Where?")).output.split(" | ")]

    agents, tools = map(set, zip(*sharing, strict=True))
    assert (len(agents), len(tools), len({*agents, *tools, *apart})) == (2, 1, 5)


async def test_replicas_share_the_runs(runner_for):
    async def reply(messages):
        await asyncio.sleep(0.01)
        return str(os.getpid())

    async with runner_for(Agent("lead", ScriptedModel(reply), replicas=2)) as runner:

        async def both_answer():
            results = await asyncio.gather(*(runner.run("Who?") for _ in range(8)))
            return len({result.output for result in results}) == 2

        await until(both_answer)


async def test_a_tool_that_holds_a_lock_is_refused_by_name(runner_for):
    lock = threading.Lock()

    def charge() -> bool:
        return lock.locked()

    clerk = Agent("clerk", ScriptedModel("Done."), tools=[charge])
    with pytest.raises(DefinitionError, match=r"tool 'charge'.*deps="):
        await runner_for(Agent("lead", ScriptedModel("Done."), tools=[clerk.as_tool()])).__aenter__()


async def test_a_resource_that_no_node_has_is_refused_at_start_up(runner_for):
    @tool(resources={"telescope": 1})
    def look() -> str:
        return "stars"

    with pytest.raises(HostError, match=r"'look' needs .*telescope"):
        await runner_for(Agent("lead", ScriptedModel("Done."), tools=[look])).__aenter__()


async def test_a_failing_deps_factory_is_reported_at_start_up(runner_for):
    def deps():
        raise KeyError("PAYMENTS_URL")

    with pytest.raises(HostError, match=r"deps factory raised KeyError.*PAYMENTS_URL"):
        await runner_for(Agent("lead", ScriptedModel("Done.")), deps=deps).__aenter__()


async def test_tools_get_local_types_and_deps_but_not_the_cluster_token(runner_for):
    class Order(BaseModel):
        total: int

    def inspect_order(order: Order, ctx: Context) -> list:
        return [isinstance(order, Order), ctx.deps.locked(), os.environ.get("RAY_AUTH_TOKEN")]

    model = ScriptedModel(call_then_report(call("inspect_order", order={"total": 3})))
    async with runner_for(Agent("lead", model, tools=[inspect_order]), deps=lambda: threading.Lock()) as runner:
        assert (await runner.run("Go")).output == "[true,false,null]"


async def test_the_runner_actor_hangs_up_on_a_visitor_without_the_secret(runner_for, monkeypatch):
    from greenroom_ray.sockets import ListenAddress

    doors, connect = [], ListenAddress.connect
    monkeypatch.setattr(ListenAddress, "connect", lambda door, mailbox: doors.append(door) or connect(door, mailbox))
    async with runner_for(Agent("lead", ScriptedModel("Done."))) as runner:
        (actor,) = [actor for actor in living_actors() if actor["ActorClassName"] == "RunnerActor"]
        assert ("127.0.0.1", doors[0].port) in [each.laddr for each in psutil.Process(actor["Pid"]).net_connections()]
        with socket.create_connection((doors[0].host, doors[0].port), timeout=30) as visitor:
            visitor.sendall(b"x" * 32)
            assert visitor.recv(1) == b""
        assert (await runner.run("Go")).output == "Done."


async def test_a_worker_that_cannot_reach_the_runner_actor_is_reported(runner_for, monkeypatch):
    from greenroom_ray import supervisor

    with socket.socket() as deaf:
        deaf.bind(("127.0.0.1", 0))
        port, connect = deaf.getsockname()[1], supervisor._connect
        monkeypatch.setattr(supervisor, "_connect", lambda worker, door: connect(worker, replace(door, port=port)))
        with pytest.raises(HostError, match=r"'lead' cannot reach the Runner actor at 127.0.0.1:\d+ .*refused"):
            await runner_for(Agent("lead", ScriptedModel("Done."))).__aenter__()
    await until(lambda: not living_actors())


async def test_a_runner_actor_that_dies_as_it_opens_is_reported(runner_for, monkeypatch):
    from greenroom_ray.sockets import ListenAddress

    async def connect_then_kill(door, mailbox, connect=ListenAddress.connect):
        await connect(door, mailbox)
        (actor,) = [actor for actor in living_actors() if actor["ActorClassName"] == "RunnerActor"]
        psutil.Process(actor["Pid"]).kill()

    monkeypatch.setattr(ListenAddress, "connect", connect_then_kill)
    with pytest.raises(HostError, match="died as it opened"):
        await asyncio.wait_for(runner_for(Agent("lead", ScriptedModel("Done."))).__aenter__(), 30)
    await until(lambda: not living_actors())


def test_a_program_below_pythons_prefix_is_shipped(host, tmp_path, monkeypatch):
    from greenroom_ray.shipping import bundle_program

    (app := tmp_path / "usr/src/app").mkdir(parents=True)
    (app / "prices.py").touch()
    monkeypatch.setattr(sys, "base_prefix", str(tmp_path / "usr"))
    monkeypatch.setattr(sys, "path", [str(app), os.path.dirname(psutil.__path__[0])])
    assert ZipFile(BytesIO(bundle_program(None, with_sources=True).code)).namelist() == ["prices.py"]
