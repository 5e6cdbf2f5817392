"""What a trivial command costs in a Sandbox, beside bare bubblewrap: `python -m benchmarks.sandbox`."""

import asyncio
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Sequence
from itertools import pairwise
from pathlib import Path

from greenroom import Agent, Message, Runner, Sandbox
from greenroom.testing import Reply, ScriptedModel, call

COMMANDS, LARGE = 100, 20_000
MAX_TIMES_BARE = 3
# Two medians of the same thing differ by this much on a busy machine.
NOISE = 1.25


def bare() -> float:
    system = [word for path in ("/usr", "/bin", "/lib", "/lib64") for word in ("--ro-bind-try", path, path)]
    command = ["bwrap", "--unshare-all", *system, "--proc", "/proc", "--dev", "/dev", "bash", "-c", "true"]
    times = [time.perf_counter()]
    for _ in range(COMMANDS):
        subprocess.run(command, check=True)
        times.append(time.perf_counter())
    return statistics.median(after - before for before, after in pairwise(times))


async def sandboxed(files: int) -> list[float]:
    """The seconds from each model call to the next, so with the journal's commits, for two runs in turn."""
    times: list[float] = []

    def script(messages: Sequence[Message]) -> Reply:
        times.append(time.perf_counter())
        assert not any(result.is_error for result in messages[-1].tool_results)
        return call("shell", command="true") if len(messages) <= COMMANDS else "Done"

    with tempfile.TemporaryDirectory() as scratch:
        for index in range(files):
            (folder := Path(scratch, "project", str(index // 100))).mkdir(parents=True, exist_ok=True)
            (folder / f"{index}.py").write_text(f"number = {index}\n")
        tools = Sandbox(Path(scratch, "project")).tools
        agent = Agent("coder", ScriptedModel(script), tools=tools, max_iterations=COMMANDS)
        async with Runner(agent, host="local", store=f"{scratch}/runs.db") as runner:
            for _ in range(2):
                assert (await runner.run("Go")).output == "Done"
    return [after - before for before, after in pairwise(times)]


def main() -> int:
    print(f"bare bubblewrap: {(baseline := bare()) * 1000:.1f} ms")
    medians = []
    for files in 10, LARGE:
        times = asyncio.run(sandboxed(files))
        medians.append(statistics.median(times))
        print(
            f"{files:,} files: {medians[-1] * 1000:.1f} ms a command; the first on a node {times[0] * 1000:.0f} ms, "
            f"the first of a later run {times[len(times) // 2 + 1] * 1000:.0f} ms"
        )
    small, large = medians
    return 0 if max(medians) <= MAX_TIMES_BARE * baseline and large <= NOISE * small else 1


if __name__ == "__main__":
    sys.exit(main())
