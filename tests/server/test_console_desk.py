"""The inbox, chat and jobs in real Chromium. The tests share a browser and a server, and each has its own tenant."""

import asyncio
import re
from contextlib import aclosing
from decimal import Decimal

import pytest
import pytest_asyncio
from desk import KEYS, Address, Line, Operator, Parcel, desk, gates
from playwright.async_api import expect

from greenroom import Approve, Reject
from support import until

pytestmark = [pytest.mark.slow, pytest.mark.asyncio(loop_scope="module")]
expect.set_options(timeout=60_000)
MARKUP = '<img src="missing.png" onerror="document.title=1"><b id="planted">bold</b>'


@pytest_asyncio.fixture(scope="module", loop_scope="module")
async def shared(tmp_path_factory):
    async with desk(str(tmp_path_factory.mktemp("desk") / "runs.db")) as parts:
        yield *parts, iter(KEYS)


@pytest_asyncio.fixture(loop_scope="module")
async def me(shared):
    runner, url, browser, keys = shared
    yield (operator := Operator(runner, url, browser, next(keys)))
    for context in browser.contexts:
        await context.close()
    assert not operator.faults


def button(within, name):
    return within.get_by_role("button", name=name, exact=True)


async def press(within, name):
    await expect(button(within, name)).to_be_enabled()
    await button(within, name).press("Enter")


async def tab_to(page, target):
    await target.wait_for()
    for _ in range(80):
        if await target.evaluate("element => element === document.activeElement"):
            return
        await page.keyboard.press("Tab")
    pytest.fail("Tab never reaches it")


async def lose_reply(page, path):
    async def lose(route):
        await route.fetch()
        await route.abort()

    await page.route(re.compile(f"api/{path}$"), lose, times=1)


async def say(page, text):
    await (box := page.get_by_label("Message")).fill(text)
    await box.press("Enter")
    await expect(box).to_have_value("")


async def decided(me):
    """Each decision in the store as (order, kind, by), sorted."""
    decisions = await me.runner.decisions(tenant=me.tenant, limit=2000)
    return sorted((each.interrupt.info["arguments"]["order"], each.kind, each.by) for each in decisions)


async def settled(me):
    for run in await me.runner.runs(tenant=me.tenant, limit=1000):
        await me.runner.attach(run.run_id, tenant=me.tenant)


async def test_a_thousand_approvals_are_paged_searched_and_answered_as_reviewed(me):
    orders = [f"{'North' if number % 4 else 'South'}-{number:03}" for number in range(1000)]
    for start in range(0, 1000, 20):
        await me.run(f"refund {' '.join(orders[start : start + 20])}")
    page = await me.open("inbox")
    total, shown = page.locator(".total"), page.locator(".interrupt:not(.closed)").get_by_label("order", exact=True)
    await expect(total).to_have_text("1,000 waiting")
    listed = [each.info["arguments"]["order"] for each in await me.runner.interrupts(tenant=me.tenant, limit=1000)]
    southern = [order for order in listed if "South" in order]

    await page.get_by_role("searchbox").fill("south")
    await expect(total).to_have_text("250 waiting")
    await page.get_by_role("link", name="Next").click()
    await expect(shown).to_have_text(southern[24:48])
    await page.reload()
    await expect(shown).to_have_text(southern[24:48])
    await expect(page.get_by_role("searchbox")).to_have_value("south")
    await page.go_back()
    await expect(shown).to_have_text(southern[:24])

    await page.get_by_label("Deciding as").fill("ana")
    await page.get_by_label("amount").first.fill("1")
    await press(page, "Review all 250")
    review = page.get_by_role("dialog")
    await expect(review.locator("tbody td:nth-child(2)")).to_have_text([f'"{order}"' for order in southern[1:]])
    edited, spared, taken, *approved = southern
    await review.get_by_role("row").filter(has_text=spared).get_by_role("checkbox").uncheck()
    # While the review is open, a call arrives that matches the search, and someone rejects one that it lists.
    await me.run("refund South-late")
    (rival,) = await me.runner.interrupts(text=taken, tenant=me.tenant)
    await me.runner.answer(rival.run_id, {rival.id: Reject("Fraud", by="bo")}, tenant=me.tenant)
    await press(review, "Approve (248)")
    await expect(review.get_by_role("status")).to_contain_text("247 took your answer. 1 did not", timeout=120_000)
    await expect(review.locator("tbody tr").first).to_contain_text("bo rejected this: Fraud")
    await press(review, "Close")
    await expect(shown).to_have_text([edited, spared, "South-late"])
    await expect(page.get_by_label("amount").first).to_have_value("1")
    assert await decided(me) == sorted([(taken, "reject", "bo"), *((order, "approve", "ana") for order in approved)])
    await until(lambda: len(me.done) == len(approved))
    assert sorted(me.done) == sorted(approved)

    await page.get_by_role("link", name="Decided").click()
    await expect(total).to_have_text("248 decisions")
    await page.get_by_role("searchbox").fill("fraud")
    await expect(page.locator(".told")).to_have_text(["bo rejected this: Fraud"])


