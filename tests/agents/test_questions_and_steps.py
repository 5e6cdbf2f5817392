"""ctx.ask, ctx.step and ctx.emit in a function that restarts."""

import asyncio
from contextlib import suppress
from datetime import date
from functools import partial
from uuid import uuid4

import pytest
from pydantic import BaseModel, field_validator
from scenes import answer_each, caller, events_of, local_only, refund_tool

from greenroom import Agent, Approve, Completed, Context, InvalidAnswer, Retry
from greenroom.testing import ScriptedModel, call


class Slot(BaseModel):
    day: date

    @field_validator("day")
    @classmethod
    def on_a_weekday(cls, day):
        assert day.weekday() < 5, "we are closed"
        return day


def using(function):
    return caller([function], call(function.__name__))


async def test_three_questions_are_answered_in_any_order(runner_for, effects):
    async def pick(number: int, ctx: Context) -> str:
        effects.add(f"entered {number}")
        # They pause in the reverse of the order in which they were called.
        if number < 3:
            await effects.wait_for(f"entered {number + 1}")
        return f"{number}={await ctx.ask(number, int)}"

    async with runner_for(caller([pick], *(call("pick", number=n) for n in (1, 2, 3)))) as runner:
        paused = await runner.run("go")
        ids = {each.info: each.id for each in paused.interrupts}
        assert len(set(ids.values())) == 3
        still = await runner.resume(paused.run_id, {ids[3]: 30})
        assert {each.info: each.id for each in still.interrupts} == {1: ids[1], 2: ids[2]}
        assert (await runner.resume(paused.run_id, {ids[2]: 20, ids[1]: 10})).output == "1=10 | 2=20 | 3=30"
    assert [effects.count(f"entered {n}") for n in (1, 2, 3)] == [2, 2, 2]


@local_only
async def test_an_answer_is_checked_and_rebuilt_by_its_type(runner_for):
    async def book(ctx: Context) -> str:
        return f"{(await ctx.ask('When?', Slot)).day:%A}"

    async with runner_for(using(book)) as runner:
        run = runner.run("go")
        (question,) = (await run).interrupts
        assert (question.kind, question.schema["required"]) == ("question", ["day"])
        for bad in "Monday", {"day": "soon"}, Approve(), object():
            with pytest.raises(InvalidAnswer):
                await runner.resume(run.id, {question.id: bad})
        asked, result = await answer_each(runner, run, {"day": "2030-01-05"}, Slot(day=date(2030, 1, 7)))
    assert "we are closed" in asked[1]["refused"]
    assert result.output == "Monday"


@local_only
async def test_a_key_holds_a_changing_question_and_its_state_comes_back(runner_for):
    async def quote(ctx: Context) -> str:
        offer = ctx.saved(str) or uuid4().hex
        accepted = await ctx.ask({"offer": offer, "nonce": uuid4().hex}, bool, key="offer", state=offer)
        return f"{offer} {accepted}"

    async with runner_for(using(quote)) as runner:
        (info,), result = await answer_each(runner, runner.run("go"), False)
    assert result.output == f"{info['offer']} False"


@local_only
async def test_a_loop_gets_an_answer_and_a_step_for_each_round(runner_for, effects):
    async def rounds(ctx: Context) -> None:
        for number in range(3):
            answer = await ctx.ask("Next?")
            await ctx.step("note", partial(effects.add, f"{number}{answer}"))

    async with runner_for(using(rounds)) as runner:
        await answer_each(runner, runner.run("go"), "a", "b", "c")
    assert effects.all() == ["0a", "1b", "2c"]


async def test_a_blocking_tool_asks_steps_and_emits(runner_for, effects):
    def book(ctx: Context) -> str:
        def hold(ctx: Context) -> Slot:
            effects.add(ctx.idempotency_key)
            return Slot(day=date(2030, 1, 7))

        ctx.emit("holding")
        slots = [ctx.step_sync("hold", hold) for _ in range(2)]
        seats = ctx.ask_sync("Seats?", int)
        ctx.emit("held")
        return f"{seats + 1} on {slots[1].day:%A}"

    async with runner_for(using(book)) as runner:
        _, result = await answer_each(runner, runner.run("go"), 2)
        events = await events_of(runner.attach(result.run_id))
    assert result.output == "3 on Monday"
    assert len(effects.all()) == len(set(effects.all())) == 2
    assert [event.data for event in events if event.type == "custom"] == ["holding", "held"]


