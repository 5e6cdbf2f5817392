import json
import os
import socket
import subprocess
import sys
from pathlib import Path

import pytest

from benchmarks.cluster import can_isolate, loopback_only

PROGRAMS = Path(__file__).with_name("programs")
ON_A_CLUSTER = """
import glob, subprocess, sys
from benchmarks.cluster import Cluster

with Cluster() as cluster:
    cluster.add_node({"till": 1}, gpus=1)
    subprocess.run([sys.executable, sys.argv[1]], cwd=sys.argv[2], env=cluster.environment, check=True, timeout=90)
    print([node.process.poll() for node in cluster.nodes])
    print(len(glob.glob(cluster.environment["RAY_TMPDIR"] + "/ray/session_latest/greenroom-*")))
"""


@pytest.mark.skipif(not os.environ.get("CI") and not can_isolate(), reason="needs Linux network namespaces")
@pytest.mark.slow
def test_a_program_joins_a_cluster_ships_its_code_and_leaves_the_cluster_running(tmp_path):
    command = loopback_only([sys.executable, "-c", ON_A_CLUSTER, PROGRAMS / "joining.py", tmp_path])
    printed = subprocess.check_output(command, cwd=Path(__file__).parents[2], text=True)
    output, exit_codes, copies_of_the_code = printed.splitlines()

    price, double = map(json.loads, json.loads(output))
    assert (price["price"], price["node"]) == (40, "127.0.0.3")
    assert not Path(price["file"]).is_relative_to(PROGRAMS)
    assert double == {"amount": 8, "node": "127.0.0.3", "gpus": 1}
    assert exit_codes == "[None, None]"
    assert copies_of_the_code == "1"


@pytest.mark.skipif(not os.environ.get("CI") and not can_isolate(), reason="needs Linux network namespaces")
@pytest.mark.slow
def test_a_tool_waits_a_bounded_time_for_a_node_and_says_so(store):
    command = loopback_only([sys.executable, "-m", "tests.actors.programs.waiting_for_a_node", store])
    printed = subprocess.check_output(command, cwd=Path(__file__).parents[2], text=True, timeout=200)
    assert "None came in 1 s" in printed and "Waiting up to 600 s" in printed and printed.endswith("rendered\n")


@pytest.mark.skipif(sys.platform != "linux", reason="needs a second loopback address")
@pytest.mark.parametrize("listening", [False, True])
def test_an_address_where_no_ray_answers_is_refused(listening):
    program = "import sys; from greenroom_ray.cluster import ray_cluster; ray_cluster(sys.argv[1]).__enter__()"
    # Ray would rewrite 127.0.0.1 to the machine's outward address.
    with socket.create_server(("127.0.0.2", 0)) as server:
        address = f"127.0.0.2:{server.getsockname()[1]}"
        if not listening:
            server.close()
        with subprocess.Popen([sys.executable, "-c", program, address], stderr=subprocess.PIPE, text=True) as joining:
            if listening:
                server.accept()[0].close()
            assert f"HostError: No Ray cluster answers at '{address}'" in joining.communicate()[1]
