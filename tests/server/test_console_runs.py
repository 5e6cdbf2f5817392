"""The console's runs, graph, workers and shell, in real browsers, on one server with 100,000 runs."""

import re
import time
from datetime import UTC, datetime

import pytest
import pytest_asyncio
from console_site import KEY, MARKUP, RUNS, TENANT, Site, installed, launch_chromium
from firefox import ENTER, UP, firefox
from playwright.async_api import async_playwright, expect

from greenroom import Reject
from support import until

pytestmark = [pytest.mark.slow, pytest.mark.asyncio(loop_scope="module")]
shared = pytest_asyncio.fixture(scope="module", loop_scope="module")
fresh = pytest_asyncio.fixture(loop_scope="module")
expect.set_options(timeout=60_000)


@shared
async def chromium():
    async with async_playwright() as playwright, await launch_chromium(playwright) as launched:
        yield launched


@shared
async def site(tmp_path_factory):
    folder = tmp_path_factory.mktemp("console")
    async with Site(folder / "runs.db", folder) as started:
        await started.fill()
        yield started


@fresh
async def page(site, chromium):
    async with site.page(chromium) as opened:
        yield opened


@pytest.fixture
def name(request):
    """An id and a word that no other test uses."""
    return re.sub(r"\W", "-", request.node.name)[5:35]


async def go(page, fragment):
    """Returns once the last view has gone, since the next may have controls of the same names."""
    leave = """fragment => new Promise((resolve) => {
        new MutationObserver(() => resolve()).observe(document.querySelector("main"), { childList: true });
        location.hash = fragment;
    })"""
    await page.evaluate(leave, f"#/{fragment}")


async def press(page, button):
    await page.get_by_role("button", name=button, exact=True).press("Enter")


async def has_status(page, status):
    await expect(page.locator(".heading").get_by_role("status")).to_have_text(status)


def step(page, text):
    return page.get_by_role("treeitem").filter(has_text=text).last


def fact(page, title):
    return page.locator(".inspector .fact", has=page.get_by_role("heading", name=title, exact=True)).locator("pre")


async def output(site, run_id):
    return (await site.runner.attach(run_id, **TENANT)).output


async def lose_the_reply(route):
    await route.fetch()
    await route.abort()


async def check_listing(site, page):
    ids, total = page.locator("tbody .id"), page.locator("main").get_by_role("status")

    async def lists(**filters):
        found = await site.runner.runs(limit=50, **TENANT, **filters)
        await expect(ids).to_have_text([run.run_id for run in found])
        return found

    await expect(total).to_have_text(f"{await site.runner.count(**TENANT):,} runs")
    await page.get_by_label("Search").fill("café")
    await expect(ids).to_have_text(["oldest"])
    cost = (await site.runner.summary("oldest", **TENANT)).usage.cost
    row = rf"a lost café umbrella.*completed About a lost café umbrella.*\${float(cost):.3}$"
    await expect(page.locator("tbody tr")).to_have_text(re.compile(row))
    await page.get_by_label("Search").fill("role")
    await expect(page.get_by_text("No run matches")).to_be_visible()
    await page.get_by_role("link", name="Clear filters").click()
    await expect(page.get_by_label("Search")).to_have_value("")

    await page.get_by_label("Status").select_option("failed")
    await page.get_by_label("Root").fill("helpdesk")
    failed = {"status": "failed", "root": "helpdesk"}
    await expect(page).to_have_url(re.compile("status=failed&root=helpdesk"))
    first = await lists(**failed)
    await expect(total).to_have_text(f"{RUNS // 1000 + 1} runs")
    await expect(page.locator("tbody tr").first).to_contain_text("The model is down")
    await press(page, "Older")
    second = await lists(**failed, before=first[-1].run_id)
    await press(page, "Older")
    await expect(ids).to_have_text(["bad"])
    await page.reload()
    await page.get_by_role("link", name="a crash").click()
    await has_status(page, "failed")
    await page.go_back()
    await expect(ids).to_have_text(["bad"])
    await expect(page.get_by_role("link", name="a crash")).to_be_focused()
    await expect(page.get_by_label("Status")).to_have_value("failed")
    await press(page, "Newer")
    await expect(ids).to_have_text([run.run_id for run in second])

    await page.get_by_label("Job").fill("batch-3")
    assert len(await lists(**failed, job="batch-3")) == 10
    await page.get_by_label("Job").fill("")
    await page.get_by_label("Time").select_option("day")
    await expect(ids).to_have_text(["copy-100000", "copy-99000", "bad"])
    await page.get_by_label("Session").fill("s-bad")
    await expect(ids).to_have_text(["bad"])
    until = datetime.fromtimestamp((await site.runner.summary("copy-7", **TENANT)).created_at + 30, UTC)
    await go(page, f"runs?until={until:%Y-%m-%dT%H:%M:%SZ}")
    assert len(await lists(until=until)) == 7
    await page.get_by_label("From").fill("2999-01-01T00:00")
    await expect(total).to_have_text("0 runs")


