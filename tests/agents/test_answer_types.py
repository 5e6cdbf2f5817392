"""An answer that fits its schema, but not its real type, uses nothing up."""

from dataclasses import dataclass
from datetime import datetime
from decimal import Decimal

import pytest
from scenes import caller, local_only, refund_tool

from greenroom import Approve, Chain, Completed, Context, InvalidAnswer, Operations, OutcomeLost
from greenroom.testing import call

pytestmark = local_only
WHEN = datetime(2027, 1, 5, 9)


@dataclass
class Plan:
    at: datetime | None = None


def edited_call(effects):
    agent = caller([refund_tool(effects)], call("refund", order="A"))
    return agent, Approve({"order": "A", "amount": "20,00"}), Approve({"order": "A", "amount": "20.00"}), "refunded A"


def edited_state(effects):
    async def read(_: str, ctx: Context) -> str:
        return f"{ctx.state.at:%H:%M}"

    graph = Chain(str, str, state=Plan).then(read).compile(interrupt_before=["read"])
    return graph, Approve({"at": "2027-01-05 9am"}), Approve({"at": WHEN}), "09:00"


async def lose(_: str) -> datetime:
    raise OutcomeLost("No reply.")


def node_result(effects):
    return Chain(str).then(lose).then(lambda at: f"{at:%H:%M}").compile(), Completed("9am"), Completed(WHEN), "09:00"


def step_result(effects):
    async def pay() -> Decimal:
        raise OutcomeLost("No reply.")

    async def settle(_: str, ctx: Context) -> str:
        return str(await ctx.step("pay", pay) * 2)

    return Chain(str).then(settle).compile(), Completed("1,50"), Completed("1.50"), "3.00"


@pytest.mark.parametrize("scene", [edited_call, edited_state, node_result])
async def test_a_runner_refuses_it_at_once(runner_for, effects, scene):
    root, bad, good, output = scene(effects)
    async with runner_for(root) as runner:
        paused = await runner.run("go")
        (asked,) = paused.interrupts
        with pytest.raises(InvalidAnswer, match="does not fit"):
            await runner.resume(paused.run_id, {asked.id: bad})
        assert (await runner.resume(paused.run_id, {asked.id: good})).output.startswith(output)


@pytest.mark.parametrize("scene", [edited_call, edited_state, node_result, step_result])
async def test_without_the_code_it_is_asked_again_with_the_reason(runner_for, store, effects, scene):
    root, bad, good, output = scene(effects)
    async with runner_for(root) as runner, Operations(store) as operations:
        paused = await runner.run("go")
        for _ in range(2):
            (asked,) = paused.interrupts
            await operations.answer(paused.run_id, {asked.id: bad})
            paused = await runner.resume(paused.run_id)
            (again,) = paused.interrupts
            assert (again.kind, "valid" in again.info["refused"], effects.all()) == (asked.kind, True, [])
        assert (await runner.resume(paused.run_id, {again.id: good})).output.startswith(output)
