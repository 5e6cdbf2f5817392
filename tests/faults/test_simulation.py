"""A short form of `make simulate`, and proof that its judge can convict."""

import subprocess
import sys
from pathlib import Path

import pytest

from benchmarks.simulation.campaign import Batch, try_batch
from benchmarks.simulation.program import FEATURES, generate
from benchmarks.simulation.world import World
from greenroom import Completed, Retry

PLAIN = frozenset([*FEATURES, "closes", "pauses", "steering", "cancels"])


def simulate(*arguments):
    command = [sys.executable, "-m", "benchmarks.simulation", *arguments]
    return subprocess.run(command, cwd=Path(__file__).parents[2], capture_output=True, text=True)


@pytest.mark.slow
def test_generated_programs_survive_their_faults():
    done = simulate("--faults", "700", "--seed", "1", "--failures", "3")
    assert done.returncode == 0, done.stdout + done.stderr


@pytest.mark.slow
def test_closing_leaves_no_outcome_unknown():
    others = "budgets,cancels,crashes,forks,pauses,steering,unordered"
    done = simulate("--faults", "300", "--failures", "1", "--without", others)
    assert done.returncode == 0, done.stdout + done.stderr


@pytest.mark.parametrize(
    ("lie", "found"),
    [(Retry(), {"repeated effect"}), (Completed("@made_up.000000000000"), {"missing effect", "wrong output"})],
)
def test_an_operator_who_lies_is_found_out(lie, found, monkeypatch, tmp_path):
    monkeypatch.setattr(World, "answer", lambda world, interrupt: lie)
    kinds = set()
    for seed in range(50):
        for verdict in try_batch(Batch(seed, range(1, 5), PLAIN), tmp_path):
            kinds |= {problem.partition(":")[0] for problem in verdict.problems}
        if found <= kinds:
            break
    assert found <= kinds


def test_a_seed_fixes_the_program():
    first, again, other = (list(generate(seed, ["joins"]).describe()) for seed in (7, 7, 8))
    assert first == again != other


def test_an_unknown_feature_is_refused_by_name():
    done = simulate("--without", "loops,lops")
    assert done.returncode == 2 and "does not know lops" in done.stderr
