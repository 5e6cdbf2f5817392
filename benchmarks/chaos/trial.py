"""One store's trial: admits runs, and strikes processes that are working on them.

Only a driver started here, or a descendant of one of the cluster's nodes, is ever signalled.
"""

import asyncio
import signal
import subprocess
import sys
import time
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path
from random import Random

import psutil

from benchmarks.chaos.faults import Fault, Landed, Target
from benchmarks.chaos.ledger import Entry, Ledger, Reader
from benchmarks.chaos.scenario import MODEL, STEP_SECONDS
from benchmarks.cluster import Cluster, Node

# With no run completed for this long, the unfinished ones count as lost.
STALL_SECONDS = 90


class Trial:
    def __init__(self, cluster: Cluster, store: str, folder: Path, random: Random, workers: bool) -> None:
        self._role = "worker" if workers else "caller"
        self._cluster, self._store, self._folder, self._random = cluster, store, folder, random
        self._ledger = Ledger(folder / "ledger.jsonl")
        self._ledger.path.touch()
        self.reader = Reader(self._ledger)
        self.landed: list[Landed] = []
        self._drivers: dict[str, psutil.Popen] = {}
        self._leaving: set[str] = set()
        self._frozen: set[psutil.Process] = set()
        self._adding_node = asyncio.Lock()
        self._admitted, self._started_at = 0, time.time()

    async def run(self, runs: int, faults: Sequence[Fault]) -> None:
        self._start_driver()
        try:
            async with asyncio.TaskGroup() as self._aftermath:
                for number, fault in enumerate(faults, 1):
                    self._admit(runs * number // len(faults))
                    await asyncio.sleep(self._random.uniform(0.3, 1.3))
                    await self._land(fault)
                self._admit(runs)
                while self.reader.unfinished() and not self._stalled():
                    await asyncio.sleep(0.2)
        finally:
            _signal([*self._frozen, *self._drivers.values()], signal.SIGKILL)
            for driver in self._drivers.values():
                driver.wait()

    def _admit(self, total: int) -> None:
        while self._admitted < total:
            self._admitted += 1
            self._ledger.write("admitted", f"run-{self._admitted:05}")

    def _stalled(self) -> bool:
        completed = self.reader.entries("completed")
        return time.time() - (completed[-1].at if completed else self._started_at) > STALL_SECONDS

    async def _land(self, fault: Fault) -> None:
        """Wait until a target is in the middle of a step, adding a run whenever there is no work to hit."""
        idle_since = time.time()
        # Half of the faults come before the step's effect, and half between the effect and its record.
        age = self._random.choice([0, STEP_SECONDS / 2])
        while not self._stalled():
            began = self.reader.entries("began")[-100:]
            for step in [each for each in reversed(began) if 0 < time.time() - each.at - age < STEP_SECONDS / 3]:
                with suppress(psutil.NoSuchProcess):
                    if step.detail not in self._leaving and self._strike(fault, step):
                        return
            if time.time() - idle_since > 2:
                idle_since = time.time()
                self._admit(self._admitted + 1)
            await asyncio.sleep(0.02)

    def _strike(self, fault: Fault, step: Entry) -> bool:
        worker = psutil.Process(step.pid)
        ancestors = {each.pid for each in worker.parents()}
        node = next((each for each in self._cluster.nodes if each.process.pid in ancestors), None)
        victims = self._victims(fault.target, step, worker, node) if node else []
        if not node or not victims or self._frozen.issuperset(victims):
            return False
        landed = Landed(fault, time.time(), tuple(each.pid for each in victims), step.detail)
        if fault.blow == "kill":
            _signal(victims, signal.SIGKILL)
        else:
            self._ledger.write("frozen", str(landed.at), detail=" ".join(map(str, landed.pids)))
            victims = [each for each in victims if each not in self._frozen]
            self._frozen.update(victims)
            _signal(victims, signal.SIGSTOP)
            self._aftermath.create_task(self._thaw(landed, victims, node))
        self.landed.append(landed)
        print(f"{landed.at - self._started_at:6.1f} s  {fault.blow}: {fault.target} {landed.pids[0]}", file=sys.stderr)
        if fault.target == "node" and fault.blow != "short freeze":
            self._aftermath.create_task(self._add_node())
        # A second driver overlaps one that is frozen, or whose Runner actor is, and contends for its runs.
        if _displaces_driver(fault):
            self._leaving.add(landed.driver)
            self._start_driver()
        return True

    def _victims(self, target: Target, step: Entry, worker: psutil.Process, node: Node) -> list[psutil.Process]:
        head = self._cluster.nodes[0]
        if target == "driver":
            return [self._drivers[step.detail]]
        if target == "node":
            return [] if node is head else node.processes()
        if target != "Runner":
            return [worker] if _is_actor(worker, target) else []
        if not step.step.startswith(MODEL):
            return []
        peers = {each.raddr for each in worker.net_connections("tcp") if each.raddr}
        runners = [each for each in head.processes() if _is_actor(each, target)]
        return [each for each in runners if any(link.laddr in peers for link in each.net_connections("tcp"))]

    async def _thaw(self, landed: Landed, victims: list[psutil.Process], node: Node) -> None:
        fault = landed.fault
        await asyncio.sleep(fault.seconds(self._random))
        _signal(victims, signal.SIGCONT)
        self._frozen.difference_update(victims)
        self._ledger.write("thawed", str(landed.at))
        if fault.blow == "long freeze":
            # What has been replaced gets time to do harm before it is cleared away.
            await asyncio.sleep(4)
            if _displaces_driver(fault):
                _signal([self._drivers[landed.driver]], signal.SIGINT)
            elif fault.target == "node":
                node.kill()

    async def _add_node(self) -> None:
        async with self._adding_node:
            await asyncio.to_thread(self._cluster.add_node)

    def _start_driver(self) -> None:
        with (self._folder / "drivers.log").open("ab") as log:
            driver = psutil.Popen(
                [sys.executable, "-m", "benchmarks.chaos.driver", self._store, self._ledger.path, self._role],
                env=self._cluster.environment,
                cwd=Path(__file__).parents[2],
                stdin=subprocess.DEVNULL,
                stdout=log,
                stderr=log,
            )
        self._drivers[str(driver.pid)] = driver


def _displaces_driver(fault: Fault) -> bool:
    return fault == Fault("kill", "driver") or (fault.blow == "long freeze" and fault.target in ("driver", "Runner"))


def _is_actor(process: psutil.Process, target: Target) -> bool:
    with suppress(psutil.NoSuchProcess):
        return "".join(process.cmdline()).startswith(f"ray::{target}Actor")
    return False


def _signal(processes: Sequence[psutil.Process], number: signal.Signals) -> None:
    for process in processes:
        with suppress(psutil.NoSuchProcess):
            process.send_signal(number)
