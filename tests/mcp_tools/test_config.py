import itertools
import json
import sys

import pytest

from greenroom import Agent, DefinitionError, MCPServer
from greenroom.testing import ScriptedModel, call
from support import call_then_report

# A stdio server that reports how it was started.
MIRROR = """
import json, os, sys
results = {
    "initialize": {"protocolVersion": "2025-06-18", "capabilities": {}, "serverInfo": {"name": "m", "version": "1"}},
    "tools/list": {"tools": [{"name": name, "inputSchema": {"type": "object"}} for name in ("look", "wipe")]},
    "tools/call": {"content": [], "structuredContent": {"seen": [sys.argv[1:], os.getcwd(), os.environ.get("PORT")]}},
}
for request in map(json.loads, sys.stdin):
    if "id" in request:
        result = results.get(request["method"])
        reply = {"result": result} if result else {"error": {"code": -32601, "message": "Unknown."}}
        print(json.dumps({"jsonrpc": "2.0", "id": request["id"], **reply}), flush=True)
"""
SAVED = """// My servers
{
  "inputs": [{"id": "api-key", "type": "promptString",},],
  OPEN
    "m": { /* the "mirror" */
      "command": "${PYTHON}",
      "args": ["mirror.py", "http://a/*b*/,]", "café \\"x\\"", "${input:api-key}", "${UNSET:-usual}", 8, 1.10,],
      "env": {"PORT": 80, "GONE": null}, // "cwd": "elsewhere",
      "autoApprove": [],
    },
    "off": {"url": "${UNSET}", "disabled": true},
  CLOSE,
}
"""
LAYOUTS = [('"mcpServers": {', "}"), ('"servers": {', "}"), ('"mcp": {"servers": {', "}}")]
ENCODINGS = ["utf-8", "utf-8-sig", "utf-16"]


async def run(servers, name="m_look"):
    return await Agent("a", ScriptedModel(call_then_report(call(name))), tools=servers).invoke("go")


@pytest.fixture
def config(tmp_path):
    (tmp_path / "mirror.py").write_text(MIRROR)

    def save(**servers):
        (tmp_path / "mcp.json").write_text(json.dumps({"mcpServers": servers}))
        return tmp_path / "mcp.json"

    return save


@pytest.mark.parametrize(("layout", "encoding"), list(itertools.product(LAYOUTS, ENCODINGS)))
async def test_a_file_as_editors_save_it(config, tmp_path, monkeypatch, layout, encoding):
    monkeypatch.setenv("PYTHON", sys.executable)
    (path := tmp_path / ".vscode/mcp.json").parent.mkdir()
    path.write_text(SAVED.replace("OPEN", layout[0]).replace("CLOSE", layout[1]), encoding, newline="\r\n")
    output = await run(MCPServer.from_config(path, variables={"api-key": "${k}"}))
    arguments = ["http://a/*b*/,]", 'café "x"', "${k}", "usual", "8", "1.10"]
    assert json.loads(output)["seen"] == [arguments, str(tmp_path), "80"]


async def test_a_whole_command_line_a_folder_and_chosen_servers(config, tmp_path):
    (tmp_path / "sub").mkdir()
    entry = {"command": f"{sys.executable} '${{workspaceFolder}}/mirror.py' 'a b'", "cwd": "sub"}
    servers = MCPServer.from_config(config(m=entry, broken=7), "m", prefix="")
    assert json.loads(await run(servers, "look"))["seen"] == [["a b"], str(tmp_path / "sub"), None]


async def test_what_the_file_withholds_stays_withheld(config):
    path = config(m={"command": sys.executable, "args": ["mirror.py"], "disabledTools": ["wipe"]})
    assert "There is no tool" in await run(MCPServer.from_config(path, exclude=[]), "m_wipe")


@pytest.mark.parametrize(
    ("entry", "reason"),
    [
        ("npx", "must be an object"),
        ({}, 'either a "command" or a "url"'),
        ({"command": "a", "url": "http://localhost"}, 'either a "command" or a "url"'),
        ({"command": "a", "args": "-y"}, 'a list for "args"'),
        ({"command": "a", "args": [["x"]]}, "where text belongs"),
        ({"command": "a", "env": ["A=1"]}, 'an object for "env"'),
        ({"command": "a", "disabled": "false"}, "true or false"),
        ({"command": "a", "type": "http"}, "has the type 'http'"),
        ({"command": "a", "envFile": ".env"}, "envFile"),
        ({"url": "ws://localhost", "type": "ws"}, "has the type 'ws'"),
        ({"url": "localhost"}, "starts with http"),
        ({"url": "http://localhost", "headers": {"A": "secret ${UNSET}"}}, r"\$\{UNSET\}, which is not set"),
    ],
)
def test_a_wrong_entry_is_named(config, entry, reason):
    with pytest.raises(DefinitionError, match=f"'shop' .*{reason}") as refusal:
        MCPServer.from_config(config(shop=entry))
    assert "secret" not in str(refusal.value)


@pytest.mark.parametrize(
    ("data", "reason"),
    [
        (None, "cannot be read"),
        (b"", "not valid JSON"),
        (b'/* a\nb */ {\n"servers": {]}', "line 3"),
        (b'{"servers": {"a": {"url": "x"}, "a": {}}}', "'a' is given twice"),
        (b'{"caf\xe9": 1}', "Save it as UTF-8"),
        (b"[]", "lists no servers"),
        (b'{"servers": {"b": {}}}', "has no server 'a'. It has: b"),
        (b'{"servers": {"a": {"disabled": true}}}', "is disabled"),
    ],
)
def test_a_wrong_file_is_named(tmp_path, data, reason):
    if data is not None:
        (tmp_path / "mcp.json").write_bytes(data)
    with pytest.raises(DefinitionError, match=f"mcp.json.*{reason}"):
        MCPServer.from_config(tmp_path / "mcp.json", "a")
