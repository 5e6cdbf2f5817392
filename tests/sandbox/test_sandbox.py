"""Every guard is tried only on folders and loopback listeners that the test itself has made."""

import os
import random
import socket
import subprocess
import sys
from contextlib import suppress
from pathlib import Path

import psutil
import pytest

from greenroom import (
    Agent,
    Approve,
    Conflict,
    Context,
    DeepAgent,
    DefinitionError,
    Redact,
    Runner,
    Sandbox,
    Skills,
    shell_tool,
)
from greenroom.testing import ScriptedModel, call, check_crashes
from support import until

local = pytest.mark.parametrize("host", ["local"], indirect=True)


def sh(command, **options):
    return call("shell", command=command, **options)


def in_turn(**turns):
    """A model that makes the calls named by the user's message, one at a time, and then repeats their results."""

    def script(messages):
        start = max(index for index, message in enumerate(messages) if message.role == "user")
        results = [result.text.strip() for message in messages[start:] for result in message.tool_results]
        calls = turns[messages[start].text]
        return calls[len(results)] if len(results) < len(calls) else "\x1e".join(results)

    return ScriptedModel(script)


def results(result):
    assert result.status == "completed", result
    return result.output.split("\x1e")


async def play(runner_for, sandbox, *calls, **options):
    async with runner_for(DeepAgent("coder", in_turn(go=calls), sandbox=sandbox, **options)) as runner:
        result = await runner.run("go")
        return results(result), await runner.files(result.run_id)


@pytest.fixture
def project(tmp_path):
    (folder := tmp_path / "project" / "src").mkdir(parents=True)
    (folder / "a.txt").write_text("one\n")
    (folder.parent / "old.txt").write_text("old\n")
    return folder.parent


async def test_the_shell_python_and_the_file_tools_share_a_private_copy(runner_for, project):
    said, files = await play(
        runner_for,
        Sandbox(project),
        call("edit_file", path="src/a.txt", old="one", new="two"),
        sh("cd src; export WORD=kept; cat a.txt; echo made > b.txt; printf '\\0\\377' > c.bin; rm ../old.txt"),
        call("python", code="import os; print(os.environ['WORD'], open('b.txt').read())"),
        call("grep", pattern="made|old"),
        call("read_file", path="/workspace/src/b.txt"),
        sh("pwd; exit 3"),
    )
    assert said[1:4] == [
        "two",
        "kept made",
        "src/b.txt:1: made\n(Files skipped as binary, too large or unreadable: 1.)",
    ]
    assert "made" in said[4]
    assert said[5].endswith("Exit code 3.\n/workspace/src")
    assert files == {"src/a.txt": "two\n", "src/b.txt": "made\n", "src/c.bin": b"\0\xff"}
    assert sorted(path.name for path in project.rglob("*")) == ["a.txt", "old.txt", "src"]
    assert (project / "src/a.txt").read_text() == "one\n"


async def test_a_command_sees_only_what_it_was_given(runner_for, project, tmp_path, monkeypatch):
    (secret := tmp_path / "secret").write_text("hidden-word")
    (project / ".env").write_text("hidden-word")
    (project / "link").symlink_to(secret)
    (data := tmp_path / "data").mkdir()
    (data / "given").write_text("given")
    monkeypatch.setenv("MADE_UP_KEY", "hidden-word")
    with socket.create_server(("127.0.0.1", 0)) as listener:
        said, _ = await play(
            runner_for,
            Sandbox(project, mounts={"/data": data}),
            sh(f"cat {secret} link .env; env; ls {tmp_path}/runs.db"),
            call("read_file", path="link"),
            sh(f"echo > /dev/tcp/127.0.0.1/{listener.getsockname()[1]}"),
            sh("cat /data/given; touch /data/new"),
            sh("compgen -e | grep -v PWD"),
        )
    assert "hidden-word" not in "".join(said)
    assert said[0].count("No such file") == 4
    assert "no file" in said[1]
    assert "refused" in said[2]
    assert "given" in said[3]
    assert "Read-only" in said[3]
    assert set(said[4].split()) <= {"HOME", "LANG", "PATH", "PYTHONDONTWRITEBYTECODE", "SHLVL", "TERM"}


