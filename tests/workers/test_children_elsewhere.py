"""Child runs together with jobs, sessions, exports, approvals and middleware."""

import asyncio
import json
from datetime import timedelta

import pytest

from greenroom import (
    Agent,
    Approve,
    BaseAgent,
    Chain,
    Context,
    DeepAgent,
    FileTools,
    JobHalted,
    Limits,
    Memory,
    Price,
    Redact,
    Runner,
    Skills,
    tool,
)
from greenroom.cli.commands.export import export
from greenroom.stores.queries import SqlQueries
from greenroom.testing import Clock, ScriptedModel, call
from support import call_then_report, until


def delegating(child):
    async def delegate(text: str, ctx: Context) -> str:
        return await (await ctx.spawn(child, text)).result()

    return Chain(name="parent").then(delegate, idempotent=True).compile()


def echo(asked, **options):
    def script(messages):
        asked.append([each.text for each in messages if each.role != "system"])
        return f"About {messages[-1].text}"

    return Agent("echo", ScriptedModel(script, price=Price(input=1000, output=1000)), **options)


def lead_of(helper, **options):
    """It hands each turn to one background task."""

    def script(messages):
        last = messages[-1]
        if last.role == "user" and "News of" not in last.text:
            return call("task", agent=helper.name, request=last.text, background=True)
        return call("task_wait") if last.role == "tool" else last.text.rpartition("\n")[2]

    return DeepAgent("lead", ScriptedModel(script), subagents=[helper], **options)


@pytest.fixture
def local(store):
    return lambda root, **options: Runner(root, host="local", store=store, **options)


async def outputs(job):
    return sorted([item.result.output async for item in job])


async def test_a_job_that_its_rows_children_have_halted_goes_on_and_pays_once(local):
    asked = []
    async with local(delegating(echo(asked))) as runner:
        with pytest.raises(JobHalted):
            _ = [each async for each in runner.map(["a", "b", "c"], job_id="j", budget=Limits(model_calls=2))]
        assert len(asked) == 2
        job = runner.map(["a", "b", "c"], job_id="j", budget=Limits(model_calls=3))
        assert await outputs(job) == ["About a", "About b", "About c"]
        usage = (await runner.report("j")).usage
        assert (len(asked), usage.model_calls, usage) == (3, 3, await runner.usage())
        assert usage.cost
        assert (await runner.prune(timedelta()), await runner.count()) == (6, 0)


async def listen(name: str, ctx: Context) -> str:
    return await ctx.receive("go", str)


async def test_a_rows_child_is_woken_by_a_message_and_is_cancelled_with_its_job(local):
    with Clock():
        async with local(delegating(Chain(name="listen").then(listen).compile())) as runner, runner.working():

            async def stands(**counts):
                return (await runner.job("j")).counts == counts

            await runner.map(["a", "b"], job_id="j").detach()
            await until(lambda: stands(waiting=2))
            await runner.send(next(each.run_id for each in await runner.runs() if each.parent), "go", "on")
            await until(lambda: stands(waiting=1, completed=1))
            assert (await runner.cancel_job("j")).counts == {"completed": 1, "cancelled": 1}
            assert sorted(each.status for each in await runner.runs() if each.parent) == ["cancelled", "completed"]


async def test_a_rows_children_reuse_an_earlier_jobs_replies(local):
    asked = []
    async with local(delegating(delegating(echo(asked)))) as runner:
        first = await outputs(runner.map(["a", "b"], job_id="first", samples=2))
        assert await outputs(runner.map(["a", "b"], job_id="second", samples=2, reuse="first")) == first
        assert len(asked) == 4
        assert await outputs(runner.map(["c"], job_id="third", reuse="first")) == ["About c"]


async def test_a_rows_export_holds_its_childrens_conversations(local, store, capsys):
    async with local(delegating(lead_of(echo([])))) as runner:
        assert await outputs(runner.map(["tea"], job_id="j")) == ["About tea"]
        (row,) = [each async for each in runner.job_items("j")]
        assert [each["agent"] for each in await runner.trajectory(row.result.run_id)] == ["lead", "echo"]
        whole = await runner.trajectory(row.result.run_id, format="atif")
    (lead,) = whole["subagent_trajectories"]
    (helper,) = lead["subagent_trajectories"]
    assert [each["message"] for each in helper["steps"]] == ["tea", "About tea"]
    (step,) = (each for each in lead["steps"] if each.get("tool_calls", [{}])[0].get("function_name") == "task")
    assert step["observation"]["results"][0]["subagent_trajectory_ref"] == [{"trajectory_id": helper["trajectory_id"]}]
    await export("j", agent="echo", store=store)
    assert json.loads(capsys.readouterr().out)["messages"][-1]["content"] == "About tea"


