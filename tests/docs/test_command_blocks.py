"""The blocks that use `greenroom` to run, answer and resume."""

import json
from contextlib import closing

import pytest
from pages import runs
from pyarrow import parquet
from shell import assert_shows, finish, transcript

pytestmark = pytest.mark.slow


@runs("docs/cli.md", block="$ greenroom run")
def test_a_run_prints_what_the_page_shows(block, shell):
    [(command, shown)] = transcript(block)
    assert_shows(shell.run(command, exit_code=3), shown)


@runs("docs/cli.md", block="--edit")
def test_one_resume_edits_a_call_and_rejects_another(block, shell):
    paused = json.loads(shell.run("greenroom run app.py:lead Refund --json", exit_code=3))
    ids = {each["info"]["arguments"]["order_id"]: each["id"] for each in paused["interrupts"]}
    block = block.using("RUN", paused["run_id"]).using("ID1", ids["A-1042"]).using("ID2", ids["B-2077"])
    shell.run(block.text)
    answer = json.loads(shell.run(f"greenroom show {paused['run_id']} --json"))["output"]
    assert "Refunded 20 for A-1042." in answer and "Too late" in answer


@runs("docs/cli.md", block="--since")
def test_runs_are_filtered(block, shell):
    shell.run("greenroom run app.py:lead A-1042 --run-id stopped --host local --max-model-calls 0", exit_code=1)
    assert "stopped" in shell.run(block.text)


@runs("docs/jobs.md", block="$ greenroom job")
def test_a_job_writes_a_record_for_each_ticket(block, shell):
    [(command, shown)] = transcript(block)
    assert_shows(shell.run(command), shown)
    records = [json.loads(line) for line in (shell.folder / "claims.jsonl").read_text().splitlines()]
    assert [record["status"] for record in records] == ["completed"] * 4


@pytest.fixture
def quiz(shell):
    (shell.folder / "tasks.csv").write_text("input,topic\nRefund,returns\n")
    (shell.folder / "grading.py").write_text("def correct(row, result):\n    return True\n")
    (shell.folder / "quiz.py").write_text(
        "from greenroom import Agent\nfrom greenroom.testing import ScriptedModel\n"
        "solver = Agent('solver', ScriptedModel(lambda _: '42'))\n"
    )
    job = "greenroom job quiz.py:solver tasks.csv --out quiz.csv --job-id quiz --host local"
    return f"{job} --samples 4 --score grading.py:correct"


@runs("docs/jobs.md", block="--job-id nightly")
def test_a_detached_job_is_run_and_scored_by_a_worker(block, shell, quiz):
    worker, *commands = block.text.splitlines()
    with closing(shell.start(f"exec {worker} --host local")) as terminal:
        terminal.expect_exact("Working on")
        assert "4 scored" in shell.run("\n".join(commands))
    assert len((shell.folder / "nightly.jsonl").read_text().splitlines()) == 4


@runs("docs/jobs.md", block="greenroom jobs quiz")
def test_an_evaluation_is_reported_by_topic(block, shell, quiz):
    assert "returns" in shell.run(block.using("correct\n", "correct --host local\n").text)


@runs("docs/jobs.md", block="greenroom compare")
def test_a_second_job_reuses_the_first_and_is_compared_with_it(block, shell, quiz):
    shell.run(quiz)
    printed = shell.run(block.using("--reuse quiz", "--reuse quiz --host local").text)
    assert "· 0 tokens" in printed and "+0.000" in printed
    assert len((shell.folder / "train.jsonl").read_text().splitlines()) == 4


@runs("docs/export.md", block="greenroom export")
def test_a_job_is_exported_in_each_format(block, shell, quiz):
    shell.run(quiz)
    shell.run(block.text)
    assert [len((shell.folder / name).read_text().splitlines()) for name in ("train.jsonl", "wrong.jsonl")] == [4, 0]
    assert sorted(parquet.read_table(shell.folder / "rollouts.parquet")["sample"].to_pylist()) == [0, 1, 2, 3]


@runs("docs/jobs.md", block="greenroom answer")
def test_a_jobs_calls_are_approved_in_bulk(block, shell):
    (shell.folder / "rows.csv").write_text("input\nRefund\n")
    job = "greenroom job app.py:lead rows.csv --out refunds.jsonl --job-id march"
    shell.run(job, exit_code=3)

    terminal = shell.start(block.using("JOB_ID", "march").text)
    terminal.expect_exact("[y/N]")
    terminal.sendline("y")
    finish(terminal)

    shell.run(job)
    assert "Refunded 89 for B-2077." in (shell.folder / "refunds.jsonl").read_text()
