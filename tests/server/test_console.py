"""The console's forms for interrupts, in real Chromium, each against a small program of its own."""

import asyncio
import re
import threading
from contextlib import asynccontextmanager
from decimal import Decimal
from typing import Any, Literal

import pytest
import pytest_asyncio
from console_site import KEY, MARKUP, launch_chromium, signed_in
from fastapi import FastAPI
from playwright.async_api import async_playwright, expect
from pydantic import BaseModel

from greenroom import END, START, Agent, Context, Graph, OpenAIChat, Reject, tool
from greenroom.server import create_app, serving
from greenroom.testing import Attempts, Drop, ScriptedModel, ScriptedServer, Wait, call
from support import call_then_report

pytestmark = [
    pytest.mark.slow,
    pytest.mark.asyncio(loop_scope="module"),
    pytest.mark.parametrize("host", ["local"], indirect=True),
]
expect.set_options(timeout=60_000)

ACCOUNT = 2**63 - 1


@pytest_asyncio.fixture(scope="module", loop_scope="module")
async def console():
    """`async with console(runner) as page`. All share one browser."""

    @asynccontextmanager
    async def opened(runner):
        site = FastAPI()
        site.mount("/desk", create_app(runner, keys={KEY: "acme"}))
        async with runner, serving(site) as url, signed_in(browser, f"{url}/desk/") as page:
            yield page

    async with async_playwright() as playwright, await launch_chromium(playwright) as browser:
        yield opened


async def visit(page, view):
    await page.get_by_role("navigation").get_by_role("link", name=view).click()


async def press(page, button):
    await page.get_by_role("button", name=button, exact=True).press("Enter")


async def test_a_run_streams_and_a_nested_refund_is_edited_and_approved(console, runner_for):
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

            await page.locator(".turn .foot a").click()
            await expect(page.get_by_role("tree")).to_contain_text(MARKUP)
            await expect(page.get_by_label("account")).to_have_value(str(ACCOUNT))
            await page.get_by_label("amount").fill('"lots"')
            await press(page, "Approve")
            await expect(page.locator(".problem:visible")).to_contain_text("amount")
            await page.get_by_label("amount").fill("34.5")
            await press(page, "Approve")

            await expect(page.get_by_role("status")).to_have_text("completed")
            await expect(page.get_by_role("treeitem").last).to_contain_text(f"Done. {MARKUP}")
            await page.locator("[aria-level='3']", has_text="toolrefund").click()
            await expect(page.locator(".fact", has_text="Result").locator("pre")).to_contain_text(MARKUP)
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


async def test_the_inbox_answers_a_question_an_unknown_outcome_and_a_breakpoint(console, runner_for):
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
        await page.get_by_role("link", name="teapot").click()
        await expect(page.locator(".ends")).to_contain_text("booking 7, fragile")


async def test_a_rejection_reaches_the_model_and_a_lost_key_is_asked_for(console, runner_for, effects):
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
        await page.locator(".asked > a").click()
        await page.get_by_label("Reason").fill("Too late")
        await page.keyboard.press("Enter")
        await expect(page.locator(".ends")).to_contain_text("Too late")
    assert effects.all() == []


async def test_a_lost_step_is_run_again_or_given_up(console, runner_for, effects):
    @tool(timeout=0.2)
    async def deliver(parcel: str) -> str:
        """Hang."""
        effects.add(parcel)
        await asyncio.Event().wait()

    model = ScriptedModel(call_then_report(call("deliver", parcel="vase"), call("deliver", parcel="lamp")))
    runner = runner_for(Agent("courier", model, tools=[deliver]))
    async with console(runner) as page:
        await runner.run("Deliver", run_id="r", tenant="acme")
        await page.locator(".asked > a").click()
        vase, lamp = (page.get_by_role("article").filter(has_text=parcel) for parcel in ("vase", "lamp"))
        await press(vase, "Run it again")
        await lamp.get_by_label("Reason").fill("Lost for good")
        await press(lamp, "Give up")
        again = vase.and_(page.locator(":not(.closed)"))
        await expect(vase).to_have_count(2)
        await again.get_by_label("Its result").fill('"delivered vase"')
        await press(again, "It took effect")
        await expect(page.locator(".ends")).to_contain_text(re.compile("delivered vase.*Lost for good"))
    assert sorted(effects.all()) == ["lamp", "vase", "vase"]


