"""Which record a restarted function's call gets, and which functions restart unasked."""

import asyncio
import sqlite3
from contextlib import closing
from dataclasses import dataclass
from functools import partial
from itertools import count, product
from random import Random

import pytest
from pydantic import BaseModel
from scenes import caller, local_only, refund_tool

from greenroom import Agent, Approve, AuditLog, Chain, Completed, Context, Reject, Retry, StepFailed, tool
from greenroom.testing import ScriptedModel, call
from support import until

pytestmark = local_only


@dataclass
class Invoice:
    number: str

    def pay(self, effects) -> str:
        return act(effects, self.number)


class Order(BaseModel):
    lines: set[str]


def act(effects, item) -> str:
    effects.add(item)
    return f"did {item}"


async def by_local_function(ctx, effects, item):
    async def work():
        return act(effects, item)

    return await ctx.step("pay", work)


async def by_agent(ctx, effects, item):
    model = ScriptedModel(lambda said: said[-1].tool_results[0].text if said[1:] else call("act", item=said[0].text))
    return await Agent("clerk", model, tools=[partial(act, effects)]).invoke(item)


async def by_file(ctx, effects, item):
    await ctx.files.edit("log", "end", f"{item} end")
    return f"did {item}"


WAYS = {
    "argument": lambda ctx, effects, item: ctx.step("pay", act, effects, item),
    "partial": lambda ctx, effects, item: ctx.step("pay", partial(act, effects, item=item)),
    "capture": lambda ctx, effects, item: ctx.step("pay", lambda: act(effects, item)),
    "default": lambda ctx, effects, item: ctx.step("pay", lambda own=item: act(effects, own)),
    "method": lambda ctx, effects, item: ctx.step("pay", Invoice(item).pay, effects),
    "model": lambda ctx, effects, item: ctx.step(
        "pay", lambda order: act(effects, min(order.lines)), Order(lines={item})
    ),
    "key": lambda ctx, effects, item: ctx.step("pay", lambda _: act(effects, item), Random().random(), key=item),
    "local function": by_local_function,
    "invoke": by_agent,
    "file": by_file,
}


def node(function, **options):
    return Chain(str).then(function, **options).compile()


async def see_through(runner, run, on_doubt=lambda doubt: Retry()):
    """Say yes to everything. Return the result, and the unknown outcomes that came up."""
    result, doubts = await run, []
    while result.status == "paused":
        asked = result.interrupts[0]
        doubts += [asked] if asked.kind == "unknown_outcome" else []
        answer = {"question": lambda _: "yes", "unknown_outcome": on_doubt}.get(asked.kind, lambda _: Approve())(asked)
        result = await runner.resume(result.run_id, {asked.id: answer})
        assert len(doubts) < 30
    return result, doubts


@pytest.mark.parametrize(("way", "seed"), list(product(WAYS, range(4))))
async def test_calls_in_any_order_each_happen_once_and_get_their_own_result(runner_for, effects, way, seed):
    random = Random(seed)
    items, parallel, asks_inside = [random.choice("ABCD") for _ in range(5)], seed % 2, seed > 1

    async def settle(_: str, ctx: Context) -> list:
        async def one(item):
            if asks_inside:
                await ctx.ask(item)
            return item, await WAYS[way](ctx, effects, item)

        order = random.sample(items, len(items))
        done = await asyncio.gather(*map(one, order)) if parallel else [await one(item) for item in order]
        await ctx.ask("Finish?")
        return sorted(done)

    async with runner_for(node(settle, idempotent=True)) as runner:
        result, doubts = await see_through(runner, runner.run("go", files={"log": "end"}))
        happened = (await runner.files(result.run_id))["log"].split()[:-1] if way == "file" else effects.all()
    assert result.output == [(item, f"did {item}") for item in sorted(items)]
    assert sorted(happened) == sorted(items)
    # Only a call that is new, and comes before a recorded one, can be in doubt.
    assert not doubts or (asks_inside and not parallel)


def stamping(effects, **options):
    clock = count()

    async def charge(_: str, ctx: Context) -> str:
        receipt = await ctx.step("charge", lambda card, at: act(effects, card), "visa", next(clock), **options)
        await ctx.ask("Go on?")
        return receipt

    return node(charge)


@pytest.mark.parametrize(("ruling", "charges"), [(Completed("did visa"), 1), (Retry(), 2)])
async def test_a_changed_argument_is_put_to_a_person_once(runner_for, effects, ruling, charges):
    async with runner_for(stamping(effects)) as runner:
        result, (doubt,) = await see_through(runner, runner.run("go"), lambda _: ruling)
    assert doubt.info["input"] == {"card": "visa", "at": 1} and "key=" in doubt.info["reason"]
    assert doubt.info["recorded"] == [{"name": "charge", "input": {"card": "visa", "at": 0}, "result": "did visa"}]
    assert (result.output, effects.count("visa")) == ("did visa", charges)


async def test_a_rejected_call_is_never_made(runner_for, effects):
    async with runner_for(stamping(effects, idempotent=True)) as runner:
        result, _ = await see_through(runner, runner.run("go"), lambda _: Reject("No."))
        assert (result.status, effects.count("visa")) == ("failed", 1)
        assert (await runner.resume(result.run_id)).status != "completed"
    assert effects.count("visa") == 1


