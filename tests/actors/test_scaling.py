import os
import subprocess
import sys
from pathlib import Path

import pytest

from benchmarks.cluster import can_isolate, loopback_only
from benchmarks.postgres import binaries
from greenroom import Agent, DefinitionError, Runner, StoreError
from greenroom.testing import ScriptedModel

AGENT = Agent("lead", ScriptedModel("Done"))
on_a_cluster = pytest.mark.skipif(not os.environ.get("CI") and not can_isolate(), reason="needs network namespaces")


def play(scenario, folder, program="scaling.py"):
    command = loopback_only([sys.executable, Path(__file__).with_name("programs") / program, scenario])
    subprocess.run(command, cwd=folder, env=os.environ | {"PYTHONPATH": str(Path(__file__).parents[2])}, check=True)


@on_a_cluster
@pytest.mark.slow
def test_a_saturated_pool_grows_onto_a_node_that_joins(tmp_path):
    play("joining", tmp_path)


@on_a_cluster
@pytest.mark.skipif(not os.environ.get("CI") and not binaries(), reason="needs PostgreSQL")
@pytest.mark.slow
def test_two_shards_share_the_runs_and_outlive_a_node(tmp_path):
    play("sharding", tmp_path)


@on_a_cluster
@pytest.mark.slow
def test_each_row_of_a_job_has_its_own_sandbox_on_any_node(tmp_path):
    play("", tmp_path, "sandboxes.py")


@pytest.mark.parametrize(("shards", "mend"), [(2, "postgresql://"), (0, "whole number"), ("2", "whole number")])
def test_shards_that_cannot_be_had_are_refused(store, shards, mend):
    with pytest.raises(DefinitionError, match=mend):
        Runner(AGENT, store=store, shards=shards)


def test_a_store_that_ray_would_delete_with_the_job_is_refused(tmp_path):
    store = tmp_path / "runtime_resources/working_dir_files/_ray_pkg_1/runs.db"
    with pytest.raises(StoreError, match="which Ray deletes"):
        Runner(AGENT, store=store, host="local").run_sync("Go")
