import json
import os
import sqlite3
import subprocess
import sys
import threading
from collections import Counter
from contextlib import closing
from importlib import import_module
from pathlib import Path

import pytest

from greenroom.testing import ScriptedServer, Wait
from support import until

EXAMPLES = Path(__file__).parents[2] / "examples"
TARGET = f"{EXAMPLES / 'deep_research.py'}:research"


def test_as_a_script_it_studies_the_manual_and_waits_to_publish(example, tmp_path):
    shown = example("deep_research.py")
    assert "│ - durability.md:" in shown and "--approve" in shown
    assert not (tmp_path / ".greenroom" / "report.md").exists()


@pytest.mark.slow
async def test_killed_half_way_it_finishes_and_repeats_nothing(tmp_path, monkeypatch):
    monkeypatch.syspath_prepend(EXAMPLES)
    understudy = import_module("deep_research").understudy
    (folder := tmp_path / "papers").mkdir()
    for number in range(8):
        (folder / f"{number}.md").write_text(f"# Survey\nNo birds.\nWe saw {number * 7} otters.\n")
    held, killed = [], threading.Event()

    def play(messages):
        """Each of the four readers is held after the first of its two documents."""
        if [result.name for each in messages for result in each.tool_results] == ["read_file"] and not killed.is_set():
            held.append(messages)
            return [Wait(killed), "Too late."]
        return understudy(messages)[1:]

    def greenroom(*arguments):
        command = [sys.executable, "-m", "greenroom", *arguments, "--json"]
        return subprocess.Popen(command, cwd=tmp_path, env=environment, stdout=subprocess.PIPE)

    def outcome(*arguments):
        return json.loads(greenroom(*arguments).communicate()[0])

    with ScriptedServer(play) as server:
        settings = {"OPENAI_MODEL": "any", "OPENAI_BASE_URL": server.url, "OPENAI_API_KEY": "none"}
        environment = os.environ | settings | {"RESEARCH_FOLDER": str(folder)}
        with greenroom("run", TARGET, "What about otters?", "--run-id", "r", "--host", "local") as first:
            try:
                await until(lambda: len(held) == 4 or first.poll() is not None)
                await until(lambda: len(calls_in(outcome("show", "r"), "tool_result", "read_file")) == 4, 20)
            finally:
                first.kill()
                killed.set()
        # Spare the wait for the dead owner's lease to run out.
        with closing(sqlite3.connect(next(tmp_path.glob(".greenroom/*.db")))) as database, database:
            database.execute("UPDATE owners SET expires_at = 0")
        (approval,) = outcome("resume", TARGET, "r", "--host", "local")["interrupts"]
        report = tmp_path / ".greenroom" / "report.md"
        assert not report.exists()
        assert outcome("resume", TARGET, "r", "--host", "local", "--approve", approval["id"])["status"] == "completed"

    assert report.read_text() == approval["info"]["arguments"]["report"] and "birds" not in report.read_text()
    assert all(f"{number}.md:3: We saw {number * 7} otters." in report.read_text() for number in range(8))
    # Only the four requests that the kill cut short were made again.
    asked = Counter(json.dumps(request.history) for request in server.requests)
    assert sorted(times for times in asked.values() if times > 1) == [2] * 4
    story = outcome("show", "r")
    assert [len(calls_in(story, "tool_call", name)) for name in ("glob", "read_file", "publish")] == [1, 8, 1]
    assert not any("write_file" in request.tool_names for request in server.requests)


def calls_in(story, kind, name):
    return [event for event in story["events"] if event["type"] == kind and name in event["address"]]
