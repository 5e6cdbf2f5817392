"""Workers as real processes: their commands, signals and deaths."""

import asyncio
import json
import os
import signal
import subprocess
import sys
from contextlib import contextmanager
from pathlib import Path

import pytest

from greenroom import Operations, Runner
from support import until

PROGRAM = """
import asyncio, os, sys
from greenroom import Agent, Chain, Runner
from greenroom.testing import ScriptedModel
from support import Effects

effects = Effects(os.environ["EFFECTS"])

async def hold(text: str) -> str:
    effects.add("began")
    await effects.wait_for("release")
    return text

holder = Chain(str, str, name="holder").then(hold).compile()
greeter = Agent("greeter", ScriptedModel("Hello."))

async def main():
    for module in "greenroom.stores.sql", "greenroom.runner.coordinator.service":
        sys.modules[module].LEASE_SECONDS = 3
    async with Runner(holder, store="runs.db", host=sys.argv[1]) as runner:
        await runner.run("held", run_id="r")

if __name__ == "__main__":
    asyncio.run(main())
"""
WORKER = "-m greenroom worker app.py:holder app.py:greeter --host local --store runs.db --code-version v7"


@pytest.fixture
def start(tmp_path, effects, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("EFFECTS", str(effects.path))
    monkeypatch.setenv("PYTHONPATH", os.pathsep.join(sys.path))
    Path("app.py").write_text(PROGRAM)

    @contextmanager
    def start(arguments):
        pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE}
        with subprocess.Popen([sys.executable, *arguments.split()], text=True, **pipes) as process:
            try:
                yield process
            finally:
                process.kill()

    return start


def holder():
    exec(PROGRAM, app := {"__name__": "app"})
    return app["holder"]


async def stop(process):
    process.terminate()
    while "Stopping" not in (line := await asyncio.to_thread(process.stderr.readline)):
        assert line


@pytest.mark.slow
async def test_the_commands_queue_serve_and_list(start, store):
    def output(arguments):
        with start(f"-m greenroom {arguments} --store runs.db") as process:
            return process.communicate()[0]

    async with Operations(store) as operations:
        with start(WORKER) as worker:
            await until(operations.workers)
            assert output("submit greeter Hi --wait") == "Hello.\n"
            assert json.loads(output("submit greeter Hi --max-model-calls 0 --wait --json"))["status"] == "failed"
            assert output("submit holder text --run-id r") == "r\n"
            listing = json.loads(output("workers --json"))
            assert [(each["roots"], each["version"]) for each in listing["workers"]] == [(["greeter", "holder"], "v7")]
            assert listing["versions"] == [{"root": "holder", "version": "v7", "runs": 1}]
            await stop(worker)
            worker.terminate()
            assert await asyncio.to_thread(worker.wait) == 130


@pytest.mark.parametrize(
    ("arguments", "code"),
    [(WORKER, 0), ("app.py local", -signal.SIGTERM), ("app.py ray", -signal.SIGTERM)],
    ids=["worker", "script", "script on Ray"],
)
@pytest.mark.slow
async def test_sigterm_lets_a_tool_finish(start, store, effects, arguments, code):
    async with Runner(holder(), store=store, host="local") as runner:
        with start(arguments) as process:
            if arguments == WORKER:
                await runner.submit("holder", "held", run_id="r").recorded()
            await effects.wait_for("began")
            await stop(process)
            effects.add("release")
            assert await asyncio.to_thread(process.wait) == code
        assert (await runner.resume("r")).output == "held"
    assert effects.count("began") == 1


SIGNALLED_WHILE_OPENING = """
import asyncio, signal
from greenroom import Runner
from app import greeter

async def deps():
    signal.raise_signal(signal.SIGTERM)
    await asyncio.Event().wait()

Runner(greeter, store="runs.db", host="local", deps=deps).run_sync("Hi")
"""


def test_sigterm_ends_a_program_whose_runner_is_still_opening(start):
    Path("opening.py").write_text(SIGNALLED_WHILE_OPENING)
    with start("opening.py") as process:
        assert process.wait(timeout=30) == -signal.SIGTERM


@pytest.mark.parametrize("way", [Runner.work, Runner.recover])
@pytest.mark.slow
async def test_a_dead_owners_run_is_taken_up_once_its_lease_is_over(start, store, effects, way):
    async with Runner(holder(), store=store, host="local") as runner:
        with start("app.py local"):
            await effects.wait_for("began")
            await asyncio.wait([task := asyncio.create_task(way(runner))], timeout=0.2)
        assert [each.kind for each in (await runner.attach("r")).interrupts] == ["unknown_outcome"]
    await task


@pytest.mark.slow
@pytest.mark.parametrize("flags", [[], ["--kill"]], ids=["sigterm", "kill"])
def test_a_rolling_deploy(flags, own_postgres):
    command = [sys.executable, "-m", "benchmarks.deploy", "--tool-seconds", "2", *flags]
    done = subprocess.run(command, cwd=Path(__file__).parents[2], capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr
