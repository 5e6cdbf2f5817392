import asyncio
import csv
import io
import json
import os
import shlex
import sqlite3
import subprocess
import sys
import threading
from contextlib import closing
from pathlib import Path

import pyarrow
import pytest
from pyarrow import parquet

from greenroom import InvalidInput
from greenroom.cli.targets import load_runner
from greenroom.jobs.destination import Destination
from greenroom.testing import HttpError, ScriptedServer, Wait
from support import until

EXAMPLES = Path(__file__).parents[2] / "examples"


@pytest.fixture
def job(cli):
    def run(name, source, *flags, out="out.jsonl"):
        return cli("job", cli.target(name), source, "--out", out, "--host", "local", *flags)

    return run


def given(*rows, name="in.jsonl"):
    Path(name).write_text("".join((json.dumps(row) if isinstance(row, dict) else row) + "\n" for row in rows))
    return name


def records(name="out.jsonl"):
    found = [json.loads(line) for line in Path(name).read_text().splitlines()]
    assert len({each["id"] for each in found}) == len(found)
    return {each["id"]: each for each in found}


def outputs(name="out.jsonl"):
    return {key: record["output"] for key, record in records(name).items()}


def test_bad_rows_fail_alone_with_their_line_and_take_nobodys_id(job):
    source = given({"id": "a", "input": "x"}, "", "{oops", {"id": 2, "input": "y"}, {"id": [1]}, {"id": "e"})
    assert job("echo", source).code == 1
    assert outputs() == {"a": "x", "row-2": None, "2": "y", "row-4": None, "e": None}
    found = records()
    assert [found[key]["error"]["message"][:6] for key in ("row-2", "row-4", "e")] == ["Line 3", "Line 5", "Line 6"]
    assert list(found["a"]) == ["id", "status", "output", "error", "usage"] and found["a"]["usage"]["model_calls"] == 1


@pytest.mark.parametrize("text", ['\ufeffID;Input\r\n\r\n7;"a,\nb"\r\n;\r\n', 'sep=,\nid, input,\n7, "a,\nb",\n'])
def test_spreadsheets(job, text):
    Path("in.csv").write_bytes(text.encode())
    assert job("echo", "in.csv").code == 0
    assert outputs() == {"7": "a,\nb"}


def test_a_typed_root_takes_the_columns(job):
    done = job("turn", given("width,height,note", "1,2,x", "wide,2,x", "1,2,3,4", name="in.csv"))
    assert outputs() == {"1": {"width": 2, "height": 1}, "2": None, "3": None}
    assert "Line 3" in done.err and "Line 4" in done.err and "fields: note" in done.err


def test_a_point_that_may_mark_thousands_is_not_guessed(job):
    done = job("turn", given("width;height", "1.000;2", "1000;2.0", name="in.csv"))
    assert outputs() == {"1": None, "2": {"width": 2, "height": 1000}} and "Line 2" in done.err and "1.000" in done.err


def test_a_short_number_is_not_taken_for_a_time_in_1970(job):
    done = job("readings", given("at", "20300115", "45123", "1700000000", name="in.csv"))
    assert outputs() == {"1": None, "2": None, "3": {"at": "2023-11-14T22:13:20Z", "level": 0}}
    assert "Line 2" in done.err and "20300115" in done.err


def test_a_number_that_json_lacks_is_written_as_text(job):
    job("readings", given("at,level", "2030-01-15,nan", "2030-01-15,-inf", name="in.csv"))
    assert {key: output["level"] for key, output in outputs().items()} == {"1": "NaN", "2": "-Infinity"}


def test_a_title_above_the_header_is_skipped(job):
    done = job("turn", given("Boxes of March,", "width,height", "1,2", "x,2", name="in.csv"))
    assert outputs() == {"1": {"width": 2, "height": 1}, "2": None} and "Line 4" in done.err


def test_no_csv_cell_is_a_formula(job):
    texts = ["=1+1", "+1", "-A1", "@SUM(A1)", " =1", "\t=1", "\uff1d1"]
    source = given(*({"id": f"={n}", "input": text, "=note": text, "n": -1} for n, text in enumerate(texts)))
    assert job("echo", source, "--keep", "=note", "--keep", "n", out="out.csv").code == 0
    with open("out.csv", encoding="utf-8-sig", newline="") as file:
        found = sorted((row["id"], row["'=note"], row["output"], row["n"]) for row in csv.DictReader(file))
    assert found == [(f"'={n}", f"'{text}", f"'{text}", "-1") for n, text in enumerate(texts)]
    assert "'nte'" in job("echo", source, "--keep", "nte").err


