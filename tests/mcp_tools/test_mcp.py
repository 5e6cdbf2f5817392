import asyncio
import json
import subprocess
import sys
from contextlib import contextmanager, nullcontext
from pathlib import Path

import psutil
import pytest

from greenroom import (
    Agent,
    Approve,
    Completed,
    DefinitionError,
    Image,
    InvalidAnswer,
    MCPServer,
    Middleware,
    Redact,
    Reject,
    ReplyLost,
    ToolsNode,
)
from greenroom.testing import ScriptedModel, call
from support import Effects, call_then_report, last_results, until

SERVER = Path(__file__).with_name("shop_server.py")
KEY = "key-that-must-stay-secret"
on_ray = pytest.mark.parametrize("host", ["ray"], indirect=True)


@pytest.fixture
def host(request):
    if (chosen := getattr(request, "param", "local")) == "ray":
        request.getfixturevalue("shared_ray")
    return chosen


@pytest.fixture
def stdio(tmp_path):
    return lambda *mode, **options: MCPServer("shop", command=[sys.executable, SERVER, tmp_path, *mode], **options)


@pytest.fixture
def alive(tmp_path):
    def running(pid):
        try:
            return psutil.Process(pid).status() != psutil.STATUS_ZOMBIE
        except psutil.NoSuchProcess:
            return False

    return lambda: [pid for pid in map(int, Effects(tmp_path / "pids.txt").all()) if running(pid)]


@contextmanager
def serving(folder, mode="http"):
    with subprocess.Popen([sys.executable, SERVER, folder, mode], stdout=subprocess.PIPE, text=True) as process:
        try:
            yield f"http://127.0.0.1:{int(process.stdout.readline())}/{'sse' if mode == 'sse' else 'mcp'}"
        finally:
            process.kill()


@pytest.fixture(scope="module")
def site(tmp_path_factory):
    with serving(folder := tmp_path_factory.mktemp("site")) as url:
        yield folder, url


@pytest.fixture
def http(site):
    def server(name="shop", **options):
        return MCPServer(name, url=site[1], **{"headers": {"Authorization": f"Bearer {KEY}"}, **options})

    return server


def clerk(tools, *calls):
    return Agent("clerk", ScriptedModel(call_then_report(*calls)), tools=tools)


def counting(server):
    def script(messages):
        counts = [result.text for message in messages for result in message.tool_results]
        return " ".join(counts) if len(counts) == 2 else call("count")

    return Agent("clerk", ScriptedModel(script), tools=[server])


def stored(tmp_path):
    return b"".join(each.read_bytes() for each in tmp_path.glob("runs.db*"))


async def test_each_run_has_its_own_connection_until_it_ends(runner_for, stdio, alive):
    async with runner_for(counting(stdio("parent"))) as runner:
        results = await asyncio.gather(runner.run("a"), runner.run("b"))
        assert [result.output for result in results] == ["1 2", "1 2"]
        await until(lambda: not alive(), 15)


async def test_a_shared_connection_serves_one_tenant_and_is_replaced_when_it_dies(runner_for, stdio, alive):
    async with runner_for(counting(stdio(scope="shared"))) as runner:
        results = await asyncio.gather(runner.run("a"), runner.run("b", tenant="other"))
        assert [result.output for result in results] == ["1 2", "1 2"]
        assert (await runner.run("c")).output == "3 4"
        servers = alive()
        for pid in servers:
            psutil.Process(pid).kill()
        await until(lambda: not any(map(psutil.pid_exists, servers)))
        assert (await runner.run("d")).output == "1 2"
    assert not alive()


@on_ray
async def test_a_question_outlives_the_runner_and_the_server(runner_for, stdio, alive, effects, tmp_path):
    agent = clerk([stdio(env={"SHOP_KEY": KEY})], call("book"), call("fail"))
    async with runner_for(agent) as runner:
        paused = await runner.run("go")
    await until(lambda: not alive())
    (question,) = paused.interrupts
    assert (question.kind, question.info["message"]) == ("question", "Which row?")

    (tmp_path / "fault.txt").write_text("torn")  # Listing again would fail the run.
    async with runner_for(agent, host="local") as runner:
        with pytest.raises(InvalidAnswer):
            await runner.resume(paused.run_id, {question.id: {"row": "front"}})
        output = (await runner.resume(paused.run_id, {question.id: {"row": 7}})).output
    assert output.startswith("row 7 | Error") and "refused [hidden]" in output
    assert effects.all() == ["book 7"] and not alive()
    assert KEY.encode() not in stored(tmp_path)


