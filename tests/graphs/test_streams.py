import asyncio
from collections.abc import AsyncIterator
from dataclasses import dataclass
from enum import StrEnum

import pytest
from shapes import Notes, adds, both_modes, echo, letters, line, local_only, read, shout, wired

from greenroom import (
    Agent,
    Context,
    DefinitionError,
    LimitReached,
    Redact,
    StepFailed,
    Stream,
    register_joiner,
    register_merger,
)
from greenroom.testing import ScriptedModel
from support import until


class Source:
    def __init__(self):
        self.made, self.closed = 0, False

    async def endless(self, _: str = "") -> AsyncIterator[str]:
        try:
            while True:
                self.made += 1
                yield "x"
                await asyncio.sleep(0)
        finally:
            self.closed = True


async def upper(text: str) -> str:
    return text.upper()


async def upper_letters(text: str) -> AsyncIterator[str]:
    for letter in text:
        yield letter.upper()


async def collect_upper(chunks: AsyncIterator[str]) -> str:
    return "".join(await read(chunks)).upper()


class Component:
    def invoke(self, text: str) -> str:
        return text.upper()


@both_modes
@pytest.mark.parametrize(
    ("function", "streamed", "transformed"),
    [
        (upper, ["ABC"], ["ABC"]),
        (Component(), ["ABC"], ["ABC"]),
        (upper_letters, ["A", "B", "C"], ["A", "B", "C"]),
        (collect_upper, ["ABC"], ["ABC"]),
        (shout, ["ABC"], ["AB", "C"]),
    ],
)
async def test_any_kind_of_function_gives_all_four_modes(mode, function, streamed, transformed):
    flow = line(only=function).compile(mode)
    assert await flow.invoke("abc") == await flow.collect(Stream.of("ab", "c")) == "ABC"
    assert await read(flow.stream("abc")) == streamed
    assert await read(flow.transform(Stream.of("ab", "c"))) == transformed


@both_modes
async def test_long_streams_reach_readers_of_both_kinds(mode):
    nodes = {"a": letters, "b": (shout, {"output_key": "b"}), "c": (adds("!"), {"output_key": "c"})}
    flow = wired(nodes, "START a b END", "a c END").compile(mode)
    text = "ab" * 150
    assert await flow.stream(text).join() == await flow.invoke(text) == {"b": text.upper(), "c": text + "!"}


async def test_copies_each_get_every_chunk_and_the_last_closes_the_source():
    assert [await read(each) for each in Stream.of(1, 2).copy(3)] == [[1, 2]] * 3
    source = Source()
    one, other = Stream(source.endless()).copy()
    await anext(one)
    await one.aclose()
    assert ([await anext(other), await anext(other)], source.closed) == (["x", "x"], False)
    await other.aclose()
    assert source.closed


async def test_a_copy_that_falls_behind_fails_alone():
    fast, slow = Stream.of(*range(10)).copy(buffer=3)
    assert await read(fast) == list(range(10))
    with pytest.raises(LimitReached, match="3 chunks behind"):
        await read(slow)


async def test_merging_keeps_the_order_of_each_source():
    merged = await read(Stream.merge(Stream.of(1, 2, 3), Stream.of(-1, -2)))
    assert ([n for n in merged if n > 0], [n for n in merged if n < 0]) == ([1, 2, 3], [-1, -2])


async def broken(_: str = "") -> AsyncIterator[str]:
    yield "x"
    raise ValueError("snapped")


async def test_one_failing_source_closes_the_others():
    source, before = Source(), asyncio.all_tasks()
    with pytest.raises(ValueError, match="snapped"):
        await read(Stream.merge(source.endless(), broken()))
    assert source.closed
    assert asyncio.all_tasks() == before


@both_modes
async def test_a_failure_in_mid_stream_names_the_producer(mode):
    with pytest.raises(StepFailed, match=r"snapped\s+at graph/producer"):
        await read(line(producer=broken, consumer=shout).compile(mode).stream(""))


@both_modes
@pytest.mark.parametrize("shape", ["line", "nested", "branch", "fan"])
async def test_a_slow_reader_holds_the_producer_back_and_leaves_no_task(mode, shape):
    async def peek(chunks: AsyncIterator[str]) -> str:
        await anext(chunks)
        return "b"

    source, before = Source(), asyncio.all_tasks()
    keyed = {name: (shout, {"output_key": name}) for name in "bc"}
    graph = {
        "line": line(a=source.endless, b=shout),
        "nested": line(a=line(a=source.endless).compile(mode), b=line(b=shout).compile(mode)),
        "branch": wired({"a": source.endless, "b": shout}, "START a", "b END").add_branch("a", peek, ["b"]),
        "fan": wired({"a": source.endless, **keyed}, "START a b END", "a c END"),
    }[shape]
    async with asyncio.timeout(10), graph.compile(mode).stream("") as chunks:
        await anext(chunks)
        for _ in range(3000):
            await asyncio.sleep(0)
        assert source.made < 700
    assert source.closed
    assert asyncio.all_tasks() == before


async def test_cancelling_a_transform_closes_its_input():
    source, before = Source(), asyncio.all_tasks()
    task = asyncio.create_task(line(a=shout).compile().collect(source.endless()))
    await until(lambda: source.made)
    task.cancel()
    await asyncio.wait([task])
    assert source.closed
    assert asyncio.all_tasks() == before


async def test_built_in_joins():
    assert await Stream.of({"a": "x", "n": 1}, {"a": "y", "n": 2, "l": [1]}, {"l": [2]}).join() == {
        "a": "xy",
        "n": 2,
        "l": [1, 2],
    }
    with pytest.raises(DefinitionError, match="without a chunk"):
        await Stream.of().join()


