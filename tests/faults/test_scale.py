"""Many runs at once, and none held back by another."""

import asyncio
import os
import re
import sys
import threading
from contextlib import suppress
from pathlib import Path

import psutil
import pytest
import uv

from greenroom import Agent, OpenAIChat
from greenroom.runner.client.run import READER_BUFFER
from greenroom.testing import ScriptedModel, ScriptedServer, Wait, call
from support import last_results

PROJECT = Path(__file__).parents[2]
local_only = pytest.mark.parametrize("host", ["local"], indirect=True)


async def pieces_of(events):
    return [event.text async for event in events if event.type == "text"]


async def test_a_blocking_tool_holds_up_no_stream_tool_or_cancel(runner_for, effects):
    def block() -> str:
        effects.add("blocking")
        effects.block_until("release")
        return "unblocked"

    def echo() -> str:
        return "one two three"

    def reply(messages):
        if messages[-1].role == "tool":
            return last_results(messages)
        return ["Hm", Wait(60)] if messages[0].text == "dawdle" else call(messages[0].text)

    async with runner_for(Agent("clerk", ScriptedModel(reply), tools=[block, echo])) as runner:
        blocked, dawdling = runner.run("block"), runner.run("dawdle")
        await effects.wait_for("blocking")
        streams = await asyncio.gather(*(pieces_of(runner.run("echo")) for _ in range(100)))
        assert {"".join(pieces) for pieces in streams} == {"one two three"}
        assert (await dawdling.cancel()).status == "cancelled"
        effects.add("release")
        assert (await blocked).output == "unblocked"


@local_only
async def test_a_stalled_reader_costs_a_bounded_buffer_and_misses_nothing(runner_for):
    # Each part waits until the second reader has had the last, so that reader never falls a whole buffer behind.
    part, gates = " word" * (READER_BUFFER // 2), [threading.Event() for _ in range(7)]
    text, ended = part * 6, gates[-1]
    long = ["So", *(each for gate in gates[:-1] for each in (Wait(gate), part)), Wait(ended)]
    model = ScriptedModel(lambda messages: long if messages[0].text == "long" else "a few words")

    async def keep_up(run):
        heard = ""
        async for event in run:
            heard += event.text if event.type == "text" else ""
            if heard == "So" + text:
                return
            gates[len(heard) // len(part)].set()

    async with runner_for(Agent("clerk", model)) as runner:
        run = runner.run("long")
        reader = aiter(run)
        while (await anext(reader)).type != "text":
            pass
        others = [pieces_of(runner.run("short")) for _ in range(1000)]
        # The long reply has not ended, so its second reader can only have had the text live.
        _, *heard = await asyncio.gather(keep_up(run), *others)
        assert {"".join(pieces) for pieces in heard} == {"a few words"}
        ended.set()
        await run
        rest = await pieces_of(reader)
    assert "".join(rest) == text and len(rest) < 2 * READER_BUFFER


@local_only
@pytest.mark.parametrize("calls", [10, 100, 2000])
@pytest.mark.slow
async def test_every_call_is_open_at_once(runner_for, calls):
    arrived, everyone = [], asyncio.Event()

    async def reply(messages):
        arrived.append(messages[0].text)
        if len(arrived) == calls:
            everyone.set()
        await everyone.wait()
        return messages[0].text

    with ScriptedServer(reply) as server:
        async with runner_for(Agent("clerk", OpenAIChat("any", base_url=server.url))) as runner:
            results = await asyncio.gather(*(runner.run(str(number)) for number in range(calls)))
    assert [each.output for each in results] == [str(number) for number in range(calls)] and len(arrived) == calls


@pytest.mark.parametrize("launcher", ["python", "uv run"])
@pytest.mark.slow
async def test_the_quick_start_runs_offline_in_the_environment_it_was_started_in(launcher, tmp_path):
    (tmp_path / "main.py").write_text(re.search(r"```python\n(.*?)```", (PROJECT / "README.md").read_text(), re.S)[1])
    uv_run = [uv.find_uv_bin(), "run", "--offline", "--no-sync", "--project", PROJECT, "python"]
    launchers, packages = set(), set()

    def reply(messages):
        if messages[-1].role != "tool":
            return call("refund", order_id="A", amount=40) if messages[0].text == "A" else call("clerk", request="A")
        for child in psutil.Process(process.pid).children(recursive=True):
            with suppress(psutil.Error):
                launchers.add(child.name())
                if child.name().startswith("ray::"):
                    packages.update(each.path for each in child.memory_maps() if "_raylet" in each.path)
        return last_results(messages)

    with ScriptedServer(reply) as server:
        settings = {name: value for name, value in os.environ.items() if not name.startswith(("RAY_", "OPENAI_"))}
        settings |= {"OPENAI_BASE_URL": server.url, "UV_PROJECT_ENVIRONMENT": sys.prefix}
        process = await asyncio.create_subprocess_exec(
            *(uv_run if launcher == "uv run" else [sys.executable]),
            "main.py",
            cwd=tmp_path,
            env=settings | {"UV_CACHE_DIR": str(tmp_path / "cache")},
            stdout=asyncio.subprocess.PIPE,
        )
        try:
            assert (await process.communicate())[0] == b"Refunded 40.0 for A.\n"
        finally:
            with suppress(ProcessLookupError):
                process.terminate()
    assert "uv" not in launchers and not list(tmp_path.rglob("pyvenv.cfg"))
    assert packages and all(Path(each).is_relative_to(Path(sys.prefix).resolve()) for each in packages)
