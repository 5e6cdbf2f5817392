import asyncio
import os
import subprocess
import sys

import psutil
import pytest

from greenroom import Agent, Approve, DefinitionError, Reject, python_tool, shell_tool
from greenroom.core.reaper import reap
from greenroom.testing import ScriptedModel, call
from support import Effects, last_results, until

local_only = pytest.mark.parametrize("host", ["local"], indirect=True)
# A child, one in a session of its own whose parent has gone, and one with an empty environment.
FAMILY = """
sleep 100 & echo $! >> pids
(setsid sleep 100 & echo $! >> pids)
(env -i sleep 100 & echo $! >> pids)
echo started; echo ready >> ready
"""


def operator(*tools):
    """Calls the tool that the request's first word names, with the rest."""

    def play(messages):
        if messages[-1].role == "tool":
            return last_results(messages)
        name, _, source = messages[-1].text.partition(" ")
        return call(name, **{"code" if name == "python" else "command": source})

    return Agent("operator", ScriptedModel(play), tools=tools)


def survivors(folder):
    pids = [int(each) for each in (folder / "pids").read_text().split()]
    assert len(pids) == 3
    return [p for p in psutil.process_iter(["status"]) if p.pid in pids and p.info["status"] != "zombie"]


def test_a_family_whose_leader_has_died_is_ended_whole(tmp_path):
    env = {**os.environ, "GREENROOM_TEST_FAMILY": "1"}
    subprocess.run(["sh", "-c", FAMILY], cwd=tmp_path, env=env, start_new_session=True, check=True)
    assert len(survivors(tmp_path)) == 3
    reap("GREENROOM_TEST_FAMILY", 0)
    psutil.wait_procs(survivors(tmp_path), timeout=20)
    assert not survivors(tmp_path)


async def test_a_command_is_gated_limited_and_leaves_nothing_behind(runner_for, tmp_path):
    async def deps():
        os.environ["SHOP_TOKEN"] = "hunter2"

    tools = shell_tool(tmp_path, env={"GIVEN": "yes"}), shell_tool(tmp_path, name="hasty", approval=False, timeout=1)
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("SHOP_TOKEN", "hunter2")
        async with runner_for(operator(*tools), deps=deps) as runner:
            paused = await runner.run("shell env | tee seen")
            assert paused.status == "paused" and not (tmp_path / "seen").exists()
            seen = (await runner.resume(paused.run_id, {paused.interrupts[0].id: Approve()})).output
            assert seen == (tmp_path / "seen").read_text() and "GIVEN=yes" in seen and "PATH=" in seen
            assert "hunter2" not in seen and "RAY_" not in seen

            late = (await runner.run(f"hasty {FAMILY} wait")).output
            assert "time limit of 1 seconds" in late and "started" in late and not survivors(tmp_path)

            (tmp_path / "pids").unlink()
            paused = await runner.run(f"shell {FAMILY} wait")
            run = runner.resume(paused.run_id, {paused.interrupts[0].id: Approve()})
            await Effects(tmp_path / "ready").wait_for("ready", times=2)
            await run.cancel()
            await until(lambda: not survivors(tmp_path), 20)


@local_only
async def test_results_say_what_happened(runner_for, tmp_path):
    tools = shell_tool(tmp_path, approval=False, max_output=100), python_tool(tmp_path, approval=False)
    expected = {
        "shell echo oops >&2; exit 3": "Exit code 3.\noops",
        "shell cat": "printed nothing",
        "shell kill -9 $$": "signal 9",
        r"shell printf 'a\377b'": "a\ufffdb",
        "shell echo \0": "Nothing ran",
        "shell echo first; head -c 5000000 /dev/zero | tr '\\0' x; echo last": "4,999,911 bytes of output left out",
        f"shell {FAMILY}": "started",
        "python import os; print('é', os.getcwd())": f"é {tmp_path}",
        "python 1 / 0": "ZeroDivisionError",
    }
    async with runner_for(operator(*tools)) as runner:
        outputs = [result.output for result in await asyncio.gather(*map(runner.run, expected))]
    for output, part in zip(outputs, expected.values(), strict=True):
        assert part in output
    assert "first" in outputs[5] and "last" in outputs[5] and len(outputs[5]) < 200
    assert not survivors(tmp_path)


@local_only
async def test_rejected_code_never_runs(runner_for, tmp_path):
    async with runner_for(operator(python_tool(tmp_path))) as runner:
        paused = await runner.run("python open('made', 'w')")
        assert "not now" in (await runner.resume(paused.run_id, {paused.interrupts[0].id: Reject("not now")})).output
    assert not (tmp_path / "made").exists()


async def test_a_command_dies_with_a_killed_program(tmp_path):
    program = f"""
from greenroom import Agent, Runner, shell_tool
from greenroom.core.reaper import reap
from greenroom.testing import ScriptedModel, call
model = ScriptedModel(call("shell", command={FAMILY.replace("env -i", "")!r} + "wait"))
Runner(Agent("operator", model, tools=[shell_tool(".", approval=False)]), host="local").run_sync("go")
"""
    with subprocess.Popen([sys.executable, "-c", program], cwd=tmp_path) as process:
        try:
            await Effects(tmp_path / "ready").wait_for("ready")
            assert survivors(tmp_path)
        finally:
            process.kill()
    await until(lambda: not survivors(tmp_path), 20)


def test_a_wrong_definition_is_refused(tmp_path):
    with pytest.raises(DefinitionError, match="not a folder"):
        shell_tool(tmp_path / "missing")
    with pytest.raises(DefinitionError, match="timeout must be"):
        python_tool(tmp_path, timeout=0)
    with pytest.raises(DefinitionError, match="'PORT' is not"):
        shell_tool(tmp_path, env={"PORT": 80})


async def test_a_killed_program_leaves_no_orphan_of_a_command(tmp_path):
    program = f"""
import asyncio
from greenroom import Agent, shell_tool
from greenroom.core.reaper import reap
from greenroom.testing import ScriptedModel, call
model = ScriptedModel(call("shell", command={FAMILY + "wait"!r}), "Done.")
asyncio.run(Agent("operator", model, tools=[shell_tool(".", approval=False)]).invoke("go"))
"""
    with subprocess.Popen([sys.executable, "-c", program], cwd=tmp_path) as process:
        try:
            await Effects(tmp_path / "ready").wait_for("ready")
        finally:
            process.kill()
    await until(lambda: not survivors(tmp_path), 10)
