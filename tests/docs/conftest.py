import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
from pages import ROOT
from shell import Shell

from benchmarks.cluster import can_isolate, loopback_only

ISOLATED = "GREENROOM_DOCS_ISOLATED"


def pytest_pyfunc_call(pyfuncitem):
    """Run each test that uses `shell` in a network namespace of its own.

    There a page's ports are free, and its commands can reach only what the test has started.
    """
    if "shell" not in pyfuncitem.fixturenames or ISOLATED in os.environ:
        return None
    folder = f"--basetemp={pyfuncitem.funcargs['tmp_path']}/isolated"
    command = loopback_only([sys.executable, "-m", "pytest", "-q", "-p", "no:cacheprovider", folder, pyfuncitem.nodeid])
    if subprocess.run(command, cwd=ROOT, env=os.environ | {ISOLATED: "1"}).returncode:
        pytest.fail("It failed in its namespace: see the output.", pytrace=False)
    return True


@pytest.fixture
def shell(tmp_path):
    """A terminal in a copy of the clone, with an empty home and none of the user's settings."""
    if os.environ.get("CI") != "true" and not can_isolate():
        pytest.skip("needs Linux network namespaces")
    clone, home = tmp_path / "greenroom", tmp_path / "home"
    shutil.copytree(ROOT, clone, ignore=shutil.ignore_patterns(".*", "__pycache__", "node_modules"))
    shutil.copy(Path(__file__).with_name("refund_desk.py"), clone / "app.py")
    home.mkdir()
    (clone / ".venv").mkdir()
    for name in ("bin", "lib", "pyvenv.cfg"):
        (clone / ".venv" / name).symlink_to(Path(sys.prefix, name))
    # Without this, make would install the copy into the real environment.
    (clone / ".venv/installed").touch()
    path = f"{Path(sys.executable).parent}:{os.environ['PATH']}"
    shell = Shell(clone, {"HOME": str(home), "PATH": path, "TERM": "xterm", "LANG": "C.UTF-8"})
    yield shell
    shell.close()
