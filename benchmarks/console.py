"""What the console's requests cost on a large store: `python -m benchmarks.console [RUNS [STEPS [EMPTY_STORE]]]`."""

import asyncio
import sqlite3
import sys
import tempfile
import time
from contextlib import closing
from pathlib import Path

import aiohttp
import asyncpg

from greenroom import END, START, Agent, Context, Graph, Runner
from greenroom.server import create_app, serving
from greenroom.testing import ScriptedModel

KEY = "benchmark-key-0123456789"
# A list reads only a run's first record and its ending, so the copies have no others. `keeper` names the original.
_COPY = """
INSERT INTO runs (tenant, run_id, root, job_id, status, epoch, inbox_count, cursor, stuck, created_at, updated_at,
        usage, keeper)
    WITH RECURSIVE numbers (n) AS (SELECT 1 UNION ALL SELECT n + 1 FROM numbers WHERE n < {count})
    SELECT tenant, 'copy-' || n, root, 'batch-' || (n / 10000), status, 1, 0, cursor, 0,
        created_at - 60 * ({count} - n + 120), updated_at - 60 * ({count} - n + 120), usage, run_id
    FROM numbers JOIN runs ON run_id = CASE WHEN n % 1000 = 0 THEN 'bad' ELSE 'good' END ORDER BY n;
INSERT INTO journal SELECT copy.id, j.seq, j.scope, j.round, j.record
    FROM runs copy CROSS JOIN runs original CROSS JOIN journal j WHERE original.tenant = copy.tenant
    AND original.run_id = copy.keeper AND j.run = original.id AND j.seq IN (1, copy.cursor);
INSERT INTO large_values SELECT copy.id, v.hash, v.body FROM large_values v
    JOIN runs original ON original.id = v.run JOIN runs copy ON copy.keeper = original.run_id;
"""


async def copy_runs(store: str, count: int) -> None:
    """Add copies of the run "good", a minute apart and ending two hours ago. Each thousandth is of the run "bad"."""
    script = _COPY.format(count=count)

    def in_sqlite() -> None:
        with closing(sqlite3.connect(store, timeout=60)) as connection:
            connection.executescript(script)

    if store.startswith("postgres"):
        connection = await asyncpg.connect(store)
        await connection.execute(f"{script} ANALYZE")
        await connection.close()
    else:
        await asyncio.to_thread(in_sqlite)


async def square(number: int) -> int:
    return number * number


async def tally(steps: int, ctx: Context) -> int:
    return sum([await ctx.step("square", square, number) for number in range(steps)])


counter = Graph(int, int, name="counter").add_node("tally", tally).add_edge(START, "tally").add_edge("tally", END)


async def main(runs: int, steps: int, store: str) -> None:
    runner = Runner([Agent("helpdesk", ScriptedModel("Soon.")), counter.compile()], host="local", store=store)
    async with (
        serving(create_app(runner, {KEY: "acme"})) as url,
        aiohttp.ClientSession(headers={"Authorization": f"Bearer {KEY}"}, raise_for_status=True) as client,
    ):
        for run_id in "good", "bad":
            await runner.run(f"A {run_id} parcel", run_id=run_id, tenant="acme")
        await copy_runs(store, runs)
        await runner.run(steps, root="counter", run_id="long", tenant="acme")
        lists = [f"runs?previews=true&limit=50{rest}" for rest in ("", "&status=failed", "&text=absent", "&text=user")]
        for path in *lists, "runs/long", "runs/long/events", f"runs/long/steps/{steps}":
            began, cpu = time.perf_counter(), time.process_time()
            async with client.get(f"{url}/api/{path}") as response:
                await response.read()
            print(f"{path}: {time.perf_counter() - began:.3f} s, {time.process_time() - cpu:.3f} s of CPU here")


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as folder:
        defaults = "100000", "10000", str(Path(folder, "runs.db"))
        runs, steps, store = *sys.argv[1:], *defaults[len(sys.argv) - 1 :]
        asyncio.run(main(int(runs), int(steps), store))
