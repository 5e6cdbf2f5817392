"""Agents and readers that these tests share. As a program, it approves one interrupt from a process of its own."""

import asyncio
import os
import sys
from collections import defaultdict
from decimal import Decimal

import pytest

from greenroom import Agent, Approve, Runner, tool
from greenroom.testing import ScriptedModel, call
from support import Effects, call_then_report, last_results

local_only = pytest.mark.parametrize("host", ["local"], indirect=True)


def caller(tools, *calls, name="clerk", **options):
    """An agent that makes these calls and answers with their results."""
    return Agent(name, ScriptedModel(call_then_report(*calls)), tools=tools, **options)


def refund_tool(effects, approval=True, **options):
    @tool(approval=approval, **options)
    def refund(order: str, amount: Decimal = Decimal(5)) -> str:
        effects.add(f"refund {order} {amount!r}")
        return f"refunded {order}"

    return refund


def namesakes(effects):
    """Three levels of agents called "desk". The top one hands out orders A and B side by side."""

    def model(level, calls_for):
        def reply(messages):
            request, reporting = messages[0].text, messages[-1].role == "tool"
            effects.add(f"model {level} {request} {'reports' if reporting else 'calls'}")
            return last_results(messages) if reporting else calls_for(request)

        return ScriptedModel(reply)

    def lookup(order: str) -> str:
        effects.add(f"lookup {order}")
        return f"found {order}"

    bottom = Agent(
        "desk",
        model("bottom", lambda order: [call("lookup", order=order), call("refund", order=order)]),
        tools=[lookup, refund_tool(effects)],
    )
    middle = Agent("desk", model("middle", lambda order: call("desk", request=order)), tools=[bottom.as_tool()])
    return Agent("desk", model("top", lambda _: [call("desk", request=o) for o in "AB"]), tools=[middle.as_tool()])


async def events_of(run):
    return [event async for event in run]


async def first(run, type):
    return await anext(event async for event in run if event.type == type)


def shown(events):
    """The text that a reader is left with at each address."""
    texts = defaultdict(str)
    for event in events:
        if event.type == "retracted":
            texts.pop(event.address, None)
        elif event.type == "text":
            texts[event.address] += event.text
    return dict(texts)


def approve_all(result):
    return {each.id: Approve() for each in result.interrupts}


async def answer_each(runner, run, *answers):
    """Answer one interrupt at each pause, and return what was asked with the last result."""
    result, asked = await run, []
    for answer in answers:
        (interrupt,) = result.interrupts
        asked.append(interrupt.info)
        result = await runner.resume(result.run_id, {interrupt.id: answer})
    return asked, result


async def approve_elsewhere(store, effects, run_id, interrupt_id):
    process = await asyncio.create_subprocess_exec(
        *(sys.executable, __file__, store, effects.path, run_id, interrupt_id),
        env=os.environ | {"PYTHONPATH": os.pathsep.join(sys.path)},
        stdout=asyncio.subprocess.PIPE,
    )
    return (await process.communicate())[0].decode().strip()


async def main(store, effects_path, run_id, interrupt_id):
    async with Runner(namesakes(Effects(effects_path)), store=store, host="local") as runner:
        print((await runner.resume(run_id, {interrupt_id: Approve()})).status)


if __name__ == "__main__":
    asyncio.run(main(*sys.argv[1:]))
