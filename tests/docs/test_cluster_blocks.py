"""The blocks that start a cluster and use it."""

import asyncio
import io
import json
import secrets
import tempfile
import zipfile
from importlib.metadata import version
from pathlib import Path
from textwrap import indent

import psutil
import pytest
from aiohttp import web
from aiohttp.test_utils import RawTestServer
from pages import runs

from benchmarks.cluster import HEAD

WORKER = "127.0.0.3"
CERTIFICATES = f"""
new="openssl req -x509 -newkey ec -pkeyopt ec_paramgen_curve:P-256 -nodes"
$new -subj /CN=ca -keyout ca.key -out ca.crt
$new -subj /CN=node -keyout node.key -out node.crt -CA ca.crt -CAkey ca.key \
    -addext subjectAltName=IP:{HEAD},IP:{WORKER},IP:127.0.0.1,DNS:localhost
"""
PROGRAM = """
import asyncio
import ray
from greenroom import Agent, Runner, tool
from greenroom.testing import ScriptedModel, call

@tool(resources={{"node:{worker}": 0.01}})
def refund() -> str:
    return f"Refunded on {{ray.util.get_node_ip_address()}}."

def script(messages):
    return messages[-1].tool_results[0].text if messages[-1].tool_results else call("refund")

lead = Agent("lead", ScriptedModel(script), tools=[refund])

async def main():
{block}
    print(result.output)

asyncio.run(main())
"""


def start_node(shell, command, ip, first_port):
    """Run a page's `ray start` as one of several machines would, if the page has made that safe."""
    assert [name for name, interface in psutil.net_if_stats().items() if interface.isup] == ["lo"]
    # Without these, Ray would contact cloud metadata addresses and its usage server.
    assert Path(shell.environment["HOME"], "ray_bootstrap_config.yaml").read_text() == "max_workers: 0\n"
    assert shell.environment["RAY_USAGE_STATS_ENABLED"] == "0" and shell.environment["RAY_USAGE_STATS_REPORT_URL"] == ""
    assert shell.environment["RAY_AUTH_MODE"] == "token"
    assert "--head" not in command or "--include-dashboard=false" in command

    share = f"--num-cpus=1 --object-store-memory={100 << 20} --dashboard-agent-listen-port=0"
    ports = f"--min-worker-port={first_port} --max-worker-port={first_port + 399}"
    node = shell.start(f"{command.partition('#')[0]} --block --node-ip-address={ip} {share} {ports}")
    node.expect_exact("Ray runtime started")


@pytest.mark.slow
@runs("docs/cluster.md", settings="RAY_AUTH_MODE", tls="RAY_USE_TLS", health="RAY_health_check")
@runs("docs/cluster.md", start="ray start --head", join='address="10.0.0.1')
def test_a_program_joins_the_nodes_over_tls(settings, tls, health, start, join, shell):
    shell.run(CERTIFICATES)
    for block in (settings.using("...", secrets.token_hex(32)), tls, health):
        shell.export(block.text)
    head, worker = start.using("10.0.0.1", HEAD).text.splitlines()
    program = PROGRAM.format(worker=WORKER, block=indent(join.using("10.0.0.1", HEAD).text, "    "))
    (shell.folder / "main.py").write_text(program)

    # Ray's sockets need a shorter path than pytest's folders have.
    with tempfile.TemporaryDirectory(prefix="ray", ignore_cleanup_errors=True) as folder:
        shell.environment["RAY_TMPDIR"] = folder
        start_node(shell, head, HEAD, 10_002)
        start_node(shell, worker, WORKER, 10_402)
        assert f"Refunded on {WORKER}." in shell.run("python main.py")
        shell.close()


@pytest.mark.slow
@runs("docs/cluster.md", block="ray job submit")
async def test_rays_client_submits_the_program(block, shell):
    """Only as far as a stand-in for the job server, which needs a dashboard. No test starts a head with one."""
    received = {}

    async def job_server(request):
        received[request.method] = await request.read()
        if request.path.endswith("/logs/tail"):
            logs = web.WebSocketResponse()
            await logs.prepare(request)
            return logs
        missing = request.method == "GET" and "/packages/" in request.path
        job = {"job_id": "1", "submission_id": "1"}
        if request.method == "GET":
            job |= {"version": "4", "ray_version": version("ray")}
            job |= {"type": "SUBMISSION", "entrypoint": "", "status": "SUCCEEDED"}
        return web.json_response(job, status=404 if missing else 200)

    shell.folder /= "program"
    shell.folder.mkdir()
    (shell.folder / "main.py").touch()
    shell.environment["RAY_AUTH_TOKEN"] = secrets.token_hex(32)
    async with RawTestServer(job_server, port=8265):
        await asyncio.to_thread(shell.run, block.text)
    assert json.loads(received["POST"])["entrypoint"] == "python main.py"
    assert "main.py" in zipfile.ZipFile(io.BytesIO(received["PUT"])).namelist()