@local_only
async def test_a_step_gives_the_same_value_or_error_first_and_on_replay(runner_for, effects):
    async def probe(ctx: Context) -> None:
        value = await ctx.step("pair", lambda: (1, {"__class__": "os.system"}))
        try:
            await ctx.step("divide", lambda: effects.add("divided") or 1 / 0)
        except Exception as error:
            effects.add(f"{value!r} {error!r} {ctx.idempotency_key}")
        await ctx.ask("Go on?")

    async with runner_for(using(probe)) as runner:
        await answer_each(runner, runner.run("go"), "yes")
    _, before, after = effects.all()
    assert before == after
    assert before.startswith("(1, {'__class__': 'os.system'}) StepFailed('ZeroDivisionError")


async def in_gather(*works):
    return await asyncio.gather(*works)


async def in_task_group(*works):
    async with asyncio.TaskGroup() as group:
        tasks = [group.create_task(work) for work in works]
    return [task.result() for task in tasks]


@local_only
@pytest.mark.parametrize("together", [in_gather, in_task_group])
async def test_parallel_questions_show_at_once_and_let_a_step_finish(runner_for, effects, together):
    async def survey(ctx: Context) -> list:
        return await together(ctx.ask("a"), ctx.ask("b"), ctx.step("note", lambda: effects.add("noted")))

    async with runner_for(using(survey)) as runner:
        paused = await runner.run("go")
        assert effects.all() == ["noted"]
        a, b = paused.interrupts
        assert (await runner.resume(paused.run_id, {b.id: "B"})).interrupts == (a,)
        assert (await runner.resume(paused.run_id, {a.id: "A"})).output == '["A","B",null]'
    assert effects.all() == ["noted"]


@local_only
@pytest.mark.parametrize("caught", [Exception, BaseException])
@pytest.mark.parametrize("blocking", [False, True])
async def test_a_pause_spends_no_retry_and_starts_no_fallback(runner_for, effects, caught, blocking):
    async def stubborn(ctx: Context) -> str:
        for _ in range(3):
            with suppress(caught):
                return await ctx.ask("Code?")
        with suppress(caught):
            await ctx.step("fallback", lambda: effects.add("fell back"))
        return "gave up"

    def stubborn_sync(ctx: Context) -> str:
        for _ in range(3):
            with suppress(caught):
                return ctx.ask_sync("Code?")
        with suppress(caught):
            ctx.step_sync("fallback", lambda: effects.add("fell back"))
        return "gave up"

    async with runner_for(using(stubborn_sync if blocking else stubborn)) as runner:
        _, result = await answer_each(runner, runner.run("go", session="s"), "1234")
        assert not any(each.is_error for message in await runner.history("s") for each in message.tool_results)
    assert (result.output, effects.all()) == ("1234", [])


@local_only
async def test_a_step_may_use_the_context_around_it(runner_for):
    async def nest(ctx: Context) -> list:
        async def inner() -> str:
            ctx.emit("inside")
            return await ctx.step("read", lambda: "inner") + await ctx.ask("Inside?")

        before = await ctx.step("group", inner)
        await ctx.ask("Outside?")
        ctx.emit("outside")
        return [before, await ctx.step("read", lambda: "outer")]

    async with runner_for(using(nest)) as runner:
        _, result = await answer_each(runner, runner.run("go"), "!", "yes")
        events = await events_of(runner.attach(result.run_id))
    assert result.output == '["inner!","outer"]'
    assert [event.data for event in events if event.type == "custom"] == ["inside", "outside"]