def test_no_two_csv_columns_share_a_name(job):
    done = job("echo", given({"input": "x", "cost": 5}), "--keep", "cost", out="out.csv")
    assert done.code == 2 and "'cost'" in done.err and not Path("out.csv").exists()


def test_stored_samples_are_told_apart_after_a_run_with_fewer(job, cli):
    for samples in "21":
        job("echo", given({"input": "x"}), "--job-id", "j", "--samples", samples)
    assert cli("jobs", "j", "--out", "all.jsonl").code == 0
    assert sorted(json.loads(line)["sample"] for line in Path("all.jsonl").read_text().splitlines()) == [0, 1]


def test_a_trial_from_stdin_is_kept_by_the_full_job(job, monkeypatch):
    for flags, counts in (["--limit", "1"], (1, 0)), ([], (2, 1)):
        monkeypatch.setattr(sys, "stdin", io.TextIOWrapper(io.BytesIO(b'[{"input": "a"}, {"input": "b"}]')))
        done = job("echo", "-", "--json", *flags).json
        assert (done["completed"], done["reused"]) == counts


@pytest.mark.parametrize("out", ["out.jsonl", "out.parquet"])
def test_samples_are_scored_and_reported(job, cli, out):
    Path(f"{(module := out.replace('.', '_'))}.py").write_text("def score(row, result): return result.output == 'a'")
    source = given({"input": "a", "topic": "x"}, {"input": "b", "topic": "y"})
    flags = "--samples", "2", "--score", f"{module}.py:score", "--keep", "topic", "--job-id", "j"
    assert "PASS^2" in job("echo", source, *flags, out=out).out
    lines = Path(out).read_bytes().splitlines()
    found = map(json.loads, lines) if out == "out.jsonl" else parquet.read_table(out).to_pylist()
    scores = sorted((each["topic"], each["sample"], dict(each["scores"])["score"]) for each in found)
    assert scores == [("x", 0, 1), ("x", 1, 1), ("y", 0, 0), ("y", 1, 0)]
    assert cli("jobs", "j", "--json").json["scores"]["score"]["stderr"] == pytest.approx(0.5)
    assert [line.split()[:3] for line in cli("jobs", "j", "--by", "topic").out.splitlines()[-2:]] == [
        ["x", "score", "1.000"],
        ["y", "score", "0.000"],
    ]
    best = [json.loads(line) for line in cli("export", "j", "--min-score", "1").out.splitlines()]
    assert best == [{"messages": [{"role": "user", "content": "a"}, {"role": "assistant", "content": "a"}]}] * 2
    choices = ["j"], ["j#1:2"], ["j", "--status", "failed"], ["j", "--agent", "other"]
    assert [len(cli("export", *flags).out.splitlines()) for flags in choices] == [4, 1, 0, 0]
    assert "among score" in cli("export", "j", "--min-score", "grade=1").err
    assert "j  4 completed" in cli("jobs").out and cli("jobs", "k").code == 2


def test_a_second_job_reuses_replies_and_is_compared_and_exported(job, cli):
    Path("short.py").write_text("def score(row, result): return len(result.output) < 2")
    flags = "--score", "short.py:score", "--json", "--job-id"
    first = job("echo", given({"input": "a"}, {"input": "bb"}, {"input": "cc"}), *flags, "one", out="one.jsonl")
    second = job("echo", given({"input": "a"}, {"input": "b"}, {"input": "cc"}), *flags, "two", "--reuse", "one")
    assert [each.json["report"]["usage"]["model_calls"] for each in (first, second)] == [3, 1]
    assert [line.split() for line in cli("compare", "one", "two").out.splitlines()[1:]] == [
        ["score", "0.333", "0.667", "+0.333", "-1.101", "to", "+1.768", "3", "1", "0", "0"],
        [],
        ["ROW", "SCORE", "one", "two", "DIFFERENCE"],
        ["2", "score", "0.000", "1.000", "+1.000"],
    ]
    assert cli("compare", "one", "two", "--json").json["rows"][1] == {"key": "2", "a": {"score": 0}, "b": {"score": 1}}
    worst = cli("export", "two", "--format", "atif", "--max-score", "0").json
    assert worst["extra"] == {"status": "completed", "job": "two", "sample": 0, "scores": {"score": 0}}
    assert (worst["session_id"], worst["steps"][-1]["metrics"]["cost_usd"]) == ("two:3", 0)
    assert [cli(*words).code for words in (("compare", "one", "none"), ("export", "none"))] == [2, 2]


def test_the_output_is_blamed_only_for_its_own_errors(tmp_path):
    with pytest.raises(ConnectionResetError), Destination(tmp_path / "out.jsonl", "j").drafted():
        raise ConnectionResetError
    with pytest.raises(InvalidInput, match="Cannot write"), Destination(tmp_path / "no/out.jsonl", "j").drafted():
        pass


