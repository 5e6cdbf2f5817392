from pathlib import Path

import pytest

EXAMPLES = Path(__file__).parents[2] / "examples"
PROGRAM = """
import sys
sys.path.insert(0, {folder!r})
import runpy
result = runpy.run_path({path!r}, run_name="__main__")["result"]
print(result.usage.tool_calls)
"""


@pytest.mark.parametrize(
    ("name", "answer"),
    [("supervisor", "Yes: two teapots can reach Oslo in 4 days."), ("plan_execute", "The coach, by 55 euros.")],
)
def test_the_pattern_uses_two_tools_and_answers(python, name, answer):
    program = PROGRAM.format(folder=str(EXAMPLES), path=str(EXAMPLES / f"{name}.py"))
    printed = python("-c", program)
    assert printed.splitlines() == [answer, "2"]