async def test_runs_are_searched_filtered_and_paged_and_the_place_is_kept(site, page):
    await check_listing(site, page)


async def test_the_same_on_postgresql(postgres_url, tmp_path, chromium):
    async with Site(postgres_url, tmp_path) as site:
        await site.fill()
        async with site.page(chromium) as page:
            await check_listing(site, page)


async def test_by_keyboard_alone_a_failed_node_is_read_and_resumed_and_sent_a_message(site, page, name):
    async def tab_to(target):
        await expect(target).to_be_visible()
        for _ in range(40):
            if await target.evaluate("element => element === document.activeElement"):
                return
            above = "element => element.compareDocumentPosition(document.activeElement) & 4"
            await page.keyboard.press("Shift+Tab" if await target.evaluate(above) else "Tab")
        pytest.fail(f"Tab does not reach {target}")

    await site.runner.run(name, root="shop", run_id=name, **TENANT)
    await page.keyboard.press("/")
    await page.keyboard.type(f"{name}\n")
    await expect(page.locator("tbody tr")).to_have_count(1)
    await tab_to(page.get_by_role("link", name=name))
    await page.keyboard.press("Enter")
    await expect(fact(page, "Error")).to_contain_text("No stock")
    await expect(fact(page, "Input from parse#1")).to_contain_text('"copies": 2')
    await tab_to(page.get_by_role("tree"))
    await page.keyboard.press("ArrowUp")
    await expect(fact(page, "Input")).to_have_text(name)
    await expect(fact(page, "Output")).to_contain_text('"copies": 2')

    site.effects.add(f"stocked {name}")
    await tab_to(page.get_by_role("button", name="Resume"))
    await page.keyboard.press("Enter")
    await has_status(page, "waiting")
    await expect(page.get_by_label("Waiting for")).to_contain_text("The message payment")
    await tab_to(page.get_by_role("button", name="Send it"))
    await page.keyboard.press("Enter")
    await page.keyboard.type('{"amount": 14}')
    await tab_to(page.get_by_role("button", name="Send", exact=True))
    await page.keyboard.press("Enter")
    await has_status(page, "completed")
    assert await output(site, name) == "paid 14 of 14"


async def test_a_child_has_a_row_in_its_parents_page_and_a_page_of_its_own(site, page, name):
    await site.runner.run(7, root="market", run_id=name, **TENANT).recorded()
    await go(page, f"runs/{name}")
    await has_status(page, "waiting")
    (child,) = await site.runner.children(name, **TENANT)
    await expect(page.get_by_label("Children")).to_contain_text(re.compile("market/till.*waiting"))
    await expect(page.get_by_label("Waiting for")).to_contain_text(f"The end of {child.run_id}")
    await step(page, "till").click()
    await expect(page.locator(".inspector")).to_contain_text("waiting")
    await page.locator(".inspector").get_by_role("link", name=child.run_id).click()
    await press(page, "Send it")
    await page.get_by_label("Value, as JSON").fill('{"amount": 7}')
    await press(page, "Send")
    await has_status(page, "completed")
    await page.get_by_role("link", name=name, exact=True).click()
    await expect(page.get_by_label("Children")).to_contain_text("completed")
    assert await output(site, name) == "paid 7 of 7"


