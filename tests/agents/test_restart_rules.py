"""Which record a restarted function's call gets, and which functions restart unasked."""

import asyncio
import sqlite3
from contextlib import closing
from dataclasses import dataclass, field
from functools import partial
from itertools import count, product
from random import Random

import pytest
from pydantic import BaseModel, HttpUrl
from scenes import caller, local_only, refund_tool

from greenroom import Agent, Approve, AuditLog, BaseAgent, Chain, Completed, Context, Reject, Retry, StepFailed, tool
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


class Ticket:
    def __init__(self, number):
        self.number, self._seen = number, Random().random()


class Page(BaseModel):
    url: HttpUrl


class Slotted:
    __slots__ = ("number",)

    def __init__(self, number):
        self.number = number


@dataclass(eq=False)
class Member:
    name: str
    team: list = field(default_factory=list, repr=False)


def in_a_team(name):
    team = [Member(name), *map(Member, "0123456789XY")]
    for each in team:
        each.team = list(team)
    return team[0]


INVOICES = {name: Invoice(name) for name in "ABCD"}
INVOICE_A, INVOICE_B, INVOICE_C, INVOICE_D = INVOICES.values()


def chain_of(effects, item):
    return Chain(str, str).then(lambda _: act(effects, item), name=f"do {item}").compile()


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
    "object": lambda ctx, effects, item: ctx.step("pay", lambda own: act(effects, own.number), Ticket(item)),
    "slots": lambda ctx, effects, item: ctx.step("pay", lambda own: act(effects, own.number), Slotted(item)),
    "url": lambda ctx, effects, item: ctx.step(
        "pay", lambda page: act(effects, page.url.path[1:]), Page(url=f"https://shop.test/{item}")
    ),
    "cycle": lambda ctx, effects, item: ctx.step("pay", lambda own: act(effects, own.name), in_a_team(item)),
    "method of a global": lambda ctx, effects, item: ctx.step("pay", INVOICES[item].pay, effects),
    "unnamed graph": lambda ctx, effects, item: chain_of(effects, item).invoke("go"),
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


@pytest.mark.parametrize(("ruling", "charges", "repeats"), [(Completed("did visa"), 1, [True]), (Retry(), 2, [])])
async def test_a_changed_argument_is_put_to_a_person(runner_for, effects, ruling, charges, repeats):
    async with runner_for(stamping(effects)) as runner:
        result, (doubt, *later) = await see_through(runner, runner.run("go"), lambda _: ruling)
    assert [each.info["again"] for each in later] == repeats
    assert doubt.info["input"] == {"card": "visa", "at": 1} and "key=" in doubt.info["reason"]
    assert doubt.info["recorded"] == [{"name": "charge", "input": {"card": "visa", "at": 0}, "result": "did visa"}]
    assert (result.output, effects.count("visa")) == ("did visa", charges)


async def test_a_rejected_call_is_never_made(runner_for, effects):
    async with runner_for(stamping(effects, idempotent=True)) as runner:
        result, _ = await see_through(runner, runner.run("go"), lambda _: Reject("No."))
        assert (result.status, effects.count("visa")) == ("failed", 1)
        assert (await runner.resume(result.run_id)).status != "completed"
    assert effects.count("visa") == 1


@pytest.mark.parametrize("seed", range(12))
async def test_a_ruling_never_repeats_or_drops_another_call(runner_for, seed):
    """The list is in another order at every entry, and each call has a new timestamp and the same result."""
    random, clock, sent, items = Random(seed), count(), [], ["A"]

    async def send_all(_: str, ctx: Context) -> None:
        for item in random.sample(items, len(items)):
            await ctx.step("send", lambda to, at: sent.append(to), item, next(clock))
        await ctx.ask("Done?")
        items.clear()

    async with runner_for(node(send_all)) as runner:
        paused = await runner.run("go")
        items.append("B")
        result = await runner.resume(paused.run_id, {paused.interrupts[0].id: "yes"})
        for _ in range(8):
            if result.status == "paused":
                (doubt,) = result.interrupts
                ruling = Completed(None) if doubt.info["input"]["to"] in sent else Retry()
                result = await runner.resume(result.run_id, {doubt.id: ruling})
    assert sent == ["A", "B"] or (sent == ["A"] and result.status == "paused")


