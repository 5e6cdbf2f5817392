import ipaddress
import os
import signal
import subprocess
import sys
from contextlib import suppress
from pathlib import Path

import psutil
import pytest

from greenroom import Operations
from support import until

PROGRAM = Path(__file__).with_name("programs") / "private_ray.py"


def own_environment(home):
    return {name: value for name, value in os.environ.items() if not name.startswith("RAY_")} | {"HOME": str(home)}


def is_loopback(endpoint):
    address = ipaddress.ip_address(endpoint.ip)
    return (getattr(address, "ipv4_mapped", None) or address).is_loopback


def is_alive(process):
    with suppress(psutil.NoSuchProcess):
        return process.is_running() and process.status() != psutil.STATUS_ZOMBIE
    return False


@pytest.mark.parametrize("ending", [signal.SIGINT, signal.SIGKILL], ids=["ctrl-c", "kill"])
@pytest.mark.slow
async def test_the_private_ray_is_closed_quiet_and_leaves_nothing_behind(tmp_path, ending):
    marker = tmp_path / "running"
    program = subprocess.Popen(
        [sys.executable, PROGRAM, marker],
        cwd=tmp_path,
        env=own_environment(tmp_path),
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        start_new_session=True,
        preexec_fn=lambda: signal.signal(signal.SIGINT, signal.SIG_DFL),
    )
    try:
        await until(lambda: marker.exists() or program.poll() is not None)
        family = psutil.Process(program.pid).children(recursive=True)
        commands = [" ".join(process.cmdline()) for process in family]
        connections = [each for process in family for each in process.net_connections()]
        # A terminal sends Ctrl-C to the whole process group.
        (os.killpg if ending == signal.SIGINT else os.kill)(program.pid, ending)
        output, _ = program.communicate(timeout=60)
    finally:
        program.kill()

    assert any("raylet" in command for command in commands)
    # This is the process that would probe cloud metadata addresses and report usage.
    assert not any("dashboard.py" in command for command in commands)
    assert any(each.status == psutil.CONN_LISTEN for each in connections)
    assert [each for each in connections if not all(map(is_loopback, filter(None, (each.laddr, each.raddr))))] == []
    assert output == b""
    assert not (tmp_path / ".ray" / "auth_token").exists()
    await until(lambda: not any(map(is_alive, family)), seconds=30)
    async with Operations(tmp_path / ".greenroom" / "runs.db") as operations:
        assert (await operations.summary("interrupted")).status == "running"


def play(name, folder):
    environment = own_environment(folder) | {"PYTHONPATH": str(Path(__file__).parents[1])}
    subprocess.run([sys.executable, PROGRAM.with_name(name)], cwd=folder, env=environment, check=True, timeout=200)


@pytest.mark.slow
def test_a_lost_head_gives_each_caller_an_error_and_the_runs_resume(tmp_path):
    play("losing_the_head.py", tmp_path)


@pytest.mark.slow
def test_threads_share_a_private_ray_that_outlives_the_one_that_started_it(tmp_path):
    play("two_threads.py", tmp_path)


@pytest.mark.slow
def test_sigterm_stays_the_programs_own_while_ray_starts_runs_and_stops(tmp_path):
    play("signalled.py", tmp_path)


def test_importing_greenroom_loads_neither_ray_nor_openai():
    check = "import sys, greenroom; print(sorted({'ray', 'openai'} & set(sys.modules)))"
    assert subprocess.check_output([sys.executable, "-c", check], text=True) == "[]\n"


@pytest.mark.slow
def test_closing_while_actors_start_leaves_nothing_that_starts_ray_again(store):
    program = Path(__file__).with_name("programs") / "closing_early.py"
    assert subprocess.check_output([sys.executable, program, store], text=True, timeout=120) == "closed\n"
