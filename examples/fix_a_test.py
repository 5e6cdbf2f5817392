"""A DeepAgent fixes a failing test in a sandbox. It needs no approval, and the repository stays as it is.

python examples/fix_a_test.py
greenroom files fix --folder calculator --apply

Kill it at any point and run it again: it goes on from its last finished command.
"""

import asyncio
import subprocess
from collections.abc import Sequence
from pathlib import Path

from greenroom import DeepAgent, Message, Runner, Sandbox
from greenroom.testing import Reply, call
from models import HOST, choose_model

REPOSITORY = Path("calculator")
FILES = {
    "mean.py": "def mean(values):\n    return sum(values) // len(values)\n",
    "test_mean.py": (
        "import unittest\n\nfrom mean import mean\n\n\nclass TestMean(unittest.TestCase):\n"
        "    def test_a_half(self):\n        self.assertEqual(mean([1, 2]), 1.5)\n"
    ),
}
STEPS = [
    call("shell", command="python -m unittest"),
    call("edit_file", path="mean.py", old="//", new="/"),
    call("shell", command="echo '- mean() keeps fractions.' >> CHANGES.md; sleep 2; python -m unittest"),
    call("shell", command="git status --short"),
]


def understudy(messages: Sequence[Message]) -> Reply:
    results = [result.text for message in messages for result in message.tool_results]
    return (
        STEPS[len(results)] if len(results) < len(STEPS) else f"The tests say {results[2].split()[-1]}.\n{results[3]}"
    )


def make_repository() -> None:
    REPOSITORY.mkdir()
    for name, text in FILES.items():
        (REPOSITORY / name).write_text(text)
    git = ["git", "-C", str(REPOSITORY), "-c", "user.name=Example", "-c", "user.email=example@example.com"]
    for command in ["init", "-q"], ["add", "."], ["commit", "-qm", "Add mean"]:
        subprocess.run([*git, *command], check=True)


async def main() -> None:
    if not REPOSITORY.exists():
        make_repository()
    coder = DeepAgent("coder", choose_model(understudy), sandbox=Sandbox(REPOSITORY))
    async with Runner(coder, host=HOST) as runner:
        result = await runner.run("Make the tests pass, and note the fix in CHANGES.md.", run_id="fix")
    print(result.output)


if __name__ == "__main__":
    asyncio.run(main())
