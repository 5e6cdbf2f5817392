"""Jobs that workers run. Each Runner here stands for a process of its own."""

import asyncio
from collections import Counter
from contextlib import aclosing, asynccontextmanager
from datetime import timedelta
from pathlib import Path

import pytest

from greenroom import (
    Agent,
    Approve,
    Chain,
    Conflict,
    Context,
    JobHalted,
    Limits,
    ModelUnavailable,
    Operations,
    Redact,
    Runner,
    tool,
)
from greenroom.runner.coordinator import jobs
from greenroom.testing import Clock, ScriptedModel, call
from support import call_then_report, until


@pytest.fixture
def clock():
    with Clock() as clock:
        yield clock


def runner_of(root, location, **options):
    return Runner(root, store=location, host="local", **{"drain": 0, **options})


@asynccontextmanager
async def worker(root, location, scorers=(), **options):
    async with runner_of(root, location, **options) as runner, runner.working(scorers=scorers):
        yield runner


async def detach(root, location, rows, job_id="j", **options):
    async with runner_of(root, location).elsewhere(worker=False) as submitter:
        return await submitter.map(rows, job_id=job_id, **options).detach()


async def reaching(operations, state, job_id="j"):
    async def summary():
        return (found := await operations.job(job_id)).state == state and found

    return await until(summary)


def shouter(effects, label="", instruction="Shout."):
    """A row that starts with "held" waits until the test says "release"."""

    async def reply(messages):
        effects.add(label + (text := messages[-1].text))
        if text.startswith("held"):
            await effects.wait_for("release")
        return text.upper()

    return Agent("shouter", ScriptedModel(reply), instruction=instruction)


def is_right(row, result):
    return result.output == row["answer"]


def length(row, result):
    return len(result.output)


async def test_workers_run_and_score_a_job_and_score_it_again_with_its_submitter_gone(location, effects):
    rows = [{"q": "a", "answer": "A", "topic": "x"}, {"q": "bb", "answer": "?", "topic": "y"}, {"topic": "z"}]
    root, options = shouter(effects), {"template": "{q}", "samples": 2, "keep": ["topic"]}
    queued = await detach(root, location, rows, score=is_right, **options)
    assert (queued.state, queued.total, queued.counts) == ("queued", 6, {"queued": 4, "failed": 2})
    async with (
        Operations(location) as desk,
        worker(root, location, [is_right, length]),
        worker(root, location, [is_right]),
    ):
        assert (await reaching(desk, "finished")).counts == {"completed": 4, "failed": 2}
        items = [(each.key, each.sample, each.columns["topic"], each.scores) async for each in desk.job_items("j")]
        assert sorted(items) == [
            (key, sample, topic, scores)
            for key, topic, scores in [("1", "x", {"score": 1}), ("2", "y", {"score": 0}), ("3", "z", {})]
            for sample in range(2)
        ]
        await detach(root, location, rows, score=length, **options)
        await reaching(desk, "finished")
        report = await desk.report("j", by="topic")
    assert (report.scores["score"].mean, report.groups["y"].scores["score"].mean, report.failed) == (1.5, 2, 2)
    assert Counter(effects.all()) == {"a": 2, "bb": 2}


async def test_concurrency_holds_across_workers_that_join_midway(location, effects):
    await detach(shouter(effects), location, [f"held {n}" for n in range(8)], concurrency=3)
    async with worker(shouter(effects, "first "), location, max_runs=1) as first:
        await effects.wait_for("first held 0")
        async with worker(shouter(effects, "second "), location):
            await until(lambda: len(effects.all()) == 3)
            # Another run is claimed after the rows, and shows that the loops have had their chance.
            assert (await first.submit("shouter", "chat")).output == "CHAT"
            assert (await first.job("j")).counts == {"running": 3, "queued": 5}
            effects.add("release")
            assert (await reaching(first, "finished")).counts == {"completed": 8}
    assert sorted(each[-1] for each in effects.all() if "held" in each) == list("01234567")


