"""`greenroom doctor`."""

import asyncio
import os
import shutil
import socket
import sqlite3
import subprocess
import sys
from contextlib import closing
from pathlib import Path

import pytest

from greenroom import Operations
from greenroom.testing import ScriptedServer


@pytest.fixture
def doctor(cli):
    def examine(check, *arguments):
        outcome = cli("doctor", "--json", *arguments)
        assert outcome.code == any(each["status"] == "problem" for each in outcome.json)
        return [(each["status"], each["message"]) for each in outcome.json if each["check"] == check]

    yield examine
    sys.modules.pop("patient", None)


def program(source):
    Path("patient.py").write_text(f"from greenroom import *\nfrom greenroom.testing import ScriptedModel\n{source}")
    return "patient.py:root"


def files():
    return {path: path.is_file() and path.read_bytes() for path in Path().rglob("*")}


def sql(script):
    with closing(sqlite3.connect("runs ?#.db")) as database:
        database.executescript(script)


def create(location):
    async def open_once():
        async with Operations(location):
            pass

    asyncio.run(open_once())


@pytest.mark.parametrize(
    ("prepare", "status", "words"),
    [
        (lambda: None, "ok", "does not exist yet"),
        (lambda: create("runs ?#.db"), "ok", "is ready"),
        (lambda: sql((Path(__file__).parents[1] / "stores/format_1.sql").read_text()), "note", "make a backup"),
        (lambda: sql("CREATE TABLE greenroom AS SELECT 99 AS format"), "problem", "Upgrade Greenroom"),
        (lambda: sql("CREATE TABLE theirs (a)"), "problem", "another program's"),
        (lambda: Path("runs ?#.db").write_text("Dear diary, " * 20), "problem", "not a store"),
        (lambda: Path("runs ?#.db").mkdir(), "problem", "Check the path"),
    ],
)
def test_a_store_is_described_and_left_as_it_is(doctor, prepare, status, words):
    target = program("root = Runner(Agent('a', ScriptedModel('Hi')), store='runs ?#.db')")
    prepare()
    before = files()
    [(found, message)] = doctor("store", target)
    assert found == status and words in message
    assert files() == before


def test_no_schema_is_made_in_postgres(doctor, postgres_url):
    for _ in range(2):
        assert "does not exist yet" in doctor("store", "--store", postgres_url)[0][1]
    create(postgres_url)
    assert "is ready" in doctor("store", "--store", postgres_url)[0][1]


def test_each_model_is_asked_once_wherever_it_is_held(doctor):
    with ScriptedServer("OK", api_key="the-right-key") as server:
        target = program(f"""
def model(name, key="the-right-key"):
    return OpenAIChat(name, base_url="{server.url}", api_key=key)
clerk = Agent("clerk", model("main"), description="Helps.", middleware=[Failover(model("spare", "a-stale-key"))])
graph = Chain(str, Message).then(model("node")).compile()
root = Runner([Agent("lead", model("main"), tools=[clerk.as_tool()]), graph])
""")
        findings = doctor("model", target)
    asked = [each.body["model"] for each in server.requests]
    assert asked.count("main") == asked.count("node") == 1, findings
    [problem] = [message for status, message in findings if status == "problem"]
    assert len(findings) == 3 and "spare" in problem and "api_key" in problem and "a-stale-key" not in problem


def test_with_no_target_nothing_is_asked_and_no_key_is_shown(cli):
    with ScriptedServer("OK") as server:
        Path(".env").write_text(f"OPENAI_API_KEY=sesame\nOPENAI_BASE_URL={server.url}")
        outcome = cli("doctor")
    assert outcome.code == 0 and "OPENAI_API_KEY" in outcome.out and "sesame" not in outcome.out
    assert not server.requests and os.listdir() == [".env"]


def test_a_broken_program_does_not_stop_the_other_checks(doctor):
    [(status, message)] = doctor("program", program("root = Agent('a', 'no provider')"))
    assert status == "problem" and "patient.py:3" in message
    assert doctor("store", "patient.py:root")[0][0] == "ok"


def test_a_sandbox_that_cannot_start_is_a_problem_only_if_it_is_used(doctor, monkeypatch, tmp_path):
    (bwrap := tmp_path / "bwrap").write_text("#!/bin/sh\necho no namespaces >&2")
    bwrap.chmod(0o755)
    monkeypatch.setenv("PATH", f"{tmp_path}:{os.environ['PATH']}")
    assert shutil.which("bwrap") == str(bwrap)
    assert doctor("sandbox")[0][0] == "note"
    [(status, message)] = doctor("sandbox", program("root = DeepAgent('a', ScriptedModel('Hi'), sandbox=Sandbox())"))
    assert status == "problem" and "no namespaces" in message and "apt-get install bubblewrap" in message


@pytest.mark.slow
def test_an_address_with_no_cluster_is_a_problem():
    """In a process of its own, since this one may already have a Ray."""
    with socket.socket() as unused:
        unused.bind(("127.0.0.1", 0))
        command = [sys.executable, "-m", "greenroom", "doctor", "--address", f"127.0.0.1:{unused.getsockname()[1]}"]
        outcome = subprocess.run(command, capture_output=True, text=True)
    assert outcome.returncode == 1 and "No Ray cluster answers" in outcome.stdout
