"""`greenroom init`, and the first programs that a user meets."""

import os
import re
import runpy
import shlex
import sys
from pathlib import Path

import pytest

from greenroom.testing import ScriptedServer


@pytest.fixture(autouse=True)
def no_earlier_app(monkeypatch):
    monkeypatch.delenv("MODEL", raising=False)
    sys.modules.pop("app", None)
    yield
    sys.modules.pop("app", None)


def test_the_project_runs_as_the_command_says_and_passes_its_test(cli, monkeypatch, tmp_path):
    *_, enter, command = map(shlex.split, cli("init", "my shop/new").out.splitlines())
    monkeypatch.chdir(enter[1])
    paused = cli(*command[command.index("run") :], "--json").json
    assert paused["status"] == "paused" and not Path("refunds.txt").exists()
    assert cli.paste(paused["interrupts"][0]["commands"]["approve"]).out == "Refunded 40 for A-1042.\n"
    assert Path("refunds.txt").read_text() == "A-1042 40\n"
    assert Path(".env").stat().st_mode & 0o077 == 0

    runpy.run_path("test_app.py")["test_a_refund_waits_for_approval"](tmp_path, monkeypatch)


@pytest.mark.parametrize("dangling", [False, True])
@pytest.mark.parametrize(("name", "files"), [("app.py", 1), ("test_app.py", 1), (".env", 4), (".gitignore", 4)])
def test_no_file_is_overwritten(cli, name, files, dangling):
    Path(name).symlink_to("elsewhere") if dangling else Path(name).write_text("# mine")
    outcome = cli("init", ".")
    assert outcome.code == (2 if files == 1 else 0) and name in outcome.out + outcome.err
    assert len(os.listdir()) == files
    assert not Path("elsewhere").exists() if dangling else Path(name).read_text() == "# mine"


def test_a_file_is_no_folder(cli):
    Path("shop").touch()
    refused = cli("init", "shop")
    assert refused.code == 2 and "Choose another folder" in refused.err


def test_the_readmes_program_is_a_target(cli, monkeypatch):
    readme = (Path(__file__).parents[2] / "README.md").read_text()
    Path("app.py").write_text(re.search(r"```python\n(.*?)```", readme, re.DOTALL)[1])
    with ScriptedServer("Nothing to refund.") as server:
        monkeypatch.setenv("OPENAI_BASE_URL", server.url)
        outcome = cli("run", "app.py:lead", "Hello", "--host", "local", "--json")
    assert (outcome.json["output"], outcome.err) == ("Nothing to refund.", "")
