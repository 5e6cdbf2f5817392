import re
import subprocess
import sys
from pathlib import Path

import pytest

EXAMPLE = Path(__file__).parents[2] / "examples" / "refund.py"


def unattended(command, **options):
    return subprocess.run(command, stdin=subprocess.DEVNULL, capture_output=True, text=True, **options)


def refunded():
    ledger = Path(".greenroom/refunds.txt")
    return [line.split()[0] for line in ledger.read_text().splitlines()] if ledger.exists() else []


@pytest.mark.slow
def test_new_processes_approve_one_refund_and_then_the_other(cli):
    demo = unattended([sys.executable, EXAMPLE])
    assert demo.returncode == 0 and "a script plays" in demo.stderr, demo.stderr
    commands = dict(re.findall(r'order_id="(.*?)".*\n  approve: (.*)', demo.stdout))
    assert commands.keys() == {"A-1042", "B-2077"} and refunded() == []

    first = unattended(commands["B-2077"], shell=True)
    assert (first.returncode, refunded()) == (3, ["B-2077"]), first.stderr
    assert commands["A-1042"] in first.stdout

    # Each start of Ray costs seconds, and a run may as well change hosts.
    second = unattended(commands["A-1042"] + " --host local", shell=True)
    assert (second.returncode, refunded()) == (0, ["B-2077", "A-1042"]), second.stderr
    assert second.stdout == "Refunded $34.50 for order A-1042. Refunded $89.00 for order B-2077.\n"
    (run,) = cli("runs", "--json").json
    assert (run["usage"]["model_calls"], run["usage"]["tool_calls"]) == (8, 6)
