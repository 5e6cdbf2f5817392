import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

from benchmarks.cluster import can_isolate, loopback_only
from support import until

EXAMPLE = Path(__file__).parents[2] / "examples" / "fix_a_test.py"
DIFF = """\
CHANGES.md: nothing -> file
--- /dev/null
+++ b/CHANGES.md
@@ -0,0 +1 @@
+- mean() keeps fractions.
--- a/mean.py
+++ b/mean.py
@@ -1,2 +1,2 @@
 def mean(values):
-    return sum(values) // len(values)
+    return sum(values) / len(values)
"""


@pytest.mark.parametrize("killed", [False, True])
@pytest.mark.slow
async def test_it_finishes_with_the_same_diff_and_changes_nothing_until_applied(killed, python, tmp_path):
    if killed:
        (node := tmp_path / "node").mkdir()
        with subprocess.Popen([sys.executable, EXAMPLE], cwd=tmp_path, env=os.environ | {"TMPDIR": str(node)}) as first:
            try:
                await until(lambda: list(node.glob("*/layer-*/upper/CHANGES.md")))
            finally:
                first.kill()
        shutil.rmtree(node, ignore_errors=True)
    assert_fixed(python(EXAMPLE), python, tmp_path)


@pytest.mark.slow
@pytest.mark.skipif(not os.environ.get("CI") and not can_isolate(), reason="needs network namespaces")
def test_it_finishes_with_the_same_diff_after_losing_its_node(python, tmp_path):
    command = loopback_only([sys.executable, Path(__file__).with_name("losing_the_sandbox_node.py")])
    paths = {"PYTHONPATH": os.pathsep.join(map(str, EXAMPLE.parents[:2]))}
    assert_fixed(subprocess.check_output(command, cwd=tmp_path, env=os.environ | paths, text=True), python, tmp_path)


def assert_fixed(output, python, tmp_path):
    assert output.split()[-8:] == ["The", "tests", "say", "OK.", "M", "mean.py", "??", "CHANGES.md"]
    files = "-m", "greenroom", "files", "fix", "--folder", "calculator"
    assert python(*files, "--diff") == DIFF
    assert subprocess.check_output(["git", "status", "--short"], cwd=tmp_path / "calculator") == b""
    python(*files, "--apply", "--yes")
    subprocess.run([sys.executable, "-m", "unittest"], cwd=tmp_path / "calculator", check=True)