async def test_chats_are_kept_apart(console, runner_for):
    model = ScriptedModel(lambda messages: "+".join(each.text for each in messages if each.role == "user"))
    runner = runner_for(Agent("echo", model))
    async with console(runner) as page:
        await page.get_by_role("link", name="Start one").click()
        for text in "one", "two":
            await page.get_by_label("Message").fill(text)
            await press(page, "Send")
            await expect(page.locator(".replies .bubble")).to_have_text([text])
            await press(page, "New chat")
            await expect(page.locator(".turn")).to_have_count(0)
        await expect(page.locator(".sessions a")).to_have_count(2)
        await page.locator(".sessions a").last.click()
        await expect(page.locator(".replies .bubble")).to_have_text(["one"])

        await page.route("**/api/root*", lambda route: route.abort(), times=1)
        await visit(page, "Runs")
        await press(page, "Try again")
        await expect(page.locator("tbody tr")).to_have_count(2)


async def test_a_form_changes_only_the_value_that_was_edited(console, runner_for):
    paid = []

    @tool(approval=True)
    def pay(amount: Decimal, extra: Any, note: str, copies: int = 1) -> str:
        """Pay."""
        paid.append((str(amount), repr(extra), note, copies))
        return "Paid."

    extra = {"rate": 1.0, "10": ',"3":', "9": {"\x002": 0, "2": 1, "1": 2}}
    request = call("pay", amount=1, extra=extra, note="a\r\nb", copies=2)
    async with console(runner := runner_for(Agent("lead", ScriptedModel(request, "Done."), tools=[pay]))) as page:
        run = await runner.run("Go", tenant="acme")
        await visit(page, "Inbox")
        await page.get_by_label("amount").fill("12345678901234567890.123456789")
        await page.get_by_label("copies").fill("")
        await press(page, "Approve")
        await expect(page.get_by_text("Fill in copies.")).to_be_visible()
        await page.get_by_label("copies").fill("3")
        await page.get_by_label("note").fill('"a\\r\\nc"')
        await press(page, "Approve")
        await expect(page.get_by_text("You approved this")).to_be_visible()
        assert (await runner.attach(run.run_id, tenant="acme")).output == "Done."
    assert paid == [("12345678901234567890.123456789", repr(extra), "a\r\nc", 3)]


async def test_a_turn_whose_reply_was_lost_is_sent_once_and_its_typed_answer_is_shown(console, runner_for):
    class Verdict(BaseModel):
        word: str

    async def lose_the_reply(route):
        await route.fetch()
        await route.abort()

    lead = Agent("lead", ScriptedModel(lambda _: call("final_answer", word="guilty")), output_type=Verdict)
    async with console(runner := runner_for(lead)) as page:
        await visit(page, "Chat")
        await page.route(re.compile("api/runs$"), lose_the_reply, times=1)
        await (box := page.get_by_label("Message")).fill("Well?")
        await box.press("Enter")
        await expect(page.locator(".composer .problem")).not_to_be_empty()
        await box.press("Enter")
        await expect(box).to_have_value("")
        await expect(page.locator(".bubble dd")).to_have_text("guilty")
        assert len(await runner.runs(tenant="acme")) == 1


async def test_invisible_characters_are_spelled_out_before_approval(console, runner_for):
    @tool(approval=True)
    def pay(account: str, tags: list[str]) -> str:
        """Send money."""
        return ascii(account)

    model = ScriptedModel(call_then_report(call("pay", account="12\u202e43", tags=["a\U000e0041"])))
    runner = runner_for(Agent("clerk", model, tools=[pay]))
    async with console(runner) as page:
        await runner.run("Pay", run_id="r", tenant="acme")
        await page.locator(".asked > a").click()
        await expect(page.get_by_label("account")).to_have_value(r'"12\u202e43"')
        await expect(page.get_by_label("tags 1", exact=True)).to_have_value(r'"a\udb40\udc41"')
        await press(page, "Approve")
        await expect(page.locator(".ends")).to_contain_text(r"'12\u202e43'")