async def test_a_message_or_a_fork_whose_reply_was_lost_is_made_once(site, page, name):
    site.effects.add(f"stocked {name}")
    await site.runner.run(name, root="shop", run_id=name, **TENANT).recorded()
    await go(page, f"runs/{name}")
    await press(page, "Send it")
    value, problem = page.get_by_label("Value, as JSON"), page.locator("dialog .problem:visible")
    await value.fill("nonsense")
    await press(page, "Send")
    await expect(problem).to_contain_text("must be JSON")
    await value.fill('"nonsense"')
    await press(page, "Send")
    await expect(page.get_by_label("Waiting for")).to_contain_text("did not fit")
    await expect(page.get_by_role("dialog")).to_have_count(0)
    await press(page, "Send a message")
    await page.get_by_label("Name").fill("payment")
    await value.fill('{"amount": 3}')
    await page.route("**/messages", lose_the_reply, times=1)
    await press(page, "Send")
    await expect(problem).to_contain_text("cannot be reached")
    await has_status(page, "completed")
    # A second message would be refused, since the run has ended.
    await press(page, "Send")
    await expect(page.get_by_role("dialog")).to_have_count(0)

    before = await site.runner.count(**TENANT)
    await step(page, "collect").click()
    await press(page, "Fork from here")
    await page.route("**/fork", lose_the_reply, times=1)
    await press(page, "Fork")
    await expect(problem).to_contain_text("cannot be reached")
    await press(page, "Fork")
    await expect(page.locator(".heading")).to_contain_text(f"forked from {name}")
    await has_status(page, "waiting")
    (fork,) = await site.runner.runs(limit=1, **TENANT)
    await site.runner.send(fork.run_id, "payment", {"amount": 4}, **TENANT)
    assert [await output(site, name), await output(site, fork.run_id)] == ["paid 3 of 14", "paid 4 of 14"]
    assert (await site.runner.count(**TENANT), site.effects.count(f"parsed {name}")) == (before + 1, 1)


async def test_a_run_at_work_shows_live_time_tokens_and_cost(site, page, name):
    await site.runner.run(name, root="digger", run_id=name, **TENANT).recorded()
    await go(page, f"runs/{name}")
    await expect(step(page, "site:")).to_have_text(re.compile(r"\d s$"))
    usage = (await site.runner.summary(name, **TENANT)).usage
    await expect(page.locator(".stats")).to_contain_text(f"Tokens{usage.tokens}Cost${float(usage.cost):.3}")
    site.effects.add(f"dug {name}")
    await expect(step(page, "a bone")).to_have_attribute("data-status", "completed")


async def test_a_run_is_paused_and_resumed_and_another_is_steered(site, page, name):
    site.effects.add(f"stocked {name}")
    await site.runner.run(name, root="shop", run_id=name, **TENANT).recorded()
    await go(page, f"runs/{name}")
    await has_status(page, "waiting")
    for button, status in ("Pause", "paused"), ("Resume", "waiting"):
        await press(page, button)
        await has_status(page, status)
        assert (await site.runner.summary(name, **TENANT)).status == status

    paused = await site.runner.run("Fix", root="writer", session=name, files={"notes.md": "teh"}, **TENANT)
    await go(page, f"runs/{paused.run_id}")
    await press(page, "Steer")
    await page.get_by_role("textbox", name="Message").fill("Mind the commas")
    await press(page.get_by_role("dialog"), "Steer")
    await expect(page.get_by_role("dialog")).to_have_count(0)
    await site.runner.resume(paused.run_id, {paused.interrupts[0].id: Reject("Not yet", by="Ann")}, **TENANT)
    await expect(page.get_by_label("Decisions")).to_contain_text("Rejected by Ann: publishNot yet")
    await has_status(page, "completed")
    assert (await site.runner.requests(paused.run_id, **TENANT))[-1].messages[-1].text == "Mind the commas"


async def test_a_second_tab_sees_a_cancel_and_what_it_could_not_stop(site, page, chromium, name):
    await site.runner.run("blast", root="digger", run_id=name, session=name, **TENANT).recorded()
    await site.effects.wait_for("fuse lit")
    try:
        async with site.page(chromium) as other:
            for tab in page, other:
                await go(tab, f"runs/{name}")
            await press(other, "Steer")
            await other.get_by_role("textbox", name="Message").fill("Go deeper")
            await press(page, "Cancel run")
            await press(page, "Back")
            assert (await site.runner.summary(name, **TENANT)).status == "running"
            await press(page, "Cancel run")
            await page.get_by_label("Why").fill("Too loud")
            await press(page, "Cancel it")
            for tab in page, other:
                await expect(tab.locator(".warning")).to_have_text(re.compile("may still take effect: .*blast"))
            await expect(step(page, "blast")).to_contain_text("Could not be stopped")
            await press(other.get_by_role("dialog"), "Steer")
            await expect(other.get_by_role("dialog")).to_contain_text("no run in progress")
            await expect(other.get_by_role("textbox", name="Message")).to_have_value("Go deeper")
    finally:
        site.effects.add("bang")
    assert (await site.runner.attach(name, **TENANT)).error.message == "Too loud"


