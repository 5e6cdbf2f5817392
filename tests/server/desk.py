"""A help desk with several roots, and a browser at its console, for the tests of the inbox, chat and jobs."""

import os
import shutil
import threading
from collections import defaultdict
from contextlib import asynccontextmanager
from dataclasses import dataclass, field
from decimal import Decimal
from typing import Any, Literal

import pytest
from fastapi import FastAPI
from playwright.async_api import async_playwright
from pydantic import BaseModel

from greenroom import END, START, Agent, Context, Graph, ModelError, Price, Runner, tool
from greenroom.server import create_app, serving
from greenroom.testing import ScriptedModel, Wait, call
from support import last_results

KEYS = {f"desk-key-0123456789-{number}": f"tenant-{number}" for number in range(40)}
FLAGS = [
    *("--disable-gpu", "--disable-quic", "--disable-background-networking", "--disable-component-update"),
    *("--disable-sync", "--host-resolver-rules=MAP * ~NOTFOUND, EXCLUDE 127.0.0.1"),
]
# The local host shares these with the tests: what the tools did in each tenant, and gates for a test to open.
done = defaultdict(list)
gates = defaultdict(threading.Event)


class Address(BaseModel):
    city: str
    floor: int | None = None


class Line(BaseModel):
    item: str
    price: Decimal
    weight: float = 1.0


class Verdict(BaseModel):
    word: Literal["guilty", "innocent"]
    reasons: list[str]


class Parcel(BaseModel):
    to: Address
    notes: list[str] = []


@tool(approval=True)
def refund(order: str, amount: int, ctx: Context) -> str:
    """Pay money back."""
    done[ctx.tenant].append(order)
    return f"paid {order}"


@tool(approval=True)
def ship(to: Address, lines: list[Line], extra: Any, ctx: Context, billing: Address | None = None) -> str:
    """Send goods."""
    done[ctx.tenant].append((to, lines, repr(extra), billing))
    return "sent"


@tool
def stubborn(ctx: Context) -> str:
    """Block a thread, which no cancel can stop."""
    done[ctx.tenant].append("began")
    gates[ctx.tenant].wait(120)
    return "done"


def clerk(messages):
    """Its input is a verb and what that applies to."""
    if messages[-1].role == "tool":
        return last_results(messages)
    verb, _, rest = messages[-1].text.partition(" ")
    match verb:
        case "refund":
            return [call("refund", order=order, amount=40) for order in rest.split()]
        case "ship":
            lines = [{"item": "vase", "price": "10.10", "weight": 2.0}, {"item": "lamp\r\n", "price": "5"}]
            return call("ship", to={"city": "Oslo", "floor": 3}, lines=lines, extra={"id": 2**63 - 1, "rate": 1.0})
        case "stubborn":
            return call("stubborn")
        case "slowly":
            return ["So far, ", Wait(gates[rest]), "so **good**."]
        case "fail" if not gates[rest].is_set():
            return ModelError("Out of credit.")
        case "say":
            return rest
    return f"Heard: {messages[-1].text}"


def shipping():
    async def label(parcel: Parcel, ctx: Context) -> str:
        return f"{parcel.to.city} {parcel.notes} {await ctx.ask('How many boxes?', int)}"

    graph = Graph(Parcel, str, name="shipping").add_node("label", label, idempotent=True)
    return graph.add_edge(START, "label").add_edge("label", END).compile()


def solver(name, skill):
    """Task N is right in as many samples as `skill` and N allow. Some fail, for one of two reasons."""

    async def solve(task: int, ctx: Context) -> str:
        if task % 10 == 8:
            raise TimeoutError(f"Order {task} took {task * 1.5} s")
        if task % 10 == 9 and ctx.sample:
            raise ValueError("The ledger is locked")
        return await speaker.invoke("right" if (task + ctx.sample) % 4 < skill else "wrong")

    model = ScriptedModel(lambda messages: messages[-1].text, price=Price(input=1000, output=2000))
    speaker = Agent("speaker", model)
    graph = Graph(int, str, name=name).add_node("solve", solve, idempotent=True)
    return graph.add_edge(START, "solve").add_edge("solve", END).compile()


def roots():
    verdict = ScriptedModel(lambda _: call("final_answer", word="guilty", reasons=["Seen there.\nTwice.", "No alibi"]))
    return [
        Agent("clerk", ScriptedModel(clerk), tools=[refund, ship, stubborn]),
        Agent("judge", verdict, output_type=Verdict),
        shipping(),
        solver("novice", 2),
        solver("expert", 3),
    ]


@asynccontextmanager
async def desk(store):
    """An open Runner, the address of its console, and a browser."""
    if not (chromium := shutil.which("chromium")):
        give_up = pytest.fail if os.environ.get("CI") == "true" else pytest.skip
        give_up("Chromium is not installed (Debian: apt-get install chromium)")
    runner, site = Runner(roots(), host="local", store=store, drain=1), FastAPI()
    site.mount("/desk", create_app(runner, KEYS))
    async with (
        runner,
        runner.working(),
        serving(site) as url,
        async_playwright() as playwright,
        await playwright.chromium.launch(executable_path=chromium, args=FLAGS) as browser,
    ):
        yield runner, f"{url}/desk/", browser


@dataclass
class Operator:
    """Someone with a tenant to themselves. `faults` has script errors, breaches of the policy and stray requests."""

    runner: Runner
    url: str
    browser: Any
    key: str
    faults: list = field(default_factory=list)

    @property
    def tenant(self):
        return KEYS[self.key]

    @property
    def done(self):
        return done[self.tenant]

    def run(self, text, **options):
        return self.runner.run(text, tenant=self.tenant, **options)

    async def open(self, view, **options):
        """A signed-in tab in a profile of its own."""
        page, own = await self.browser.new_page(**options), (f"{self.url}api/", f"{self.url}static/")
        page.on("pageerror", self.faults.append)
        page.on("console", lambda line: "Content Security Policy" in line.text and self.faults.append(line.text))
        page.on(
            "request", lambda sent: sent.url.startswith(own) or sent.is_navigation_request() or self.faults.append(sent)
        )
        await page.goto(f"{self.url}#token={self.key}")
        await page.get_by_role("heading", name="Runs").wait_for()
        await page.goto(f"{self.url}#/{view}")
        return page