def test_parquet_both_ways_and_fields_stay_text(job):
    parquet.write_table(pyarrow.table({"id": [5, 6], "a b": ["{id}", None]}), "in.parquet")
    assert job("echo", "in.parquet", "--template", "{{{a b}}}", out="out.parquet").code == 1
    good, bad = sorted(parquet.read_table("out.parquet").to_pylist(), key=lambda each: each["id"])
    assert (good["output"], good["error"], good["usage"]["model_calls"]) == ("{{id}}", None, 1)
    assert bad["error"]["message"].startswith("Row 2")


@pytest.mark.parametrize(
    ("name", "lines", "complaint"),
    [
        ("in.csv", ["text", "a"], "--template"),
        ("in.csv", ["input", "a", '"b', "c"], "Line 3"),
        ("in.csv", ["input,input", "a,b"], "two columns"),
        ("in.parquet", ["text"], "as Parquet"),
        ("in.csv", ["input"], "no rows"),
        ("in.xlsx", [], ".csv"),
    ],
)
def test_hopeless_files_are_refused_before_anything_is_made(job, name, lines, complaint):
    done = job("echo", given(*lines, name=name))
    assert (done.code, done.out, os.listdir()) == (2, "", [name]) and complaint in done.err


def test_a_missing_extra_is_named(job, monkeypatch):
    monkeypatch.setitem(sys.modules, "pyarrow", None)
    command = shlex.split(job("echo", given({"input": "a"}), out="out.parquet").err.partition("extra: ")[2])
    assert sys.executable in command and command[-1].startswith("pyarrow>=")
    assert not any(word.startswith("greenroom") for word in command)


def test_added_rows_run_and_changed_ones_are_noticed(job):
    job("echo", given({"input": "a"}))
    again = job("echo", str(Path(given({"input": "a"}, {"input": "b"})).resolve()), "--json").json
    assert (again["completed"], again["reused"]) == (2, 1)
    changed = job("echo", given({"input": "a"}, {"input": "c"}))
    assert changed.code == 2 and "Row 2" in changed.err and "new --out" in changed.err
    assert outputs() == {"1": "a", "2": "b"}


def test_only_its_own_file_is_replaced(job):
    source = given({"input": "a"})
    assert "is the input" in job("echo", source, out=source).err
    assert "part of it" in job("echo", "*.jsonl").err and "part of it" in job("echo", ".").err
    assert job("echo", source).code == 0
    assert job("echo", source, "--job-id", "another").code == 2
    Path("out.jsonl").write_text("mine")
    assert job("echo", source).code == 2 and Path("out.jsonl").read_text() == "mine"


def test_failed_rows_are_retried_on_request(job):
    source = given({"input": "a"})
    assert [job("echo", source, *flags).code for flags in (["--max-model-calls", "0"], [])] == [1, 1]
    assert job("echo", source, "--retry-failed", "--max-model-calls", "5").code == 0


def test_a_dead_endpoint_halts_the_job_resumably(job, monkeypatch):
    source, mended = given(*({"input": str(number)} for number in range(30))), []
    with ScriptedServer(lambda _: "fine" if mended else HttpError(503)) as server:
        monkeypatch.setenv("TEST_URL", server.url)
        halted = job("served", source, "--concurrency", "8", "--json")
        assert (halted.code, halted.json["status"]) == (1, "halted") and not Path("out.jsonl").exists()
        mended.append(True)
        assert job("served", source).code == 0 and len(records()) == 30


def test_approvals_are_filtered_shown_and_answered_in_bulk(job, cli):
    source = given({"input": "a"}, {"input": "b"})
    assert job("refunds", source, "--job-id", "j").code == 3
    assert {each["status"] for each in records().values()} == {"paused"}
    cli.run("surveyor", "go")
    cli.run("refunds", "go")
    filters = ["--job", "j"], ["--tool", "refund"], ["--kind", "question", "--limit", "1"], ["--tool", "other"]
    assert [len(cli("inbox", "--json", *flags).json) for flags in filters] == [6, 9, 1, 0]
    shown = cli("answer", "--approve", "--job", "j")
    assert shown.code == 2 and shown.err.count("refund(order=") == 6
    assert cli("answer", "--reject", "--job", "j", "--limit", "1", "--yes").code == 0
    assert cli("answer", "--approve", "--job", "j", "--yes", "--json").json == {"answered": 5, "refused": []}
    assert job("refunds", source, "--job-id", "j").code == 0
    assert len(Path("effects.txt").read_text().splitlines()) == 5 and len(cli("inbox", "--json").json) == 4


