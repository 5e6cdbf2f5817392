"""The work under test: a lead calls two clerks and two tools at once, and each clerk's payment needs approval."""

import asyncio
import os
import time
import zlib
from typing import Any

from benchmarks.chaos.ledger import Ledger
from greenroom import Agent, Context, Message, tool
from greenroom.testing import ScriptedModel, call
from greenroom.testing.replies import Reply

IDEMPOTENT = ("reserve", "weigh")
GATED = "pay"
MODEL = "model"
# Long enough for a fault to land inside a step: before its effect, or between the effect and its record.
STEP_SECONDS = 0.2


def items(run: str) -> list[str]:
    return [f"{run}/a", f"{run}/b"]


def is_approved(item: str) -> bool:
    return zlib.crc32(item.encode()) % 5 > 0


def receipt(step: str, subject: str) -> str:
    return f"{step}({subject})"


def expected_effects(run: str) -> list[tuple[str, str]]:
    effects = [("notify", run), ("weigh", run)]
    for item in items(run):
        effects += [("reserve", item), (GATED, item)] if is_approved(item) else [("reserve", item)]
    return effects


def expected_output(run: str) -> str:
    clerks = [
        f"{receipt('reserve', item)} {receipt(GATED, item) if is_approved(item) else 'refused'}" for item in items(run)
    ]
    return " ".join([*clerks, receipt("notify", run), receipt("weigh", run)])


def lead(ledger: Ledger) -> Agent[Any]:
    driver = str(os.getpid())

    def act(step: str, subject: str, ctx: Context) -> str:
        ledger.write("began", subject, step, driver)
        time.sleep(STEP_SECONDS / 2)
        ledger.write("effect", subject, step, ctx.idempotency_key)
        time.sleep(STEP_SECONDS / 2)
        return receipt(step, subject)

    @tool(idempotent=True)
    def reserve(subject: str, ctx: Context) -> str:
        """Hold an item."""
        return act("reserve", subject, ctx)

    @tool(idempotent=True, isolated=True)
    def weigh(subject: str, ctx: Context) -> str:
        """Weigh an order."""
        return act("weigh", subject, ctx)

    @tool
    def notify(subject: str, ctx: Context) -> str:
        """Write to the customer."""
        return act("notify", subject, ctx)

    @tool(approval=True)
    def pay(subject: str, ctx: Context) -> str:
        """Pay for an item."""
        return act(GATED, subject, ctx)

    def model(*turns: Any) -> ScriptedModel:
        """Plays `turns`, which are functions of the request, and then reports what its tools returned."""

        async def reply(messages: list[Message]) -> Reply:
            subject = next(each.text for each in messages if each.role == "user")
            turn = sum(each.role == "assistant" for each in messages)
            ledger.write("began", subject, f"{MODEL} {turn}", driver)
            await asyncio.sleep(STEP_SECONDS)
            if turn < len(turns):
                calls: Reply = turns[turn](subject)
                return calls
            results = [result for each in messages for result in each.tool_results]
            return " ".join("refused" if "over budget" in each.text else each.text for each in results)

        return ScriptedModel(reply)

    clerk = Agent(
        "clerk",
        model(lambda item: call("reserve", subject=item), lambda item: call(GATED, subject=item)),
        description="Handles one item.",
        tools=[reserve, pay],
        replicas=2,
    )
    fan_out = model(
        lambda run: [
            *(call("clerk", request=item) for item in items(run)),
            *(call(name, subject=run) for name in ("notify", "weigh")),
        ]
    )
    return Agent("lead", fan_out, tools=[clerk.as_tool(), notify, weigh], replicas=2)