async def test_a_deep_agent_shows_its_plan_its_requests_and_its_files_as_text(site, page, name):
    files = {"notes.md": "# Notes\nteh cat\n", "other.txt": "untouched"}
    await site.runner.run(f"Fix {MARKUP}", root="writer", run_id=name, files=files, **TENANT)
    await go(page, f"runs/{name}")
    await expect(page.get_by_label("Plan").get_by_role("listitem")).to_have_text(["Revise the notes", "Publish"])
    await expect(page.locator(".viewer :is(.removed, .added)")).to_have_text(["-teh cat", "+the cat"])
    await page.get_by_label("Whole file").check()
    await expect(page.get_by_label("Content")).to_have_text("# Notes\nthe cat")
    await page.get_by_role("button", name="out/a #1.html").click()
    await expect(page.get_by_label("Content")).to_have_text(MARKUP)

    await step(page, "→ publish").click()
    await page.reload()
    request = (await site.runner.requests(name, **TENANT))[-1]
    await expect(fact(page, "system")).to_have_text(request.messages[0].text)
    await expect(fact(page, "user")).to_have_text(f"Fix {MARKUP}")
    await page.get_by_text("As JSON", exact=True).click()
    await expect(page.locator(".request")).to_contain_text(request.digest)
    await expect(page.get_by_label("Content")).to_have_text(re.compile(re.escape(f"+{MARKUP}")))
    assert await page.locator("main img, #planted").count() == 0


async def test_ten_thousand_steps_are_all_in_reach_and_few_are_in_the_page(site, page, name):
    await site.runner.run(10_000, root="counter", run_id=name, **TENANT)
    await go(page, f"runs/{name}")
    await expect(page.locator(".steps .total")).to_have_text("10,002")
    await page.get_by_role("tree").press("End")
    await expect(fact(page, "Output")).to_have_text(str(9999**2))
    await expect(fact(page, "Input")).to_contain_text("9999")
    assert await page.get_by_role("treeitem").count() < 100
    await page.get_by_label("Find steps").fill("square#5001")
    await expect(page.locator(".steps .total")).to_have_text("1 of 10,002")
    await step(page, "square").click()
    await expect(fact(page, "Output")).to_have_text(str(5000**2))
    await page.get_by_label("Find steps").fill("")
    for _ in "up", "fold":
        await page.get_by_role("tree").press("ArrowLeft")
    await expect(page.get_by_role("treeitem")).to_have_count(2)


async def test_a_restart_is_shown_and_survived_and_a_key_that_it_ended_is_asked_for(site, page, name):
    site.effects.add(f"stocked {name}")
    await site.runner.run(name, root="shop", run_id=name, **TENANT).recorded()
    await page.set_viewport_size({"width": 420, "height": 400})
    await go(page, f"runs/{name}")
    await has_status(page, "waiting")
    await site.stop()
    try:
        await expect(page.locator("#trouble")).to_contain_text("cannot be reached")
        await page.get_by_role("tree").scroll_into_view_if_needed()
        await expect(page.locator("#trouble")).to_be_in_viewport()
    finally:
        await site.start()
    await expect(page.locator("#trouble")).to_be_hidden()
    await site.runner.send(name, "payment", {"amount": 1}, **TENANT)
    await expect(page.locator("[role=treeitem][data-status=completed]")).to_have_count(4)
    assert (await output(site, name), site.effects.count(f"parsed {name}")) == ("paid 1 of 14", 1)

    await go(page, "runs?session=s-good")
    await expect(page.locator("tbody .id")).to_have_text(["good"])
    await site.stop()
    await site.start(key=f"new-{KEY}")
    try:
        await expect(page.get_by_text("no longer accepts your key")).to_be_visible()
        await page.keyboard.type(f"{KEY}\n")
        await expect(page.get_by_text("does not know this key")).to_be_visible()
        await page.get_by_label("API key").fill(f"\u201cnew-{KEY}\u201d")
        await page.keyboard.press("Enter")
        await expect(page.locator("tbody .id")).to_have_text(["good"])
        await press(page, "Sign out")
        await page.reload()
        await expect(page.get_by_role("heading", name="Sign in")).to_be_visible()
        assert KEY not in await page.evaluate("JSON.stringify([sessionStorage, localStorage, location.href])")
    finally:
        await site.stop()
        await site.start()


