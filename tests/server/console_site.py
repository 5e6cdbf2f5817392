"""A server with several programs and a large store, and browsers that can reach nothing else."""

import os
import shutil
from contextlib import AsyncExitStack, asynccontextmanager
from urllib.parse import urlsplit

import pytest
from fastapi import FastAPI
from pydantic import BaseModel

from benchmarks.console import copy_runs, counter
from greenroom import (
    END,
    START,
    Agent,
    Chain,
    Context,
    DeepAgent,
    Graph,
    LoopAgent,
    ParallelAgent,
    Price,
    Runner,
    Schedule,
    SequentialAgent,
    tool,
)
from greenroom.server import create_app, serving
from greenroom.testing import ScriptedModel, call
from support import Effects

KEY = "console-key-0123456789abcdef"
TENANT = {"tenant": "acme"}
MARKUP = '<img src="missing.png" onerror="document.title=1"><b id="planted">bold</b>'
RUNS = 100_000
QUIET = ["--disable-gpu", "--disable-quic", "--disable-background-networking", "--disable-component-update"]


class Order(BaseModel):
    item: str
    copies: int


class Payment(BaseModel):
    amount: int


def programs(effects):
    """Each blocks or fails until a test writes a word to `effects`."""

    def answer(messages):
        if "crash" in messages[-1].text:
            raise ValueError("The model is down")
        return f"About {messages[-1].text}"

    helpdesk = Agent("helpdesk", ScriptedModel(answer, price=Price(input=3000, output=15000)), instruction="Be brief.")

    def parse(text: str) -> Order:
        effects.add(f"parsed {text}")
        return Order(item=text, copies=2)

    def price(order: Order) -> int:
        if not effects.count(f"stocked {order.item}"):
            raise ValueError(f"No stock of {order.item}")
        return 7 * order.copies

    async def collect(due: int, ctx: Context) -> str:
        return f"paid {(await ctx.receive('payment', Payment)).amount} of {due}"

    shop = Graph(str, str, name="shop").add_node("parse", parse).add_node("price", price).add_node("collect", collect)
    shop.add_edge(START, "parse").add_edge("parse", "price").add_edge("price", "collect").add_edge("collect", END)

    @tool
    async def dig(site: str) -> str:
        """Dig until told to stop."""
        await effects.wait_for(f"dug {site}")
        return "a bone"

    @tool
    def blast() -> str:
        """Once begun, this cannot be stopped."""
        effects.add("fuse lit")
        effects.block_until("bang")
        return "a crater"

    def work(messages):
        asked = [each.text for each in messages if each.role == "user"]
        if any(each.tool_results for each in messages):
            return "Done."
        return call("blast") if asked == ["blast"] else call("dig", site=asked[0])

    digger = Agent("digger", ScriptedModel(work, price=Price(input=3000, output=15000)), tools=[dig, blast])

    @tool(approval=True)
    def publish(path: str) -> str:
        """Publish a file."""
        return "Published."

    todos = [{"text": "Revise the notes", "status": "done"}, {"text": "Publish", "status": "in_progress"}]
    script = ScriptedModel(
        call("edit_file", path="notes.md", old="teh", new="the"),
        [call("write_file", path="out/a #1.html", content=f"{MARKUP}\n"), call("write_todos", todos=todos)],
        call("publish", path="notes.md"),
        "Done.",
    )
    writer = DeepAgent("writer", script, tools=[publish])

    def says(name, **options):
        return Agent(name, ScriptedModel(name), **options)

    review = ParallelAgent("review", [says("facts", tools=[dig]), says("style")])
    press = SequentialAgent(
        "press", [says("draft"), LoopAgent("polish", [review, says("revise")], max_rounds=3), says("print")]
    )
    till = Chain(name="till").then(collect).compile()

    async def delegate(due: int, ctx: Context) -> str:
        return await (await ctx.spawn(till, due)).result()

    market = Chain(name="market").then(delegate).compile()
    return [helpdesk, shop.compile(), digger, writer, counter.compile(), press, market]


class Site:
    """The console, mounted under a path, as `async with Site(store) as site`."""

    def __init__(self, store, folder):
        self.store, self.effects, self.url = str(store), Effects(folder / "effects.txt"), ""
        self._open = AsyncExitStack()

    async def start(self, key=KEY):
        """The second time, it has the address that it was given the first time."""
        schedules = [Schedule("0 9 29 2 *", "Leap day", name="leap", tz="Europe/Paris", **TENANT)]
        self.runner = Runner(programs(self.effects), host="local", store=self.store, drain=0, schedules=schedules)
        site = FastAPI()
        site.mount("/desk", create_app(self.runner, keys={key: "acme"}))
        await self._open.enter_async_context(self.runner)
        await self._open.enter_async_context(self.runner.working())
        self.url = f"{await self._open.enter_async_context(serving(site, port=urlsplit(self.url).port or 0))}/desk/"

    async def stop(self):
        await self._open.aclose()

    async def __aenter__(self):
        await self.start()
        return self

    async def __aexit__(self, *_):
        await self.stop()

    async def fill(self):
        """Three real runs, and after them copies of two, of which one has failed."""
        for run_id, text in ("oldest", "a lost café umbrella"), ("good", "my parcel"), ("bad", "a crash"):
            await self.runner.run(text, run_id=run_id, session=f"s-{run_id}", **TENANT)
        await copy_runs(self.store, RUNS)

    def page(self, browser, **options):
        return signed_in(browser, self.url, **options)


@asynccontextmanager
async def signed_in(browser, url, **options):
    """A signed-in page. A script error, a breach of the policy or a request elsewhere fails the test."""
    page, faults = await browser.new_page(**options), []
    page.on("pageerror", faults.append)
    page.on("console", lambda line: "Content Security Policy" in line.text and faults.append(line.text))
    page.on("request", lambda request: request.url.startswith(url) or faults.append(request.url))
    try:
        await page.goto(f"{url}#token={KEY}")
        await page.get_by_role("heading", name="Runs").wait_for()
        yield page
    finally:
        await page.close()
        assert not faults


def installed(program):
    if not (path := shutil.which(program)):
        give_up = pytest.fail if os.environ.get("CI") == "true" else pytest.skip
        give_up(f"{program} is not installed (Debian: apt-get install {program})")
    return path


async def launch_chromium(playwright):
    return await playwright.chromium.launch(executable_path=installed("chromium"), args=[*QUIET, "--disable-sync"])
