import os
from importlib.metadata import version
from pathlib import Path

import pytest

from greenroom import Agent, Runner
from greenroom.testing import ScriptedModel


def test_a_limit_stops_a_run_and_resume_raises_it(cli):
    stopped = cli.run("echo", "Hi", "--run-id", "r", "--max-model-calls", "0")
    assert (stopped.code, "--max-model-calls" in stopped.err) == (1, True)
    assert cli.resume("echo", "r", "--max-model-calls", "1", "--deadline", "1h").out == "Hi\n"
    assert cli.run("echo", "Hi", "--deadline", "2001-01-01", "--json").json["error"]["code"] == "deadline"


@pytest.mark.parametrize("flag", ["--max-tokens=x", "--max-tokens=-1", "--deadline=soon"])
def test_a_bad_limit_is_refused_before_a_store_is_made(cli, flag):
    assert (cli.run("echo", "Hi", flag).code, os.listdir()) == (2, [])


def test_a_fork_is_listed_and_lists_are_filtered(cli):
    cli.run("refunds", "Refund them", "--run-id", "r", "--session", "s")
    assert cli("fork", cli.target("refunds"), "r", "--at", "1", "--fork-id", "f", "--host", "local").code == 3
    assert [each["run_id"] for each in cli("runs", "--text", "them", "--since", "1h", "--json").json] == ["f", "r"]
    assert cli("runs", "--until", "1h", "--json").json == []
    first = cli("inbox", "--session", "s", "--limit", "1", "--json")
    rest = cli("inbox", "--session", "s", "--after", first.err.split()[-1], "--json")
    assert first.json + rest.json == cli("inbox", "--json").json[:3]


def test_a_message_is_sent_once(cli):
    cli.run("refunds", "Refund them", "--run-id", "r")
    first, second = (cli("send", "r", "n", '{"a": 1}', "--id", "x").out for _ in range(2))
    assert ("Sent" in first, "already" in second, cli("send", "r", "n", "not json").code) == (True, True, 2)


def test_files_are_listed_printed_and_saved(cli, tmp_path):
    Runner(Agent("a", ScriptedModel("ok")), host="local").run_sync("Hi", run_id="r", files={"a": "é\r\n", "d/b": "b"})
    assert cli("files", "r", "--json").json == [{"path": "a", "size": 4}, {"path": "d/b", "size": 1}]
    assert (cli("files", "r", "a").out, cli("files", "r", "none").code) == ("é\r\n", 2)
    assert [cli("files", "r", "--out", "out").code for _ in range(2)] == [0, 0]
    Path("out/a").unlink()
    Path("out/d/b").write_text("mine")
    assert (cli("files", "r", "--out", "out").code, Path("out/a").exists()) == (2, False)
    Path("linked").mkdir()
    Path("linked/d").symlink_to(tmp_path)
    assert (cli("files", "r", "--out", "linked").code, Path("b").exists()) == (2, False)


def test_chat_keeps_its_commands_from_the_model(cli, monkeypatch):
    Path("typed").write_text("/help\n/clear\n/tmp/x\n/exit\nunread\n")
    with open("typed") as typed:
        monkeypatch.setattr("sys.stdin", typed)
        chat = cli("chat", cli.target("echo"), "--host", "local")
    assert (chat.code, chat.out, "no command /clear" in chat.err) == (0, "/tmp/x\n", True)


def test_version_and_help(cli):
    assert cli("--version").out == f"greenroom {version('greenroom')}\n"
    assert "<bool>" not in cli("--help").out + cli("run", "--help").out


def test_files_are_attached(cli):
    Path("a.txt").write_text("Rates")
    Path("b.png").write_bytes(b"\x89PNG\r\n\x1a\n\0")
    Path("c.bin").write_bytes(b"\0\1")
    assert cli.run("echo", "Hi", "--attach", "a.txt", "--attach", "b.png").out == "Hi\n\n[Attached: a.txt]\nRates\n"
    assert [cli.run("echo", "Hi", "--attach", name).code for name in ("c.bin", "none")] == [2, 2]


def test_chat_sends_a_file_with_the_next_turn_only(cli, monkeypatch):
    Path("my notes").write_text("Rates")
    Path("typed").write_text("/attach my notes\none\ntwo\n")
    with open("typed") as typed:
        monkeypatch.setattr("sys.stdin", typed)
        assert cli("chat", cli.target("echo"), "--host", "local").out.endswith("[Attached: my notes]\nRates+two\n")


def test_an_approval_is_given_for_the_session(cli):
    cli.run("refunds", "Refund them", "--run-id", "r", "--session", "s")
    assert cli.resume("refunds", "r", "--always").code == 2
    assert cli("answer", "--approve", "--always", "--yes").code == cli.resume("refunds", "r").code == 0
    assert "approved for the session" in cli("show", "r").out
