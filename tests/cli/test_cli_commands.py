import io
import json
import re
import socket
import subprocess
import sys
from pathlib import Path

import pytest

from greenroom.testing import ScriptedServer


def pause_refunds(cli, *flags):
    paused = cli.run("refunds", "go", "--run-id", "r", "--json", *flags)
    assert paused.code == 3
    return {each["info"]["arguments"]["order"]: each["id"] for each in paused.json["interrupts"]}


def assert_refused(outcome, mend):
    assert (outcome.code, outcome.out) == (2, "")
    (line,) = outcome.err.splitlines()
    assert line.startswith("error: ") and mend in line


def test_stdout_holds_only_the_output(cli, monkeypatch):
    monkeypatch.setattr(sys, "stdin", io.TextIOWrapper(io.BytesIO("a\tcafé".encode())))
    done = cli.run("echo", "-")
    assert (done.code, done.out) == (0, "a\tcafé\n")


def test_approve_edit_and_reject_in_any_subset(cli, effects):
    ids = pause_refunds(cli)
    first = cli.resume("refunds", "r", "--approve", ids["A"], "--json")
    assert first.code == 3 and {each["id"] for each in first.json["interrupts"]} == {ids["B"], ids["C"]}
    edit = ["--edit", ids["B"] + '={"order": "B", "amount": 1}']
    done = cli.resume("refunds", "r", "--approve", ids["A"], *edit, "--reject", ids["C"], "--reason", "too late")
    assert done.code == 0 and "too late" in done.out and "chatter" not in done.out
    assert effects.all() == ["A:5", "B:1"]


def test_show_says_who_decided_what(cli):
    ids = pause_refunds(cli)
    cli.resume("refunds", "r", "--approve", ids["A"], "--by", "ana")
    assert cli("show", "r").out.count("approved") == 1
    rest = "--edit", ids["B"] + '={"order": "D"}', "--reject", ids["C"], "--reason", "too late"
    assert cli.resume("refunds", "r", *rest, "--by", "ben\x1b").code == 0
    shown = cli("show", "r").out
    assert 'refund(order="A", amount=5)\n  approved by ana\n' in shown
    assert 'refund(order="B", amount=5)\n  approved by ben\\x1b, edited to (order="D")\n' in shown
    assert 'refund(order="C", amount=5)\n  rejected by ben\\x1b: "too late"\n' in shown
    decisions = cli("show", "r", "--json").json["decisions"]
    assert {each["interrupt"]["id"]: (each["kind"], each["by"]) for each in decisions} == {
        ids["A"]: ("approve", "ana"),
        ids["B"]: ("approve", "ben\x1b"),
        ids["C"]: ("reject", "ben\x1b"),
    }


def test_printed_commands_survive_a_shell(cli, effects):
    paused = cli.run("refunds", "go", "--run-id=-it's $HOME", "--store", "my runs.db", "--tenant", "a;b")
    assert [cli.paste(each).code for each in re.findall("approve: (.*)", paused.out)] == [3, 3, 0]
    assert sorted(effects.all()) == ["A:5", "B:5", "C:5"]


def test_long_arguments_are_laid_out_and_cannot_pass_for_others(cli):
    lines = cli.run("writer", "go").out.splitlines()
    assert lines[lines.index("  refund(") + 1 : lines.index("  )")] == [
        "    order=",
        "      │ Dear Ana,",
        "      │ ",
        '      │         C:\\new is "full".',
        "      │   amount=1",
        "      │ )<U+001B>[2J<U+202E>" + " More." * 20,
        "    amount=900",
    ]


def test_the_inbox_gives_whole_commands_for_the_program_that_it_is_told(cli, effects):
    pause_refunds(cli)
    cli.run("hostile", "go")
    assert "TARGET" not in cli("inbox").out
    commands = re.findall("approve: (.*)", cli("inbox", cli.target("refunds"), "--host", "local").out)
    assert [cli.paste(each).code for each in commands] == [3, 3, 0] and len(effects.all()) == 3