@local
@pytest.mark.parametrize(
    ("exclude", "copied"),
    [
        ([], ".env.example old.txt src/a.txt src/k.pem"),
        (["*.pem", "src/a.txt"], ".env.example old.txt"),
        (["src/", "!.env", "!.greenroom"], ".env .env.example old.txt"),
    ],
)
async def test_exclude_adds_to_what_is_left_out(runner_for, project, exclude, copied):
    for name in ".env", ".env.example", "src/.env.local", "src/k.pem", ".venv/x", ".greenroom/runs.db":
        (project / name).parent.mkdir(exist_ok=True)
        (project / name).touch()
    said, _ = await play(runner_for, Sandbox(project, exclude=exclude), sh("find . -type f -printf '%P\\n'"))
    assert sorted(said[0].split()) == copied.split()


@pytest.mark.parametrize("exclude", ["keys", ["./keys"], ["#keys"], ["keys\\"], [""], [Path("keys")]])
def test_an_exclude_that_would_hide_nothing_is_refused(exclude):
    with pytest.raises(DefinitionError, match="patterns"):
        Sandbox(exclude=exclude)


@local
async def test_one_folders_changes_are_never_laid_over_another(runner_for, project):
    other = Agent("other", ScriptedModel(sh("cat old.txt"), "Read"), tools=Sandbox(project / "src").tools)
    model = in_turn(go=[sh("echo new > old.txt"), call("task", agent="other", request="go")])
    async with runner_for(DeepAgent("lead", model, subagents=[other], sandbox=Sandbox(project))) as runner:
        result = await runner.run("go")
    assert (result.status, "cannot start from both" in result.error.message) == ("failed", True)


@local
async def test_a_write_keeps_what_has_changed_in_the_folder_since_it_was_read(runner_for, project):
    read, write = call("read_file", path="old.txt"), call("write_file", path="old.txt", content="mine")
    edit = call("edit_file", path="old.txt", old="mine", new="edited")
    model = in_turn(first=[read], second=[write, read, write, edit, write])
    async with runner_for(DeepAgent("coder", model, sandbox=Sandbox(project))) as runner:
        await runner.run("first", session="s")
    (project / "old.txt").write_text("theirs")
    async with runner_for(DeepAgent("coder", model, sandbox=Sandbox(project))) as runner:
        refused, *rest = results(await runner.run("second", session="s"))
    assert "has changed" in refused
    assert rest == ["1\ttheirs", "Wrote old.txt.", "Edited old.txt.", "Wrote old.txt."]


@local
async def test_a_session_that_comes_back_to_a_worker_finds_no_old_command(runner_for):
    start = [sh("touch /tmp/up; exec sleep 600", background=True), sh("until [ -e /tmp/up ]; do sleep 0.01; done")]
    model = in_turn(start=start, look=[call("process", id=1), sh("cat /proc/[0-9]*/comm")])
    agent = Agent("coder", model, tools=Sandbox().tools)
    async with runner_for(agent) as one, runner_for(agent) as two:
        await one.run("start", session="s")
        await two.run("start", session="s")
        told, programs = results(await one.run("look", session="s"))
    assert "are gone" in told
    assert "sleep" not in programs


@local
async def test_the_network_needs_approval(runner_for):
    with socket.create_server(("127.0.0.1", 0)) as listener:
        model = in_turn(go=[sh(f"echo hello > /dev/tcp/127.0.0.1/{listener.getsockname()[1]}")])
        async with runner_for(Agent("coder", model, tools=Sandbox(network=True).tools)) as runner:
            paused = await runner.run("go")
            assert paused.status == "paused"
            assert "succeeded" in (await runner.resume(paused.run_id, {paused.interrupts[0].id: Approve()})).output
        with listener.accept()[0] as connection:
            assert connection.recv(10) == b"hello\n"


@local
@pytest.mark.parametrize(
    ("limits", "command", "told"),
    [
        ({"timeout": 0.2, "max_timeout": 0.3}, sh("sleep 60", timeout=50), "time limit of 0.3 seconds"),
        ({"max_output": 100}, sh("seq 100000"), "bytes of output left out"),
        (
            {"memory_mb": 40},
            call("python", code="import time; a = b'x' * (80 << 20); time.sleep(60)"),
            "40 MB of memory",
        ),
        ({"processes": 5}, sh("for i in $(seq 8); do sleep 60 & done; wait"), "5 processes"),
        ({"disk_mb": 1}, sh("for i in 1 2 3; do head -c 900000 /dev/zero > $i; done; sleep 60"), "disk limit of 1 MB"),
        ({}, sh("truncate -s 30M big"), "at most 24,000,000 bytes"),
        ({}, sh("touch $'\\xff' other"), "not UTF-8"),
    ],
)
async def test_a_limit_ends_the_command_and_the_sandbox_goes_on(runner_for, limits, command, told):
    said, files = await play(runner_for, Sandbox(**limits), sh("echo kept > a"), command, sh("ls; cat a"))
    assert told in said[1]
    assert (said[2], files) == ("a\nkept", {"a": "kept\n"})


