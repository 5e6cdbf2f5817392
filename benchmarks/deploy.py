"""A rolling deploy of one web process and two workers, from v1 to v2, under steady load on PostgreSQL."""

import argparse
import asyncio
import json
import os
import signal
import sys
import tempfile
from collections import Counter
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any

import httpx2

from benchmarks.postgres import Postgres
from greenroom import Agent, Context, Operations, tool
from greenroom.testing import ScriptedModel, call

KEY = "made-up-key-for-a-throwaway-server"
ANSWER = "Both are done, and nothing was done twice."
TARGET = "benchmarks.deploy:clerk"


def clerk() -> Agent:
    """It makes a slow call, pauses for an approval, and makes another."""

    async def act(ctx: Context, step: str) -> str:
        with open(os.environ["DEPLOY_EFFECTS"], "a") as effects:
            effects.write(f"{ctx.run_id} {step}\n")
        await asyncio.sleep(float(os.environ["DEPLOY_TOOL_SECONDS"]))
        return "ok"

    model = ScriptedModel(call("pack", step="pack"), call("ship", step="ship"), ANSWER)
    return Agent("clerk", model, tools=[tool(act, name="pack"), tool(act, name="ship", approval=True)])


class Deploy:
    """The processes, and the users who keep streams open through whichever web process is newest."""

    def __init__(self, store: str, effects: Path, tool_seconds: float, stop_with: signal.Signals) -> None:
        self._store, self._effects, self._seconds, self._stop_with = store, effects, tool_seconds, stop_with
        self._processes: list[asyncio.subprocess.Process] = []
        self._url = ""
        self.counts: Counter[str] = Counter()

    async def run(self) -> None:
        headers, limits = {"Authorization": f"Bearer {KEY}"}, httpx2.Limits(max_connections=None)
        try:
            async with (
                Operations(self._store) as self._operations,
                httpx2.AsyncClient(headers=headers, timeout=None, limits=limits, trust_env=False) as self._http,
                asyncio.TaskGroup() as users,
            ):
                old = await asyncio.gather(self._worker("v1", 2), self._worker("v1", 2), self._web())
                load = users.create_task(self._load(users))
                await asyncio.sleep(1.5 * self._seconds)
                for number, process in enumerate(old, 1):
                    await (self._worker("v2", number) if number < len(old) else self._web())
                    print(
                        f"Stopping process {number} of {len(old)}, after {self.counts['runs']} runs.", file=sys.stderr
                    )
                    process.send_signal(self._stop_with)
                    self.counts["unclean exits"] += await process.wait() not in (0, -signal.SIGKILL)
                await asyncio.sleep(self._seconds / 2)
                load.cancel()
        finally:
            for process in self._processes:
                with suppress(ProcessLookupError):
                    process.kill()
                await process.wait()
        effects = Counter(self._effects.read_text().splitlines())
        self.counts["repeated effects"] = sum(effects.values()) - len(effects)
        self.counts["missing effects"] = 2 * self.counts["runs"] - len(effects)

    async def _start(self, *arguments: str) -> asyncio.subprocess.Process:
        settings = {"DEPLOY_EFFECTS": str(self._effects), "DEPLOY_TOOL_SECONDS": str(self._seconds)}
        process = await asyncio.create_subprocess_exec(
            *(sys.executable, "-m", "greenroom", *arguments, "--store", self._store, "--host", "local"),
            env=os.environ | settings,
            cwd=Path(__file__).parents[1],
            stdout=asyncio.subprocess.PIPE,
        )
        self._processes.append(process)
        return process

    async def _worker(self, version: str, until: int) -> asyncio.subprocess.Process:
        process = await self._start("worker", TARGET, "--code-version", version)
        while sum(each.version == version for each in await self._operations.workers()) < until:
            if process.returncode is not None:
                raise RuntimeError("A worker did not start.")
            await asyncio.sleep(0.1)
        return process

    async def _web(self) -> asyncio.subprocess.Process:
        (keys := self._effects.with_name("keys")).write_text(f"{KEY} default\n")
        process = await self._start("serve", TARGET, "--no-worker", "--port", "0", "--keys", str(keys))
        assert process.stdout
        self._url = (await process.stdout.readline()).decode().strip()
        return process

    async def _load(self, users: asyncio.TaskGroup) -> None:
        # Bounded, so that a slow machine is not buried.
        room = asyncio.Semaphore(int(4 + 2 * self._seconds))
        while True:
            await room.acquire()
            self.counts["runs"] += 1
            users.create_task(self._use(f"run-{self.counts['runs']}")).add_done_callback(lambda _: room.release())
            await asyncio.sleep(max(0.3, self._seconds / 40))

    async def _use(self, run_id: str) -> None:
        await self._post("", {"input": "Go.", "run_id": run_id})
        events: list[dict[str, Any]] = []
        while (status := await self._read(run_id, events)) == "paused":
            # Some runs stay paused while the worker that began them goes.
            await asyncio.sleep(self._seconds / 2)
            waiting = await self._operations.interrupts(run_id)
            answers = {each.id: await self._answer(run_id, each.kind, each.info) for each in waiting}
            await self._post(f"/{run_id}/answers", {"answers": answers})
        self.counts["failed runs"] += status != "completed"
        stored = [(each.cursor, each.type) async for each in self._operations.attach(run_id)]
        heard = [(each["cursor"], each["type"]) for each in events]
        text = ""
        for event in events:
            text = "" if event["type"] == "retracted" else text + event.get("text", "")
        self.counts["broken streams"] += text != ANSWER or _without_text(heard) != _without_text(stored)

    async def _answer(self, run_id: str, kind: str, info: dict[str, Any]) -> dict[str, Any]:
        if kind == "approval":
            return {"kind": "approve"}
        self.counts["unknown outcomes"] += 1
        done = f"{run_id} {info['name']}" in self._effects.read_text().splitlines()
        return {"kind": "completed", "result": "ok"} if done else {"kind": "retry"}

    async def _post(self, path: str, body: dict[str, Any]) -> None:
        while True:
            with suppress(httpx2.TransportError):
                (await self._http.post(f"{self._url}api/runs{path}", json=body)).raise_for_status()
                return

    async def _read(self, run_id: str, events: list[dict[str, Any]]) -> str:
        """To the run's next ending, rejoining as a browser does when the web process goes."""
        while True:
            after, count = events[-1]["cursor"] if events else 0, len(events)
            with suppress(httpx2.TransportError):
                async with self._http.stream("GET", f"{self._url}api/runs/{run_id}/events?after={after}") as response:
                    async for line in response.aiter_lines():
                        events += [json.loads(line[5:])] if line.startswith("data:") else []
            if len(events) > count and events[-1]["type"] == "end":
                return str(events[-1]["status"])
            self.counts["rejoined streams"] += 1


def _without_text(events: Sequence[tuple[int, str]]) -> list[tuple[int, str]]:
    return [each for each in events if each[1] not in ("text", "retracted")]


def main() -> int:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.deploy", description=__doc__)
    parser.add_argument("--tool-seconds", type=float, default=20)
    parser.add_argument("--kill", action="store_true", help="stop each process with SIGKILL, not SIGTERM")
    options = parser.parse_args()
    with Postgres() as server, tempfile.TemporaryDirectory() as folder:
        stop_with = signal.SIGKILL if options.kill else signal.SIGTERM
        deploy = Deploy(server.url, Path(folder, "effects"), options.tool_seconds, stop_with)
        asyncio.run(deploy.run())
    faults = ["failed runs", "repeated effects", "missing effects", "broken streams", "unclean exits"]
    for name in ("runs", "rejoined streams", "unknown outcomes", *faults):
        print(f"{name}: {deploy.counts[name]}")
    return int(any(deploy.counts[name] for name in (*faults, *([] if options.kill else ["unknown outcomes"]))))


if __name__ == "__main__":
    sys.exit(main())