@pytest.mark.parametrize("second", ["Reject", "Approve"])
async def test_of_two_tabs_the_loser_is_told_who_decided_what(me, second):
    await me.run("refund vase")
    ana, bo = await me.open("inbox"), await me.open("inbox")
    for page, name in (ana, "ana"), (bo, "bo"):
        await page.get_by_label("Deciding as").fill(name)
        await button(page, "Approve").wait_for()
    # Its polls hang, so this tab cannot learn of the answer before it gives its own.
    await bo.route(re.compile(r"api/inbox\?"), lambda _: None)
    await bo.route(re.compile(r"api/runs/"), lambda _: None)
    await press(ana, "Approve")
    await expect(ana.locator(".outcome")).to_have_text("You approved this")
    await press(bo, second)
    await expect(bo.locator(".outcome")).to_have_text(
        "Your answer came too late. Answered elsewhere: ana approved this"
    )
    await settled(me)
    assert (await decided(me), me.done) == ([("vase", "approve", "ana")], ["vase"])


async def test_an_answer_whose_reply_was_lost_is_known_as_ones_own_and_always_holds(me):
    await me.run("refund vase", session="s")
    page = await me.open("inbox")
    await lose_reply(page, "inbox/answers")
    await page.get_by_label("Always").check()
    await press(page, "Approve")
    await expect(page.locator(".outcome")).to_have_text("You approved this for the session")
    await settled(me)
    assert (await me.run("refund vase", session="s")).status == "completed"
    assert (await me.run("refund lamp", session="s")).status == "paused"
    assert me.done == ["vase", "vase"]


async def test_an_answer_that_never_arrived_is_not_taken_for_someone_elses(me):
    (asked,) = (await me.run("refund vase")).interrupts
    page = await me.open("inbox")
    await page.route("**/inbox/answers", lambda route: route.abort())
    await page.get_by_label("amount").fill("1")
    await press(page, "Approve")
    await expect(page.locator(".problem:visible")).to_contain_text("No reply came")
    await me.runner.answer(asked.run_id, {asked.id: Approve()}, tenant=me.tenant)
    await expect(page.locator(".outcome")).to_contain_text("Answered elsewhere: Someone approved this")


async def test_a_card_says_why_it_closed(me):
    await me.run("refund vase", run_id="gone")
    page = await me.open("inbox")
    await button(page, "Approve").wait_for()
    await me.runner.cancel("gone", tenant=me.tenant)
    await expect(page.locator(".outcome")).to_have_text("No longer needed: the run is cancelled")
    await press(page, "Clear answered")
    await expect(page.get_by_role("article")).to_have_count(0)


async def test_nested_values_are_edited_in_place_and_the_rest_is_untouched(me):
    await me.run("ship")
    page = await me.open("inbox")
    await page.get_by_label("to.city").fill("Bergen")
    await page.get_by_label("to.floor").fill("1e999")
    await press(page, "Add to lines")
    await page.keyboard.type("rug")
    await press(page, "Set billing")
    await page.get_by_label("billing.city").fill("Tromsø")
    for problem, label, value in [
        ("to.floor has a number that is too large.", "to.floor", "2.5"),
        ("Fill in lines 3.price.", "lines 3.price", "12345678901234567890.5"),
        ("does not fit", "to.floor", ""),
    ]:
        await press(page, "Approve")
        await expect(page.locator(".problem:visible")).to_contain_text(problem)
        await page.get_by_label(label).fill(value)
    await page.get_by_role("link", name="Decided").click()
    await page.get_by_text("Nothing has been decided yet.").wait_for()
    await page.go_back()
    await press(page, "Remove lines 1")
    await press(page, "Approve")
    await expect(page.locator(".outcome")).to_contain_text('"id": 9223372036854775807')
    lines = [Line(item="lamp\r\n", price=Decimal(5)), Line(item="rug", price=Decimal("12345678901234567890.5"))]
    await settled(me)
    assert me.done == [(Address(city="Bergen"), lines, repr({"id": 2**63 - 1, "rate": 1.0}), Address(city="Tromsø"))]