def counting_then_paying(server):
    """Counts, pays twice in one reply, and pays once more if it was told that the first two were not made."""

    def script(messages):
        results = [result.text for message in messages for result in message.tool_results]
        if len(results) < 2:
            return [call("pay", amount=1), call("pay", amount=2)] if results else call("count")
        if "not made" in results[-1]:
            return call("pay", amount=3)
        return call("count") if "paid" in results[-1] else " | ".join(results)

    return Agent("clerk", ScriptedModel(script), tools=[server])


async def approve_all(runner, result):
    while result.status == "paused":
        result = await runner.resume(result.run_id, {result.interrupts[0].id: Approve()})
    return result.output


@pytest.mark.parametrize("host", ["local", "ray"], indirect=True)
async def test_a_connection_outlasts_an_approval_and_ends_with_its_run(runner_for, stdio, alive):
    async with runner_for(counting_then_paying(stdio(approval=["pay"]))) as runner:
        assert await approve_all(runner, await runner.run("go")) == "1 | paid 1 | paid 2 | 2"
        await until(lambda: not alive(), 15)


@pytest.mark.parametrize("loss", ["idle", "runner closed"])
async def test_the_model_hears_of_a_lost_connection_before_any_call_runs(
    runner_for, stdio, alive, effects, loss, monkeypatch
):
    agent = counting_then_paying(stdio(approval=["pay"]))
    with monkeypatch.context() as patch:
        patch.setattr("greenroom.core.resources.IDLE_SECONDS", 0 if loss == "idle" else 300)
        async with runner_for(agent) as runner:
            paused = await runner.run("go")
            await until(lambda: loss != "idle" or not alive(), 15)
    async with runner_for(agent) as runner:
        output = await approve_all(runner, paused)
    assert output.count("may be gone") == 2 and output.endswith("paid 3 | 1")
    assert effects.all() == ["pay 3"]


async def test_no_loss_is_reported_where_there_was_no_state(runner_for, stdio, http):
    for agent in clerk([stdio(approval=True)], call("pay", amount=1)), counting_then_paying(http(approval=["pay"])):
        async with runner_for(agent) as runner:
            paused = await runner.run("go")
        async with runner_for(agent) as runner:
            output = await approve_all(runner, paused)
        assert "paid 1" in output and "gone" not in output


async def test_progress_keeps_a_long_call_alive(runner_for, http):
    async with runner_for(clerk([http(timeout=1)], call("grind", rounds=30))) as runner:
        assert (await runner.run("go")).output == "ground"


async def test_servers_of_each_type_from_a_config_file(runner_for, site, tmp_path, monkeypatch):
    monkeypatch.setenv("SHOP_TOKEN", KEY)
    headers = {"Authorization": "Bearer ${env:SHOP_TOKEN}"}
    with serving(tmp_path, "sse") as url:
        servers = {
            "a": {"command": sys.executable, "args": [str(SERVER), "."], "env": {"SHOP_KEY": "${SHOP_TOKEN}"}},
            "b": {"type": "http", "url": site[1], "headers": headers},
            "c": {"type": "sse", "url": url, "headers": headers},
            "d": {"command": "absent", "disabled": True},
        }
        (tmp_path / "mcp.json").write_text(json.dumps({"mcpServers": servers}))
        calls = [call(f"{name}_pay", amount=amount) for amount, name in enumerate("abc")]
        async with runner_for(clerk(MCPServer.from_config(tmp_path / "mcp.json"), *calls, call("a_fail"))) as runner:
            output = (await runner.run("go")).output
    assert output.startswith("paid 0 | paid 1 | paid 2") and "refused [hidden]" in output
    assert sorted(Effects(tmp_path / "effects.txt").all()) == ["pay 0", "pay 2"]


async def test_a_crash_during_a_call_is_an_unknown_outcome(runner_for, stdio, effects):
    async with runner_for(clerk([stdio()], call("crash"))) as runner:
        paused = await runner.run("go")
        (doubt,) = paused.interrupts
        assert doubt.kind == "unknown_outcome"
        assert (await runner.resume(paused.run_id, {doubt.id: Completed("checked")})).output == "checked"
    assert effects.all() == ["crash"]


async def test_an_idempotent_call_is_retried_on_a_new_connection(runner_for, stdio, effects):
    async with runner_for(clerk([stdio(idempotent=["crash"])], call("crash"))) as runner:
        assert (await runner.run("go")).output == "survived"
    assert effects.all() == ["crash", "crash"]


async def test_cancelling_while_connecting_leaves_no_process(runner_for, stdio, alive):
    async with runner_for(clerk([stdio("mute")])) as runner:
        runs = [runner.run("go") for _ in range(3)]
        await until(lambda: len(alive()) == 3)
        await asyncio.gather(*(run.cancel() for run in runs[:2]))
    assert not alive()