async def test_members_of_a_text_enum_are_not_run_together():
    Status = StrEnum("Status", "RUNNING DONE")
    assert await Stream.of({"status": Status.RUNNING}, {"status": Status.DONE}).join() == {"status": Status.DONE}


async def test_a_type_joins_and_merges_once_it_is_registered():
    @dataclass
    class Sum:
        n: int

    def total(parts):
        return Sum(sum(part.n for part in parts))

    flow = wired({"a": echo, "b": echo}, "START a END", "START b END").compile()
    with pytest.raises(DefinitionError, match=r"register_joiner\(Sum"):
        await flow.collect(Stream.of(Sum(1), Sum(2)))
    register_joiner(Sum, total)
    with pytest.raises(DefinitionError, match=r"register_merger\(Sum"):
        await flow.invoke(Sum(1))
    register_merger(Sum, total)
    assert await flow.collect(Stream.of(Sum(1), Sum(2))) == Sum(6)


@local_only
async def test_a_node_can_pause_or_fail_in_the_middle_of_a_long_stream_that_it_reads(runner_for):
    speller = line(letters=letters).compile()

    async def review(text: str, ctx: Context) -> str:
        chunks = speller.stream(text * 500)
        await anext(chunks)
        if text == "!":
            raise ValueError("unreadable")
        return await ctx.ask("Read on?")

    async with runner_for(line(review=review).compile()) as runner, asyncio.timeout(30):
        assert "unreadable" in (await runner.run("!")).error.message
        paused = await runner.run("a")
        assert (await runner.resume(paused.run_id, {paused.interrupts[0].id: "No."})).output == "No."


PAYMENTS = [{"to": "ana", "amount": 10}, {"to": "bo", "amount": 20}, {"to": "cy", "amount": 30}]


async def each_of(items: list) -> AsyncIterator:
    for item in items:
        yield item


async def gather(chunks: AsyncIterator) -> list:
    return await read(chunks)


@pytest.mark.parametrize("items", [[10, 20, 30], ["ana", "bo"], PAYMENTS])
async def test_a_runner_gives_a_reader_each_chunk(runner_for, items):
    flow = line(a=each_of, b=gather).compile()
    async with runner_for(flow) as runner:
        assert (await runner.run(items)).output == await flow.invoke(items) == items


@local_only
@both_modes
@pytest.mark.parametrize("idempotent", [False, True])
@pytest.mark.parametrize("shape", ["line", "nested", "stateful", "branch", "called", "collected"])
async def test_a_reader_that_restarts_gets_the_same_chunks(runner_for, mode, idempotent, shape):
    async def pay(payments: AsyncIterator[dict], ctx: Context) -> list:
        return [each async for each in payments if await ctx.ask(each, answer=bool)]

    async def peek(chunks: AsyncIterator) -> str:
        await anext(chunks)
        return "b"

    reader = pay, {"idempotent": idempotent}
    first, second = line(a=each_of).compile(mode), line(b=reader).compile(mode)

    async def calls(items: list, ctx: Context) -> list:
        return await pay(first.stream(items), ctx)

    async def collects(items: list) -> list:
        return await second.collect(each_of(items))

    graph = {
        "line": line(a=each_of, b=reader),
        "nested": line(a=first, b=second),
        "stateful": line(a=first, b=second, state=Notes),
        "branch": wired({"a": each_of, "b": reader}, "START a", "b END").add_branch("a", peek, ["b"]),
        "called": line(a=calls),
        "collected": line(a=(collects, {"idempotent": True})),
    }[shape]
    async with runner_for(graph.compile(mode)) as runner:
        result = await runner.run(PAYMENTS)
        for payment in PAYMENTS:
            (question,) = result.interrupts
            assert question.info == payment
            result = await runner.resume(result.run_id, {question.id: True})
    assert result.output == PAYMENTS


@local_only
@pytest.mark.parametrize("idempotent", [False, True])
async def test_a_reader_gets_each_chunk_of_a_producer_that_was_tried_again(runner_for, idempotent):
    tries = []

    async def flaky(_: str) -> AsyncIterator[int]:
        tries.append(1)
        yield 10
        if len(tries) == 1:
            raise ValueError("snapped")
        yield 20

    flow = line(a=(flaky, {"retries": 1}), b=(gather, {"idempotent": idempotent})).compile()
    async with runner_for(flow) as runner:
        assert (await runner.run("")).output == [10, 20]


@local_only
@pytest.mark.parametrize(
    ("pieces", "given"),
    [(["pin 1234", " ok"], ["pin [redacted]", " ok"]), (["pin 12", "34 ok"], ["pin [redacted] ok"])],
)
async def test_recorded_chunks_are_redacted(runner_for, pieces, given):
    async def speak(_: str) -> AsyncIterator[str]:
        for piece in pieces:
            yield piece

    guard = Agent("guard", ScriptedModel("Hi"), middleware=[Redact(r"\d{4}")])
    async with runner_for(line(guard=guard, a=speak, b=gather).compile()) as runner:
        assert (await runner.run("")).output == given


async def test_recorded_chunks_leave_a_value_its_whole_limit(runner_for):
    async def download(megabytes: int) -> AsyncIterator[bytes]:
        for _ in range(megabytes):
            yield bytes(1 << 20)

    async def count(chunks: AsyncIterator[bytes], ctx: Context) -> int:
        await ctx.ask("Count them?")
        return len(await read(chunks))

    async with runner_for(line(a=download, b=count).compile()) as runner:
        paused = await runner.run(17)
        assert (await runner.resume(paused.run_id, {paused.interrupts[0].id: "Yes."})).output == 17
        assert "over the limit of 32 MB" in (await runner.run(33)).error.message
