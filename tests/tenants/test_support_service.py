import ast
import os
import subprocess
import sys
from pathlib import Path

import pytest

EXAMPLE = Path(__file__).parents[2] / "examples" / "support_service.py"


@pytest.mark.parametrize("reply", ["y", "n"])
def test_each_shop_has_its_own_model_and_tools(tmp_path, reply):
    environment = {name: value for name, value in os.environ.items() if not name.startswith("OPENAI_")}
    shown = subprocess.check_output([sys.executable, EXAMPLE], input=reply, cwd=tmp_path, env=environment, text=True)
    tracked, refund, not_offered, *_ = shown.splitlines()
    assert tracked == "books: Order B-7 arrives on Friday. (small-model)"
    assert refund.startswith("Allow refund") and refund.endswith("(large-model)")
    assert ("K-2 is refunded" in refund) == (reply == "y")
    assert not_offered.startswith("books:") and "is refunded" not in not_offered


def test_only_the_adapter_uses_greenroom():
    users = {
        getattr(statement, "name", None)
        for statement in ast.parse(EXAMPLE.read_text()).body
        if any(isinstance(node, ast.Name) and node.id in ("gr", "call") for node in ast.walk(statement))
    }
    assert users == {"GreenroomAssistant"}
