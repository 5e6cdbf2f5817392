"""`greenroom dev`, as a process of its own."""

import os
import sys
from contextlib import suppress

import pexpect
import psutil
import pytest

from dev_console import DevConsole, save

pytestmark = pytest.mark.slow
APP = """
import os
from greenroom import Agent, tool
from greenroom.testing import ScriptedModel, call
from words import VERB

@tool(approval=True)
def refund() -> str:
    return f"{VERB} {os.environ.get('AMOUNT')} {os.environ.get('UNIT')}"

def script(messages):
    return messages[-1].tool_results[0].text if messages[-1].tool_results else call("refund")

clerk = Agent("clerk", ScriptedModel(script), tools=[refund])
"""


@pytest.fixture
def dev():
    terminals = []

    def start():
        arguments = ["-m", "greenroom", "dev", "app.py:clerk", "--port", "0"]
        environment = os.environ | {"UNIT": "euros", "NO_COLOR": "1", "TERM": "dumb"}
        terminals.append(terminal := pexpect.spawn(sys.executable, arguments, env=environment, encoding="utf-8"))
        terminal.timeout = 120
        terminal.expect(r"(http://\S+)\r")
        return terminal, DevConsole(terminal.match[1])

    yield start
    for terminal in terminals:
        terminal.close(force=True)


def test_a_paused_run_outlives_reloads_and_mistakes(dev):
    save("app.py", APP)
    save("words.py", "VERB = 'Paid'")
    save(".env", "AMOUNT=1\nUNIT=pounds")
    terminal, console = dev()
    paused = console.run("Refund")
    assert paused["status"] == "paused"

    for source, complaint in [("VERB = (", "SyntaxError"), ("import os; os._exit(7)", "exit code 7")]:
        save("words.py", source)
        terminal.expect_exact(complaint)
        status, text = console.request("api/root")
        assert status == 503 and complaint in text
    assert console.request("")[0] == 200
    assert console.request("api/root", key="not-the-key-of-this-server")[0] == 401

    save("words.py", "VERB = 'Sent'")
    terminal.expect_exact("Serving clerk")
    save(".env", "AMOUNT=2\nUNIT=pounds")
    terminal.expect_exact("Reloading for .env")
    terminal.expect_exact("Serving clerk")
    assert console.approve(paused)["output"] == "Sent 2 euros"

    [server] = psutil.Process(terminal.pid).children()
    terminal.sendintr()
    terminal.read()
    assert terminal.wait() == 0 and not server.is_running()


def test_it_waits_for_a_missing_file_and_its_server_dies_with_it(dev):
    save("words.py", "VERB = 'Paid'")
    terminal, console = dev()
    terminal.expect_exact("There is no Python file")
    save("app.py", APP)
    terminal.expect_exact("Serving clerk")
    assert console.request("api/root")[0] == 200

    command = psutil.Process(terminal.pid)
    [server] = command.children()
    command.kill()
    with suppress(psutil.NoSuchProcess):
        while server.status() != psutil.STATUS_ZOMBIE:
            psutil.wait_procs([server], timeout=0.05)
