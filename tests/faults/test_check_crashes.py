"""check_crashes passes sound programs, and says what is wrong with others."""

import asyncio
import threading
from functools import partial
from uuid import uuid4

import pytest

from greenroom import Agent, Chain, Completed, Context, InvalidInput, Retry, tool
from greenroom.testing import ScriptedModel, call, check_crashes
from greenroom.testing.crashing import Process
from support import call_then_report


def clerk(*tools):
    return Agent("clerk", ScriptedModel(call_then_report(*(call(each.name) for each in tools))), tools=tools)


def payment(paid, **options):
    def pay() -> str:
        paid.append(40)
        return "paid"

    return tool(**options)(pay)


async def test_a_sound_agent_passes_when_unknown_outcomes_are_settled_truthfully():
    paid = []

    def answer(interrupt):
        if interrupt.kind == "unknown_outcome":
            return Completed("paid") if paid else Retry()
        return None

    report = await check_crashes(clerk(payment(paid, approval=True)), "go", answer=answer, effects=paid)

    assert report.ok, report
    assert {crash.outcome.output for crash in report.crashes} == {"paid"}
    assert "unknown outcome, which a person must settle: clerk/tools#1/pay#1" in str(report)


async def test_an_unsettled_unknown_outcome_is_reported_and_is_no_problem():
    paid = []
    report = await check_crashes(clerk(payment(paid)), "go", effects=paid)
    assert report.ok and "checked only as far as an unknown outcome" in str(report)


async def test_a_tool_falsely_marked_idempotent_is_caught():
    paid = []
    report = await check_crashes(clerk(payment(paid, idempotent=True)), "go", effects=paid)
    assert not report
    assert "40 happened 2 times\n    on a crash before the 'done' record of clerk/tools#1/pay#1" in str(report)


async def test_an_idempotent_node_never_acts_on_input_that_a_crash_could_change():
    ids, inserted = set(), []

    async def new_id(_: str) -> str:
        return uuid4().hex

    async def upsert(id: str) -> str:
        inserted.extend([] if id in ids else ["a row"])
        ids.add(id)
        return "saved"

    chain = Chain(str, str).then(new_id, idempotent=True).then(upsert, idempotent=True)
    report = await check_crashes(chain.compile(), "go", effects=inserted)
    assert report.ok, report


@pytest.mark.parametrize("in_a_step", [True, False])
@pytest.mark.slow
async def test_an_effect_above_a_question_is_caught_unless_it_is_a_step(in_a_step):
    held = []

    def hold(city):
        held.append(city)

    @tool
    async def book(ctx: Context) -> str:
        await ctx.step("hold", partial(hold, "Oslo")) if in_a_step else hold("Oslo")
        return await ctx.ask("How long?")

    report = await check_crashes(
        clerk(book), "go", answer=lambda interrupt: "a week" if interrupt.kind == "question" else None, effects=held
    )
    assert report.ok == in_a_step, report
    assert ("With no crash, repeated effect: 'Oslo'" in str(report)) != in_a_step


async def test_a_false_answer_shows_as_a_missing_effect():
    paid = []
    report = await check_crashes(clerk(payment(paid)), "go", answer=lambda _: Completed("paid"), effects=paid)
    assert "missing effect: 40" in str(report)


async def test_output_history_and_files_are_compared():
    @tool(idempotent=True)
    async def stamp(ctx: Context) -> str:
        await ctx.files.write("stamp.txt", ctx.idempotency_key)
        return uuid4().hex

    report = await check_crashes(clerk(stamp), "go")
    found = {problem.partition(":")[0] for problem in report.crashes[0].problems}
    assert found == {"wrong output", "wrong history", "wrong file"}


async def test_a_program_that_fails_undisturbed_does_not_pass():
    report = await check_crashes(Chain(int, float).then(lambda number: 1 / number).compile(), 0)
    assert not report.ok and "did not complete" in str(report) and "division by zero" in str(report)


async def test_mistakes_name_their_fix():
    async def ask(_: str, ctx: Context) -> str:
        return await ctx.ask("Who?")

    graph = Chain(str, str).then(ask).compile()
    with pytest.raises(InvalidInput, match=r"asks 'Who\?'\. Give answer="):
        await check_crashes(graph, "go")
    with pytest.raises(InvalidInput, match="list or dict"):
        await check_crashes(graph, "go", effects=list)
    with pytest.raises(InvalidInput, match="compiled graph"):
        await check_crashes(Chain(str, str).then(ask), "go")


def test_no_task_or_thread_outlives_a_crash(tmp_path):
    ended, tasks, in_thread, in_task, killed = [], [], threading.Event(), threading.Event(), threading.Event()

    async def forever(name):
        try:
            in_task.set()
            await asyncio.Event().wait()
        finally:
            ended.append(name)

    @tool
    async def waits() -> str:
        tasks.append(asyncio.create_task(forever("task")))
        try:
            return await forever("tool")
        finally:
            asyncio.get_running_loop().call_later(0.1, killed.set)

    @tool
    def blocks() -> str:
        in_thread.set()
        killed.wait(30)
        ended.append("thread")
        return "late"

    @tool
    def last() -> str:
        return str(in_thread.wait(30) and in_task.wait(30))

    process = Process(
        tmp_path / "runs.db", lambda point: "before" if point.action == "done" and "last" in point.address else None
    )
    assert process.run(clerk(waits, blocks, last), lambda runner: runner.run("go")) is None
    assert sorted(ended) == ["task", "thread", "tool"]
