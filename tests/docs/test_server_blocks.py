"""The blocks that start or call `greenroom serve`."""

import json
import os
import shutil
import stat

import pytest
from pages import ROOT, runs
from shell import assert_shows, transcript

from greenroom.server.inputs import user_messages

pytestmark = pytest.mark.slow

SERVER = "http://127.0.0.1:8700"
NODE_MODULES = ROOT / "tests/server/agui_client/node_modules"


@runs("docs/serving.md", block="$ greenroom serve")
def test_curl_follows_a_run_with_the_printed_token(block, shell):
    (serve, shown), (curl, _) = transcript(block)
    server = shell.start(serve)
    server.expect(r"\S+#token=(\S+)\r\n")
    token = server.match[1]
    assert_shows(server.after.replace(token, "TOKEN"), shown)

    last_event = shell.run(curl.replace("TOKEN", token)).strip().rpartition("event: ")[2]
    assert last_event.startswith("end") and '"paused"' in last_event


@runs("docs/serving.md", block="INTERRUPT_ID")
def test_curl_answers_an_interrupt(block, shell):
    paused = json.loads(shell.run("greenroom run app.py:lead Refund --json", exit_code=3))
    run_id, interrupt_id = paused["run_id"], paused["interrupts"][0]["id"]
    server = shell.start("greenroom serve app.py:lead")
    server.expect(r"#token=(\S+)\r\n")
    shell.run(block.using("TOKEN", server.match[1]).using("RUN_ID", run_id).using("INTERRUPT_ID", interrupt_id).text)
    (decision,) = json.loads(shell.run(f"greenroom show {run_id} --json"))["decisions"]
    assert (decision["interrupt"]["id"], decision["kind"], decision["by"]) == (interrupt_id, "approve", "ana")


@runs("docs/serving.md", block="wait=60")
def test_curl_waits_for_a_run(block, shell):
    server = shell.start("greenroom serve app.py:lead")
    server.expect(r"#token=(\S+)\r\n")
    assert '"status":"paused"' in shell.run(block.using("TOKEN", server.match[1]).text)


@runs("docs/serving.md", block="BASE64")
def test_the_parts_make_a_message(block):
    (message,) = user_messages({"role": "user", "content": json.loads(block.using("BASE64", "aGk=").text)})
    assert (message.text, message.content[1].data) == ("What is this?", b"hi")


@runs("docs/serving.md", block="keys.txt")
def test_the_server_takes_the_key_file(block, shell):
    shell.run(block.text)
    keys = shell.folder / "keys.txt"
    assert stat.S_IMODE(keys.stat().st_mode) == 0o600
    shell.start("greenroom serve app.py:lead --keys keys.txt").expect_exact(SERVER)
    shell.run(f"curl --fail {SERVER}/api/runs -H 'Authorization: Bearer {keys.read_text().split()[0]}'")


@pytest.mark.skipif(
    os.environ.get("CI") != "true" and not (shutil.which("node") and NODE_MODULES.exists()),
    reason="needs node, and `npm install --prefix tests/server/agui_client`",
)
@runs("docs/ag-ui.md", block="HttpAgent")
def test_the_ag_ui_client_approves_the_refunds(block, shell):
    server = shell.start("greenroom serve app.py:lead")
    server.expect(r"#token=(\S+)\r\n")
    (shell.folder / "node_modules").symlink_to(NODE_MODULES)
    (shell.folder / "page.mjs").write_text(
        f'const server = "{SERVER}", key = "{server.match[1]}";\n'
        f"{block.text}"
        "console.log(agent.messages.at(-1).content);"
    )
    assert shell.run("node page.mjs").endswith("Refunded 40 for A-1042. Refunded 89 for B-2077.\n")
