"""The targets that the command line is pointed at. Each test has its own current directory."""

import os
from dataclasses import dataclass
from datetime import datetime

from greenroom import Agent, Chain, Context, OpenAIChat, Price, Runnable, Runner, tool
from greenroom.core.codec import Codec
from greenroom.testing import ScriptedModel, call
from support import Effects, call_then_report

HOSTILE = "[red]x[/nope] :smile: \x1b]0;title\x07 \x1b[2J \x9b31m \u202e\r"
effects = Effects("effects.txt")


@tool(approval=True)
def refund(order: str, amount: int = 5) -> str:
    """Pay money back."""
    effects.add(f"{order}:{amount}")
    print("a tool's own chatter")
    return f"refunded {order}"


async def survey(ctx: Context) -> str:
    """Ask twice."""
    code = await ctx.ask("Which code?", answer=str, key="code")
    return repr((code, await ctx.ask("How many?", answer=int, key="count")))


async def ship() -> str:
    """Hang the first time."""
    effects.add("ship")
    if effects.count("ship") == 1:
        await effects.wait_for("release")
    return "shipped"


@tool(timeout=0.5)
async def deliver(parcel: str) -> str:
    """Hang the first time for each parcel."""
    effects.add(parcel)
    await effects.wait_for(parcel, times=2)
    return f"delivered {parcel}"


def whoami(ctx: Context) -> str:
    """Report the context."""
    return f"{ctx.deps} {ctx.tenant} {ctx.values['plan']}"


def calling(*calls, tools):
    return Agent("clerk", ScriptedModel(call_then_report(*calls)), tools=tools)


@dataclass
class Box:
    width: int
    height: int


class Turn(Runnable):
    kind, request_codec, reply_codec = "graph", Codec(Box), Codec(Box)

    async def serve(self, request, frame):
        return Box(request.height, request.width)

    def as_tool(self):
        raise NotImplementedError


@dataclass
class Reading:
    at: datetime
    level: float = 0


def same(reading: Reading) -> Reading:
    return reading


echo = Agent("echo", ScriptedModel(lambda messages: "+".join(each.text for each in messages if each.role == "user")))
refunds = calling(*(call("refund", order=order) for order in "ABC"), tools=[refund])
repeater = Agent("clerk", ScriptedModel(*(call("refund", order=order) for order in "AAB"), "Done"), tools=[refund])
surveyor = calling(call("survey"), tools=[survey])
shipper = calling(call("ship"), tools=[ship])
impatient = calling(call("ship"), tools=[tool(ship, timeout=0.2)])
courier = calling(*(call("deliver", parcel=parcel) for parcel in "ABC"), tools=[deliver])
hostile = Agent(HOSTILE, ScriptedModel([HOSTILE, call("refund", order=HOSTILE)], HOSTILE), tools=[refund])
LETTER = 'Dear Ana,\n\n\tC:\\new is "full".\n  amount=1\n)\x1b[2J\u202e' + " More." * 20
writer = calling(call("refund", order=LETTER, amount=900), tools=[refund])
turn = Turn("turn")
readings = Chain(Reading, Reading).then(same).compile()


def configured():
    return Runner(calling(call("whoami"), tools=[whoami]), store="own.db", host="local", deps=lambda: "pool")


def served():
    return Agent("served", OpenAIChat("any", base_url=os.environ["TEST_URL"], max_retries=0))


priced = Agent(
    "priced", ScriptedModel("Hello.", price=Price(input=0, output=1200)), instruction=HOSTILE, tools=[refund]
)
