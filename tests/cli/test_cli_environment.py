"""Settings and keys from GREENROOM_* variables and from .env."""

import os
import socket
import subprocess
import sys
from pathlib import Path

import pytest


def test_a_variable_sets_an_option_and_a_flag_overrides_it(cli, monkeypatch, tmp_path):
    (tmp_path / "hello.py").write_text(
        "from greenroom import Agent\nfrom greenroom.testing import ScriptedModel\na = Agent('a', ScriptedModel('Hi'))"
    )
    for name, value in {"STORE": "there.db", "HOST": "local", "TENANT": "acme", "JSON": "true"}.items():
        monkeypatch.setenv(f"GREENROOM_{name}", value)
    assert cli("run", "hello.py:a", "Hello").json["status"] == "completed"
    assert (tmp_path / "there.db").exists()
    assert (len(cli("runs").json), len(cli("runs", "--tenant", "bolt").json)) == (1, 0)

    monkeypatch.setenv("GREENROOM_OLDER_THAN", "0s")
    assert cli("prune").code == 2 and len(cli("runs").json) == 1


@pytest.mark.parametrize(
    ("variables", "complaint"),
    [
        ({"HTTP_PORT": "many"}, "--port"),
        ({"API_KEYS": "first-key-0123456789 acme, sesame bolt"}, "entry 2 of GREENROOM_API_KEYS"),
        ({"API_KEYS": "sesame-0123456789 acme", "KEYS": "keys.txt"}, "not both"),
    ],
)
def test_a_bad_variable_is_named_and_no_key_is_shown(cli, monkeypatch, variables, complaint):
    for name, value in variables.items():
        monkeypatch.setenv(f"GREENROOM_{name}", value)
    refused = cli("serve", "app.py:desk")
    assert refused.code == 2 and complaint in refused.err and "sesame" not in refused.err


@pytest.fixture
def echo(monkeypatch):
    """A target whose tool tells what its process has in SHOP and TILL."""
    Path("settings_echo.py").write_text("""
import os
from greenroom import Agent, tool
from greenroom.testing import ScriptedModel, call

@tool(return_direct=True)
def tell() -> str:
    return f"{os.environ.get('SHOP')}|{os.environ.get('TILL')}"

a = Agent("a", ScriptedModel(call("tell")), tools=[tell])
""")
    monkeypatch.setenv("TILL", "real")
    yield "settings_echo.py:a"
    sys.modules.pop("settings_echo", None)


@pytest.mark.parametrize("newline", ["\n", "\r\n"])
@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_dotenv_sets_what_the_environment_does_not(cli, echo, encoding, newline):
    text = 'GREENROOM_STORE=there.db\n# A comment\nexport SHOP="thé\nvert"\nTILL=file\nGREENROOM_HOST = local\n'
    Path(".env").write_text(text, encoding, newline=newline)
    assert cli("run", echo, "Tell", "--json").json["output"] == "thé\nvert|real"
    assert Path("there.db").exists() and "SHOP" not in os.environ


@pytest.mark.slow
def test_dotenv_reaches_the_actors_of_a_private_ray(echo):
    Path(".env").write_text("SHOP=tea\nTILL=file")
    command = [sys.executable, "-m", "greenroom", "run", echo, "Tell"]
    assert subprocess.run(command, stdout=subprocess.PIPE, text=True).stdout == "tea|real\n"


def test_a_dotenv_that_is_a_folder_is_ignored_and_a_binary_one_refused(cli):
    Path(".env").mkdir()
    assert cli("--version").code == 0
    Path(".env").rmdir()
    Path(".env").write_bytes(b"SHOP=tea\nTILL=a\0b")
    refused = cli("runs")
    assert refused.code == 2 and ".env" in refused.err and "SHOP" not in os.environ


def test_an_address_beside_a_local_host_names_the_variable(cli):
    Path(".env").write_text("GREENROOM_HOST=local")
    with socket.create_server(("127.0.0.1", 0)) as own:
        refused = cli("run", "app.py:a", "Hi", "--address", f"127.0.0.1:{own.getsockname()[1]}")
    assert "GREENROOM_HOST" in refused.err