async def test_a_worker_finishes_the_rows_of_one_that_left_and_reports_them_to_the_follower(location, effects):
    async with runner_of(shouter(effects), location).elsewhere(worker=False) as follower:

        async def follow():
            return sorted([each.result.output async for each in follower.map(["held", "b"], job_id="j")])

        following = asyncio.create_task(follow())
        async with worker(shouter(effects), location):
            await effects.wait_for("held")
        effects.add("release")
        async with worker(shouter(effects), location):
            assert await following == ["B", "HELD"]


async def test_a_worker_with_another_program_leaves_the_job_alone(store, effects):
    async with worker(shouter(effects, instruction="Whisper."), store) as other:
        assert (await detach(shouter(effects), store, ["row"])).state == "queued"
        await other.submit("shouter", "chat")
        assert effects.all() == ["chat"] and (await other.job("j")).counts == {"queued": 1}


async def test_an_answered_row_of_a_job_that_nobody_runs_waits_for_its_own_program(location, effects):
    def clerk(instruction):
        sign = tool(lambda: effects.add(instruction) or "Signed.", name="sign", approval=True)
        script = call_then_report(call("sign"))
        model = ScriptedModel(lambda seen: "Hello." if seen[-1].text == "chat" else script(seen))
        return Agent("clerk", model, instruction=instruction, tools=[sign])

    async with runner_of(clerk("Old."), location) as runner:
        (item,) = [each async for each in runner.map(["Go"], job_id="j")]
    async with runner_of(clerk("New."), location) as recovering, Operations(location) as desk:
        await recovering.recover()
        await desk.answer("j:1", {item.result.interrupts[0].id: Approve()})
        async with worker(clerk("New."), location):
            await desk.submit("clerk", "chat")
            assert (await desk.job("j")).counts == {"queued": 1}
        async with worker(clerk("Old."), location):
            await reaching(desk, "finished")
    assert effects.all() == ["Old."]


async def test_rows_at_work_are_not_given_a_program_or_a_budget_that_they_would_not_follow(store, effects):
    await detach(shouter(effects), store, ["held"])
    async with worker(shouter(effects), store):
        await effects.wait_for("held")
        with pytest.raises(Conflict, match="mix two programs"):
            await detach(shouter(effects, instruction="Whisper."), store, ["held"])
        with pytest.raises(Conflict, match="without a budget"):
            await detach(shouter(effects), store, ["held"], budget=Limits(model_calls=5))
    assert (await detach(shouter(effects), store, ["held"], budget=Limits(model_calls=5))).state == "queued"


async def test_a_finished_row_that_can_no_longer_be_read_has_one_record(store, effects):
    options = {"key": lambda row: row["id"], "template": "{q}"}
    async with runner_of(root := shouter(effects), store) as runner:
        for row, status in ({"id": "a", "q": "x"}, "completed"), ({"id": "a"}, "failed"):
            assert [each.result.status async for each in runner.map([row], job_id="j", **options)] == [status]
            assert (await runner.job("j")).counts == {"completed": 1}
    with pytest.raises(Conflict, match="cannot be read now"):
        await detach(root, store, [{"id": "a"}], **options)
    repeated = await detach(root, store, [{"id": "a", "q": "x"}, {"id": "a"}], **options)
    assert repeated.counts == {"completed": 1, "failed": 1}


async def test_workers_reuse_the_replies_of_samples_and_judges(store, effects):
    judge, root = Agent("judge", ScriptedModel(lambda _: effects.add("judged") or "1")), shouter(effects)

    async def score(row, result):
        return int(await judge.invoke(result.output))

    async with worker(root, store, [score]) as runner:
        for job_id, reuse in ("j", None), ("k", "j"):
            await detach(root, store, ["a"], job_id, samples=2, score=score, reuse=reuse)
            await reaching(runner, "finished", job_id)
        assert (await runner.report("k")).scored == 2
        assert await runner.trajectory("k#1:1") == await runner.trajectory("j#1:1")
    assert Counter(effects.all()) == {"a": 2, "judged": 2}