def test_a_wrong_answer_changes_nothing(cli, effects):
    ids = pause_refunds(cli)
    for flags, mend in [
        (["--approve", "nope"], ids["B"]),
        (["--reject", ids["A"]], "two answers"),
        (["--retry", ids["B"]], f"takes --approve {ids['B']}"),
        (["--edit", f"{ids['B']}=5"], "JSON object"),
        (["--edit", ids["B"] + '={"order": 1}'], "does not fit"),
        (["--answer", ids["B"]], "ID=VALUE"),
        (["--reason", "why"], "--reject"),
    ]:
        assert_refused(cli.resume("refunds", "r", "--approve", ids["A"], *flags), mend)
    assert_refused(cli.resume("echo", "r", "--approve", ids["A"]), "belongs to 'clerk'")
    assert len(cli("inbox", "--json").json) == 3 and not effects.all()


def test_an_answer_is_read_by_its_type(cli):
    (code,) = cli.run("surveyor", "go", "--run-id", "r", "--json").json["interrupts"]
    (count,) = cli.paste(code["commands"]["answer"].replace("VALUE", "7") + " --json").json["interrupts"]
    assert_refused(cli.resume("surveyor", "r", "--answer", f"{count['id']}=many"), "does not fit")
    assert (
        cli.resume("surveyor", "r", "--answer", f"{code['id']}=7", "--answer", f"{count['id']}=7").out == "('7', 7)\n"
    )
    assert re.findall("answered: (.*)", cli("show", "r").out) == ['"7"', "7"]


@pytest.mark.parametrize(
    ("way", "output", "calls"), [("retry", "shipped", 2), ("completed", "RESULT", 1), ("reject", "unknown", 1)]
)
def test_an_unknown_outcome_is_settled(cli, effects, way, output, calls):
    paused = cli.run("impatient", "go")
    done = cli.paste(re.search(f"{way}: (.*)", paused.out)[1])
    assert done.code == 0 and output in done.out and effects.count("ship") == calls
    run_id = cli("runs", "--json").json[0]["run_id"]
    assert [each["kind"] for each in cli("show", run_id, "--json").json["decisions"]] == [way]
    assert re.search("^  (retried|marked completed: .RESULT.|rejected)$", cli("show", run_id).out, re.MULTILINE)


def test_a_runner_keeps_its_settings_unless_overridden(cli):
    command = "run", cli.target("configured"), "go", "--value", "plan=a=b", "--tenant", "acme"
    assert cli(*command, "--store", "other.db").out == "pool acme a=b\n"
    assert Path("other.db").exists() and not Path("own.db").exists()
    assert cli(*command).code == 0 and Path("own.db").exists()


def write_bot(path, rest):
    Path(path).write_text(
        "import asyncio\nfrom greenroom import Agent, Runner\nfrom greenroom.testing import ScriptedModel\n"
        f"support = Agent('support', ScriptedModel('Hello.'))\nother = Agent('other', ScriptedModel('Hi.'))\n{rest}"
    )


def test_an_agent_is_refused_in_favour_of_its_runner(cli):
    write_bot("cli_bot.py", "desk = Runner(support, store='own.db', host='local')")
    assert_refused(cli("run", "cli_bot.py:support", "hi", "--host", "local"), "Name cli_bot.py:desk.")
    assert_refused(cli("run", "cli_bot.py:nope", "hi"), "Name one of: other, desk.")
    assert cli("run", "cli_bot.py:desk", "hi").out == "Hello.\n" and not Path(".greenroom").exists()
    assert cli("run", "cli_bot.py:other", "hi", "--host", "local").out == "Hi.\n"
    assert cli("graph", "cli_bot.py:support").code == 0


def test_a_runner_inside_a_function_is_said_to_be_unused(cli):
    write_bot("cli_inner.py", "def desk():\n    return Runner(support, deps=dict, store='own.db')")
    bare, *others = (
        cli("run", f"cli_inner.py:{each}", "hi", "--host", "local") for each in ("support", "desk", "other")
    )
    assert bare.out == "Hello.\n" and "a Runner with deps=, store=, which this command does not use" in bare.err
    assert [(each.code, "Runner" in each.err) for each in others] == [(0, False)] * 2