# The names of whatever overlaps: two boxes, a box and a label, or a box and a point on an arrow.
COLLISIONS = """() => {
    const all = (selector) => [...document.querySelectorAll(`.graph ${selector}`)];
    const spot = (path, length) => path.getPointAtLength(length).matrixTransform(path.getScreenCTM());
    const along = (path) => Array.from({ length: path.getTotalLength() }, (_, at) => spot(path, at));
    const points = all(".arrow").flatMap(along);
    const boxes = all("[data-kind]:not([data-kind=graph]), .graph .label");
    const others = (box) => boxes.filter((each) => each !== box).map((each) => each.getBoundingClientRect());
    return boxes.filter((box) => {
        const { left, right, top, bottom } = box.getBoundingClientRect();
        const spots = box.matches(".label") ? [] : points.map(({ x, y }) => new DOMRect(x, y));
        const hits = (it) => it.right > left + 2 && it.left < right - 2 && it.bottom > top + 2 && it.top < bottom - 2;
        return left < 0 || right > innerWidth || [...others(box), ...spots].some(hits);
    }).map((box) => box.textContent);
}"""


async def test_graphs_show_order_and_types_and_nothing_overlaps_at_420_px(page):
    await page.set_viewport_size({"width": 420, "height": 800})
    await go(page, "graph")
    expected = {"shop": "price.*Order → int", "writer": r"publish \(approval\)", "press": "up to 3 rounds"}
    for root, text in expected.items():
        await page.get_by_label("Root").select_option(root)
        await expect(page.locator(".graph")).to_contain_text(re.compile(text))
        assert await page.evaluate(COLLISIONS) == []
    await page.reload()
    names = [page.locator(".graph .name", has_text=name) for name in ("draft", "facts", "revise", "print")]
    tops = [(await each.bounding_box())["y"] for each in names]
    assert tops == sorted(set(tops))


async def test_workers_and_schedules_are_listed_and_no_view_is_wider_than_a_phone(site, page):
    (worker,) = await site.runner.workers()
    tick = site.runner.schedules[0].run_id(time.time())
    await site.runner.run("Leap day", run_id=tick, **TENANT)
    await page.set_viewport_size({"width": 420, "height": 800})
    views = {"workers": worker.name, "schedules": tick, "runs": "helpdesk", "runs/oldest": "About a lost"}
    for view, text in views.items():
        await go(page, view)
        await expect(page.locator("main").get_by_text(text).locator("visible=true").first).to_be_visible()
        assert await page.evaluate("document.documentElement.scrollWidth") <= 420

    light = await page.evaluate(background := "getComputedStyle(document.documentElement).backgroundColor")
    await page.get_by_label("Theme").select_option("Dark")
    await page.reload()
    await has_status(page, "completed")
    assert await page.evaluate(background) != light


async def test_the_main_path_in_firefox_by_keyboard(site, tmp_path, name):
    await site.runner.run(name, root="shop", run_id=name, **TENANT)
    files = {"notes.md": "teh cat\n"}
    await site.runner.run(MARKUP, root="writer", run_id="firefox-files", files=files, **TENANT)
    async with firefox(installed("firefox-esr"), tmp_path) as tab:
        await tab.open(site.url)
        await tab.shows("h1", "Sign in")
        await tab.type(KEY + ENTER)
        await tab.shows("tbody", "my parcel")
        await tab.type(f"/{name}{ENTER}")
        await until(lambda: tab.evaluate("document.querySelectorAll('tbody tr').length === 1"))
        await tab.tab_to("tbody a", name)
        await tab.type(ENTER)
        await tab.shows(".inspector", "Input from parse#1")
        await tab.tab_to("[role=tree]", "parse")
        await tab.type(UP)
        await tab.shows(".inspector", "Output")
        site.effects.add(f"stocked {name}")
        await tab.tab_to("button", "Resume", backwards=True)
        await tab.type(ENTER)
        await tab.tab_to("button", "Send it")
        await tab.type(ENTER + '{"amount": 9007199254740993}')
        await tab.tab_to("dialog button", "Send")
        await tab.type(ENTER)
        await tab.shows(".heading", "completed")
        assert await output(site, name) == "paid 9007199254740993 of 14"

        await tab.open(f"{site.url}#token={KEY}", width=420)
        await tab.shows("tbody", MARKUP)
        await tab.evaluate("location.hash = '#/runs/firefox-files?step=writer/model%231'")
        await tab.shows(".request", MARKUP)
        await tab.shows(".added", "+the cat")
        assert await tab.evaluate("document.documentElement.scrollWidth") <= 420
        await tab.evaluate("location.hash = '#/graph?root=press'")
        await tab.shows(".graph", "up to 3 rounds")
        assert await tab.evaluate(f"({COLLISIONS})()") == []
        assert not tab.faults