async def test_a_server_dies_with_a_killed_program(alive, tmp_path):
    program = f"""
from greenroom import Agent, MCPServer, Runner
from greenroom.testing import ScriptedModel
server = MCPServer("shop", command={[sys.executable, str(SERVER), ".", "mute"]})
Runner(Agent("clerk", ScriptedModel(), tools=[server]), host="local").run_sync("go")
"""
    with subprocess.Popen([sys.executable, "-c", program], cwd=tmp_path) as process:
        try:
            await until(alive)
        finally:
            process.kill()
    await until(lambda: not alive(), 20)


@pytest.mark.parametrize("host", ["local", pytest.param("ray", marks=pytest.mark.slow)], indirect=True)
async def test_twenty_runs_on_three_servers_with_some_cancelled_while_connecting(runner_for, alive, effects, tmp_path):
    def server(name):
        def env(ctx):
            Effects(tmp_path / "connecting.txt").add(name)
            return {}

        command = [sys.executable, SERVER, tmp_path, "held"]
        return MCPServer(name, command=command, env=env, prefix=f"{name}_", scope="shared", connect_timeout=120)

    calls = [call(f"{name}_pay", amount=amount) for amount, name in enumerate("abc")]
    tools = ToolsNode([server(name) for name in "abc"], replicas=1)
    async with runner_for(clerk(tools, *calls, call("absent"))) as runner:
        runs = [runner.run("go") for _ in range(20)]
        await until(lambda: len(Effects(tmp_path / "connecting.txt").all()) == 60 and len(alive()) == 3)
        await asyncio.gather(*(run.cancel() for run in runs[::4]))
        assert {result.status for result in await asyncio.gather(*runs[::4])} == {"cancelled"}
        (tmp_path / "go").touch()
        for result in await asyncio.gather(*(run for number, run in enumerate(runs) if number % 4)):
            assert result.output.startswith("paid 0 | paid 1 | paid 2")
            assert all(f"{name}_book" in result.output for name in "abc")
    assert [effects.count(f"pay {amount}") for amount in range(3)] == [15] * 3
    assert len(Effects(tmp_path / "pids.txt").all()) == 3
    await until(lambda: not alive(), 20)


@pytest.mark.parametrize("fault", ["flood", "vanish"])
async def test_a_reply_that_breaks_off_is_an_unknown_outcome(runner_for, site, tmp_path, fault):
    with serving(tmp_path) if fault == "vanish" else nullcontext(site[1]) as url:
        server = MCPServer("shop", url=url, headers={"Authorization": KEY, "X-Fault": fault})
        async with runner_for(clerk([server], call("pay", amount=1))) as runner:
            assert [each.kind for each in (await runner.run("go")).interrupts] == ["unknown_outcome"]


async def test_a_session_that_the_server_forgot_is_opened_again(runner_for, http, site):
    older = http(headers={"Authorization": KEY, "X-Older": "1"}, scope="shared")
    async with runner_for(clerk([older], call("pay", amount=1))) as runner:
        await runner.run("go")
        (site[0] / "expired").touch()
        assert (await runner.run("go")).output == "paid 1"
    assert not (site[0] / "expired").exists()


async def test_a_schema_that_python_cannot_check_is_left_to_the_server(runner_for, http):
    async with runner_for(clerk([http()], call("label", word="thé"), call("label", word="1"))) as runner:
        assert (await runner.run("go")).output.startswith("thé | Error")


async def test_a_key_in_the_url_is_hidden_and_headers_are_made_once_a_request(runner_for, site, effects):
    def headers(ctx):
        effects.add("made")
        return {"Authorization": "none"}

    server = MCPServer("shop", url=f"{site[1]}?key={KEY}", headers=headers)
    async with runner_for(clerk([server], call("fail"))) as runner:
        assert "refused [hidden]" in (await runner.run("go")).output
    assert effects.count("made") == 2


async def test_redaction_spares_schemas_and_asks_a_question_once(runner_for, http):
    class Offered(Middleware):
        async def before_agent(self, setup, ctx):
            assert setup.tools["label"].parameters["properties"]["copies"]["maximum"] == 2**53

    middleware = [Redact(r"\b\d{16}\b", "Which", replacement="*"), Offered()]
    agent = Agent("clerk", ScriptedModel(call_then_report(call("book"))), tools=[http()], middleware=middleware)
    async with runner_for(agent) as runner:
        paused = await runner.run("go")
        (question,) = paused.interrupts
        assert question.info["message"] == "* row?"
        assert (await runner.resume(paused.run_id, {question.id: {"row": 7}})).output == "row 7"


