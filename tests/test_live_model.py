"""The main job against a real model. Set GREENROOM_LIVE_URL, and if needed GREENROOM_LIVE_MODEL and _KEY."""

import json
import os
import subprocess
import sys
import time

import pytest

pytestmark = [
    pytest.mark.skipif(
        not os.environ.get("GREENROOM_LIVE_URL"), reason="set GREENROOM_LIVE_URL to an OpenAI-compatible base URL"
    ),
    pytest.mark.timeout(600),
]

PROGRAM = '''
import os

from greenroom import Agent, OpenAIChat, tool


@tool(approval=True)
def refund_order(order_id: str) -> str:
    """Refund an order."""
    with open("effects.txt", "a") as effects:
        print(order_id, file=effects)
    return f"Order {order_id} was refunded. The confirmation code is ZX-7781."


model = OpenAIChat(
    os.environ.get("GREENROOM_LIVE_MODEL", "any"),
    base_url=os.environ["GREENROOM_LIVE_URL"],
    api_key=os.environ.get("GREENROOM_LIVE_KEY"),
    options={"temperature": 0},
)
clerk = Agent("clerk", model, tools=[refund_order], max_iterations=4)
'''


def test_a_gated_call_is_approved_from_a_new_process(tmp_path, effects):
    def greenroom(command, *arguments):
        began = time.monotonic()
        line = [sys.executable, "-m", "greenroom", command, "live_clerk.py:clerk", *arguments, "--json"]
        done = subprocess.run(line, cwd=tmp_path, stdin=subprocess.DEVNULL, stdout=subprocess.PIPE, text=True)
        print(f"{command} took {time.monotonic() - began:.1f} s and exited with {done.returncode}: {done.stdout}")
        return json.loads(done.stdout)

    (tmp_path / "live_clerk.py").write_text(PROGRAM)
    paused = greenroom("run", 'Refund the order with order_id "A-1042", then tell me the confirmation code.')
    assert paused["status"] == "paused" and effects.all() == []
    (approval,) = paused["interrupts"]
    assert approval["info"] == {"tool": "refund_order", "arguments": {"order_id": "A-1042"}}

    done = greenroom("resume", paused["run_id"], "--approve", approval["id"])
    assert done["status"] == "completed" and effects.all() == ["A-1042"]
    # Only the tool's result holds the code.
    assert "ZX-7781" in done["output"]