async def test_a_result_given_for_one_item_never_reaches_the_next(runner_for, effects):
    async def settle(_: str, ctx: Context) -> dict:
        unpaid = [item for item in "ABC" if item not in effects.all()]
        receipts = {}
        for item in unpaid:
            if item == "B":
                await ctx.ask(item)
            receipts[item] = await ctx.step("pay", act, effects, item)
        return receipts

    def pay_b_by_hand(doubt):
        return Completed(act(effects, "B")) if doubt.info["input"] == {"item": "B"} else Retry()

    async with runner_for(node(settle)) as runner:
        result, _ = await see_through(runner, runner.run("go"), pay_b_by_hand)
    assert (result.output, effects.all()) == ({"C": "did C"}, ["A", "B", "C"])


async def test_what_was_there_before_the_run_is_no_input(runner_for):
    @dataclass
    class Bank:
        charges: list

        def charge(self) -> None:
            self.charges.append("card")

    held, bank = [], Bank([])

    async def book(_: str, ctx: Context) -> None:
        own = ctx.deps["bank"]
        await ctx.step("hold", lambda: held.append("room"))
        await ctx.step("charge", bank.charge)
        await ctx.step("again", lambda: own.charge())
        await ctx.ask("Go on?")

    async with runner_for(node(book), deps=lambda: {"bank": Bank([])}) as runner:
        result, doubts = await see_through(runner, runner.run("go"))
    assert (result.status, doubts, held, bank.charges) == ("completed", [], ["room"], ["card"])


async def test_keys_that_a_step_is_given_stay_out_of_the_store(runner_for, store, monkeypatch):
    monkeypatch.setenv("SHOP_SECRET", "hush-from-env")

    async def send(_: str, ctx: Context) -> None:
        headers, url = {"Authorization": "hush-by-name"}, "https://shop/?k=hush-from-env"
        await ctx.step("post", lambda *parts: None, headers, url, ctx.deps["word"], "plain words")

    async with runner_for(node(send), deps=lambda: {"word": "hush-from-deps"}) as runner:
        await runner.run("go")
    with closing(sqlite3.connect(store)) as database:
        stored = str(database.execute("SELECT record FROM journal").fetchall())
    assert "plain words" in stored and "hush" not in stored


def charging(effects, inner, place, safe):
    """A program in which a function charges a card and then calls `inner`."""

    async def order(text: str, ctx: Context) -> str:
        await (
            ctx.step("charge", effects.add, "charge") if safe == "step" else asyncio.to_thread(effects.add, "charge")
        )
        return await inner.invoke(text)

    async def around(text: str, ctx: Context) -> str:
        return await ctx.step("order", order, text, idempotent=safe == "idempotent")

    if place in ("node", "step"):
        return node(order, idempotent=safe == "idempotent") if place == "node" else node(around)
    middleware = [AuditLog(lambda entry: None)] if place == "hooked tool" else []
    return caller([tool(order, idempotent=safe == "idempotent")], call("order", text="go"), middleware=middleware)


@pytest.mark.parametrize("safe", [None, "idempotent", "step"])
@pytest.mark.parametrize("place", ["node", "step", "tool", "hooked tool"])
async def test_only_a_function_that_expects_it_restarts_unasked(runner_for, effects, place, safe):
    shipper = caller([refund_tool(effects)], call("refund", order="A"), name="shipper")

    def check_and_retry(doubt):
        assert effects.all() == ["charge"]
        assert "idempotent=True" in doubt.info["reason"] and "ctx.step" in doubt.info["reason"]
        return Retry()

    async with runner_for(charging(effects, shipper, place, safe)) as runner:
        result, doubts = await see_through(runner, runner.run("go"), check_and_retry)
    assert (result.output, len(doubts)) == ("refunded A", safe is None)
    assert effects.count("charge") == (1 if safe == "step" else 2)


@pytest.mark.parametrize("durable", [False, True])
async def test_a_function_whose_callee_failed_is_not_tried_again_unasked(runner_for, effects, durable):
    inner = node(lambda _: 1 / 0)

    async def order(text: str) -> str:
        effects.add("charge")
        return await inner.invoke(text)

    async with runner_for(graph := node(order, retries=2)) as runner:
        if durable:
            assert [each.kind for each in (await runner.run("go")).interrupts] == ["unknown_outcome"]
        else:
            with pytest.raises(StepFailed, match="ZeroDivisionError"):
                await graph.invoke("go")
    assert effects.all() == ["charge"]


@pytest.mark.parametrize("place", ["node", "step", "tool", "hooked tool"])
async def test_an_operators_pause_lets_such_a_function_finish(runner_for, effects, place):
    async def look() -> str:
        effects.add("looking")
        await effects.wait_for("paused")
        return "found"

    async with runner_for(charging(effects, caller([look], call("look"), name="writer"), place, None)) as runner:
        run = runner.run("go")
        await effects.wait_for("looking")
        pausing = asyncio.ensure_future(run.pause())
        row = await runner.store.find("default", run.id)
        await until(lambda: notes_of(runner, row))
        effects.add("paused")
        result, doubts = await see_through(runner, pausing)
    assert (result.output, doubts, effects.count("charge")) == ("found", [], 1)


async def notes_of(runner, row):
    return (await runner.store.inbox(row.key)).notes