@local_only
@pytest.mark.parametrize("name", ["pay {}", "pay"])
async def test_racing_branches_never_swap_results(runner_for, name):
    async def pay_both(ctx: Context) -> list:
        b_has_paid = asyncio.Event()
        if ctx.saved(bool):
            b_has_paid.set()

        async def branch(order):
            if order == "A":
                await b_has_paid.wait()
            paid = await ctx.step(name.format(order), lambda: order)
            b_has_paid.set()
            return paid

        paid = await asyncio.gather(branch("A"), branch("B"))
        await ctx.ask("Go on?", state=True)
        return paid

    async with runner_for(using(pay_both)) as runner:
        paused = await runner.run("go")
        assert (await runner.resume(paused.run_id, {i.id: "yes" for i in paused.interrupts})).output == '["A","B"]'


@local_only
async def test_steps_that_one_function_gathers_may_share_a_name(runner_for):
    async def pay_both(ctx: Context) -> list:
        paid = await asyncio.gather(*(ctx.step("pay", partial(str.lower, order)) for order in "AB"))
        await ctx.ask("Go on?")
        return paid

    async with runner_for(using(pay_both)) as runner:
        assert (await answer_each(runner, runner.run("go"), "yes"))[1].output == '["a","b"]'


@local_only
@pytest.mark.parametrize(("known_by", "doubts"), [("name", 0), ("key", 0), ("input", 0), ("nothing", 2)])
async def test_a_loop_that_skips_ahead_never_mistakes_one_step_for_another(runner_for, effects, known_by, doubts):
    async def pay_all(ctx: Context) -> str:
        for item in range(ctx.saved(int) or 0, 3):
            await ctx.ask(f"Pay {item}?", state=item)
            name, key = f"pay {item}" if known_by == "name" else "pay", item if known_by == "key" else None
            await ctx.step(name, effects.add, "paid" if known_by == "nothing" else item, key=key)
        return "All paid."

    kinds = []
    async with runner_for(using(pay_all)) as runner:
        result = await runner.run("Go")
        while result.interrupts:
            (asked,) = result.interrupts
            kinds.append(asked.kind)
            result = await runner.resume(result.run_id, {asked.id: "yes" if asked.kind == "question" else Retry()})

    assert effects.all() == (["paid"] * 3 if known_by == "nothing" else ["0", "1", "2"])
    assert (result.output, kinds.count("unknown_outcome")) == ("All paid.", doubts)


@local_only
async def test_each_step_has_its_own_key_even_through_the_context_around_it(runner_for):
    async def book(ctx: Context) -> int:
        keys = [await ctx.step(name, lambda: ctx.idempotency_key) for name in ("hold", "confirm")]
        return len({*keys, ctx.idempotency_key})

    async with runner_for(caller([book], call("book"))) as runner:
        assert (await runner.run("go")).output == "3"


@local_only
async def test_a_forgotten_await_is_an_error_and_never_a_yes(runner_for, effects):
    def delete(ctx: Context) -> None:
        if ctx.ask("Sure?", answer=bool):
            effects.add("deleted")

    async def pay(ctx: Context) -> str:
        ctx.step("pay", lambda: effects.add("paid"))
        return "Paid."

    async with runner_for(caller([delete, pay], call("delete"), call("pay"))) as runner:
        asked, stepped = (await runner.run("go")).output.split(" | ")
    assert "ctx.ask(...) was not awaited" in asked and "ctx.step(...) was not awaited" in stepped
    assert effects.all() == []


@local_only
@pytest.mark.parametrize("idempotent", [False, True])
@pytest.mark.parametrize(("ruling", "holds"), [(Completed("kept"), 1), (Retry(), 2)])
async def test_a_step_that_is_renamed_during_a_pause_is_not_silently_repeated(
    runner_for, effects, idempotent, ruling, holds
):
    def booking(name):
        async def book(ctx: Context) -> str:
            await ctx.step(name, lambda: effects.add("held"), idempotent=idempotent)
            nights = await ctx.ask("Nights?")
            return await ctx.step("confirm", lambda: nights)

        return caller([book], call("book"))

    async with runner_for(booking("hold")) as runner:
        paused = await runner.run("go")
    async with runner_for(booking("reserve")) as runner:
        (doubt,) = (await runner.resume(paused.run_id, {paused.interrupts[0].id: "2"})).interrupts
        assert (doubt.kind, doubt.info["may_be_renamed"], effects.all()) == ("unknown_outcome", ["hold"], ["held"])
        assert (await runner.resume(paused.run_id, {doubt.id: ruling})).output == "2"
    assert effects.count("held") == holds


