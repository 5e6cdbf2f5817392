import os
import random
import subprocess
from pathlib import Path

import pytest

from greenroom import Agent, Runner, Sandbox
from greenroom.testing import ScriptedModel, call


def work(command):
    for name in "project/src", "project/.git", "outside":
        Path(name).mkdir(parents=True)
    for name in "project/a", "project/src/b":
        Path(name).write_text("old\n")
    model = ScriptedModel(call("shell", command=command), "Done")
    Runner(Agent("coder", model, tools=Sandbox("project").tools), host="local").run_sync("Go", run_id="r")


def test_every_kind_of_change_is_shown_and_then_applied(cli):
    work("echo new > a; chmod +x a; rm -r src; printf '\\0\\377' > src; ln -s a link; mkdir empty; touch .git/config")
    os.chmod("project/a", 0o600)
    asked = cli("files", "r", "--folder", "project", "--apply")
    assert (asked.code, "--yes" in asked.err, Path("project/a").read_text()) == (2, True, "old\n")
    assert {"+new", "link: nothing -> link to 'a'", "src: binary, 0 -> 2 bytes"} <= set(asked.out.splitlines())
    assert cli("files", "r", "--folder", "project", "--apply", "--yes").code == 0
    assert [Path("project", name).read_bytes() for name in ("link", "src")] == [b"new\n", b"\0\xff"]
    assert os.stat("project/a").st_mode & 0o777 == 0o700
    assert os.listdir("project/empty") == os.listdir("project/.git") == []
    assert cli("files", "r", "--folder", "project", "--diff").out == ""
    assert cli("files", "r", "--out", "saved").code == 0
    assert Path("saved/src").read_bytes() == b"\0\xff"


def test_new_files_are_not_applied_to_a_folder_that_was_not_named(cli):
    work("echo new > notes")
    refused = cli("files", "r", "--apply", "--yes")
    assert (refused.code, "--folder" in refused.err, Path("notes").exists()) == (2, True, False)


@pytest.mark.parametrize("seed", range(2))
def test_a_session_can_be_applied_after_any_of_its_turns(cli, seed):
    def script(messages):
        return call("shell", command=messages[-1].text) if messages[-1].role == "user" else "Done"

    def contents(folder):
        return {path.relative_to(folder): path.is_dir() or path.read_text() for path in Path(folder).rglob("*")}

    for name in "project", "expected":
        Path(name).mkdir()
        Path(name, "a").write_text("0\n")
    pick = random.Random(seed).choice
    forms = ["rm -rf {0}", "rm -rf {0}; echo {1} > {0}", "rm -rf {0}; mkdir {0}; echo {1} > {0}/x"]
    sandbox = Sandbox("project")
    for turn in range(6):
        command = "; ".join(pick(forms).format(name, pick("01")) for name in "ab")
        subprocess.run(command, shell=True, cwd="expected", check=True)
        # A new Sandbox reads the folder again, as a new process would.
        sandbox = pick([sandbox, sandbox, Sandbox("project")])
        agent = Agent("coder", ScriptedModel(script), tools=sandbox.tools)
        Runner(agent, host="local").run_sync(command, session="s", run_id=f"r{turn}")
        if pick([True, True, False]):
            assert cli("files", f"r{turn}", "--folder", "project", "--apply", "--yes").code == 0
            assert contents("project") == contents("expected")


@pytest.mark.parametrize(
    ("command", "meanwhile"),
    [
        ("echo new > a", lambda: Path("project/a").write_text("mine")),
        ("rm a", lambda: Path("project/a").write_text("mine")),
        ("echo new > c", lambda: Path("project/c").write_text("mine")),
        ("rm -r src", lambda: Path("project/src/mine").touch()),
        ("echo new > src/c", lambda: (os.rename("project/src", "moved"), os.symlink("../outside", "project/src"))),
    ],
)
def test_nothing_is_applied_if_the_folder_changed_underneath(cli, command, meanwhile):
    work(f"{command}; touch 0")
    meanwhile()
    refused = cli("files", "r", "--folder", "project", "--apply", "--yes")
    assert (refused.code, "Nothing was applied" in refused.err) == (2, True)
    assert not Path("project/0").exists()
    assert os.listdir("outside") == []
