import asyncio

import pytest

from greenroom import Agent, Context
from greenroom.schema.errors import Conflict, FileError, InvalidInput
from greenroom.testing import ScriptedModel, call
from support import call_then_report

local_only = pytest.mark.parametrize("host", ["local"], indirect=True)


def agent_calling(function, *calls):
    return Agent("clerk", ScriptedModel(call_then_report(*calls or [call(function.__name__)])), tools=[function])


async def append(ctx: Context) -> str:
    before = await ctx.files.read("log") if await ctx.files.list("log") else ""
    await ctx.files.write("log", before + "x")
    return await ctx.files.read("/log")


@local_only
async def test_files_go_in_last_a_session_and_come_out(runner_for):
    async with runner_for(agent_calling(append)) as runner:
        first = runner.run("go", session="s", run_id="first", files={"./log": ">"})
        assert [event.type async for event in first][-1] == "end"
        second = await runner.run("go", session="s", files={"b/c.md": "c"})
        assert await runner.files("first") == {"log": ">x"}
        assert await runner.files(second.run_id) == {"b/c.md": "c", "log": ">xx"}
        assert (await runner.run("go", session="s", tenant="other")).output == "x"
        assert (await runner.run("go")).output == "x"
        fork = await runner.fork(second.run_id, at=1)
        assert await runner.files(fork.run_id) == {"b/c.md": "c", "log": ">xx"}
        with pytest.raises(Conflict, match="other files"):
            await runner.run("go", session="s", run_id="first", files={"log": "other"})
        for bad in [{"../a": ""}, {"a": b""}, {"a": "", "a/b": ""}, {"a": "", "/a": ""}, {"a": "x" * 8_000_001}]:
            with pytest.raises(InvalidInput):
                runner.run("go", files=bad)


@local_only
async def test_a_tool_that_restarts_makes_each_change_once(runner_for):
    async def work(ctx: Context) -> str:
        await append(ctx)
        await ctx.files.edit("log", "x", "xy")
        await ctx.files.delete("old")
        with pytest.raises(FileError, match="not in the file"):
            await ctx.files.edit("log", "z", "wrong")
        await ctx.files.edit("log", "y", "yz")
        await ctx.files.write("answer", await ctx.ask("Well?"))
        return await append(ctx)

    async with runner_for(agent_calling(work)) as runner:
        paused = await runner.run("go", files={"old": ""})
        result = await runner.resume(paused.run_id, {paused.interrupts[0].id: "yes"})
        assert result.output == "xyzx"
        assert await runner.files(result.run_id) == {"answer": "yes", "log": "xyzx"}


@local_only
async def test_a_fork_has_the_files_as_of_its_cursor(runner_for):
    async with runner_for(
        Agent("clerk", ScriptedModel(call("append"), call("append"), "ok"), tools=[append])
    ) as runner:
        run = runner.run("go")
        cursors = [event.cursor async for event in run if event.type == "tool_result"]
        # One before a result is after the change and before the call's outcome.
        for at in (cursors[0] - 1, cursors[0], cursors[1] - 1):
            assert await runner.files((await runner.fork(run.id, at=at)).run_id) == {"log": "xx"}


async def test_a_name_is_a_folder_only_while_it_holds_files():
    async def work(ctx: Context) -> str:
        for path in "a/b/one", "a/b/one", "a/two":
            await ctx.files.write(path, "")
        for path in "a/b/one", "a/two":
            with pytest.raises(FileError, match="is a folder"):
                await ctx.files.write("a", "")
            await ctx.files.delete(path)
        await ctx.files.write("a", "")
        return " ".join(await ctx.files.list())

    assert await agent_calling(work).invoke("go") == "a"


async def test_without_a_runner_files_last_one_invocation():
    agent = agent_calling(append, call("append"), call("append"))
    assert await asyncio.gather(agent.invoke("go"), agent.invoke("go")) == ["x | xx"] * 2