async def test_the_keyboard_alone_chats_approves_and_rejects_in_bulk(me):
    page = await me.open("chat")
    keys = page.keyboard
    await expect(page.get_by_label("Message")).to_be_focused()
    await keys.type("refund vase lamp rug\n")
    card = page.get_by_role("article").filter(has_text="vase")
    await tab_to(page, card.get_by_label("amount"))
    await keys.press("Enter")
    await tab_to(page, card.get_by_label("Always"))
    await keys.press("Enter")
    await tab_to(page, card.get_by_label("Reason"))
    await keys.type("Broken\n")
    await expect(card.locator(".outcome")).to_be_focused()

    await tab_to(page, page.get_by_role("link", name="Inbox"))
    await keys.press("Enter")
    await expect(page.get_by_role("article")).to_have_count(2)
    await tab_to(page, page.get_by_label("Whole page"))
    await keys.press("Space")
    for name in "Review 2 selected", "Approve (2)":
        await tab_to(page, button(page, name))
        await keys.press("Enter")
    await expect(page.get_by_role("status")).to_have_text("2 took your answer.")
    await keys.press("Escape")
    await expect(page.get_by_text("Nothing is waiting")).to_be_visible()
    assert await decided(me) == [("lamp", "approve", None), ("rug", "approve", None), ("vase", "reject", None)]


async def test_a_chat_of_200_turns_is_whole_and_goes_on(me):
    for number in range(200):
        await me.run(f"turn {number}", session="long")
    page = await me.open("chat/long")
    asked = page.locator(".bubble.user")
    await expect(asked.last).to_have_text("turn 199")
    await expect(asked.last).to_be_in_viewport()
    await press(page, "Show earlier turns (170)")
    await expect(asked).to_have_count(130)
    await expect(page.get_by_text("turn 170", exact=True)).to_be_in_viewport()
    await press(page, "Show earlier turns (70)")
    await expect(asked).to_have_text([f"turn {number}" for number in range(200)])
    await say(page, "one more")
    await expect(page.get_by_text("Heard: one more")).to_be_in_viewport()
    await me.run("from elsewhere", session="long", on_busy="queue")
    await expect(page.get_by_text("Heard: from elsewhere")).to_be_in_viewport()
    history = await me.runner.history("long", tenant=me.tenant)
    await expect(page.locator(".bubble")).to_have_text([message.text for message in history])


async def test_conversations_are_known_by_their_first_words_and_keep_their_drafts(me):
    await asyncio.gather(*(me.run(f"Topic {number}", session=f"s{number}") for number in range(35)))
    await me.run("A second turn", session="s7")
    page = await me.open("chat")
    await page.get_by_label("Message").fill("Half a thought")
    links = page.locator(".sessions a span")
    await press(page, "Show more")
    await expect(links).to_have_count(35)
    await page.get_by_label("Search chats").fill("Topic 7")
    await expect(links).to_have_text(["Topic 7"])
    await links.click()
    await expect(page.locator(".bubble.user")).to_have_text(["Topic 7", "A second turn"])
    await expect(page.get_by_label("Message")).to_have_value("")
    await page.go_back()
    await expect(page.get_by_label("Message")).to_have_value("Half a thought")


async def test_a_turn_whose_reply_was_lost_is_sent_once_even_after_a_reload(me):
    page = await me.open("chat")
    await lose_reply(page, "runs")
    await page.get_by_label("Message").fill("Hello")
    await page.keyboard.press("Enter")
    await expect(page.locator(".composer .problem")).to_contain_text("No reply came")
    await page.reload()
    await expect(page.get_by_label("Message")).to_have_value("Hello")
    await press(page, "Send")
    await expect(page.get_by_label("Message")).to_have_value("")
    assert await me.runner.count(tenant=me.tenant) == 1


async def test_a_turn_that_was_sent_while_the_chat_was_left_is_not_offered_again(me):
    page, held = await me.open("chat/s"), []
    await page.route(re.compile("api/runs$"), lambda route: held.append(route))
    await (box := page.get_by_label("Message")).fill("Hello")
    await box.press("Enter")
    await until(lambda: held)
    await page.get_by_role("link", name="Inbox").click()
    await expect(box).to_have_count(0)
    await page.go_back()
    await expect(box).to_have_value("Hello")
    await held[0].continue_()
    await expect(box).to_have_value("")