@local_only
async def test_a_step_that_is_renamed_while_a_called_agent_waits_is_not_silently_repeated(runner_for, effects):
    def booking(name):
        clerk = Agent("clerk", ScriptedModel(call("refund", order="A"), "Refunded."), tools=[refund_tool(effects)])

        async def book(ctx: Context) -> str:
            await ctx.step(name, lambda: effects.add("held"))
            said = await clerk.invoke("go")
            return await ctx.step("confirm", lambda: said)

        return caller([book], call("book"))

    async with runner_for(booking("hold")) as runner:
        paused = await runner.run("go")
    async with runner_for(booking("reserve")) as runner:
        (doubt,) = (await runner.resume(paused.run_id, {paused.interrupts[0].id: Approve()})).interrupts
        assert doubt.info["may_be_renamed"] == ["hold"]
        assert (await runner.resume(paused.run_id, {doubt.id: Completed(None)})).output == "Refunded."
    assert effects.count("held") == 1


@pytest.mark.parametrize("named", [False, True])
async def test_a_loop_whose_items_change_never_takes_one_items_step_for_anothers(runner_for, effects, named):
    async def settle(ctx: Context) -> str:
        for order in [each for each in "AB" if each not in effects.all()]:
            if await ctx.ask(f"Refund {order}?", answer=bool):
                await ctx.step(f"refund {order}" if named else "refund", partial(effects.add, order))
        return "All refunded."

    async with runner_for(caller([settle], call("settle"))) as runner:
        result = await runner.run("go")
        for _ in "AB":
            result = await runner.resume(result.run_id, {result.interrupts[0].id: True})
        if not named:
            (doubt,) = result.interrupts
            assert [each["input"]["entry"] for each in (doubt.info, *doubt.info["recorded"])] == ["B", "A"]
            result = await runner.resume(result.run_id, {doubt.id: Retry()})
    assert (result.output, effects.all()) == ("All refunded.", ["A", "B"])


async def test_a_restart_may_skip_a_question_that_its_own_step_has_settled(runner_for, effects):
    async def book(ctx: Context) -> str:
        if (name := await ctx.ask("Name?")) not in effects.all():
            await ctx.ask("Email?")
            await ctx.step("register", partial(effects.add, name))
        await ctx.step("book", partial(effects.add, "booked"))
        return await ctx.ask("Anything else?")

    async with runner_for(caller([book], call("book"))) as runner:
        result = await runner.run("go")
        for answer in "Ana", "ana@example.com", "No.":
            result = await runner.resume(result.run_id, {result.interrupts[0].id: answer})
    assert (result.output, effects.all()) == ("No.", ["Ana", "booked"])


@local_only
async def test_a_step_that_a_restart_skips_raises_no_doubt(runner_for, effects):
    async def book(ctx: Context) -> str:
        if not effects.all():
            await ctx.step("hold", lambda: effects.add("held"))
        nights = await ctx.ask("Nights?")
        return await ctx.step("confirm", lambda: nights)

    async with runner_for(caller([book], call("book"))) as runner:
        paused = await runner.run("go")
        assert (await runner.resume(paused.run_id, {paused.interrupts[0].id: "2"})).output == "2"


@local_only
async def test_a_step_that_was_given_to_a_task_is_not_called_forgotten(runner_for, effects):
    async def pay(ctx: Context) -> str:
        tasks = [asyncio.create_task(ctx.step(name, lambda name=name: effects.add(name))) for name in ("a", "b")]
        tasks[0].cancel()
        return "Paid."

    async with runner_for(caller([pay], call("pay"))) as runner:
        assert ((await runner.run("go")).output, effects.all()) == ("Paid.", ["b"])
