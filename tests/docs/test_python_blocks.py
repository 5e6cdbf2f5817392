"""Each page's Python blocks run in order, as one program on the local host."""

import socket
import sys
from types import ModuleType

import psutil
import pytest
from pages import BLOCKS, CLAIMED
from preludes import OUTCOMES, PRELUDES
from python_blocks import execute, reply

from greenroom import Runner
from greenroom.testing import ScriptedServer

# These have tests of their own, which start what they name.
STAND_INS = 'address="10.0.0.1', "@db.internal", "from app import"
PLAIN = [block for block in BLOCKS if block.language == "python" and not any(each in block.text for each in STAND_INS)]
CLAIMED.update(PLAIN)


@pytest.fixture
def only_own_servers(monkeypatch):
    """Fail a block that looks up a name, or connects to a server that this process did not start."""
    connect, look_up = socket.socket.connect, socket.getaddrinfo

    def guarded_connect(self, address):
        if address not in [each.laddr for each in psutil.Process().net_connections() if each.status == "LISTEN"]:
            pytest.fail(f"A block tried to reach {address}")
        return connect(self, address)

    def guarded_look_up(host, *arguments, **options):
        if host != "127.0.0.1":
            pytest.fail(f"A block tried to look up {host}")
        return look_up(host, *arguments, **options)

    monkeypatch.setattr(socket.socket, "connect", guarded_connect)
    monkeypatch.setattr(socket, "getaddrinfo", guarded_look_up)


@pytest.mark.parametrize("page", sorted({block.page for block in PLAIN}))
def test_the_code_runs(page, only_own_servers, tmp_path, monkeypatch, capsys):
    module = ModuleType("__main__")
    monkeypatch.setitem(sys.modules, "__main__", module)
    monkeypatch.setitem(Runner.__init__.__kwdefaults__, "host", "local")
    monkeypatch.chdir(tmp_path)
    with ScriptedServer(reply) as server:
        monkeypatch.setenv("OPENAI_BASE_URL", server.url)
        monkeypatch.setenv("OPENAI_API_KEY", "key")
        blocks = [block for block in PLAIN if block.page == page]
        execute([PRELUDES.get(page, ""), *blocks, OUTCOMES.get(page, "")], vars(module))
    if page in ("README.md", "docs/runs.md"):
        assert capsys.readouterr().out.endswith("Done.\n")
        assert len(server.requests) == 4


def test_each_prelude_and_outcome_has_a_page():
    assert {*PRELUDES, *OUTCOMES} <= {block.page for block in PLAIN}
