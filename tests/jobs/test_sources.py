"""Rows from tables and files."""

import asyncio
import json
import time
from dataclasses import dataclass
from datetime import date, datetime
from decimal import Decimal

import pandas
import polars
import pyarrow
import pytest

from greenroom import Agent, Chain, InvalidInput
from greenroom.runner.client import job as job_module
from greenroom.runner.client import job_submission
from greenroom.testing import ScriptedModel

pytestmark = pytest.mark.parametrize("host", ["local"], indirect=True)
echo = Agent("echo", ScriptedModel(lambda seen: "+".join(f"{each.role}:{each.text}" for each in seen)))
COLUMNS = {"id": [7, None], "input": ["a", "b"], "at": [datetime(2030, 1, 2), None], "tags": [["x"], []]}


@dataclass
class Bill:
    due: date
    amount: Decimal


def same(bill: Bill) -> Bill:
    return bill


bills = Chain(Bill, Bill).then(same).compile()


async def outputs(runner, rows, job_id="j", **options):
    results = {item.key: item.result async for item in runner.map(rows, job_id=job_id, **options)}
    return {key: result.error.message if result.error else result.output for key, result in results.items()}


@pytest.mark.parametrize(
    "make",
    [
        pandas.DataFrame,
        lambda columns: pandas.DataFrame(columns).set_index("id"),
        polars.DataFrame,
        polars.LazyFrame,
        pyarrow.table,
        pyarrow.record_batch,
        lambda columns: pyarrow.table(columns).to_reader(),
    ],
)
async def test_a_table_gives_its_rows(runner_for, make):
    async with runner_for(echo) as runner:
        found = {item.key: item async for item in runner.map(make(COLUMNS), job_id="j", keep=["at", "tags"])}
    assert {key: item.result.output for key, item in found.items()} == {"7": "user:a", "row-2": "user:b"}
    assert repr([found["7"].columns, found["row-2"].columns]) == repr(
        [{"at": datetime(2030, 1, 2), "tags": ["x"]}, {"at": None, "tags": []}]
    )


@pytest.mark.slow
async def test_a_ray_dataset_gives_its_rows_in_order(runner_for, shared_ray):
    import ray.data

    def slow_at_first(row):
        # Left to itself, Ray would give the later blocks first.
        time.sleep(3 * (row["id"] == 0))
        return {"input": f"text {row['id']}", "tags": ["x"], "at": None if row["id"] else datetime(2030, 1, 2)}

    rows = ray.data.range(40, override_num_blocks=4).map(slow_at_first, num_cpus=0.1)
    async with runner_for(echo) as runner:
        tried = [item async for item in runner.map(rows, job_id="j", keep=["at", "tags"], limit=1)]
        assert [item.columns for item in tried] == [{"at": datetime(2030, 1, 2), "tags": ["x"]}]
        assert await outputs(runner, rows) == {str(number + 1): f"user:text {number}" for number in range(40)}


async def test_folders_globs_arrays_and_conversations(runner_for, tmp_path):
    turns = [{"role": "assistant", "content": "Hi"}, {"role": "user", "content": "b"}]
    (folder := tmp_path / "rows").mkdir()
    (folder / "1.csv").write_text("input\na\n")
    (folder / "2.json").write_text("\ufeff" + json.dumps([{"input": turns}], indent=2))
    async with runner_for(echo) as runner:
        assert await outputs(runner, folder) == {"1": "user:a", "2": "assistant:Hi+user:b"}
        (folder / "notes.md").write_text("c")
        with pytest.raises(InvalidInput, match="glob"):
            await outputs(runner, folder)
        assert await outputs(runner, tmp_path / "**/*.md", "k", template="{id}={input}") == {
            "rows/notes.md": "user:rows/notes.md=c"
        }


async def test_dates_and_numbers_are_read_exactly_or_refused(runner_for, tmp_path):
    dates = ["2026/03/04", "4 Mar 2026", "March 4, 2026", "2026-03-04"]
    amounts = ["1234,5", "1.234,50", "1,234.5", "1\u202f234,500"]
    unclear = ["04/03/2026;1", "March 2026;1", "4 Mar 26;1", "46085;1", "2026-03-04;1,234", "2026-03-04;1.234"]
    lines = ["Bills, March", "# amount, due", "", "Due;Amount", *map(";".join, zip(dates, amounts, strict=True))]
    (tmp_path / "in.csv").write_text("\n".join(lines + unclear))
    row = '{"due": "2026-03-04", "amount": 12345678901234567.891}'
    (tmp_path / "in.jsonl").write_text(row)
    (tmp_path / "in.json").write_text(f"[{row}]")
    async with runner_for(bills) as runner:
        found = await outputs(runner, tmp_path / "in.csv")
        for name in "in.jsonl", "in.json":
            assert (await outputs(runner, tmp_path / name, name))["1"].amount == Decimal("12345678901234567.891")
    assert [found[key] for key in "1234"] == [Bill(date(2026, 3, 4), Decimal("1234.5"))] * 4
    assert all(found[str(number)].startswith("In '") for number in range(5, 11))


@pytest.mark.parametrize(
    "amount", ["\u22121234.5", "(1,234.50)", "1.234,5-", "\uff0d\uff11\uff12\uff13\uff14\uff0e\uff15"]
)
async def test_a_negative_number_as_people_write_it(runner_for, tmp_path, amount):
    (path := tmp_path / "bills.csv").write_text(
        f'due,amount\n2026-03-14,"{amount}"\n2026-03-14,"(1,500)"\n2026-03-14,(-1)'
    )
    async with runner_for(bills) as runner:
        found = await outputs(runner, path)
    assert found["1"].amount == Decimal("-1234.5") and "may mark thousands" in found["2"] and "decimal" in found["3"]


async def test_few_large_rows_are_held_at_once(runner_for, monkeypatch):
    for module in job_module, job_submission:
        monkeypatch.setattr(module, "BYTES_AT_WORK", 10_000)
    at_work = []

    async def reply(_):
        at_work.append(job.progress.running)
        await asyncio.sleep(0)
        return "Read."

    async with runner_for(Agent("reader", ScriptedModel(reply))) as runner:
        job = runner.map(["x" * 10_000] * 12, job_id="j")
        assert len([item async for item in job]) == 12
    assert max(at_work) <= 2