async def test_jobs_take_turns(store, effects):
    for name in "ab":
        await detach(shouter(effects), store, [f"held {name}"] * 6, name)
    async with worker(shouter(effects), store, max_runs=4):
        await until(lambda: len(effects.all()) == 4)
    assert Counter(effects.all()) == {"held a": 2, "held b": 2}


async def test_a_cancelled_job_drops_its_queue_and_can_be_taken_up_again(location, effects):
    root, rows = shouter(effects), ["a", "held", "c", "d"]
    await detach(root, location, rows, concurrency=1)
    async with worker(root, location) as runner:
        await effects.wait_for("held")
        cancelled = await runner.cancel_job("j")
        assert (cancelled.state, cancelled.total, cancelled.counts) == (
            "cancelled",
            4,
            {"completed": 1, "cancelled": 1},
        )
        await detach(root, location, rows)
        assert (await reaching(runner, "finished")).counts == {"completed": 3, "cancelled": 1}
    assert sorted(effects.all()) == sorted(rows)


async def test_only_the_rows_of_the_latest_submission_run(location, effects):
    await detach(root := shouter(effects), location, ["a", "b", "c", "d"])
    async with runner_of(root, location) as runner:
        assert [each.result.output async for each in runner.map(["x", "b", "c"], job_id="j", limit=1)] == ["X"]
        assert (await runner.job("j")).counts == {"completed": 1}
    assert effects.all() == ["x"]


async def test_a_follower_is_told_when_its_job_is_cancelled_or_started_elsewhere(store, effects):
    async with runner_of(root := shouter(effects), store) as runner:

        async def follow(job_id):
            return [each async for each in runner.map([f"held {job_id}"] * 5, job_id=job_id, concurrency=1)]

        first, second = (asyncio.create_task(follow(job_id)) for job_id in "jk")
        await until(lambda: len(effects.all()) == 2)
        await runner.cancel_job("j")
        await detach(root, store, ["held k"], "k")
        with pytest.raises(JobHalted, match="cancelled"):
            await first
        with pytest.raises(Conflict, match=r"started again|no longer in job"):
            await second


async def test_a_job_that_is_left_early_has_no_queue_and_says_so(store, effects):
    async with runner_of(shouter(effects), store) as runner:
        async with aclosing(aiter(runner.map(["a", "held", "c", "d"], job_id="j", concurrency=1))) as items:
            await anext(items)
            await effects.wait_for("held")
        effects.add("release")
        stopped = await reaching(runner, "stopped")
    assert (stopped.total, stopped.counts) == (4, {"completed": 2})


async def test_an_outage_halts_a_detached_job(store, effects):
    model = ScriptedModel(lambda _: "Up." if effects.count("mended") else ModelUnavailable("Down."))
    await detach(root := Agent("lead", model), store, rows := ["Go"] * 40, concurrency=2)
    async with worker(root, store) as runner:
        halted = await reaching(runner, "halted")
        assert "Down" in halted.reason and halted.counts["queued"] > 10
        effects.add("mended")
        await detach(root, store, rows)
        assert (await reaching(runner, "finished")).counts == {"completed": 40}


async def test_answered_rows_go_on_by_themselves(store):
    sign = tool(lambda: "Signed.", name="sign", approval=True)
    await detach(root := Agent("clerk", ScriptedModel(call_then_report(call("sign"))), tools=[sign]), store, ["Go"])
    async with worker(root, store) as runner:
        await reaching(runner, "paused")
        (approval,) = await runner.interrupts(job="j")
        await runner.answer(approval.run_id, {approval.id: Approve()})
        await reaching(runner, "finished")
        assert [each.result.output async for each in runner.job_items("j")] == ["Signed."]


