"""Requests that share a trip to the database get what each would have got alone."""

import asyncio
import random
import sqlite3
from contextlib import closing
from dataclasses import replace

import pytest

from greenroom import Agent, Runner, StoreError
from greenroom.stores.job_records import Grade
from greenroom.testing import ScriptedModel

echo = Agent("echo", ScriptedModel(lambda messages: messages[-1].text))


def length(row, result):
    return len(result.output)


async def test_lookups_at_once_keep_to_their_own_tenants_and_ids(location):
    chance, ids = random.Random(1), [f"run{number}" for number in range(6)]
    async with Runner(echo, store=location, host="local") as runner:
        made = {(tenant, run_id) for tenant in "ab" for run_id in chance.sample(ids, 4)}
        await asyncio.gather(*(runner.run("hi", tenant=tenant, run_id=run_id) for tenant, run_id in made))
        missing = [f"missing{number}" for number in range(600)]
        asked = [(chance.choice("abc"), [*chance.sample(ids, 3), *missing]) for _ in range(20)]
        found = await asyncio.gather(*(runner.store.stored(*each) for each in asked))
    for (tenant, run_ids), runs in zip(asked, found, strict=True):
        expected = {run_id: (tenant, run_id) for run_id in run_ids if (tenant, run_id) in made}
        assert {run_id: (run.row.tenant, run.row.run_id) for run_id, run in runs.items()} == expected


async def test_a_damaged_run_fails_only_its_own_lookup(store):
    async with Runner(echo, store=store, host="local") as runner:
        for run_id in "bad", "good":
            await runner.run("hi", run_id=run_id)
        with closing(sqlite3.connect(store)) as database, database:
            database.execute("UPDATE journal SET record = x'c1' WHERE run = 1")
        bad, good = (asyncio.create_task(runner.store.stored("default", [each])) for each in ("bad", "good"))
        assert list(await good) == ["good"]
        with pytest.raises(StoreError, match="damaged"):
            await bad


@pytest.mark.parametrize("spoiler", ["another scorer", "a lost claim", "the same run"])
async def test_a_grade_is_saved_whatever_is_saved_beside_it(location, spoiler):
    async with Runner(echo, store=location, host="local") as runner:
        first, second = [item async for item in runner.map(["a", "bb"], job_id="job", score=length, concurrency=1)]
        job, save = await runner.store.job("default", "job"), runner.store.save_grade
        other = {
            "another scorer": (replace(job, scorer="other"), first.result.run_id, Grade({"score": 8})),
            "a lost claim": (job, first.result.run_id, Grade({"score": 8}), 99),
            "the same run": (job, second.result.run_id, Grade({"score": 8, "extra": 8})),
        }[spoiler]
        await asyncio.gather(save(*other), save(job, second.result.run_id, Grade({"score": 7})))
        scores = {item.key: item.scores async for item in runner.job_items("job")}
    assert scores == {first.key: first.scores, second.key: {"score": 7}}