@pytest.mark.parametrize("durable", [False, True])
@pytest.mark.parametrize("fallback", ["charge", "invoice"])
async def test_a_failure_that_the_function_got_past_is_not_tried_again_unasked(runner_for, effects, durable, fallback):
    tries, entries = count(), count()

    def charge() -> None:
        effects.add(1 // min(next(tries), 1))

    async def order(_: str, ctx: Context) -> str:
        try:
            await ctx.step("charge", charge)
        except StepFailed:
            await ctx.step(fallback, charge)
        return f"done {1 // next(entries)}"

    async with runner_for(graph := node(order, retries=1)) as runner:
        if durable:
            result, doubts = await see_through(runner, runner.run("go"), lambda _: Reject("It was replaced."))
            assert (result.output, len(doubts)) == ("done 1", 1)
        else:
            assert await graph.invoke("go") == "done 1"
    assert effects.all() == ["1"]


@pytest.mark.parametrize("durable", [False, True])
async def test_the_failure_that_ended_a_function_is_tried_again_with_what_it_had_recorded(runner_for, durable):
    tries, clock = count(), count()

    async def load(_: str, ctx: Context) -> list:
        rows = await ctx.step("load", lambda: [1, 2])
        rows.append(3)
        try:
            return [*rows, await ctx.step("fetch", lambda at: 4 // next(tries), next(clock))]
        finally:
            await ctx.step("tidy", lambda: None)

    async with runner_for(graph := node(load, retries=1)) as runner:
        assert ((await runner.run("go")).output if durable else await graph.invoke("go")) == [1, 2, 3, 4]


async def test_a_loop_that_skips_ahead_gets_each_rounds_own_answer_and_event(runner_for):
    async def rounds(_: str, ctx: Context) -> None:
        for number in range(ctx.saved(int) or 0, 3):
            ctx.emit([number, await ctx.ask("Next?", state=number)])

    async with runner_for(node(rounds)) as runner:
        result = await runner.run("go")
        for answer in "abc":
            result = await runner.resume(result.run_id, {result.interrupts[0].id: answer})
        events = [each.data async for each in runner.attach(result.run_id) if each.type == "custom"]
    assert (result.status, events) == ("completed", [[0, "a"], [1, "b"], [2, "c"]])


@pytest.mark.parametrize("keyed", [False, True])
async def test_a_loop_that_skips_its_question_never_drops_a_step(runner_for, effects, keyed):
    async def remind(_: str, ctx: Context) -> None:
        for number in range(ctx.saved(int) or 0, 3):
            await ctx.step("remind", effects.add, "mail", key=number if keyed else None)
            await ctx.ask(f"Paid after {number}?", state=number + 1)

    async with runner_for(node(remind)) as runner:
        result, _ = await see_through(runner, runner.run("go"))
    assert effects.count("mail") == 3 if keyed else "key=" in str(result.error)


@pytest.mark.parametrize("by_hand", ["did B", "did A"])
async def test_a_result_given_for_one_item_never_reaches_the_next(runner_for, effects, by_hand):
    async def settle(_: str, ctx: Context) -> dict:
        unpaid = [item for item in "ABC" if item not in effects.all()]
        receipts = {}
        for item in unpaid:
            if item == "B":
                await ctx.ask(item)
            receipts[item] = await ctx.step("pay", act, effects, item)
        return receipts

    def pay_b_by_hand(doubt):
        return Completed(act(effects, "B") and by_hand) if doubt.info["input"] == {"item": "B"} else Retry()

    async with runner_for(node(settle)) as runner:
        result, _ = await see_through(runner, runner.run("go"), pay_b_by_hand)
    assert (result.output, effects.all()) == ({"C": "did C"}, ["A", "B", "C"])


async def test_what_was_there_before_the_run_is_no_input(runner_for):
    @dataclass
    class Bank:
        charges: list

        def charge(self) -> None:
            self.charges.append("card")

    def counting(calls):
        return lambda: calls.append("call")

    held, bank, counted = [], Bank([]), counting([])

    async def book(_: str, ctx: Context) -> None:
        own = ctx.deps["bank"]
        await ctx.step("hold", lambda: held.append("room"))
        await ctx.step("charge", bank.charge)
        await ctx.step("again", lambda: own.charge())
        await ctx.step("deeper", ctx.deps["clients"]["bank"].charge)
        await ctx.step("decorated", counted)
        await ctx.ask("Go on?")

    async with runner_for(node(book), deps=lambda: {"bank": Bank([]), "clients": {"bank": Bank([])}}) as runner:
        result, doubts = await see_through(runner, runner.run("go"))
    assert (result.status, doubts, held, bank.charges) == ("completed", [], ["room"], ["card"])


async def test_a_client_that_an_agent_holds_is_no_input(runner_for):
    class Mailer:
        def __init__(self):
            self.sent = 0

    def send(mailer) -> None:
        mailer.sent += 1

    class Clerk(BaseAgent):
        def __init__(self):
            super().__init__("clerk")
            self.clients = {"mail": Mailer()}

        async def run(self, messages, ctx):
            await ctx.step("send", send, self.clients["mail"])
            return await ctx.ask("Go on?")

    async with runner_for(clerk := Clerk()) as runner:
        result, doubts = await see_through(runner, runner.run("go"))
    assert (result.output, doubts, clerk.clients["mail"].sent) == ("yes", [], 1)


SECRET = "hush-hush-0123456789"
HOLDERS = [
    lambda held: held,
    lambda held: [held],
    lambda held: {"plain": held},
    lambda held: {held: 1} if isinstance(held, str) else (1, held),
    Invoice,
    Ticket,
    lambda held: partial(print, held),
    lambda held: lambda: held,
]


@pytest.mark.parametrize("secret", [SECRET, f"postgresql://app:{SECRET}@db/x", SECRET.encode(), {"password": "hush"}])
async def test_keys_that_a_step_is_given_stay_out_of_the_store(runner_for, store, secret):
    async def send(_: str, ctx: Context) -> None:
        for outer, inner in product(HOLDERS, repeat=2):
            await ctx.step("post", lambda *parts: None, outer(inner(secret)), "visible")

    async with runner_for(node(send)) as runner:
        assert (await runner.run("go")).status == "completed"
    with closing(sqlite3.connect(store)) as database:
        stored = str(database.execute("SELECT record FROM journal").fetchall())
    assert "visible" in stored and "hush" not in stored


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