@local
async def test_background_commands_are_read_stopped_and_reported_when_gone(runner_for):
    first = [
        sh("echo up; touch /tmp/up; sleep 600", background=True),
        sh("sleep 601", background=True),
        sh("until [ -e /tmp/up ]; do sleep 0.01; done; mkdir sub; cd sub; export A=1"),
        call("process", id=1),
        call("process", id=1, stop=True),
    ]
    agent = Agent("coder", in_turn(first=first, second=[sh("echo $A $PWD"), sh("echo next")]), tools=Sandbox().tools)
    async with runner_for(agent) as runner:
        assert results(await runner.run("first", session="s"))[3:] == ["It is still running.\nup", "It was stopped."]
    async with runner_for(agent) as runner:
        told, then = results(await runner.run("second", session="s"))
    assert told.endswith("are gone:\n  2: sleep 601]\n1 /workspace/sub")
    assert then == "next"


@local
@pytest.mark.parametrize("seed", range(4))
async def test_a_rebuilt_sandbox_has_the_same_files(runner_for, project, seed):
    pick = random.Random(seed).choice
    paths = ["src", "src/a.txt", "old.txt", "new", "new/x", "src/y"]
    forms = ["rm -rf {0}", "mkdir -p {0}", "echo {1} >> {0}", "mv {0} {1}", "rm -rf {0}; ln -s {1} {0}", "chmod +x {0}"]
    forms += ["rm -rf {0}; mkdir {0}", "printf '\\0{1}' > {0}", "cp -r {0} {1}"]
    look = sh("find . -printf '%p %y %m %l\\n' | sort; find . -type f | sort | xargs -r md5sum")
    changes = [sh("; ".join(pick(forms).format(pick(paths), pick(paths)) for _ in range(2))) for _ in range(12)]
    agent = Agent("coder", in_turn(change=[*changes, look], look=[look]), tools=Sandbox(project).tools)
    async with runner_for(agent) as runner:
        before = results(await runner.run("change", session="s"))[-1]
    async with runner_for(agent) as runner:
        assert results(await runner.run("look", session="s")) == [before]
        assert results(await runner.run("look", session="other")) != [before]


@pytest.mark.slow
async def test_a_crash_at_any_commit_repeats_no_command():
    model = in_turn(go=[sh("echo a >> log"), call("edit_file", path="log", old="a", new="aa"), sh("cat log")])
    await check_crashes(DeepAgent("coder", model, sandbox=Sandbox()), "go")


async def test_a_lost_command_that_had_the_network_is_not_run_again(store, tmp_path):
    program = f"""
from greenroom import Agent, Runner, Sandbox
from greenroom.testing import ScriptedModel, call
model = ScriptedModel(call("shell", command="touch begun; sleep 60"), "Done")
agent = Agent("coder", model, tools=Sandbox(network=True, approval=False).tools)
print(Runner(agent, host="local", store={store!r}).run_sync("Go", run_id="r").interrupts[0].kind)
"""
    command, env = [sys.executable, "-c", program], os.environ | {"TMPDIR": str(tmp_path)}
    with subprocess.Popen(command, env=env) as first:
        try:
            await until(lambda: list(tmp_path.glob("*/layer-*/upper/begun")))
            below = psutil.Process(first.pid).children(recursive=True)
        finally:
            first.kill()
    assert subprocess.check_output(command, env=env, text=True) == "unknown_outcome\n"
    await until(lambda: not any(map(is_alive, below)))


