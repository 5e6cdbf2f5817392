import shutil

import pytest

from greenroom import Agent, AgentsMd, DefinitionError, FileTools, OpenAIChat, Skills, ToolSearch, tool
from greenroom.testing import ScriptedModel, ScriptedServer, call
from support import call_then_report, last_results

SKILL = "---\nname: refunds\ndescription: Use when: a café wants\n  money back\n---\nCheck the receipt.\n"


def save(root, files, encoding="utf-8"):
    for name, text in files.items():
        (root / name).parent.mkdir(parents=True, exist_ok=True)
        (root / name).write_text(text, encoding, newline="\r\n")
    return root


async def instruction_with(middleware):
    return await Agent("a", ScriptedModel(lambda messages: messages[0].text), middleware=[middleware]).invoke("go")


@pytest.mark.parametrize("host", ["ray"], indirect=True)
async def test_guidance_reaches_actors_without_its_files(runner_for, tmp_path):
    files = {"AGENTS.md": "Be kind.", "skills/r/SKILL.md": SKILL, "skills/r/ref/rates.md": "Ten percent."}
    project = save(tmp_path / "project", files)

    def script(messages):
        if messages[-1].role == "tool":
            return f"{messages[0].text} {last_results(messages)}"
        return [call("load_skill", name="refunds"), call("load_skill", name="refunds", file="ref/rates.md")]

    agent = Agent("a", ScriptedModel(script), middleware=[AgentsMd(project), Skills(project / "skills")])
    shutil.rmtree(project)
    async with runner_for(agent) as runner:
        output = (await runner.run("go")).output
    assert all(part in output for part in ("Be kind.", "- refunds:", "Check the receipt.", "Ten percent."))


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "cp1252"])
async def test_files_are_read_as_editors_save_them(tmp_path, encoding):
    save(tmp_path, {"SKILL.md": SKILL, "AGENTS.md": "Café\nrules"}, encoding)
    listing = await instruction_with(Skills(tmp_path))
    assert listing.endswith("- refunds: Use when: a café wants money back")
    assert (await instruction_with(AgentsMd(tmp_path))).endswith("\n\nCafé\nrules")


async def test_a_skill_offers_nothing_hidden_or_outside_its_folder(tmp_path):
    save(tmp_path, {"r/SKILL.md": SKILL, "r/.env": "SECRET", "outside.md": "SECRET"})
    (tmp_path / "r/link.md").symlink_to(tmp_path / "outside.md")
    calls = [call("load_skill", name="refunds", file=file) for file in (".env", "link.md", "../outside.md")]
    output = await Agent("a", ScriptedModel(call_then_report(*calls)), middleware=[Skills(tmp_path)]).invoke("go")
    assert output.count("has no text file") == 3


@pytest.mark.parametrize(("files", "reason"), [({}, "no SKILL.md"), ({"SKILL.md": "Text."}, "description")])
def test_a_folder_with_no_good_skill_is_refused(tmp_path, files, reason):
    with pytest.raises(DefinitionError, match=reason):
        Skills(save(tmp_path, files))


@pytest.mark.parametrize(
    "bad", ["", "Text.", "---\nname: x\n---\n", "---\n- a\n---\n", "\0", "x" * 1_000_001, SKILL], ids=len
)
async def test_a_bad_skill_is_named_and_the_rest_work(tmp_path, bad):
    save(tmp_path, {"a/SKILL.md": SKILL, "bad/SKILL.md": bad, "c/SKILL.md": SKILL.replace("refunds", "tips")})
    with pytest.warns(UserWarning, match="bad/SKILL.md"):
        listing = await instruction_with(Skills(tmp_path))
    assert [line.partition(":")[0] for line in listing.splitlines()[1:]] == ["- refunds", "- tips"]


def test_two_middleware_with_one_tool_are_told_a_fix_that_exists(tmp_path):
    save(tmp_path, {"SKILL.md": SKILL})
    for pair in [FileTools(), FileTools(tmp_path)], [Skills(tmp_path), Skills(tmp_path)]:
        with pytest.raises(DefinitionError, match="Keep one") as refusal:
            Agent("a", ScriptedModel(), middleware=pair)
        assert "name=" not in str(refusal.value)


async def test_imports_are_followed_once_and_prose_is_left_alone(tmp_path):
    top = "See @docs/style.md. Ask @alice or a@b.md, not `@b.md`.\n```\n@b.md\n```\n@gone.md"
    save(tmp_path, {"AGENTS.md": top, "docs/style.md": "STYLE @../AGENTS.md @style.md", "b.md": "UNWANTED"})
    with pytest.warns(UserWarning, match="gone.md"):
        text = await instruction_with(AgentsMd(tmp_path))
    assert (text.count("STYLE"), text.count("@alice"), text.count("UNWANTED")) == (1, 1, 0)
    with pytest.raises(DefinitionError, match="max_bytes"):
        AgentsMd(tmp_path, max_bytes=10)


@pytest.mark.parametrize("target", ["../outside.md", "link.md", "{root}/outside.md"])
def test_an_import_cannot_leave_its_root(tmp_path, target):
    save(tmp_path, {"project/AGENTS.md": "@" + target.format(root=tmp_path), "outside.md": "SECRET"})
    (tmp_path / "project/link.md").symlink_to(tmp_path / "outside.md")
    with pytest.raises(DefinitionError, match="leads outside"):
        AgentsMd(tmp_path / "project")
    assert "SECRET" in AgentsMd(tmp_path / "project", root=tmp_path).text


async def test_tools_are_offered_once_they_are_found():
    def named(name, description):
        return tool(name=name, description=description)(lambda: name)

    many = [named(f"report_{n}", "Print a report.") for n in range(50)] + [named("sendInvoice", "Bill a customer.")]
    script = call("search_tools", query="invoices"), call("sendInvoice"), call("search_tools", query="report_7"), "ok"
    with ScriptedServer(*script) as server:
        await Agent("a", OpenAIChat("any", base_url=server.url), middleware=[ToolSearch(many)]).invoke("go")
        offered = [list(request.tool_names) for request in server.requests]
    assert offered[:3] == [["search_tools"], ["search_tools", "sendInvoice"], ["search_tools", "sendInvoice"]]
    assert "report_7" in offered[3] and len(offered[3]) == 7