async def test_a_scorer_that_stops_leaves_its_samples_to_another(location, effects):
    async def slow(row, result):
        effects.add("scoring")
        await effects.wait_for("release")
        return 1 / len(row)

    await detach(root := shouter(effects), location, ["ab", ""], score=slow, to_input=lambda row: row or "empty")
    async with worker(root, location, [slow]) as first:
        await effects.wait_for("scoring", 2)
        assert (await first.job("j")).to_score == 2
    effects.add("release")
    async with worker(root, location, [slow]) as second:
        await reaching(second, "finished")
        found = {each.key: each.scores or each.score_error.message async for each in second.job_items("j")}
    assert found == {"1": {"score": 0.5}, "2": "ZeroDivisionError: division by zero"}


async def test_what_is_stored_of_a_row_is_redacted(store, effects):
    redact = Redact(lambda text: text.replace("hunter2", "***"))
    root, rows = Agent("a", ScriptedModel(lambda _: "ok"), middleware=[redact]), [{"note": "hunter2"}] * 2

    def to_input(row, seen=iter(["Hi"])):  # noqa: B008
        return next(seen, None) or int(row["note"])

    await detach(root, store, rows, to_input=to_input, keep=["note"], score=is_right)
    stored = b"".join(file.read_bytes() for file in Path(store).parent.glob("runs.db*"))
    assert b"invalid literal" in stored and b"***" in stored and b"hunter2" not in stored


async def test_each_row_has_its_values_its_files_and_a_deadline_from_its_own_start(store, clock, effects):
    async def read(row: str, ctx: Context) -> str:
        effects.add(row)
        if row == "slow":
            await effects.wait_for("never")
        return ctx.values["plan"] + await ctx.files.read("task.txt")

    root = Chain(str, str).then(read, idempotent=True).compile()
    options = {"values": {"plan": "pro "}, "files": lambda row: {"task.txt": row * 2}, "concurrency": 1}
    await detach(root, store, ["a", "slow", "b"], deadline=timedelta(hours=1), **options)
    clock.advance(timedelta(hours=2))
    async with worker(root, store) as runner:
        await effects.wait_for("slow")
        clock.advance(timedelta(hours=2))
        await reaching(runner, "finished")
        results = {each.key: each.result async for each in runner.job_items("j")}
    assert (results["1"].output, results["2"].error.code, results["3"].output) == ("pro aa", "deadline", "pro bb")
    for change in {"values": {"plan": "free "}}, {"files": {"task.txt": ""}}:
        with pytest.raises(Conflict, match=r"Row 1 .* has changed"):
            await detach(root, store, ["a"], **options | change)


async def test_a_worker_takes_no_more_rows_than_fit_in_its_bytes(store, effects, monkeypatch):
    monkeypatch.setattr(jobs, "BYTES_AT_WORK", 2500)
    await detach(shouter(effects), store, ["held" + "." * 1000] * 8)
    async with worker(shouter(effects), store) as runner:
        await until(lambda: len(effects.all()) == 3)
        await runner.submit("shouter", "chat")
        assert (await runner.job("j")).counts == {"running": 3, "queued": 5}
        effects.add("release")
        await reaching(runner, "finished")


async def test_a_rows_children_spend_the_jobs_budget_and_show_their_interrupts(store):
    sign = tool(lambda: "Signed.", name="sign", approval=True)
    clerk = Agent("clerk", ScriptedModel(call_then_report(call("sign"))), tools=[sign])

    async def delegate(row: str, ctx: Context) -> str:
        return await (await ctx.spawn(clerk, row)).result()

    async with runner_of([Chain(str, str).then(delegate).compile(), clerk], store) as runner:
        (item,) = [each async for each in runner.map(["Go"], job_id="j")]
        (stored,) = [each async for each in runner.job_items("j")]
        assert [each.kind for each in (*item.result.interrupts, *stored.result.interrupts)] == ["approval"] * 2
        with pytest.raises(JobHalted, match="budget"):
            _ = [each async for each in runner.map(["Go"], job_id="k", budget=Limits(model_calls=0))]
