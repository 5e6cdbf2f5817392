"""A crash just before and just after each write to the store changes no result and repeats no effect."""

import pytest

from greenroom import Agent, Approve, Completed, Context, Retry, tool
from greenroom.testing import ScriptedModel, call, check_crashes
from support import call_then_report, last_results

ONCE = ["refund A", "refund B", "notify", "reserve", "book 2"]
OUTPUT = "found A | refund A | found B | refund B | notify | reserve, book 2"


def office(note):
    """Each effect is noted with its idempotency key, as an outside service would."""

    def act(what, ctx):
        note(what, ctx.idempotency_key, ctx.address)
        return what

    @tool(idempotent=True)
    async def lookup(order: str, ctx: Context) -> str:
        return act(f"found {order}", ctx)

    @tool(approval=True)
    async def refund(order: str, ctx: Context) -> str:
        return act(f"refund {order}", ctx)

    async def notify(ctx: Context) -> str:
        return act("notify", ctx)

    async def courier(ctx: Context) -> str:
        async def reserve(step: Context) -> str:
            return act("reserve", step)

        async def book(step: Context) -> str:
            return act(f"book {boxes}", step)

        reserved = await ctx.step("reserve", reserve)
        boxes = await ctx.ask("How many boxes?", int)
        return f"{reserved}, {await ctx.step('book', book)}"

    def handle(messages):
        if messages[-1].role == "tool":
            return last_results(messages)
        return [call(name, order=messages[0].text) for name in ("lookup", "refund")]

    clerk = Agent("clerk", ScriptedModel(handle), tools=[lookup, refund])
    calls = call("clerk", request="A"), call("clerk", request="B"), call("notify"), call("courier")
    return Agent("lead", ScriptedModel(call_then_report(*calls)), tools=[clerk.as_tool(), notify, courier])


@pytest.mark.slow
async def test_a_crash_at_any_write_changes_nothing():
    by_key, by_runner = {}, []

    def build():
        by_runner.append(entries := [])

        def note(what, key, address):
            by_key[key] = what
            entries.append((what, key, address))

        return office(note)

    def answer(interrupt):
        if interrupt.kind != "unknown_outcome":
            return Approve() if interrupt.kind == "approval" else 2
        key = interrupt.info["idempotency_key"]
        return Completed(by_key[key]) if key in by_key else Retry()

    report = await check_crashes(build, "go", answer=answer, effects=by_key)

    assert report.ok, report
    assert report.undisturbed.output == OUTPUT
    assert {"create", "claim", "answer_tree"} < {point.action for point in report.points}
    assert len(report.crashes) == 2 * len(report.points), "a write was never reached"
    for crash, before, after in zip(report.crashes, by_runner[1::2], by_runner[2::2], strict=True):
        assert crash.outcome == report.undisturbed, crash
        assert sorted(what for what, _, _ in before + after if what in ONCE) == sorted(ONCE), crash
        assert len({(what, key) for what, key, _ in before + after}) == len(ONCE) + 2, f"a key changed {crash}"
        assert not [address for _, _, address in after if ("done", address, 1) in crash.stored], crash