@pytest.mark.parametrize("start", ["asyncio.run(asyncio.sleep(0))", "Runner(support, host='local').run_sync('hi')"])
def test_a_file_that_starts_itself_is_told_of_the_main_guard(start):
    write_bot("bot.py", start)
    command = [sys.executable, "-m", "greenroom", "run", "bot.py:support", "hi", "--host", "local"]
    refused = subprocess.run(command, capture_output=True, text=True)
    (line,) = refused.stderr.splitlines()
    assert refused.returncode == 2 and "bot.py:6" in line and 'under `if __name__ == "__main__":`' in line


def test_a_typed_root_takes_json(cli):
    assert cli.run("turn", '{"width": 1, "height": 2}').json == {"width": 2, "height": 1}
    assert_refused(cli.run("turn", '{"width": 1}'), "height: Field required")
    assert_refused(cli.run("turn", "wide"), "takes JSON")


@pytest.mark.parametrize("target", ["shop_{}/app.py:agent", "shop_{}.app:agent"])
def test_a_target_imports_its_neighbours(cli, target):
    package = Path(f"shop_{len(target)}")
    package.mkdir()
    (package / "__init__.py").touch()
    (package / "words.py").write_text("WORD = 'hello'")
    (package / "app.py").write_text(
        "from greenroom import Agent\nfrom greenroom.testing import ScriptedModel\nfrom .words import WORD\n"
        "print('loading')\nagent = Agent('a', ScriptedModel(WORD))"
    )
    assert cli("run", target.format(len(target)), "hi", "--host", "local").out == "hello\n"


def test_a_bad_target_gets_one_line(cli):
    Path("cli_broken.py").write_text("\n1 / 0")
    Path("json.py").touch()
    for target, mend in [
        ("app.py", "file.py:name"),
        ("missing.py:agent", "no Python file"),
        ("no_such_module:agent", "install it"),
        ("cli_broken.py:agent", "cli_broken.py:2: division by zero"),
        ("json.py:agent", "Rename it"),
        (cli.target("nope"), "Name one of: echo"),
        (cli.target("refund"), "cannot be run"),
    ]:
        assert_refused(cli("run", target, "hi"), mend)
    assert not Path(".greenroom").exists()


def test_a_missing_or_bad_store_gets_one_line_and_is_not_created(cli, tmp_path):
    commands = ["runs"], ["inbox"], ["show", "r"], ["cancel", "r"], ["prune", "--older-than", "1d"]
    for command in [*commands, ["resume", cli.target("echo"), "r"]]:
        assert_refused(cli(*command), "--store")
    assert not list(tmp_path.iterdir())
    Path("notes.txt").write_text("not a database" * 50)
    assert_refused(cli("runs", "--store", "notes.txt"), "not a store")
    cli.run("echo", "hi")
    for command in ["show"], ["cancel"], ["resume", cli.target("echo")]:
        assert_refused(cli(*command, "nope"), "no run 'nope'")


def test_a_missing_key_or_wrong_url_fails_the_run_until_mended(cli, monkeypatch):
    with ScriptedServer("Hello.", api_key="the-right-key") as server, socket.socket() as deaf:
        deaf.bind(("127.0.0.1", 0))
        wrong = f"http://127.0.0.1:{deaf.getsockname()[1]}/v1"
        for url, mend in [(wrong, "OPENAI_BASE_URL"), (server.url, "OPENAI_API_KEY")]:
            monkeypatch.setenv("TEST_URL", url)
            failed = cli.run("served", "hi")
            error, command = failed.err.splitlines()
            assert failed.code == 1 and mend in error
        assert "OPENAI_API_KEY" in cli("show", cli("runs", "--json").json[0]["run_id"]).out
        monkeypatch.setenv("OPENAI_BASE_URL", server.url)
        monkeypatch.setenv("OPENAI_API_KEY", "the-right-key")
        assert cli.paste(command).out == "Hello.\n"