async def test_a_child_neither_sees_nor_disturbs_its_sessions_history(local, monkeypatch):
    asked, turns_read, past = [], [], SqlQueries.past
    helper = echo(asked)

    async def counted(*arguments):
        turns_read.append(len((found := await past(*arguments)).turns))
        return found

    class Relay(BaseAgent):
        async def run(self, messages, ctx):
            return await (await ctx.spawn(helper, messages[-1].text)).result()

    monkeypatch.setattr(SqlQueries, "past", counted)
    async with local(Relay("relay")) as runner:
        for text in "abcd":
            await runner.run(text, run_id=text, session="s")
        assert (asked, turns_read) == ([["a"], ["b"], ["c"], ["d"]], [0, 1, 1, 1])
        (child,) = await runner.children("d")
        assert [[each.text for each in request.messages] for request in await runner.requests(child.run_id)] == [["d"]]
        assert [len(each["messages"]) for each in await runner.trajectory("d")] == [2]


async def test_nothing_that_a_root_redacts_is_stored_by_its_children(local, store):
    @tool
    async def hold(ctx: Context) -> str:
        """Wait."""
        return f"{await ctx.receive('go', str)} and secret-{2 + 1}"

    helper = Agent("helper", ScriptedModel(call_then_report(call("hold"))), tools=[hold])
    with Clock() as clock:
        async with local(lead_of(helper, middleware=[Redact(r"secret-\d")])) as runner:
            run = runner.run("secret-1", run_id="r")
            await clock.until_waiting(runner, "r")
            await runner.send((await runner.children("r"))[0].run_id, "go", "secret-2")
            assert " and " in (await run).output
            for each in await runner.runs():
                key = (await runner.store.find("default", each.run_id)).key
                assert "secret-" not in repr([await runner.store.records(key), await runner.store.inbox(key)])


async def test_a_draining_runner_lets_a_childs_effect_finish_and_the_next_does_not_repeat_it(local):
    paid = []

    @tool
    async def pay() -> str:
        """Pay."""
        paid.append(1)
        await until(lambda: len(paid) > 1)
        return "paid"

    root = lead_of(Agent("clerk", ScriptedModel(call_then_report(call("pay"))), tools=[pay]))
    async with local(root, drain=60) as first, first.working():
        first.run("Go.", run_id="r").task.add_done_callback(lambda _: None)
        await until(lambda: paid)
        draining = asyncio.create_task(first.drain())
        await until(lambda: first.draining)
        paid.append(2)
        await draining
    async with local(root) as second, second.working():
        assert ((await second.attach("r")).output, paid) == ("paid", [1, 2])


async def test_a_standing_approval_is_for_one_place_in_the_tree(local):
    def clerk():
        pay = tool(lambda: "paid", name="pay", approval=True)
        return Agent("clerk", ScriptedModel(call_then_report(call("pay"))), tools=[pay])

    one, other = clerk(), clerk()

    async def petty(text: str, ctx: Context) -> str:
        return [await (await ctx.spawn(one, text)).result() for _ in range(2)][-1]

    async def large(text: str, ctx: Context) -> str:
        return await (await ctx.spawn(other, text)).result()

    async with local(Chain(name="desk").then(petty).then(large).compile()) as runner:
        (first,) = (await runner.run("Go.", run_id="r", session="s")).interrupts
        (second,) = (await runner.resume("r", {first.id: Approve(always=True)})).interrupts
        assert "large" in second.address


async def test_a_child_cannot_replace_a_file_that_its_sibling_has_changed_since_it_read_it(local, tmp_path):
    (folder := tmp_path / "folder").mkdir()
    (folder / "notes").write_text("old")

    @tool
    async def hold(ctx: Context) -> str:
        """Wait for the sibling."""
        await ctx.send(ctx.parent_id, "read", "yes")
        return await ctx.receive("go", str)

    def script(messages):
        name = next(each.text for each in messages if each.role == "user")
        calls = [call("read_file", path="notes"), call("hold")] if name == "slow" else []
        calls += [call("write_file", path="notes", content=name), "Done."]
        return calls[sum(each.role == "assistant" for each in messages)]

    editor = Agent("editor", ScriptedModel(script), tools=[hold], middleware=[FileTools(folder)])

    async def race(_: str, ctx: Context) -> str:
        slow = await ctx.spawn(editor, "slow")
        await ctx.receive("read", str)
        await (await ctx.spawn(editor, "quick")).result()
        await slow.send("go", "on")
        return await slow.result()

    async with local(Chain().then(race).compile()) as runner:
        assert ((await runner.run("")).output, (folder / "notes").read_text()) == ("Done.", "quick")


async def test_a_childs_notes_are_in_the_memory_of_its_trees_root(local):
    model = ScriptedModel(call_then_report(call("add_memory", name="tea", text="Green.")))
    async with local(delegating(Agent("scribe", model, middleware=[Memory()]))) as runner:
        await runner.run("Go.")
        assert [list(await runner.memory(scope)) for scope in ("parent", "scribe")] == [["tea"], []]


async def test_a_request_to_a_background_task_is_not_a_users_command(local, tmp_path):
    (tmp_path / "skills/deploy").mkdir(parents=True)
    (tmp_path / "skills/deploy/SKILL.md").write_text("---\nname: deploy\ndescription: Deploys.\n---\nPush the button.")
    model = ScriptedModel(lambda messages: str(any("Push the button" in each.text for each in messages)))
    helper = Agent("helper", model, middleware=[Skills(tmp_path / "skills")])
    async with local([lead_of(helper), helper]) as runner:
        assert [(await runner.run("/deploy", root=root)).output for root in ("helper", "lead")] == ["True", "False"]
