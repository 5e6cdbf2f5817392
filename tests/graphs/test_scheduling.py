import asyncio
from collections.abc import AsyncIterator

import pytest
from shapes import adds, both_modes, echo, letters, line, local_only, read, shout, wired

from greenroom import END, START, BaseAgent, Completed, Context, DefinitionError, LimitReached, StepFailed


def keyed(*names):
    return {name: (echo, {"output_key": name}) for name in names}


async def test_a_loop_runs_until_its_branch_ends_it_or_the_limit_does():
    graph = wired({"a": adds("a")}, "START a").add_branch("a", lambda text: END if text[4:] else "a", ["a", END])
    assert await graph.compile(max_steps=5).invoke("") == "aaaaa"
    with pytest.raises(LimitReached, match="4 steps"):
        await graph.compile(max_steps=4).invoke("")


@pytest.mark.parametrize(
    ("mode", "output"), [("pregel", {"a": 1}), ("dag", {"a": 1, "c": 1}), (None, {"a": 1, "c": 1})]
)
async def test_only_pregel_ends_without_the_longer_path(mode, output):
    graph = wired({"b": echo, **keyed("a", "c")}, "START a END", "START b c END")
    assert await graph.compile(mode).invoke(1) == output


async def test_a_choice_between_a_long_and_a_short_path_needs_no_mode():
    graph = wired({**keyed("a", "b"), "c": echo, "d": echo}, "START a c", "START b c", "d END")
    assert await graph.add_branch("c", lambda _: "d", ["d", END]).compile().invoke(1) == {"a": 1, "b": 1}


async def test_a_dag_node_does_not_wait_for_strangers():
    released = asyncio.Event()

    async def slow(_):
        await released.wait()
        return ["slow"]

    async def release(_):
        released.set()
        return ["quick"]

    graph = wired({"a": slow, "b": echo, "c": release}, "START a END", "START b c END")
    assert await asyncio.wait_for(graph.compile("dag").invoke(0), 10) == ["slow", "quick"]


@both_modes
async def test_skips_cascade(mode):
    graph = wired({name: adds(name) for name in "abcd"}, "a b d END", "c d")
    flow = graph.add_branch(START, lambda text: text, ["a", "c"]).compile(mode)
    assert [await flow.invoke("a"), await flow.invoke("c")] == ["aabd", "ccd"]


@both_modes
@pytest.mark.parametrize(
    ("pick", "complaint"), [([], "after 'START' picked no"), ("z", "picked 'z'"), (None, "picked None")]
)
async def test_a_bad_pick_is_an_error(mode, pick, complaint):
    with pytest.raises(DefinitionError, match=complaint):
        await wired(keyed("a"), "a END").add_branch(START, lambda _: pick, ["a"]).compile(mode).invoke(0)


@both_modes
async def test_a_pick_beats_another_branchs_skip(mode):
    graph = wired(keyed("a", "b"), "a END", "b END")
    graph.add_branch(START, lambda _: "a", ["a", "b"]).add_branch(START, lambda _: "b", ["a", "b"])
    assert await graph.compile(mode).invoke(1) == {"a": 1, "b": 1}


async def test_fan_in_refuses_a_repeated_key():
    with pytest.raises(DefinitionError, match="both have the key 'k'"):
        await wired({"a": echo, "b": echo}, "START a END", "START b END").compile().invoke({"k": 1})


@both_modes
async def test_a_stream_branch_may_close_its_copy_unread(mode):
    async def choose(chunks: AsyncIterator[str]) -> list[str]:
        await chunks.aclose()
        return ["1", "2"]

    graph = wired({"a": letters, **keyed("1", "2", "3")}, "START a", "1 END", "2 END", "3 END")
    flow = graph.add_branch("a", choose, ["1", "2", "3"]).compile(mode)
    assert await flow.invoke("start") == await flow.stream("start").join() == {"1": "start", "2": "start"}


