"""The console in real Chromium, against a real server mounted under a path."""

import asyncio
import os
import shutil
import threading
from contextlib import asynccontextmanager
from typing import Literal

import pytest
from fastapi import FastAPI
from playwright.async_api import async_playwright, expect
from pydantic import BaseModel

from greenroom import END, START, Agent, Context, Graph, OpenAIChat, tool
from greenroom.server import create_app, serving
from greenroom.testing import Attempts, Drop, ScriptedModel, ScriptedServer, Wait, call

pytestmark = [pytest.mark.slow, pytest.mark.parametrize("host", ["local"], indirect=True)]
expect.set_options(timeout=30_000)

KEY = "console-key-0123456789abcdef"
MARKUP = '<img src="missing.png" onerror="document.title=1"><b id="planted">bold</b>'
ACCOUNT = 2**63 - 1
QUIET = ["--disable-gpu", "--disable-quic", "--disable-background-networking", "--disable-component-update"]


@asynccontextmanager
async def console(runner):
    """A signed-in page. A script error, a breach of the policy or a request elsewhere fails the test."""
    if not (chromium := shutil.which("chromium")):
        give_up = pytest.fail if os.environ.get("CI") == "true" else pytest.skip
        give_up("Chromium is not installed (Debian: apt-get install chromium)")
    site = FastAPI()
    site.mount("/desk", create_app(runner, keys={KEY: "acme"}))
    async with runner, serving(site) as url, async_playwright() as playwright:
        browser = await playwright.chromium.launch(executable_path=chromium, args=[*QUIET, "--disable-sync"])
        page, faults = await browser.new_page(), []
        page.on("pageerror", faults.append)
        page.on("console", lambda line: "Content Security Policy" in line.text and faults.append(line.text))
        page.on("request", lambda request: request.url.startswith(f"{url}/desk/") or faults.append(request.url))
        try:
            await page.goto(f"{url}/desk/#token={KEY}")
            await expect(page.get_by_role("heading", name="Runs")).to_be_visible()
            yield page
        finally:
            await browser.close()
        assert not faults


async def visit(page, view):
    await page.get_by_role("navigation").get_by_role("link", name=view).click()


async def press(page, button):
    await page.get_by_role("button", name=button, exact=True).press("Enter")


async def test_a_run_streams_and_a_nested_refund_is_edited_and_approved(runner_for):
    paid, seen = [], threading.Event()

    @tool(approval=True)
    def refund(account: int, amount: float, note: str) -> str:
        """Pay money back."""
        paid.append((account, amount, note))
        return MARKUP

    request = call("refund", account=ACCOUNT, amount=40, note=MARKUP)
    clerk = Agent("clerk", ScriptedModel(request, "Paid."), description="Refunds.", tools=[refund])
    opening = Attempts(["A false start", Wait(seen), Drop()], ["Asking the clerk.", call("clerk", request="Refund")])
    with ScriptedServer(opening, f"Done. {MARKUP}") as model:
        lead = Agent("lead", OpenAIChat("any", base_url=model.url), tools=[clerk.as_tool()])
        async with console(runner_for(lead)) as page:
            assert KEY not in page.url
            await visit(page, "Chat")
            await page.get_by_label("Message").fill("Refund my teapot")
            await page.keyboard.press("Enter")
            replies = page.locator(".replies .bubble")
            await expect(replies).to_contain_text(["A false start"])
            seen.set()
            await expect(replies).to_have_text(["Asking the clerk."])

            await page.locator(".turn > small a").click()
            await expect(page.get_by_label("Steps")).to_contain_text(MARKUP)
            await expect(page.get_by_label("account")).to_have_value(str(ACCOUNT))
            await page.get_by_label("amount").fill('"lots"')
            await press(page, "Approve")
            await expect(page.locator(".problem:visible")).to_contain_text("amount")
            await page.get_by_label("amount").fill("34.5")
            await press(page, "Approve")

            await expect(page.get_by_role("status")).to_have_text("completed")
            await expect(page.locator("summary").last).to_contain_text(f"Done. {MARKUP}")
            nested = page.locator("li li li", has_text="refund").last
            await nested.locator("summary").press("Enter")
            await expect(nested.locator(".fact", has_text="Result").locator("pre")).to_contain_text(MARKUP)
            assert await page.locator("main img, #planted").count() == 0
    assert paid == [(ACCOUNT, 34.5, MARKUP)]


class Delivery(BaseModel):
    speed: Literal["slow", "fast"]
    insured: bool


class Parcel(BaseModel):
    label: str = "plain"


def shipping():
    async def choose(item: str, ctx: Context) -> str:
        return f"{item} {await ctx.ask('How should it travel?', Delivery)}"

    async def book(order: str) -> str:
        await asyncio.Event().wait()

    async def label(booking: str, ctx: Context) -> str:
        return f"{booking}, {ctx.state.label}"

    graph = Graph(str, str, state=Parcel, name="shipping").add_node("choose", choose, idempotent=True)
    graph.add_node("book", book, timeout=0.1).add_node("label", label)
    graph.add_edge(START, "choose").add_edge("choose", "book").add_edge("book", "label").add_edge("label", END)
    return graph.compile(interrupt_before=["label"])


async def test_the_inbox_answers_a_question_an_unknown_outcome_and_a_breakpoint(runner_for):
    async with console(runner_for(shipping())) as page:
        await visit(page, "Graph")
        await expect(page.locator(".graph [data-kind=node] title")).to_have_text(["choose", "book", "label"])
        await visit(page, "Chat")
        await page.get_by_label("Input").fill("teapot")
        await press(page, "Start")
        await expect(page.get_by_role("status")).to_have_text("paused")

        await visit(page, "Inbox")
        await expect(page.get_by_role("heading", name="Inbox")).to_be_visible()
        await page.get_by_label("speed").select_option(label="fast")
        await page.get_by_label("insured").select_option(label="No")
        await press(page, "Answer")
        await page.get_by_label("Its result").fill("booking 7")
        await press(page, "It took effect")
        await page.get_by_label("label", exact=True).fill("fragile")
        await press(page, "Continue")
        await expect(page.get_by_text("Nothing is waiting")).to_be_visible()

        await visit(page, "Runs")
        await page.get_by_role("row").get_by_role("link").click()
        await expect(page.locator(".ends")).to_contain_text("booking 7, fragile")


async def test_a_rejection_reaches_the_model_and_a_lost_key_is_asked_for(runner_for, effects):
    @tool(approval=True)
    def refund() -> None:
        """Pay money back."""
        effects.add("paid")

    model = ScriptedModel(lambda messages: "".join(each.text for each in messages[-1].tool_results) or call("refund"))
    runner = runner_for(Agent("clerk", model, tools=[refund]))
    async with console(runner) as page:
        await runner.run("Refund", run_id="a/b #1?", tenant="acme")
        await page.evaluate("sessionStorage.clear()")
        await page.reload()
        await page.get_by_label("API key").fill(KEY)
        await page.keyboard.press("Enter")
        await page.get_by_role("link", name="a/b #1?").click()
        await page.get_by_label("Reason").fill("Too late")
        await page.keyboard.press("Enter")
        await expect(page.locator(".ends")).to_contain_text("Too late")
    assert effects.all() == []
