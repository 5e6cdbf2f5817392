import io
import os
import re
import signal
import sys
import threading
from functools import partial
from random import Random

import pexpect
import pytest
from rich.console import Console

from greenroom import Agent, Chain, Context, OpenAIChat, Runner
from greenroom.cli.tree import RunTree
from greenroom.testing import Attempts, Drop, ScriptedModel, ScriptedServer, Wait, call


@pytest.fixture
def terminal(cli):
    """Starts `greenroom run` on a pseudo-terminal."""
    started = []

    def start(name):
        arguments = ["-m", "greenroom", "run", cli.target(name), "go", "--host", "local", "--run-id", "r"]
        settings = {"TERM": "xterm", "PROMPT_TOOLKIT_NO_CPR": "1", "PYTHONPATH": os.pathsep.join(sys.path)}
        # A suite that runs in the background passes an ignored SIGINT on to its children.
        heed_ctrl_c = partial(signal.signal, signal.SIGINT, signal.SIG_DFL)
        child = pexpect.spawn(
            sys.executable, arguments, env=os.environ | settings, encoding="utf-8", timeout=60, preexec_fn=heed_ctrl_c
        )
        child.logfile_read = io.StringIO()
        started.append(child)
        return child

    yield start
    for child in started:
        child.close(force=True)


def reply(child, prompt, keys):
    child.expect_exact(prompt)
    child.send(keys + "\r")
    # A prompt is drawn once more as it ends, and then bracketed paste is turned off.
    child.expect_exact("\x1b[?2004l")


def finish(child):
    child.expect(pexpect.EOF)
    return child.wait(), child.logfile_read.getvalue()


def test_the_prompt_edits_rejects_and_leaves_for_later(terminal, cli, effects):
    child = terminal("refunds")
    for prompt, keys in [
        ("[l]ater", ""),
        ("[l]ater", "e"),
        ("with:", "oops"),
        ("[l]ater", "e"),
        ("with:", '\x15{"order": "Z", "amount": 2}'),
        ("[l]ater", "r"),
        ("reason:", "too late"),
        ("[l]ater", "l"),
    ]:
        reply(child, prompt, keys)
    code, shown = finish(child)
    assert code == 3 and "JSON object" in shown and effects.all() == ["Z:2"]
    assert len(cli("inbox", "--json").json) == 1 and "too late" in cli("show", "r").out


def test_the_prompt_approves_a_call_for_the_session(terminal, effects):
    child = terminal("repeater")
    reply(child, "[s]ession-wide approve", "s")
    reply(child, "[l]ater", "l")
    assert finish(child)[0] == 3 and [each[0] for each in effects.all()] == ["A", "A"]


def test_the_prompt_settles_unknown_outcomes(terminal, cli, effects):
    child = terminal("courier")
    for prompt, keys in [
        ("[l]ater", "t"),
        ("[l]ater", "c"),
        ("result:", "left next door"),
        ("[l]ater", "r"),
        ("reason:", "lost for good"),
    ]:
        reply(child, prompt, keys)
    assert finish(child)[0] == 0 and sorted(map(effects.count, "ABC")) == [1, 1, 2]
    output = cli.resume("courier", "r").out
    assert all(each in output for each in ("delivered", "left next door", "lost for good"))


def test_text_cannot_steer_a_terminal(terminal):
    child = terminal("hostile")
    reply(child, "[l]ater", "a")
    code, shown = finish(child)
    assert code == 0 and "[red]x[/nope] :smile:" in shown
    assert not re.search("\x1b]0;|\x1b\\[2J|\x9b|\u202e", shown)


def test_ctrl_c_leaves_the_run_resumable(terminal, cli, effects):
    child = terminal("shipper")
    effects.block_until("ship")
    child.sendintr()
    child.expect_exact("Interrupted")
    effects.add("release")
    code, shown = finish(child)
    assert code == 130 and "Traceback" not in shown
    assert cli("show", "r", "--json").json["status"] == "running"
    assert cli.paste(re.search("resume [^\x1b\r]*", shown)[0]).out == "shipped\n" and effects.count("ship") == 1


async def frames_of(agent, store, keep=lambda event: True):
    tree, frames = RunTree(), []
    async with Runner(agent, store=store, host="local") as runner:
        async for event in runner.run("go"):
            tree.take(event)
            if keep(event):
                console = Console(file=io.StringIO(), width=40, height=12)
                console.print(tree)
                frames.append(console.file.getvalue())
    return frames


async def test_the_tree_streams_text_and_drops_what_is_retracted(store):
    heard = threading.Event()

    def listen(event):
        if event.type == "text" and "try" in event.text:
            heard.set()
        return True

    with ScriptedServer(Attempts(["first try", Wait(heard), Drop()], "second try")) as server:
        frames = await frames_of(Agent("lead", OpenAIChat("any", base_url=server.url)), store, listen)
    assert any("first try" in frame for frame in frames) and any("second try" in frame for frame in frames)
    assert not any("first" in frame and "second" in frame for frame in frames)


async def test_the_tree_shows_a_wait_and_how_each_child_stands(store):
    async def listen(name: str, ctx: Context) -> str:
        return await ctx.receive(name, str)

    helper = Chain(name="helper").then(listen).compile()

    async def direct(name: str, ctx: Context) -> str:
        child, _ = await ctx.spawn(helper, name), await ctx.spawn(helper, "never")
        await child.send(name, await ctx.receive("start", str))
        return await child.result()

    tree, frames = RunTree(), []
    async with Runner(Chain(name="lead").then(direct).compile(), store=store, host="local") as runner:
        async for event in runner.run("go", run_id="r"):
            tree.take(event)
            (console := Console(file=io.StringIO(), width=80, height=20)).print(tree)
            frames.append(frame := console.file.getvalue())
            if frame.count("… helper → run r.") == 2 and "… direct → waits for the message start" in frame:
                await runner.send("r", "start", "on", id="once")
        heard, dropped = await runner.children("r")
    assert f"✓ helper → run {heard.run_id}" in frames[-1] and f"■ helper → run {dropped.run_id}" in frames[-1]
    assert "waits" not in frames[-1]


async def test_the_calls_of_a_reply_are_shown_in_its_order_whichever_starts_first(store):
    async def count(number: int) -> int:
        return number

    model = ScriptedModel([call("count", number=number) for number in range(12)], "Done.")
    async with Runner(Agent("lead", model, tools=[count]), store=store, host="local") as runner:
        events = [event async for event in runner.run("go")]
    calls = [event for event in events if event.type == "tool_call"]
    for seed in range(5):
        tree, console = RunTree(), Console(file=io.StringIO(), height=40)
        for event in [events[0], *Random(seed).sample(calls, len(calls))]:
            tree.take(event)
        console.print(tree)
        assert re.findall(r"number=(\d+)", console.file.getvalue()) == [str(number) for number in range(12)]


async def test_the_tree_fits_the_terminal(store):
    async def count(number: int) -> str:
        return "a long\nresult " * 50

    model = ScriptedModel([call("count", number=number) for number in range(220)], "Done.")
    frames = await frames_of(Agent("lead", model, tools=[count]), store, lambda event: event.cursor % 50 == 0)
    assert any(re.search(r"and \d+ more", frame) for frame in frames)
    for lines in map(str.splitlines, frames):
        assert len(lines) < 12 and max(map(len, lines)) <= 40 and "lead" in lines[0]
