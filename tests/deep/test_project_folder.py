"""Working in a real project: ignored files, media, files that change, nested notes and skills."""

import random
import subprocess

import pytest

from greenroom import Agent, AgentsMd, DeepAgent, FileTools, Image, Redact, Skills, ToolsNode
from greenroom.testing import ScriptedModel, call
from support import call_then_report, last_results

pytestmark = pytest.mark.parametrize("host", ["local"], indirect=True)
PNG = b"\x89PNG\r\n\x1a\n\0\0"


@pytest.fixture
def root(tmp_path, host):
    (tmp_path / "root").mkdir()
    return tmp_path / "root"


def save(root, files):
    for name, text in files.items():
        (root / name).parent.mkdir(parents=True, exist_ok=True)
        (root / name).write_text(text)


async def result_of(one, *middleware):
    return await Agent("a", ScriptedModel(call_then_report(one)), middleware=middleware).invoke("go")


async def test_ignored_files_are_skipped_unless_named(root):
    files = dict.fromkeys([".env", "app/.env.local", "app/a.py", "app/b.key", "app/out/c.js", "app/out/d.key"], "KEY")
    save(root, {**files, ".git/info/exclude": "*.key", ".gitignore": "!\nout/"})
    assert await result_of(call("grep", pattern="KEY"), FileTools(root)) == "app/a.py:1: KEY"
    assert await result_of(call("glob", pattern="*"), FileTools(root / "app")) == "a.py"
    assert await result_of(call("glob", pattern="*", path="app/out"), FileTools(root)) == "app/out/c.js"
    assert await result_of(call("grep", pattern="KEY", path=".env"), FileTools(root)) == ".env:1: KEY"


@pytest.mark.parametrize("seed", range(20))
async def test_a_search_sees_what_git_sees(root, seed):
    choose = random.Random(seed)
    folders = ["", "a/", "b/", "a/b/", "a/b/a/"]
    patterns = ["*.x", "!*.x", "/f.y", "b/", "!b/", "a/b", "**/f.x", "!f.y", "a/*.y", "g*", "b/**", "!/a/"]
    save(root, {folder + name: "" for folder in folders for name in ("f.x", "f.y", "g.x")})
    save(root, {f"{each}.gitignore": "\n".join(choose.sample(patterns, 3)) for each in choose.sample(folders, 3)})
    subprocess.run(["git", "init", "-q"], cwd=root, check=True)
    listing = ["git", "ls-files", "--others", "--exclude-per-directory=.gitignore"]
    expected = subprocess.run(listing, cwd=root, check=True, capture_output=True, text=True).stdout.split()
    assert (await result_of(call("glob", pattern="*"), FileTools(root))).split() == sorted(expected)


async def test_images_and_pdfs_reach_the_model(root, runner_for):
    (root / "shot.txt").write_bytes(PNG)
    (root / "a.pdf").write_bytes(b"%PDF-1.7\n\0")
    (root / "huge.png").write_bytes(PNG + bytes(4_000_000))
    model = ScriptedModel([call("read_file", path=each) for each in ("shot.txt", "a.pdf", "huge.png")], "seen")
    async with runner_for(Agent("a", model, middleware=[FileTools(root)])) as runner:
        shot, pdf, huge = (await runner.messages((await runner.run("go")).run_id))[2].tool_results
    assert shot.content[1] == Image(data=PNG, media_type="image/png")
    assert (pdf.content[1].media_type, pdf.content[1].name) == ("application/pdf", "a.pdf")
    assert "Scale it down" in huge.text
    assert "not shown" in await result_of(call("read_file", path="a.pdf"), FileTools(root), Redact("secret"))


