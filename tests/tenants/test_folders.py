import pytest

from greenroom import Agent, DeepAgent, python_tool, shell_tool
from greenroom.testing import ScriptedModel, call
from support import call_then_report

local = pytest.mark.parametrize("host", ["local"], indirect=True)


@pytest.fixture
def base(tmp_path):
    for name in ("base", "base/a", "base/b", "outside"):
        (tmp_path / name).mkdir()
        (tmp_path / name / "note").write_text(f"secret of {name}")
    return tmp_path / "base"


def reader(folder):
    return DeepAgent("reader", ScriptedModel(call_then_report(call("read_file", path="note"))), workspace=folder)


def operator(folder, approval=False):
    calls = call("shell", command="cat note"), call("python", code="print(open('note').read())")
    tools = [make(folder, approval=approval) for make in (shell_tool, python_tool)]
    return Agent("operator", ScriptedModel(call_then_report(*calls)), tools=tools)


@local
async def test_a_fixed_workspace_serves_only_the_default_tenant(runner_for, base):
    async with runner_for(reader(base)) as runner:
        assert "secret of base" in (await runner.run("go")).output
        assert "function of the Context" in (await runner.run("go", tenant="a")).error.message


@local
@pytest.mark.parametrize("approval", [False, True])
async def test_a_command_in_a_fixed_folder_is_not_run_for_another_tenant(runner_for, base, approval):
    async with runner_for(operator(base, approval)) as runner:
        output = (await runner.run("go", tenant="a")).output
    assert output.count("function of the Context") == 2 and "secret" not in output


@pytest.mark.parametrize("build", [reader, operator])
async def test_each_tenant_gets_its_own_folder_and_no_name_leads_elsewhere(runner_for, base, build):
    async with runner_for(build(lambda ctx: base / ctx.tenant)) as runner:
        for tenant in "ab":
            assert f"secret of base/{tenant}" in (await runner.run("go", tenant=tenant)).output
        for tenant in ("../outside", str(base.parent / "outside"), ".", "..", "a/", "b/../a"):
            output = (await runner.run("go", tenant=tenant)).output
            assert "reads as a path" in output and "secret" not in output
        assert "not a folder" in (await runner.run("go", tenant="c")).output


@local
async def test_a_function_may_share_one_folder(runner_for, base):
    async with runner_for(reader(lambda ctx: base)) as runner:
        for tenant in ("a", "org/team"):
            assert "secret of base" in (await runner.run("go", tenant=tenant)).output