def on_node(node, folder):
    """What a command sees of the folder, in a new process that has `node` for its temporary files."""
    program = f"""
import asyncio
from greenroom import Agent, Sandbox
from greenroom.testing import ScriptedModel, call
look = call("shell", command="cat a d/b d/e/c")
model = ScriptedModel(lambda said: said[-1].tool_results[0].text if said[-1].tool_results else look)
print(asyncio.run(Agent("coder", model, tools=Sandbox({str(folder)!r}).tools).invoke("Go")))
"""
    env = os.environ | {"TMPDIR": str(node)}
    return subprocess.run([sys.executable, "-c", program], env=env, capture_output=True, text=True)


@pytest.fixture
def node_and_folder(tmp_path):
    for path, text in {"a": "one ", "d/b": "two ", "d/e/c": "three"}.items():
        (file := tmp_path / "folder" / path).parent.mkdir(parents=True, exist_ok=True)
        file.write_text(text)
    (tmp_path / "node").mkdir()
    return tmp_path / "node", tmp_path / "folder"


def test_a_copy_that_has_lost_files_is_made_again(node_and_folder):
    node, folder = node_and_folder
    for lost in "c", "a", "lock":
        assert "one two three" in on_node(node, folder).stdout
        for path in list(node.rglob(lost)):
            path.unlink()
    assert "one two three" in on_node(node, folder).stdout
    assert len(list(node.rglob("b"))) == 3


def test_boxes_are_kept_only_where_no_other_user_could_have_written(node_and_folder):
    node, folder = node_and_folder
    (boxes := node / f"greenroom-sandbox-{os.getuid()}").mkdir()
    boxes.chmod(0o775)
    assert "is not a private folder" in on_node(node, folder).stderr
    boxes.chmod(0o755)
    assert "one two three" in on_node(node, folder).stdout
    assert boxes.stat().st_mode & 0o777 == 0o700


def is_alive(process):
    with suppress(psutil.Error):
        return process.status() != psutil.STATUS_ZOMBIE


@local
async def test_a_fork_branches_the_files(runner_for):
    model = in_turn(
        first=[sh("printf '\\0' > bin")], go=[sh("echo $SRANDOM > a"), sh("cat bin > b; echo $SRANDOM > c")]
    )
    async with runner_for(Agent("coder", model, tools=Sandbox().tools)) as runner:
        await runner.run("first", session="s")
        run = runner.run("go", session="s")
        cursor = min([event.cursor async for event in run if event.type == "tool_result"])
        fork = await runner.fork(run.id, at=cursor)
        original, forked = await runner.files(run.id), await runner.files(fork.run_id)
    assert [original[name] == forked[name] for name in "abc"] == [True, True, False]


@local
async def test_the_sandbox_and_the_workspace_are_one(runner_for):
    async def shout(ctx: Context) -> None:
        await ctx.files.write("out", (await ctx.files.read("out")).upper())

    model = in_turn(go=[sh("cp in/given out"), call("shout"), sh("cat out")])
    async with runner_for(Agent("coder", model, tools=[Sandbox().shell, shout])) as runner:
        assert results(await runner.run("go", files={"in/given": "hello"}))[-1] == "HELLO"


@local
async def test_a_change_that_clashes_with_another_is_undone(runner_for, tmp_path):
    (signals := tmp_path / "signals").mkdir()

    async def meddle(ctx: Context) -> None:
        await until(lambda: waiting_for("/signals/go"))
        await ctx.files.write("a", "theirs")
        (signals / "go").touch()

    slow = sh("echo mine | tee a > b; bash -c 'until [ -e /signals/go ]; do sleep 0.01; done'")
    model = ScriptedModel([slow, call("meddle")], sh("ls; cat a"), "Done")
    async with runner_for(Agent("coder", model, tools=[Sandbox(mounts={"/signals": signals}).shell, meddle])) as runner:
        result = await runner.run("go")
        said = [each.text for message in await runner.messages(result.run_id) for each in message.tool_results]
    assert "Another agent changed 'a'" in said[0]
    assert said[-1] == "a\ntheirs"


def waiting_for(text):
    with suppress(psutil.Error):
        return any(text in " ".join(each.cmdline()) for each in psutil.Process().children(recursive=True))


@local
async def test_redacted_text_reaches_neither_the_model_nor_the_store(runner_for, project):
    (project / "who").write_text("ada@example.com")
    said, files = await play(
        runner_for, Sandbox(project), sh("cat who"), sh("cp who copy"), middleware=[Redact(r"\w+@\S+")]
    )
    assert "ada@" not in said[0]
    assert "cannot be stored" in said[1]
    assert files == {}


