import io

import pytest
from rich.console import Console

from greenroom import Agent, Approve, Context, Runner, tool
from greenroom.cli.screen import Screen
from greenroom.cli.watching import watch
from greenroom.testing import ScriptedModel, call


def note(todos: list[dict[str, str]], ctx: Context) -> str:
    ctx.emit({"todos": todos})
    return "noted"


def survey() -> str:
    return "three rooms"


@tool(approval=True)
def paint() -> str:
    return "painted"


async def watched(run, animated):
    """What is left on the screen."""
    screen = Screen()
    screen.animated, screen.notes = animated, Console(file=io.StringIO(), width=60, height=14)
    return await watch(screen, run), screen.notes.file.getvalue()


def plan(**statuses):
    return call("note", todos=[{"text": text, "status": status} for text, status in statuses.items()])


@pytest.mark.parametrize("animated", [True, False])
async def test_the_plan_is_shown_and_the_tree_remembers_across_a_resume(store, animated):
    script = plan(Look="in_progress"), call("survey"), plan(Look="done", Paint="in_progress", Rest="pending")
    agent = Agent("lead", ScriptedModel(*script, call("paint"), "Done."), tools=[note, survey, paint])
    async with Runner(agent, store=store, host="local") as runner:
        paused, before = await watched(runner.run("go"), animated)
        _, after = await watched(runner.resume(paused.run_id, {paused.interrupts[0].id: Approve()}), animated)
    for part in "[x] Look", "[>] Paint", "[ ] Rest", "three rooms":
        assert (before.count(part), after.count(part)) == (1, int(animated))
    assert ("[>] Look" in before) != animated and "painted" in after


async def test_a_long_plan_fits_and_stays_text(store):
    steps = {f"step {number} \x1b[2J": "done" if number < 30 else "pending" for number in range(50)}
    model = ScriptedModel(plan(**steps), plan(Odd="unheard of"), [call("survey")] * 20, "Done.")
    async with Runner(Agent("lead", model, tools=[note, survey]), store=store, host="local") as runner:
        _, shown = await watched(runner.run("go"), animated=True)
    assert "[ ] step 30" in shown and "30 of 50 done" in shown and "\x1b" not in shown
    assert len(shown.splitlines()) < 14