@pytest.mark.parametrize(("fault", "reason"), [("torn", "catalogue is down"), ("looping", "pages repeat")])
async def test_a_partial_listing_fails_the_run_until_it_is_mended(runner_for, http, site, fault, reason):
    (flag := site[0] / "fault.txt").write_text(fault)
    async with runner_for(clerk([http()], call("pay", amount=1))) as runner:
        failed = await runner.run("go")
        flag.unlink()
        assert reason in failed.error.message
        assert (await runner.resume(failed.run_id)).output == "paid 1"


async def test_a_timeout_and_a_gateway_error_are_lost_outcomes(runner_for, http):
    async with runner_for(clerk([http(timeout=0.5)], call("stall"), call("crash"))) as runner:
        assert [each.kind for each in (await runner.run("go")).interrupts] == ["unknown_outcome"] * 2
    async with runner_for(clerk([http(idempotent=True)], call("crash"))) as runner:
        assert "Gave up after 4 tries" in (await runner.run("go")).output
    with pytest.raises(ReplyLost, match="may have run 'crash'"):
        await clerk([http()], call("crash")).invoke("go")


@pytest.mark.parametrize("approval", [True, ["pay"], lambda name, arguments, ctx: arguments["amount"] > 100])
async def test_approval(runner_for, http, site, approval):
    effects = Effects(site[0] / "effects.txt")
    before = len(effects.all())
    async with runner_for(clerk([http(approval=approval)], call("pay", amount=500), call("pay", amount=600))) as runner:
        paused = await runner.run("go")
        first, second = sorted(paused.interrupts, key=lambda each: each.address)
        await runner.resume(paused.run_id, {first.id: Approve({"amount": 5}), second.id: Reject("no")})
    assert effects.all()[before:] == ["pay 5"]


async def test_an_approval_predicate_takes_steps_of_its_own_for_each_call(runner_for, http):
    async def over_limit(name, arguments, ctx):
        return await ctx.step("check", lambda: arguments["amount"] > 100)

    agent = clerk([http(approval=over_limit)], call("pay", amount=5), call("pay", amount=600))
    async with runner_for(agent) as runner:
        assert [each.info["arguments"] for each in (await runner.run("go")).interrupts] == [{"amount": 600}]


async def test_content_errors_and_filters_beside_a_function(runner_for, http, tmp_path):
    def greet() -> str:
        return "hello"

    seen = []

    def script(messages):
        seen.extend(messages[-1].tool_results)
        return last_results(messages) if seen else [call(name) for name in ("photo", "fail", "greet", "count")]

    server = http(exclude=["count"], headers=lambda ctx: {"Authorization": f"Bearer {KEY}{ctx.tenant}"})
    async with runner_for(Agent("clerk", ScriptedModel(script), tools=lambda ctx: [server, greet])) as runner:
        await runner.run("go")
    photo, failure, greeting, excluded = seen
    assert photo.text == "front\nview" and photo.content[1] == Image(data=b"pixels", media_type="image/png")
    assert failure.is_error and "refused [hidden]" in failure.text
    assert greeting.text == "hello" and "There is no tool 'count'" in excluded.text
    assert KEY.encode() not in stored(tmp_path)


async def test_an_older_servers_tools_work_and_its_questions_are_refused(runner_for, http):
    older = http(headers={"Authorization": f"Bearer {KEY}", "X-Older": "1"})
    async with runner_for(clerk([older], call("pay", amount=1), call("book"))) as runner:
        output = (await runner.run("go")).output
    assert output.startswith("paid 1 | Error") and "2026-07-28" in output


async def test_mistakes_fail_the_run_and_name_the_mend(runner_for, http, tmp_path):
    for tools, reason in [
        ([http("a"), http("b")], "a prefix="),
        ([http(approval=["pya"])], "approval= names pya"),
        ([http(headers=None)], "HTTP 401"),
        ([MCPServer("shop", command=[tmp_path / "absent"])], "No such file"),
    ]:
        async with runner_for(clerk(tools)) as runner:
            assert reason in (await runner.run("go")).error.message


@pytest.mark.parametrize(
    "options",
    [
        {"approval": "pay"},
        {"approval": iter(["pay"])},
        {"exclude": iter(["pay"])},
        {"idempotent": len},
        {"timeout": None},
        {"env": {"PORT": 80}},
    ],
)
def test_a_wrong_option_is_refused_when_built(stdio, options):
    with pytest.raises(DefinitionError, match=next(iter(options))):
        stdio(**options)


def test_a_missing_extra_gives_the_install_command(monkeypatch):
    monkeypatch.setitem(sys.modules, "mcp", None)
    with pytest.raises(DefinitionError, match=r"Install the mcp extra: .*pip install"):
        MCPServer("shop", command=["shop"])