@pytest.mark.parametrize("seed", range(4))
async def test_a_write_never_loses_a_change_that_the_agent_has_not_seen(root, runner_for, seed):
    def script(messages):
        if messages[-1].role == "tool":
            return last_results(messages)
        name, text = messages[-1].text.split()
        given = {"read_file": {}, "write_file": {"content": f"<{text}"}, "edit_file": {"old": "<", "new": f"<{text}"}}
        return call(name, path="f", **given[name])

    choose, is_stale = random.Random(seed), False
    (root / "f").write_text("<")
    async with runner_for(Agent("a", ScriptedModel(script), middleware=[FileTools(root)])) as runner:
        await runner.run("read_file -", session="s")
        for turn in range(20):
            action = choose.choice(["read_file", "write_file", "write_file", "edit_file", "other"])
            before = (root / "f").read_text()
            if action == "other":
                (root / "f").write_text(f"<other{turn}")
            else:
                output = (await runner.run(f"{action} {turn}", session="s")).output
            if action == "write_file":
                assert ("has changed" in output) == is_stale
                assert (root / "f").read_text() == (before if is_stale else f"<{turn}")
            is_stale = action == "other" or (is_stale and action != "read_file")


@pytest.mark.parametrize("reads", [1, 2])
async def test_a_read_does_not_excuse_a_write_of_the_same_reply(root, runner_for, reads):
    def meddle() -> None:
        (root / "f").write_text("theirs")

    (root / "f").write_text("first")
    read, write = call("read_file", path="f"), call("write_file", path="f", content="mine")
    model = ScriptedModel(read, call("meddle"), [*[read] * reads, write], write, "Done")
    agent = Agent("a", model, tools=ToolsNode([meddle], max_parallel=1), middleware=[FileTools(root)])
    async with runner_for(agent) as runner:
        messages = await runner.messages((await runner.run("go")).run_id)
    refused, written = (each.text for one in messages for each in one.tool_results if each.name == "write_file")
    assert ("has changed" in refused, written) == (True, "Wrote f.")


async def test_what_a_sub_agent_wrote_is_new_to_its_lead(root, runner_for):
    def script(messages):
        turn = sum(each.role == "assistant" for each in messages)
        if messages[1].text == "help":
            return "done" if turn else call("write_file", path="f", content="helper")
        steps = [call("read_file", path="f"), call("task", request="help"), call("write_file", path="f", content="")]
        return steps[turn] if turn < 3 else last_results(messages)

    (root / "f").write_text("first")
    async with runner_for(DeepAgent("lead", ScriptedModel(script), workspace=root)) as runner:
        assert "has changed" in (await runner.run("go")).output
    assert (root / "f").read_text() == "helper"


async def test_nested_notes_arrive_when_their_folder_is_used(root):
    notes = {"": "TOP", "api/": "API", "api/v1/": "V1", "web/": "WEB", "vendor/": "VENDOR"}
    save(root, {f"{folder}AGENTS.md": text for folder, text in notes.items()} | {".gitignore": "vendor"})
    seen = []

    def script(messages):
        seen.append([line for line in messages[0].text.split("\n") if line in notes.values()])
        return "done" if seen[1:] else [call("ls", path="api/v1"), call("ls", path="vendor")]

    await Agent("a", ScriptedModel(script), middleware=[FileTools(root), AgentsMd(root)]).invoke("go")
    assert seen == [["TOP"], ["TOP", "API", "V1"]]


async def test_skills_are_found_in_collections_and_some_only_a_user_invokes(root):
    save(root, {"pack/skills/pdf/SKILL.md": "---\ndescription: PDFs\n---\nFill it."})
    save(root, {"pack/skills/pdf/sample/SKILL.md": "---\ndescription: Not a skill\n---\n"})
    save(root, {"deploy/SKILL.md": "---\ndescription: Ships\ndisable-model-invocation: true\n---\nPush it."})
    (root / "pack/loop").symlink_to(root)
    agent = Agent("a", ScriptedModel(lambda messages: messages[0].text), middleware=[Skills(root)])
    assert (await agent.invoke("deploy it")).split("\n")[1:] == ["- pdf: PDFs"]
    assert (await agent.invoke("/deploy now")).endswith("Push it.")
    assert "no skill 'deploy'" in await result_of(call("load_skill", name="deploy"), Skills(root))
