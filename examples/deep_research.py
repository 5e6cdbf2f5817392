"""A DeepAgent studies a folder of documents with parallel sub-agents, and publishes a report once you approve.

    python examples/deep_research.py ["Your question"]

Kill it at any point. `greenroom runs` gives the run's id, and this finishes it without repeating a step:

    greenroom resume examples/deep_research.py:research RUN_ID

RESEARCH_FOLDER names the documents (by default, Greenroom's manual). The report goes to .greenroom/report.md.
"""

import os
import re
import sys
from collections.abc import Sequence
from pathlib import Path

from greenroom import AgentSetup, Context, DeepAgent, Message, Middleware, Runner, ToolCall, tool
from greenroom.testing import Reply, Wait, call
from models import HOST, choose_model

FOLDER = Path(os.environ.get("RESEARCH_FOLDER") or Path(__file__).parents[1] / "docs")
REPORT = Path(".greenroom/report.md").resolve()
QUESTION = "What do these documents say about a crash?"
INSTRUCTION = """\
Answer from the documents in the workspace, and cite each claim as path:line. The lead shares the documents out \
among up to four agents at once, joins their findings into a Markdown report, and alone calls publish, once."""


@tool(approval=True, idempotent=True)
def publish(report: str) -> str:
    """Save the finished report, once a person has approved it."""
    REPORT.parent.mkdir(exist_ok=True)
    REPORT.write_text(report, encoding="utf-8")
    return f"The report is in {REPORT}."


class ReadOnly(Middleware):
    """The documents are the user's own, so no agent may change them."""

    async def before_agent(self, setup: AgentSetup, ctx: Context) -> None:
        del setup.tools["write_file"], setup.tools["edit_file"]


def research() -> Runner:
    model = choose_model(understudy)
    lead = DeepAgent("lead", model, instruction=INSTRUCTION, tools=[publish], workspace=FOLDER, middleware=[ReadOnly()])
    return Runner(lead, host=HOST)


# The rest plays the model when there is none. It knows only what the tools return, and it quotes rather than
# understands: from each document, the first lines that have the question's last word.

STEPS = "List the documents", "Read them in parallel", "Publish the report"
READERS = 4


def understudy(messages: Sequence[Message]) -> Reply:
    request = next(each.text for each in messages if each.role == "user")
    play = play_reader if request.startswith("Quote what ") else play_lead
    said = play(request, messages)
    return [Wait(0.2), *(said if isinstance(said, list) else [said])]


def play_lead(question: str, messages: Sequence[Message]) -> list[ToolCall] | ToolCall | str:
    results = [result for result in messages[-1].tool_results if result.name != "write_todos"]
    if not messages[-1].tool_results:
        return [plan(done=0), call("glob", pattern="*.{md,txt,rst}")]
    if not results:
        return messages[-3].tool_results[-1].text
    if results[0].name == "glob":
        paths = [line for line in results[0].text.splitlines() if not line.startswith("(")]
        if results[0].is_error or not paths:
            return f"There is nothing to study: {results[0].text}"
        topic = ["", *re.findall(r"\w+", question)][-1]
        shares = ("\n".join(paths[start::READERS]) for start in range(min(READERS, len(paths))))
        return [plan(done=1), *(call("task", request=f"Quote what these say of: {topic}\n{each}") for each in shares)]
    if results[0].name == "task":
        findings = "\n\n".join(result.text for result in results)
        return [plan(done=2), call("publish", report=f"# {question}\n\n{findings}\n")]
    return results[0].text if results[0].is_error else plan(done=3)


def play_reader(request: str, messages: Sequence[Message]) -> ToolCall | str:
    heading, *paths = request.splitlines()
    topic, pages = heading.partition(": ")[2].lower(), [each for message in messages for each in message.tool_results]
    if len(pages) < len(paths):
        return call("read_file", path=paths[len(pages)])
    sections = []
    for path, page in zip(paths, pages, strict=True):
        lines = re.findall(r"^ *(\d+)\t(.*)", page.text, re.MULTILINE)
        quotes = [f"- {path}:{number}: {text.strip()}" for number, text in lines if topic in text.lower()]
        nothing = page.text if page.is_error else f"Nothing in the {len(lines)} lines read."
        sections.append("\n".join([f"## {path}", *(quotes[:3] or [nothing])]))
    return "\n\n".join(sections)


def plan(done: int) -> ToolCall:
    statuses = ["done"] * done + ["in_progress"] + ["pending"] * len(STEPS)
    return call("write_todos", todos=[{"text": text, "status": statuses[at]} for at, text in enumerate(STEPS)])


if __name__ == "__main__":
    from greenroom.cli import ExitCode, main

    code = main(["run", f"{sys.argv[0]}:research", " ".join(sys.argv[1:]) or QUESTION])
    sys.exit(0 if code == ExitCode.PAUSED else code)