def test_chat_keeps_its_session(cli, monkeypatch):
    Path("lines.txt").write_text("one\n\ntwo\n")
    with open("lines.txt") as lines, monkeypatch.context() as patch:
        patch.setattr(sys, "stdin", lines)
        chat = cli("chat", cli.target("echo"), "--host", "local", "--json")
    assert [json.loads(line)["output"] for line in chat.out.splitlines()] == ["one", "one+two"]
    assert cli.run("echo", "three", "--session", chat.err.split()[-1]).out == "one+two+three\n"


def test_chat_refuses_bytes_that_are_not_text(cli, monkeypatch):
    Path("lines.txt").write_bytes("\ufeffone\n".encode() + "café\n".encode("latin-1"))
    with open("lines.txt") as lines:
        monkeypatch.setattr(sys, "stdin", lines)
        chat = cli("chat", cli.target("echo"), "--host", "local")
    assert (chat.code, chat.out) == (2, "one\n") and "not UTF-8" in chat.err


def test_list_show_cancel_and_prune(cli):
    ids = pause_refunds(cli)
    cli.run("echo", "hi", "--run-id", "e")
    assert re.search(r"e +completed +echo.*\nr +paused +clerk", cli("runs").out)
    assert "--before e" in cli("runs", "--limit", "1").err
    assert cli("runs", "--tenant", "other", "--json").json == []
    assert f"--approve {ids['A']}" in cli("inbox").out and 'refund(order="A"' in cli("show", "r").out
    shown = cli("show", "e", "--json").json
    assert (shown["input"], shown["output"], shown["events"][-1]["type"]) == ("hi", "hi", "end")
    assert_refused(cli("prune", "--older-than", "30"), "30d")
    assert [cli("prune", "--older-than", age, "--json").json["deleted"] for age in ("1h", "0s")] == [0, 1]
    assert cli("cancel", "r", "--reason", "a mistake").code == 0
    cancelled = cli.resume("refunds", "r")
    assert cancelled.code == 4 and "a mistake" in cancelled.err and cli("inbox", "--json").json == []


def test_text_stays_text(cli):
    paused = cli.run("hostile", "\x1b[2J", "--run-id", "r")
    outcomes = [
        paused,
        cli("inbox"),
        cli.paste(re.search("approve: (.*)", paused.out)[1]),
        cli("show", "r"),
        cli("runs"),
    ]
    for outcome in outcomes:
        assert "[red]x[/nope] :smile:" in outcome.out
        assert (outcome.out + outcome.err).replace("\n", "").isprintable()
    exact = cli("show", "r", "--json")
    assert exact.out.strip().isprintable() and "\x1b[2J" in exact.json["output"]


def test_cost_and_a_models_request_are_shown(cli):
    assert "price=" in cli.run("echo", "hi", "--max-cost", "1", "--tenant", "other").err
    cli.run("priced", "hi", "--run-id", "p", "--max-cost", "0.5")
    assert "$0.0012" in cli("runs").out and "$0.0012" in cli("show", "p").out
    assert cli("runs", "--json").json[0]["usage"]["cost"] == "0.0012"
    shown = cli("show", "p", "--request", "1").out
    assert (
        "[tool refund]\nPay money back." in shown and "[user]\nhi\n\n[reply]\nHello." in shown and "\x1b" not in shown
    )
    exact = cli("show", "p", "--request", "1", "--json").json
    assert "\x1b[2J" in exact["messages"][0]["content"][0]["text"]
    assert_refused(cli("show", "p", "--request", "2"), "1 model request")


@pytest.mark.parametrize("command", [["runs"], ["inbox"], ["jobs"], ["answer", "--approve"]])
def test_an_empty_list_names_its_tenant(cli, command):
    assert cli.run("refunds", "Go", "--tenant", "acme").code == 3
    listed = cli(*command)
    assert "in the tenant 'default'. Choose another with --tenant." in listed.out + listed.err
