"""The tutorial, followed from its first block to its last in one folder."""

import json
import tempfile

import psutil
import pytest
from pages import BLOCKS, CLAIMED
from shell import assert_shows, finish, transcript
from test_clone_blocks import borrow_packages, commit_clone
from test_cluster_blocks import start_node

from benchmarks.cluster import HEAD
from dev_console import DevConsole, save

STEPS = [block for block in BLOCKS if block.page == "docs/tutorial.md"]
CLAIMED.update(STEPS)
# While there is a cluster, doctor is also tried as from a machine with other versions.
OTHER_GREENROOM = r"""
mkdir -p ../other/greenroom-0.0.1.dist-info
printf 'Name: greenroom\nVersion: 0.0.1\nRequires-Dist: ray\n' > ../other/greenroom-0.0.1.dist-info/METADATA
PYTHONPATH=../other:${PYTHONPATH:-} greenroom doctor
"""
OTHER_RAY = """python -c 'import ray, greenroom.cli; ray.__version__ = "2.0.0"; exit(greenroom.cli.main(["doctor"]))'"""


def approve(terminal):
    terminal.expect_exact("[l]ater")
    terminal.sendline("approve")
    return finish(terminal)


def edit_during_a_pause(shell, command, old, new):
    terminal = shell.start(command)
    terminal.expect(r"(http://\S+)\r")
    console, app = DevConsole(terminal.match[1]), shell.folder / "app.py"
    paused = console.run("Refund 25 for order C-3001")
    terminal.expect_exact("Serving clerk")
    save(app, app.read_text().replace(old, new))
    terminal.expect_exact("Serving clerk")
    assert console.approve(paused)["output"] == f"{new} 25 for C-3001."
    terminal.sendintr()
    finish(terminal)


@pytest.mark.slow
@pytest.mark.timeout(600)
def test_the_tutorial_can_be_followed(shell):
    # A new block fails here until it is given its place below.
    install, first, heart, doomed, resume, ledger, dev, main, run_main, test, job, answer, *cluster = STEPS
    settings, head, address, on_cluster = cluster

    clone, path = commit_clone(shell), shell.environment["PATH"]
    shell.folder = clone.with_name("empty")
    shell.folder.mkdir()
    venv, *rest = install.using("https://your.git.host/greenroom.git", f"file://localhost{clone}").text.splitlines()
    shell.export(venv)
    borrow_packages(shell, ".venv")
    shell.run("\n".join(rest))
    assert "Refunded 40 for A-1042." in approve(shell.start(first.text))
    assert heart.text[heart.text.index("@tool") :] in (shell.folder / "app.py").read_text()

    terminal = shell.start(f"exec {doomed.text}")
    terminal.expect_exact("[l]ater")
    psutil.Process(terminal.pid).kill()
    assert "Refunded 15 for B-2077." in approve(shell.start(resume.text))
    [(command, shown)] = transcript(ledger)
    assert shell.run(command).splitlines() == shown

    edit_during_a_pause(shell, dev.text, "Refunded", "Paid back")
    (shell.folder / "main.py").write_text(main.text)
    assert_shows(shell.run(run_main.text), ["Paid back 12 for D-4410."])
    assert "1 passed" in shell.run(test.text)

    shell.run(job.text, exit_code=3)
    shell.run(answer.text)
    outputs = [json.loads(line)["output"] for line in (shell.folder / "results.jsonl").read_text().splitlines()]
    assert sorted(outputs) == ["Paid back 5 for E-1.", "Paid back 8 for E-2."]

    # Borrowed packages would pass for the program's own modules, and be shipped to the nodes.
    shell.environment["PATH"] = path
    shell.export(settings.text)
    # Ray's sockets need a shorter path than pytest's folders have.
    with tempfile.TemporaryDirectory(prefix="ray", ignore_cleanup_errors=True) as folder:
        shell.environment["RAY_TMPDIR"] = folder
        start_node(shell, head.text.strip(), HEAD, 10_002)
        shell.export(address.using("10.0.0.1", HEAD).text)
        terminal = shell.start(on_cluster.text)
        terminal.expect_exact(f"{HEAD}:6379 has 1 node")
        assert "Paid back 60 for F-9." in approve(terminal)
        edit_during_a_pause(shell, dev.text, "Paid back", "Returned")
        assert f"but {HEAD} has" in shell.run(OTHER_GREENROOM, exit_code=1)
        assert "Install the same Python and Ray" in shell.run(OTHER_RAY, exit_code=1)
        shell.close()
    assert len((shell.folder / "refunds.txt").read_text().splitlines()) == 8