def refunding(effects, *orders):
    @tool(approval=True)
    def refund(order: str) -> str:
        """Pay money back."""
        effects.add(order)
        return f"paid {order}"

    model = ScriptedModel(call_then_report(*(call("refund", order=order) for order in orders)))
    return Agent("clerk", model, tools=[refund])


def middle(box):
    return box["x"] + box["width"] / 2, box["y"] + box["height"] / 2


async def click_until_it_lands(button):
    """A button ignores a click that comes just after the page has shifted."""
    form = await button.evaluate_handle("({ form }) => Object.assign(form, { onsubmit: () => (form.landed = true) })")
    while not await form.evaluate("form => form.landed"):
        await button.click()


@pytest.mark.parametrize("view", ["inbox", "runs/r", "chat/s"])
async def test_an_answered_card_stays_so_a_double_click_pays_once(console, runner_for, effects, view):
    runner = runner_for(refunding(effects, "vase", "lamp", "rug"))
    async with console(runner) as page:
        paused = await runner.run("Refund", run_id="r", session="s", tenant="acme")
        ids = {each.info["arguments"]["order"]: each.id for each in paused.interrupts}
        await page.set_viewport_size({"width": 1280, "height": 1200})
        await page.goto(f"{page.url.partition('#')[0]}#/{view}")
        cards = page.get_by_role("article")
        vase, lamp, rug = (cards.filter(has_text=order) for order in ("vase", "lamp", "rug"))
        approve = vase.get_by_role("button", name="Approve")
        await approve.click(trial=True)
        aim, before = middle(await approve.bounding_box()), await vase.bounding_box()
        await click_until_it_lands(approve)
        await expect(page.locator("#waiting")).to_have_text("2")
        await expect(approve).to_have_count(0)
        await page.mouse.click(*aim)
        await expect(vase).to_contain_text("You approved")
        await expect(vase.get_by_label("order")).to_be_disabled()
        after = await vase.bounding_box()
        assert all(after[side] == pytest.approx(before[side]) for side in ("x", "width", "height"))

        await runner.resume("r", {ids["lamp"]: Reject()}, tenant="acme")
        await expect(lamp).to_contain_text("Answered elsewhere")
        await click_until_it_lands(rug.get_by_role("button", name="Reject"))
        await expect(cards).to_contain_text(["You approved", "Answered elsewhere", "You rejected"])
        await expect(cards.get_by_role("button")).to_have_count(0)
        await expect(page.locator("#waiting")).to_be_hidden()

        await visit(page, "Graph")
        await expect(cards).to_have_count(0)
        await visit(page, "Inbox")
        await expect(page.get_by_text("Nothing is waiting")).to_be_visible()
        await expect(cards).to_have_count(0)
        await effects.wait_for("vase")
    assert effects.all() == ["vase"]


async def test_a_button_that_is_new_or_has_moved_ignores_clicks_for_a_moment(console, runner_for, effects):
    runner = runner_for(refunding(effects, "vase"))
    async with console(runner) as page:
        await runner.run("Refund", run_id="r", tenant="acme")
        # The page's clock stands still, so a slow machine cannot outlast the moment.
        await page.clock.install(time=0)
        await page.clock.pause_at(3600)
        await page.evaluate("addEventListener('submit', () => (window.submitted = true))")
        await visit(page, "Inbox")
        approve = page.get_by_role("button", name="Approve")

        async def click_lands():
            await page.mouse.click(*middle(await approve.bounding_box()))
            return await page.evaluate("window.submitted")

        assert not await click_lands()
        await page.clock.run_for(1000)
        await page.get_by_role("heading", name="Inbox").evaluate("above => (above.style.height = '200px')")
        assert not await click_lands()
        await page.clock.run_for(200)
        assert not await click_lands()
        await page.clock.run_for(1000)
        assert await click_lands()
        await effects.wait_for("vase")
