"""The blocks that install Greenroom or work in its clone."""

import sysconfig

import pytest
from pages import runs
from shell import finish

from greenroom.testing import ScriptedServer, call
from support import call_then_report

pytestmark = pytest.mark.slow


def commit_clone(shell):
    shell.run("rm -r .venv; git init -q; git add .; git -c user.name=test -c user.email=test@localhost commit -qm all")
    return shell.folder


def borrow_packages(shell, environment):
    """With no index to reach, a new environment borrows the dependencies and build backend of this one."""
    [packages] = shell.folder.glob(f"{environment}/lib/*/site-packages")
    (packages / "borrowed.pth").write_text(sysconfig.get_path("purelib"))
    # pip reads "0" here as "do not isolate".
    shell.environment |= {"PIP_NO_INDEX": "1", "PIP_NO_BUILD_ISOLATION": "0"}


@runs("README.md", block="make demo")
def test_the_demo_and_the_tests_run(block, shell):
    # The whole suite would include this test.
    shell.environment["ARGS"] = "tests/docs/test_links.py"
    terminal = shell.start(block.text)
    for _ in range(2):
        terminal.expect_exact("[l]ater")
        terminal.sendline("approve")
    assert " passed" in finish(terminal)
    assert len((shell.folder / ".greenroom/refunds.txt").read_text().splitlines()) == 2


@runs("README.md", block="pip install")
def test_pip_installs_from_a_clone_and_from_git(block, shell):
    clone = commit_clone(shell)
    shell.folder = clone.parent
    shell.export("python -m venv fresh; . fresh/bin/activate")
    borrow_packages(shell, "fresh")

    for command in block.using("https://your.git.host/greenroom.git", f"file://localhost{clone}").text.splitlines():
        output = shell.run(command)
        assert "Successfully installed greenroom" in output and "does not provide the extra" not in output
        shell.run("fresh/bin/greenroom --help; pip uninstall --yes greenroom")


@runs("docs/cli.md", block="GREENROOM_LIVE_URL")
def test_the_check_of_a_real_model_passes_on_a_scripted_one(block, shell):
    with ScriptedServer(call_then_report(call("refund_order", order_id="A-1042"))) as server:
        assert "1 passed" in shell.run(block.using("http://127.0.0.1:8080/v1", server.url).text)


@runs("docs/stores.md", block="stored_shop.py")
def test_the_store_fixture_is_written_again(block, shell):
    fixture = max(shell.folder.glob("tests/stores/format_*.sql"))
    fixture.unlink()
    shell.run(block.text)
    assert "INSERT INTO" in fixture.read_text()


@runs("docs/cluster.md", block="make chaos")
def test_the_chaos_command_takes_the_options(block, shell):
    """These take many minutes, so each is stopped once its options are parsed. CI runs a smaller one to the end."""
    no_runs = 'make() { command make "$1" "${2:-ARGS=} --runs 0"; }'
    for command in block.text.splitlines():
        assert "error: --runs is at least" in shell.run(f"{no_runs}\n{command}", exit_code=2)