@pytest.mark.slow
async def test_a_second_copy_is_refused_and_a_killed_job_continues(cli, monkeypatch):
    release = threading.Event()
    source = given(*({"input": letter} for letter in "abcd"))
    command = [sys.executable, "-m", "greenroom", "job", cli.target("served"), source, "--out", "out.jsonl"]
    command += ["--host", "local", "--concurrency", "1"]
    with ScriptedServer(lambda messages: [Wait(release), "late"] if messages[-1].text == "c" else "ok") as server:
        monkeypatch.setenv("TEST_URL", server.url)
        monkeypatch.setenv("PYTHONPATH", os.pathsep.join(sys.path))
        with subprocess.Popen(command) as first:
            try:
                await until(lambda: len(server.requests) == 3)
                second = await asyncio.to_thread(cli, *command[3:])
            finally:
                first.kill()
        assert second.code == 2 and "Another command" in second.err and not Path("out.jsonl").exists()
        release.set()
        # Spare the wait for the dead owner's lease to run out.
        with closing(sqlite3.connect(".greenroom/runs.db")) as database, database:
            database.execute("UPDATE owners SET expires_at = 0")
        assert (await asyncio.to_thread(cli, *command[3:])).code == 0
        assert [request.messages[-1].text for request in server.requests] == list("abccd")
    assert outputs() == {"1": "ok", "2": "ok", "3": "late", "4": "ok"}


def test_the_example():
    subprocess.run([sys.executable, EXAMPLES / "extract_job.py"], check=True)
    claims = outputs("claims.jsonl")
    assert len(claims) == 4 and claims["T-4"] == {"order_id": "C-3110", "amount": 15}


def test_each_row_has_its_cost_and_a_limit_on_it(job):
    source = given({"input": "a"})
    assert job("priced", source, "--max-row-cost", "0.5").code == 0
    assert [each["usage"]["cost"] for each in records().values()] == ["0.0012"]
    job("priced", source, out="out.parquet")
    assert parquet.read_table("out.parquet").to_pylist()[0]["usage"]["cost"] == "0.0012"
    job("echo", source, "--max-row-cost", "0.5", out="unpriced.jsonl")
    assert all("price=" in each["error"]["message"] for each in records("unpriced.jsonl").values())


def test_a_job_halts_at_its_budget_and_goes_on_under_a_larger_one(job, cli):
    source = given(*({"input": letter} for letter in "abcd"))
    halted = job("priced", source, "--max-cost", "0.002", "--concurrency", "1", "--job-id", "j")
    assert halted.code == 1 and "budget of $0.002" in halted.err and "(halted)" in cli("jobs").out
    assert job("priced", source, "--max-cost", "1", "--job-id", "j").code == 0 and len(records()) == 4


async def test_a_detached_job_is_watched_and_written_from_the_store(cli):
    source = given({"id": "a", "input": "x", "topic": "t"}, "{oops")
    flags = "--detach", "--job-id", "j", "--keep", "topic", "--samples", "2"
    queued = await asyncio.to_thread(cli, "job", cli.target("echo"), source, *flags)
    assert queued.out == "j\n" and "No worker" in queued.err
    assert "--watch" in (await asyncio.to_thread(cli, "jobs", "j", "--out", "out.jsonl")).err
    async with load_runner(cli.target("echo")).elsewhere(host="local") as runner, runner.working():
        done = await asyncio.to_thread(cli, "jobs", "j", "--watch", "--out", "out.jsonl", "--json")
    assert (done.code, done.json["state"], done.json["total"], done.json["failed"]) == (1, "finished", 4, 2)
    found = [json.loads(line) for line in Path("out.jsonl").read_text().splitlines()]
    assert sorted((each["id"], each["sample"], each["topic"], each["output"]) for each in found) == [
        *(("a", sample, "t", "x") for sample in range(2)),
        *(("row-2", sample, None, None) for sample in range(2)),
    ]
    assert all(each["error"]["message"].startswith("Line 2") for each in found if each["id"] == "row-2")


def test_a_detached_job_is_cancelled(cli):
    source = given({"input": "a", "plan": "pro", "files": {"a.txt": "A"}}, {"input": "b", "files": "{oops"})
    flags = "--detach", "--job-id", "j", "--value-from", "plan", "--files-from", "files", "--deadline", "5m", "--json"
    assert cli("job", cli.target("echo"), source, *flags).json["counts"] == {"queued": 1, "failed": 1}
    assert "a.txt" in cli("files", "j:1").out
    assert "(cancelled)" in cli("jobs", "j", "--cancel").out
    assert "--detach" in cli("job", cli.target("echo"), source).err and cli("jobs", "--cancel").code == 2