async def test_start_pressed_twice_starts_one_run_until_the_form_is_edited(me):
    first = await me.run(Parcel(to=Address(city="Oslo")), root="shipping", session="s")
    await me.runner.cancel(first.run_id, tenant=me.tenant)
    page = await me.open("chat/s")
    await (city := page.get_by_label("to.city")).fill("Bergen")
    second_click = (
        "button => button.dispatchEvent(new MouseEvent('click', {detail: 2, bubbles: true, cancelable: true}))"
    )
    assert not await button(page, "Start").evaluate(second_click)
    await press(page, "Start")
    await expect(page.locator(".turn")).to_have_count(2)
    await expect(button(page, "Start")).to_be_disabled()
    assert await me.runner.count(tenant=me.tenant) == 2
    await city.fill("Tromsø")
    await expect(button(page, "Start")).to_be_enabled()


async def test_a_turn_is_stopped_sent_again_and_retried(me):
    page = await me.open("chat/s")
    await page.locator("[type=file]").set_input_files({"name": "a.txt", "mimeType": "", "buffer": b"???>>>"})
    await say(page, f"slowly {me.tenant}")
    await expect(page.locator(".replies .bubble")).to_have_text(["So far, "])
    await press(page, "Stop")
    await button(page, "Send again").wait_for()
    gates[me.tenant].set()
    await press(page, "Send again")
    await expect(page.locator(".turn").last.locator("strong")).to_have_text("good")
    await say(page, f"fail {me.tenant}-credit")
    await expect(page.locator(".notes .problem")).to_contain_text("Out of credit.")
    gates[f"{me.tenant}-credit"].set()
    await press(page, "Retry")
    await expect(page.locator(".turn").last).to_contain_text("Heard: fail")
    await expect(button(page, "Stop")).to_be_hidden()
    await settled(me)
    assert [run.status for run in await me.runner.runs(tenant=me.tenant)] == ["completed", "completed", "cancelled"]
    first, again, _ = await me.runner.history("s", role="user", tenant=me.tenant)
    assert first.content == again.content and again.content[1].data == b"???>>>"


async def test_a_tool_that_could_not_be_stopped_is_warned_of(me):
    page = await me.open("chat")
    await say(page, "stubborn")
    await until(lambda: me.done)
    try:
        await press(page, "Stop")
        await expect(page.locator(".warning")).to_contain_text(re.compile("stubborn.* may still take effect"))
    finally:
        gates[me.tenant].set()


async def test_attachments_reach_the_store_as_they_are(me):
    page = await me.open("chat/s")
    picture = b"\x89PNG\r\n\x1a\n" + bytes(range(256))
    files = [("cat.png", "image/png", picture), ("é.ts", "video/mp2t", "é\r\n".encode()), ("a.bin", "", b"\0\xff")]
    await page.locator("[type=file]").set_input_files([{"name": n, "mimeType": t, "buffer": b} for n, t, b in files])
    await press(page, "Send")
    await expect(page.locator(".composer .problem")).to_contain_text("a.bin is not an image")
    await press(page, "Remove a.bin")
    await say(page, "Look")
    await expect(page.locator(".turn .attachment")).to_contain_text(["image/png", "é.ts"])
    await expect(page.locator(".composer .attachment")).to_have_count(0)
    await settled(me)
    ((_, image, text),) = [each.content for each in await me.runner.history("s", role="user", tenant=me.tenant)]
    assert (image.data, text.data, text.name, text.media_type) == (picture, "é\r\n".encode(), "é.ts", "text/plain")


async def test_a_reply_is_markdown_with_no_html_and_nothing_loaded(me):
    reply = f"# Plan\n\n{MARKUP}\n\n![chart]({me.url}leak.png) [bad](javascript:alert(1)) [here](#token=x)\n\n"
    await me.run(f"say {reply}| a | b |\n|---|--:|\n| `x` | **2** |", session="s")
    page = await me.open("chat/s")
    shown = page.locator(".markdown")
    await expect(shown.get_by_role("heading")).to_have_text("Plan")
    await expect(shown.get_by_role("cell")).to_have_text(["x", "2"])
    await expect(shown).to_contain_text(MARKUP)
    await expect(shown.locator("a")).to_have_text(["[Image: chart]"])
    assert await page.locator("main img, #planted").count() == 0


async def test_another_root_gives_a_typed_answer_and_a_graph_takes_a_nested_form(me):
    page = await me.open("chat")
    await page.get_by_label("Message").wait_for()
    await page.get_by_label("Root").select_option("judge")
    await page.locator("[data-empty*=judge]").wait_for()
    await say(page, "Well?")
    await expect(page.locator(".bubble dt")).to_have_text(["word", "reasons"])
    await expect(page.locator(".bubble li")).to_have_text(["Seen there. Twice.", "No alibi"])

    await page.get_by_label("Root").select_option("shipping")
    await page.get_by_label("to.city").fill("Oslo")
    await press(page, "Add to notes")
    await page.keyboard.type("Fragile")
    await press(page, "Start")
    await page.get_by_label("Your answer").fill("3")
    await press(page, "Answer")
    await expect(page.locator(".outcome")).to_have_text("You answered this: 3")
    graph, agent = await me.runner.runs(tenant=me.tenant)
    assert (await me.runner.attach(graph.run_id, tenant=me.tenant)).output == "Oslo ['Fragile'] 3"
    assert agent.root == "judge"


