"""What has one meaning is taken at once. Anything else is corrected, three times at most."""

import json
import random
from typing import Any

import pytest
from pydantic import BaseModel

from greenroom import Agent, Approve, LimitReached, Message, ToolCall, ToolError, tool
from greenroom.testing import ScriptedModel, call
from support import call_then_report

TEXTS = ["plain", "[1]", '{"a": 1}', "null", "7", "two\nlines\t\x01", "```json\n{}\n```", 'a "quote" \\', ""]
WRAPPINGS = ["{}", " {}\n", "```json\n{}\n```", "```\n{}\n```", "Here:\n```JSON\n{}\n```\nHope `that` helps.", "`{}`"]


class Part(BaseModel):
    text: str
    either: str | list[int]
    anything: Any
    sizes: dict[str, list[int]] | None
    pair: tuple[str, list[bool]]
    parts: list["Part"]


def part(chance, depth=2):
    return {
        **{name: chance.choice(TEXTS) for name in ("text", "either", "anything")},
        "sizes": chance.choice([None, {"a": [1, 2]}]),
        "pair": [chance.choice(TEXTS), [True]],
        "parts": [part(chance, depth - 1) for _ in range(chance.randrange(depth + 1))],
    }


def quoted(value, chance):
    """With some of what is not text sent as JSON in a string."""
    if isinstance(value, dict):
        value = {key: quoted(item, chance) for key, item in value.items()}
    elif isinstance(value, list):
        value = [quoted(item, chance) for item in value]
    return json.dumps(value) if not isinstance(value, str) and chance.random() < 0.3 else value


def garbled(value, chance):
    text = json.dumps(quoted(value, chance))
    if chance.random() < 0.5:
        raw = {"\\n": "\n", "\\t": "\t", "\\u0001": "\x01"}
        pieces = text.split("\\\\")
        for escape, character in raw.items():
            pieces = [piece.replace(escape, character) for piece in pieces]
        text = "\\\\".join(pieces)
    return chance.choice(WRAPPINGS).replace("{}", text)


def raw_call(name, text):
    return Message.assistant(ToolCall("c1", name, text))


@pytest.mark.parametrize("seed", range(40))
async def test_a_near_miss_is_taken_with_its_meaning(seed):
    chance, got = random.Random(seed), []
    meant = part(chance)

    def take(item: Part) -> None:
        got.append(item)

    await Agent("a", ScriptedModel(raw_call("take", garbled({"item": meant}, chance)), "ok"), tools=[take]).invoke("go")
    for reply in raw_call("final_answer", garbled({"answer": meant}, chance)), garbled(meant, chance):
        got.append(await Agent("a", ScriptedModel(reply), output_type=Part).invoke("go"))
    assert got == [Part(**meant)] * 3


async def test_a_person_approves_the_repaired_arguments(runner_for):
    @tool(approval=True)
    def buy(items: list[str]) -> int:
        return len(items)

    agent = Agent("a", ScriptedModel(call_then_report(call("buy", items='["tea"]'))), tools=[buy])
    async with runner_for(agent) as runner:
        paused = await runner.run("go")
        assert paused.interrupts[0].info["arguments"] == {"items": ["tea"]}
        assert (await runner.resume(paused.run_id, {paused.interrupts[0].id: Approve()})).output == "1"


def total(numbers: list[int]) -> int:
    if not numbers:
        raise ToolError("Nothing to add.")
    return sum(numbers)


MISSES = [
    "I cannot say. See [1].",
    "```json\n[1]\n```\nor\n```json\n[2]\n```",
    "[[1], [2",
    call("final_answer", answer="[1"),
    call("final_answer", wrong=[1]),
    call("total", numbers='{"a": 1}'),
    call("absent"),
    raw_call("total", '{"numbers": [1]} {"numbers": [2]}'),
]


@pytest.mark.parametrize("seed", range(20))
async def test_a_model_gets_three_tries_in_a_row(seed):
    chance, answer = random.Random(seed), call("final_answer", answer=[3])

    def agent(*replies):
        return Agent("a", ScriptedModel(*replies), tools=[total], output_type=list[int])

    with pytest.raises(LimitReached, match="in 3 tries"):
        await agent(*chance.choices(MISSES, k=3), answer).invoke("go")
    # A tool that ran and failed was called properly.
    failing = [call("total", numbers=[])] * chance.randint(1, 4)
    assert await agent(*chance.choices(MISSES, k=2), *failing, *chance.choices(MISSES, k=2), answer).invoke("go") == [3]