@local
async def test_a_skills_script_runs(runner_for, tmp_path):
    (scripts := tmp_path / "greet" / "scripts").mkdir(parents=True)
    (scripts.parent / "SKILL.md").write_text("---\ndescription: Greets.\n---\nRun scripts/hello.")
    (scripts / "hello").write_text("#!/bin/sh\necho hello")
    sandbox = Sandbox()
    said, _ = await play(runner_for, sandbox, sh("/skills/greet/scripts/hello"), middleware=[Skills(scripts.parent)])
    assert said == ["hello"]
    assert "/skills/greet" in sandbox.shell.spec.description


@local
async def test_without_a_working_bubblewrap_nothing_runs(runner_for, tmp_path, monkeypatch):
    usual = os.environ["PATH"]
    monkeypatch.setenv("PATH", str(tmp_path))
    with pytest.raises(DefinitionError, match="apt-get install bubblewrap"):
        Sandbox()
    (tmp_path / "bwrap").write_text("#!/bin/sh\necho no namespaces >&2; exit 1")
    (tmp_path / "bwrap").chmod(0o755)
    monkeypatch.setenv("PATH", f"{tmp_path}:{usual}")
    async with runner_for(Agent("coder", in_turn(go=[sh(f"touch {tmp_path}/ran")]), tools=Sandbox().tools)) as runner:
        result = await runner.run("go")
    assert result.status == "failed"
    assert "no namespaces" in result.error.message
    assert not (tmp_path / "ran").exists()


def test_tools_that_would_see_different_files_are_refused(tmp_path):
    for options in {"tools": [shell_tool(tmp_path)]}, {"tools": Sandbox().tools}:
        with pytest.raises(DefinitionError, match="file tools of 'coder' do not work"):
            DeepAgent("coder", ScriptedModel("Done"), **options)
    helper = DeepAgent("helper", ScriptedModel("Done"), description="Helps.")
    with pytest.raises(DefinitionError, match="'helper' on the stored files"):
        DeepAgent("coder", ScriptedModel("Done"), sandbox=Sandbox(), subagents=[helper])


async def test_a_job_is_refused_once_the_folder_that_its_rows_started_from_has_changed(store, project):
    async def rows():
        coder = Agent("coder", ScriptedModel("Done"), tools=Sandbox(project).tools)
        async with Runner(coder, store=store, host="local") as runner:
            return [item.result.output async for item in runner.map(["Go"], job_id="j")]

    assert await rows() == ["Done"]
    (project / "__pycache__").mkdir()
    assert await rows() == ["Done"]
    (project / "task.txt").write_text("Another task.")
    with pytest.raises(Conflict, match="--continue-changed"):
        await rows()


async def test_it_works_without_a_runner(project):
    agent = Agent("coder", in_turn(go=[sh("echo two >> src/a.txt"), sh("cat src/a.txt")]), tools=Sandbox(project).tools)
    assert [(await agent.invoke("go")).split("\x1e")[-1] for _ in range(2)] == ["one\ntwo"] * 2


@local
async def test_searches_skip_ignored_files_unless_they_are_named(runner_for):
    make = sh(
        "mkdir -p out sub; touch out/a.py sub/{b,c}.py .env.local; echo out/ > .gitignore; echo c.py > sub/.ignore"
    )
    searches = call("glob", pattern="{*.py,.env*}"), call("glob", pattern="*.py", path="out")
    said, _ = await play(runner_for, Sandbox(), make, *searches)
    assert said[1:] == ["sub/b.py", "out/a.py"]


@local
@pytest.mark.parametrize("session", [None, "s"])
async def test_a_background_task_has_its_leads_files_and_a_shell_of_its_own(runner_for, project, session):
    task = call("task", request="help", background=True)
    calls = [sh("export WHO=lead; echo one > a"), task, call("task_wait"), sh("cat a; echo $WHO")]

    def script(messages):
        done = [result.text.strip() for message in messages for result in message.tool_results]
        own = [sh("echo two$WHO >> a")] if any(each.text == "help" for each in messages) else calls
        return own[len(done)] if len(done) < len(own) else done[-1]

    async with runner_for(DeepAgent("coder", ScriptedModel(script), sandbox=Sandbox(project))) as runner:
        result = await runner.run("go", session=session)
        assert (result.output, await runner.files(result.run_id)) == ("one\ntwo\nlead", {"a": "one\ntwo\n"})
