"""The Compose file's commands, run as ordinary processes."""

import asyncio
import json
import re
import shlex
import shutil
import signal

import aiohttp
import pytest
import yaml
from pages import ROOT, runs
from shell import finish

from support import until


@pytest.mark.slow
@runs("docs/deploying.md", block="deploy/.env")
async def test_the_compose_services_carry_a_run_through_an_approval(block, shell, postgres_url):
    shell.folder /= "deployment"
    shutil.copytree(ROOT / "deploy", shell.folder / "deploy")
    shell.run(block.text)
    shell.export("set -a; . deploy/.env")
    services = yaml.safe_load((ROOT / "deploy/compose.yaml").read_text())["services"]

    def start(name):
        settings = {key: re.sub(r"\$\{(\w+).*\}", r"$\1", text) for key, text in services[name]["environment"].items()}
        settings |= {"GREENROOM_STORE": postgres_url, "GREENROOM_HTTP_PORT": "0", "GREENROOM_METRICS_PORT": "0"}
        variables = " ".join(f'{key}="{text}"' for key, text in settings.items())
        return shell.start(f"cd deploy; exec env {variables} {shlex.join(services[name]['command'])}")

    async def get(url):
        async with http.get(url, raise_for_status=True) as response:
            return await response.text()

    web, workers = start("web"), [start("worker") for _ in range(services["worker"]["deploy"]["replicas"])]
    web.expect(r"(http://\S+)/docs")
    for worker in workers:
        worker.expect(r"(http://\S+/metrics)")
    url, key = web.match[1], shell.environment["GREENROOM_API_KEYS"].split()[0]
    async with aiohttp.ClientSession(headers={"Authorization": f"Bearer {key}"}) as http:
        assert await get(f"{url}/readyz") == "ok"
        await http.post(f"{url}/api/runs", json={"input": "Refund", "run_id": "r"}, raise_for_status=True)
        await get(f"{url}/api/runs/r/events")
        (interrupt,) = json.loads(await get(f"{url}/api/inbox"))
        await http.post(f"{url}/api/runs/r/answers", json={"answers": {interrupt["id"]: {"kind": "approve"}}})
        await get(f"{url}/api/runs/r/events")
        assert json.loads(await get(f"{url}/api/runs/r"))["output"] == "Refunded A-1042 for acme."

        async def is_counted():
            return 'runs_total{status="completed"} 1' in "".join([await get(each.match[1]) for each in workers])

        await until(is_counted)
    for process in (web, *workers):
        process.kill(signal.SIGTERM)
    printed = "".join([await asyncio.to_thread(finish, each) for each in (web, *workers)])
    logged = [json.loads(line) for line in printed.splitlines() if line.startswith("{")]
    assert sorted(each["event"] for each in logged) == ["run_completed", "run_paused"]
    assert key not in printed
