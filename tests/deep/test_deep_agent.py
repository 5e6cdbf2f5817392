import os
import re

import pytest

from greenroom import Agent, Approve, Context, DeepAgent, DefinitionError, FileTools, SequentialAgent, tool
from greenroom.testing import ScriptedModel, call
from support import call_then_report, last_results, until


def said(messages):
    return [message.text for message in messages if message.role == "user"]


async def test_it_plans_delegates_in_parallel_pauses_and_shares_files(runner_for, host, effects):
    plan = [{"text": "Study", "status": "in_progress"}]

    async def script(messages):
        (request,) = said(messages)
        if messages[-1].role == "tool":
            return last_results(messages)
        if request == "lead":
            tasks = [call("task", request=part) for part in "AB"]
            return [call("write_todos", todos=plan), *tasks, call("task", agent="signer", request="sign")]
        effects.add(os.getpid())
        await until(lambda: len(effects.all()) == 2)
        return [call("edit_file", path="notes", old=request, new=request.lower()), call("task", request="deeper")]

    @tool(approval=True)
    async def sign(ctx: Context) -> str:
        await ctx.files.write("signed", await ctx.files.read("notes"))
        return "signed"

    signer = Agent("signer", ScriptedModel(call_then_report(call("sign"))), tools=[sign])
    async with runner_for(DeepAgent("lead", ScriptedModel(script), subagents=[signer])) as runner:
        run = runner.run("lead", files={"notes": "A B"})
        assert [event.data async for event in run if event.type == "custom"] == [{"todos": plan}]
        (interrupt,) = (await run).interrupts
        result = await runner.resume(run.id, {interrupt.id: Approve()})
        assert result.output.count("Edited notes. | Error") == 2
        assert await runner.files(run.id) == {"notes": "a b", "signed": "a b"}
    assert len(effects.all()) == 2
    assert (str(os.getpid()) in effects.all()) == (host == "local")


async def test_a_large_result_can_be_read_back_beside_a_real_directory(runner_for, tmp_path):
    (root := tmp_path / "root").mkdir()

    def dump() -> str:
        return "filler\n" * 50_000 + "needle\n" + "filler\n" * 50_000

    def script(messages):
        if messages[-1].role != "tool":
            return call("dump")
        (result, *_) = messages[-1].tool_results
        if result.name != "dump":
            return last_results(messages)
        path = re.search(r"[\w.-]+/[\w./-]*\w", result.text)[0]
        return [call("grep", pattern="needle", path=path), call("write_file", path="out/r.md", content="done")]

    async with runner_for(DeepAgent("lead", ScriptedModel(script), tools=[dump], workspace=root)) as runner:
        assert ":50001: needle" in (await runner.run("go")).output
    assert [str(each.relative_to(root)) for each in sorted(root.rglob("*"))] == ["out", "out/r.md"]


def test_a_wrong_definition_is_refused(tmp_path):
    model = ScriptedModel("ok")
    with pytest.raises(DefinitionError, match="Two sub-agents"):
        DeepAgent("lead", model, subagents=[Agent("a", model), Agent("a", model)])
    with pytest.raises(DefinitionError, match="not a folder"):
        DeepAgent("lead", model, workspace=tmp_path / "missing")


def test_a_subagent_on_the_stored_files_is_refused_under_a_lead_with_a_folder(tmp_path):
    model = ScriptedModel("ok")
    writer = Agent("writer", model, middleware=[FileTools()])
    for subagent in writer, SequentialAgent("steps", [writer]), DeepAgent("writer", model):
        with pytest.raises(DefinitionError, match="Give 'writer' the folder"):
            DeepAgent("lead", model, workspace=tmp_path, subagents=[subagent])
    DeepAgent("lead", model, workspace=tmp_path, subagents=[Agent("writer", model, middleware=[FileTools(tmp_path)])])