@both_modes
async def test_the_target_of_a_stream_branch_gets_every_chunk(mode):
    async def first(chunks: AsyncIterator[str]) -> str:
        return await anext(chunks)

    graph = wired({"a": letters, "x": shout, "y": echo}, "START a", "x END", "y END")
    assert await read(graph.add_branch("a", first, ["x", "y"]).compile(mode).stream("xab")) == ["X", "A", "B"]


async def test_a_stream_branch_that_fails_on_a_long_stream_fails_the_graph():
    async def wrong(chunks: AsyncIterator[str]) -> str:
        return await anext(chunks)

    flow = wired({"a": letters, "b": shout}, "START a", "b END").add_branch("a", wrong, ["b"]).compile()
    with pytest.raises(DefinitionError, match="picked 'z'"):
        await asyncio.wait_for(flow.invoke("z" * 300), 10)


async def test_each_keeps_order_and_its_limit():
    running, peak = set(), []

    async def double(n: int) -> int:
        running.add(n)
        peak.append(len(running))
        for _ in range(10 - n):
            await asyncio.sleep(0)
        running.remove(n)
        return 2 * n

    flow = line(a=(double, {"each": True, "max_parallel": 3})).compile()
    assert (await flow.invoke(list(range(6))), max(peak)) == ([0, 2, 4, 6, 8, 10], 3)
    assert await flow.invoke([]) == []


@local_only
@pytest.mark.parametrize("durable", [False, True])
async def test_retrying_each_repeats_only_the_item_that_failed(runner_for, effects, durable):
    async def flaky(item: str) -> str:
        effects.add(item)
        if item == "b" and effects.count(item) == 1:
            raise OSError("not yet")
        return item

    flow = line(a=(flaky, {"each": True, "retries": 1})).compile()
    async with runner_for(flow) as runner:
        output = (await runner.run(["a", "b"])).output if durable else await flow.invoke(["a", "b"])
    assert (output, sorted(effects.all())) == (["a", "b"], ["a", "b", "b"])


@local_only
async def test_retries_run_out_and_keep_one_key(runner_for, effects):
    async def failing(_, ctx: Context):
        effects.add(ctx.idempotency_key)
        raise OSError("down")

    async with runner_for(line(fetch=(failing, {"retries": 1})).compile()) as runner:
        with pytest.raises(StepFailed, match=r"down\s+at graph/fetch"):
            _ = (await runner.run(0)).output
    assert effects.all() == effects.all()[:1] * 2


def hangs_once(effects):
    async def node(text: str) -> str:
        effects.add("entered")
        if effects.count("entered") == 1:
            await asyncio.Event().wait()
        return text

    return node


@local_only
async def test_an_idempotent_node_is_retried_after_its_timeout(runner_for, effects):
    flow = line(a=(hangs_once(effects), {"timeout": 0.2, "retries": 1, "idempotent": True})).compile()
    async with runner_for(flow) as runner:
        assert (await runner.run("x")).output == "x"


async def test_an_agent_that_times_out_is_stopped_and_begins_again(runner_for, effects):
    class Stalling(BaseAgent):
        async def run(self, messages, ctx):
            return await hangs_once(effects)(messages[0].text)

    async with runner_for(line(a=(Stalling("clerk"), {"timeout": 0.3, "retries": 30})).compile()) as runner:
        assert (await runner.run("x")).output == "x"


@local_only
@pytest.mark.parametrize("options", [{}, {"post": lambda output, _: output}])
async def test_any_other_node_that_times_out_has_an_unknown_outcome(runner_for, effects, options):
    async with runner_for(line(a=(hangs_once(effects), {"timeout": 0.2, "retries": 1, **options})).compile()) as runner:
        paused = await runner.run("x")
        (lost,) = paused.interrupts
        assert (await runner.resume(paused.run_id, {lost.id: Completed("y")})).output == "y"
    assert (lost.kind, effects.all()) == ("unknown_outcome", ["entered"])