async def evaluated(me, root, rows):
    """The items of a job, which is named after its root."""

    def score(row, result):
        return {"correct": result.output == "right", "inverse": 1 / (row % 7)}

    return [
        item async for item in me.runner.map(rows, job_id=root, root=root, samples=2, score=score, tenant=me.tenant)
    ]


def figure(within, name):
    return within.locator("dl > div").filter(has_text=re.compile(f"^{name}")).locator("dd").first


async def test_a_job_agrees_with_its_output_and_is_compared_with_another(me):
    rows = [*range(1, 21), "not a number"]
    items, _ = await evaluated(me, "novice", rows), await evaluated(me, "expert", rows)
    failed = [item for item in items if item.result.error]
    page = await me.open("jobs")
    card = page.get_by_role("article", name="novice", exact=True)
    await expect(card.locator(".counts")).to_have_text(f"{len(items) - len(failed)} completed · {len(failed)} failed")
    await expect(card).to_contain_text("finished")
    await expect(figure(card, "Samples")).to_have_text("42 of 42")
    await expect(figure(card, "Cost")).to_have_text(f"${sum(item.result.usage.cost or 0 for item in items):.3g}")

    await card.get_by_role("link").click()
    score = (await me.runner.report("novice", tenant=me.tenant)).scores["correct"]
    # Student's t for 16 rows.
    low, high = (score.mean + sign * 2.1314 * score.stderr for sign in (-1, 1))
    await expect(page.get_by_role("row", name="correct")).to_contain_text(f"{low:.3g} to {high:.3g}")
    causes = page.locator(".causes li")
    await expect(causes.locator(".badge")).to_have_text(["4", "4", "2", "2"])
    await causes.get_by_role("link", name="TimeoutError: Order … took … s").click()
    keys = page.get_by_role("region", name="Rows").locator("tbody a")
    await expect(keys).to_have_text(["8", "18"])
    await page.get_by_role("link", name="Show every row").click()
    await expect(keys).to_have_count(21)
    await page.get_by_label("Status").select_option("failed")
    await expect(keys).to_have_text(sorted({item.key for item in failed}, key=int))
    await keys.get_by_text("9", exact=True).click()
    await expect(page.locator(".beside article")).to_contain_text(["right", "The ledger is locked"])

    await page.go_back()
    await page.get_by_label("Compare with").fill("expert")
    await page.keyboard.press("Enter")
    change = (await me.runner.compare("novice", "expert", tenant=me.tenant)).scores["correct"]
    await expect(page.get_by_role("row", name="correct").locator(".change")).to_have_text(f"+{change.difference:.3g}")
    differing = page.get_by_role("region", name="Rows that differ").locator("tbody a")
    await expect(differing).to_have_count(change.higher)
    await differing.get_by_text("2", exact=True).click()
    await expect(page.locator(".beside .output")).to_have_text(["wrong", "wrong", "right", "wrong"])


async def test_a_job_at_work_has_a_time_left_and_a_stopped_one_has_nothing_running(me):
    rows = ["one", "two", f"slowly {me.tenant}", "four"]
    await me.runner.map(rows, job_id="j", concurrency=1, tenant=me.tenant).detach()
    page = await me.open("jobs/j")
    await expect(page.locator(".counts")).to_have_text("2 completed · 1 running · 1 queued")
    await expect(figure(page, "Samples")).to_have_text("2 of 4")
    await expect(figure(page, "Rate")).to_have_text(re.compile(r"\d/"))
    await expect(figure(page, "Time left")).to_have_text(re.compile(r"\d"))
    gates[me.tenant].set()
    await expect(page.locator(".title .badge")).to_have_text("finished")
    await expect(figure(page, "Time left")).to_have_text("\N{EN DASH}")

    async with aclosing(aiter(me.runner.map(["row"] * 50, job_id="cut", concurrency=1, tenant=me.tenant))) as items:
        await anext(items)
    await settled(me)
    await page.get_by_role("link", name="Jobs").first.click()
    card = page.get_by_role("article", name="cut")
    await expect(card.locator(".badge")).to_have_text("stopped")
    completed = await me.runner.count(job="cut", status="completed", tenant=me.tenant)
    await expect(card.locator(".counts")).to_have_text(f"{completed} completed")
