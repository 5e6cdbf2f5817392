"""A result reaches the model as its data, whole, or as an error that names its type."""

import array
import json
import random
import sqlite3
from collections import UserDict, deque
from dataclasses import dataclass
from datetime import date
from decimal import Decimal
from enum import Enum
from fractions import Fraction
from pathlib import Path
from types import MappingProxyType, SimpleNamespace
from typing import Any

import numpy
import pandas
import pytest
from pydantic import BaseModel, SecretStr

from greenroom import Agent, OpenAIChat, tool
from greenroom.testing import ScriptedModel, ScriptedServer, call
from support import call_then_report


class Colour(Enum):
    RED = "red"


class Model(BaseModel):
    held: Any


@dataclass
class Box:
    held: Any


class Opaque:
    def __str__(self):
        return "a print form"


def row(query):
    connection = sqlite3.connect(":memory:")
    connection.row_factory = sqlite3.Row
    found = connection.execute(query).fetchone()
    connection.close()
    return found


LEAVES = [
    (None, None),
    (2**80, 2**80),
    ("caf\udce9 \0 \u2028 😀", "caf\udce9 \0 \u2028 😀"),
    ({"\udce9": 1}, {"\udce9": 1}),
    (b"\xff", "_w=="),
    (Decimal("1.10"), "1.10"),
    (Fraction(1, 3), "1/3"),
    (date(2027, 1, 5), "2027-01-05"),
    (Path("a/b"), "a/b"),
    (Path("caf\udce9"), "caf\udce9"),
    (Colour.RED, "red"),
    (SecretStr("key"), "**********"),
    (range(3), [0, 1, 2]),
    ({"a": 1}.keys(), ["a"]),
    (frozenset([1]), [1]),
    (array.array("i", [1, 2]), [1, 2]),
    (row("SELECT 1 AS a"), {"a": 1}),
    (row("SELECT 1 AS a, 2 AS a"), [["a", 1], ["a", 2]]),
    ({1: "a", "1": "b"}, [["1", "a"], ["1", "b"]]),
    ({numpy.int64(1): 2}, {"1": 2}),
    ([KeyError("k")], [{"error": "KeyError: 'k'"}]),
    (numpy.int64(7), 7),
    (numpy.bool_(False), False),
    (numpy.float32(0.5), 0.5),
    (numpy.longdouble("0.5"), "0.5"),
    (numpy.arange(1200).reshape(2, 600), [list(range(600)), list(range(600, 1200))]),
    (numpy.array(["2027-01-05"], "datetime64[ns]"), ["2027-01-05T00:00:00.000000000"]),
    (pandas.Timestamp("2027-01-05"), "2027-01-05T00:00:00"),
    ([pandas.NA, pandas.NaT], [None, None]),
    (pandas.Series([1, 2], ["x", "x"], name="n"), {"index": ["x", "x"], "columns": ["n"], "data": [[1], [2]]}),
    (pandas.DataFrame({"n": range(99)}), {"index": [*range(99)], "columns": ["n"], "data": [[n] for n in range(99)]}),
]
HOLDERS = [
    lambda value, data: ([value], [data]),
    lambda value, data: ((0, value), [0, data]),
    lambda value, data: (deque([value]), [data]),
    *(
        lambda value, data, kind=kind: (kind(held=value), {"held": data})
        for kind in (dict, UserDict, SimpleNamespace, Box, Model, lambda held: MappingProxyType({"held": held}))
    ),
]


async def told(value):
    made = tool(lambda: value, name="f")
    return await Agent("a", ScriptedModel(call_then_report(call("f"))), tools=[made]).invoke("go")


@pytest.mark.parametrize("number", range(len(LEAVES)))
async def test_data_arrives_whole_at_any_depth(number):
    chance = random.Random(number)
    for holder in HOLDERS:
        value, data = holder(*LEAVES[number])
        for outer in chance.choices(HOLDERS, k=chance.randrange(3)):
            value, data = outer(value, data)
        # As text, since False == 0.
        assert json.dumps(json.loads(await told(value))) == json.dumps(data)


@pytest.mark.parametrize("holder", [lambda *pair: pair, *HOLDERS])
async def test_what_is_not_data_is_named(holder):
    output = await told(holder(Opaque(), None)[0])
    assert "do not repeat it" in output and "Opaque" in output and "print form" not in output


async def test_a_cycle_is_named():
    (cycle := []).append(cycle)
    assert "list holds itself" in await told(cycle)


async def test_odd_characters_in_text_reach_a_server():
    with ScriptedServer(call("f"), "done") as server:
        made = tool(lambda: "caf\udce9 😀", name="f")
        await Agent("a", OpenAIChat("m", base_url=server.url), tools=[made]).invoke("go")
    assert server.requests[-1].body["messages"][-1]["content"] == "caf\\udce9 😀"