@pytest.mark.parametrize("options", [{}, {"post": lambda output, _: output}])
async def test_without_a_runner_such_a_timeout_is_an_error(effects, options):
    with pytest.raises(LimitReached, match="timeout"):
        await line(a=(hangs_once(effects), {"timeout": 0.02, "retries": 1, **options})).compile().invoke("x")
    assert effects.all() == ["entered"]


def pay_then_fail_once(effects, idempotent):
    def pay(text: str) -> str:
        effects.add("paid")
        return text

    def mail(text: str) -> str:
        effects.add("mailed")
        assert effects.count("mailed") > 1
        return text

    inner = line(pay=(pay, {"idempotent": idempotent}), mail=(mail, {"idempotent": True})).compile()
    return line(order=(inner, {"retries": 1})).compile()


@local_only
@pytest.mark.parametrize("durable", [False, True])
@pytest.mark.parametrize("idempotent", [False, True])
async def test_retrying_a_subgraph_keeps_what_has_finished_inside_it(runner_for, effects, idempotent, durable):
    graph = pay_then_fail_once(effects, idempotent=idempotent)
    async with runner_for(graph) as runner:
        assert ((await runner.run("x")).output if durable else await graph.invoke("x")) == "x"
    assert effects.all() == ["paid", "mailed", "mailed"]


def outlived_by_its_thread(effects, pay):
    def order(_: str, ctx: Context) -> str:
        effects.add("entered")
        if effects.count("entered") > 1:
            return ctx.step_sync("pay", pay)
        try:
            effects.block_until("paid")
            return ctx.step_sync("pay", pay)
        finally:
            effects.add("left behind")

    return order, {"timeout": 0.5, "retries": 5, "idempotent": True}


def outlived_by_its_task(effects, pay):
    async def order(_: str, ctx: Context) -> str:
        async def check():
            raise OSError("down")

        async def pay_late():
            try:
                await effects.wait_for("paid")
                await ctx.step("pay", pay)
            finally:
                effects.add("left behind")

        effects.add("entered")
        if effects.count("entered") == 1:
            await asyncio.gather(check(), pay_late())
        return await ctx.step("pay", pay)

    return order, {"retries": 1, "idempotent": True}


@local_only
@pytest.mark.parametrize("durable", [False, True])
@pytest.mark.parametrize("outlived", [outlived_by_its_thread, outlived_by_its_task])
async def test_what_a_try_leaves_running_takes_no_more_steps(runner_for, effects, outlived, durable):
    async def pay() -> str:
        effects.add("paid")
        return "receipt"

    async def linger(text: str) -> str:
        await effects.wait_for("left behind")
        return text

    flow = line(order=outlived(effects, pay), linger=linger).compile()
    async with runner_for(flow) as runner:
        output = (await runner.run("x")).output if durable else await flow.invoke("x")
    assert (output, effects.count("paid")) == ("receipt", 1)


async def test_without_a_runner_a_timeout_during_a_threads_step_is_not_retried(effects):
    async def pay() -> str:
        effects.add("paid")
        return await asyncio.Future()

    def order(_: str, ctx: Context) -> str:
        return ctx.step_sync("pay", pay)

    with pytest.raises(LimitReached, match="not tried again"):
        await line(order=(order, {"timeout": 0.2, "retries": 5, "idempotent": True})).compile().invoke("x")
    assert effects.all() == ["paid"]


@local_only
@pytest.mark.parametrize("retries", [0, 1])
async def test_a_node_whose_result_cannot_be_stored_is_not_run_again_unasked(runner_for, effects, retries):
    def pay(_) -> str:
        effects.add("paid")

    async with runner_for(line(pay=(pay, {"retries": retries})).compile()) as runner:
        result = await runner.run("x")
        if not retries:
            assert "does not fit its declared type str" in str(result.error)
            result = await runner.resume(result.run_id)
        (doubt,) = result.interrupts
        assert (await runner.resume(result.run_id, {doubt.id: Completed("y")})).output == "y"
    assert effects.all() == ["paid"]
