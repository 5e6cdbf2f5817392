"""Under a Runner a value comes back as it went in, or is refused."""

import operator
import random
import re
import sqlite3
from collections import Counter, OrderedDict, defaultdict, deque
from contextlib import closing
from dataclasses import dataclass, fields, is_dataclass
from datetime import UTC, date, datetime, time, timedelta, timezone
from decimal import Decimal
from enum import Enum, StrEnum
from pathlib import Path
from typing import Annotated, Any, NamedTuple
from uuid import UUID, uuid4
from zoneinfo import ZoneInfo

import msgpack
import pytest
from pydantic import BaseModel, Field, TypeAdapter, create_model
from scenes import local_only
from typing_extensions import TypedDict

from greenroom import END, START, Chain, Completed, Conflict, Context, Graph
from greenroom.core.codec import Codec, json_form, json_text, pack, unpack
from greenroom.redaction.redactor import Redactor

pytestmark = local_only

PARIS = ZoneInfo("Europe/Paris")
TWICE = datetime(2030, 10, 27, 2, 30, tzinfo=PARIS, fold=1)
Stage, Region = Enum("Stage", {"NEW": "new"}), StrEnum("Region", "EU")


class Point(NamedTuple):
    x: float
    y: Decimal


class Name(str):
    pass


SCALARS = {
    str: ["", "1.50", "é\ud800" * 300],
    int: [0, -7, 1 << 70, True],
    float: [0, 0.1, -0.0, float("inf")],
    bytes: [b"", b"\xff"],
    Decimal: [Decimal("1.50"), Decimal("1E+3"), Decimal("-0")],
    UUID: [UUID(int=5)],
    date: [date(2030, 1, 2)],
    time: [time(1, 2, 3, 4), time(1, tzinfo=PARIS, fold=1)],
    timedelta: [timedelta(-1, 2, 3)],
    datetime: [
        TWICE,
        TWICE.replace(tzinfo=None),
        TWICE.replace(tzinfo=UTC),
        TWICE.replace(tzinfo=timezone(timedelta(hours=-3), "BRT")),
        TypeAdapter(datetime).validate_python("2030-01-02T03:04:05+05:30"),
    ],
    Path: [Path("a/b")],
}
# Each comes back only where it is declared, if at all.
OTHERS = [
    (Stage, Stage.NEW),
    (Region, Region.EU),
    (str, Region.EU),
    (str, Name("Ana")),
    (bytes, bytearray(b"a")),
    (Point, Point(1, Decimal("2.0"))),
    (deque[int], deque([1])),
    (deque[int], deque([1], maxlen=3)),
    (dict[str, int], OrderedDict(a=1)),
    (OrderedDict[str, int], OrderedDict(b=1, a=2)),
    (dict[str, list], defaultdict(list, a=[])),
    (defaultdict[str, list], defaultdict(list, a=[])),
    (re.Pattern, re.compile("a")),
    (re.Pattern, re.compile("a", re.IGNORECASE)),
    (list[int], (1, 2)),
    (int, "5"),
]


def generate(rng, depth, others, typed=True):
    """An annotation and a value. Classes come only where they are declared."""
    if typed and rng.random() < 0.15:
        return Any, generate(rng, depth, others, typed=False)[1]
    if not depth or rng.random() < 0.15:
        if others and rng.random() < 0.4:
            return rng.choice(OTHERS)
        return (kind := rng.choice(list(SCALARS))), rng.choice(SCALARS[kind])
    (kind, value), (second_kind, second) = (generate(rng, depth - 1, others, typed) for _ in range(2))
    key = rng.choice(SCALARS[key_kind := rng.choice([int, float, Decimal, date, UUID, Path])])
    shapes = [
        (list[kind], [value, value]),
        (tuple[kind, second_kind], (value, second)),
        (kind | None, value),
        (dict[str, kind], {"z": value, "a": value}),
        (dict[key_kind, kind], {key: value}),
        (dict[tuple[key_kind, str], kind], {(key, "k"): value}),
        (dict[frozenset[key_kind], kind], {frozenset([key]): value}),
        (set[key_kind], {key}),
        (dict[str, int], Counter("abb")),
        (Counter[str], Counter("abb")),
        (TypedDict("Row", {"a": kind, "b": second_kind}), {"b": second, "undeclared": (1,), "a": value}),
        (float, float("nan")),
    ]
    if typed and rng.random() < 0.35:
        model = create_model(
            "Form",
            a=(kind, Field(alias="A")),
            b=(second_kind, Field(default_factory=lambda: second)),
            id=(UUID, Field(default_factory=uuid4)),
            seen=(list[int], []),
        )
        form = model.model_construct(A=value, **rng.choice([{}, {"b": second}]))
        form.seen.append(1)
        record = dataclass(type("Record", (), {"__annotations__": {"a": kind}}))
        shapes = [(model, form), (record, record(value))]
    return rng.choice(shapes)


def spelled(value):
    """Everything about a value, written without the codec's own comparison."""
    if isinstance(value, BaseModel):
        parts = [sorted(value.model_fields_set), *map(spelled, vars(value).values())]
    elif is_dataclass(value):
        parts = [spelled(getattr(value, field.name)) for field in fields(value)]
    elif isinstance(value, dict):
        parts = [getattr(value, "default_factory", None), *map(spelled, value.items())]
    elif isinstance(value, list | tuple | deque | set | frozenset):
        parts = [getattr(value, "maxlen", None), *map(spelled, value)]
    else:
        parts = repr(value)
    return type(value).__name__, parts


@pytest.mark.parametrize("others", [False, True])
@pytest.mark.parametrize("seed", range(3))
async def test_the_next_step_sees_what_invoke_gives_or_the_value_is_refused(runner_for, seed, others):
    rng = random.Random(seed)
    cases = [generate(rng, 3, others) for _ in range(60)]
    seen = []

    async def relay(number: int, ctx: Context) -> None:
        kind, value = cases[number]

        async def give() -> kind:
            return value

        seen.append(spelled(await ctx.step("give", give)))
        if ctx.values:
            await ctx.ask("Go on?")

    graph = Chain(int).then(relay).compile()
    async with runner_for(graph) as runner:
        for number, (kind, _) in enumerate(cases):
            seen.clear()
            await graph.invoke(number)
            result = await runner.run(number, values={"pause": True})
            if result.status == "failed":
                assert others, (kind, result.error.message)
                assert re.search(r"value\S* .*would come back", result.error.message)
                continue
            await runner.resume(result.run_id, {result.interrupts[0].id: "yes"})
            assert seen == [seen[0]] * 3, kind


@pytest.mark.parametrize(
    ("kind", "answer"),
    [(Decimal, Decimal("1.50")), (datetime, TWICE), (Stage, Stage.NEW), (Any, {(1, 2): {Decimal("1.0")}})],
)
async def test_an_answer_and_all_that_goes_with_a_question_arrive_exact(runner_for, kind, answer):
    extra, seen = {"due": TWICE, "tags": {"a"}, "pair": (1, Decimal("2.0"))}, []

    async def ask(_: str, ctx: Context) -> None:
        seen[:] = await ctx.ask(extra, kind, state=extra), ctx.saved(Any), dict(ctx.values)

    async with runner_for(Chain().then(ask).compile()) as runner:
        paused = await runner.run("go", values=extra)
        await runner.resume(paused.run_id, {paused.interrupts[0].id: answer})
    assert spelled([*seen, paused.interrupts[0].info]) == spelled([answer, extra, extra, extra])


async def test_an_answer_may_be_what_json_writes_as_text(runner_for):
    async def ask(_: str, ctx: Context) -> str:
        return await ctx.ask("Which?")

    async with runner_for(Chain().then(ask).compile()) as runner:
        paused = await runner.run("go")
        assert (await runner.resume(paused.run_id, {paused.interrupts[0].id: date(2030, 1, 2)})).output == "2030-01-02"


async def test_a_float_assigned_to_a_summed_field_does_not_drift(runner_for):
    @dataclass
    class Till:
        total: Annotated[float, operator.add] = 1e16

    async def reset(_: str, ctx: Context) -> None:
        ctx.state.total = 0.1

    async def read(_: None, ctx: Context) -> float:
        return ctx.state.total

    graph = Graph(str, float, state=Till).add_node("reset", reset).add_node("read", read)
    graph = graph.add_edge(START, "reset").add_edge("reset", "read").add_edge("read", END).compile()
    async with runner_for(graph) as runner:
        assert (await runner.run("go")).output == await graph.invoke("go") == 0.1


async def test_a_long_string_in_a_tuple_is_stored_once(runner_for, store):
    text = "long " * 1000
    chain = Chain().then(lambda _: (text, {text})).then(lambda pair: [pair]).compile()
    async with runner_for(chain) as runner:
        run_id = (await runner.run("go")).run_id
    async with runner_for(chain) as runner:
        assert (await runner.run("go", run_id=run_id)).output == [(text, {text})]
    with closing(sqlite3.connect(store)) as database:
        assert database.execute("SELECT max(length(record)) FROM journal").fetchone()[0] < 1000


async def test_an_input_is_the_same_as_its_form_in_format_1(runner_for):
    async with runner_for(Chain().then(lambda given: "done").compile()) as runner:
        await runner.run({"fee": "1.50", "tags": ["a", "b"]}, run_id="once")
        assert (await runner.run({"fee": Decimal("1.50"), "tags": {"b", "a"}}, run_id="once")).output == "done"
        with pytest.raises(Conflict):
            await runner.run({"fee": Decimal("2.50"), "tags": {"b", "a"}}, run_id="once")


def test_data_of_format_1_loads_through_the_declared_type(host):
    class Sale(BaseModel):
        fee: Decimal
        at: datetime
        pair: tuple[int, int] = (1, 2)
        tags: set[str]

    sale = Sale(fee=Decimal("1.50"), at=datetime(2030, 1, 2, tzinfo=UTC), tags={"b", "a"})
    stored = {"fee": "1.50", "at": "2030-01-02T00:00:00Z", "pair": [1, 2], "tags": ["a", "b"]}
    assert Codec(Sale).load(stored).model_dump() == sale.model_dump()
    assert json_form(data := Codec(Sale).dump(sale)) == stored
    assert json_text(data) == json_text(stored)


def test_redaction_reaches_into_every_container_and_keeps_its_type(host):
    def holding(text):
        return [(text,), {text}, frozenset([text]), Counter({text: 2}), Path(text, "cv"), {(text, 1): Decimal("1.0")}]

    redactor = Redactor((lambda text: text.replace("ana", "[name]"),))
    assert spelled(redactor.data(holding("ana"))) == spelled(holding("[name]"))


def extension(code, *parts):
    return msgpack.ExtType(code, msgpack.packb(parts))


@pytest.mark.parametrize(
    "data",
    [
        *(extension(7, "2030-01-02T00:00:00", 0, key) for key in ("../../x", "/x", "this/x", "", "Europe")),
        extension(3, "many"),
        extension(4, 5),
        extension(8, 1 << 60),
        extension(8, extension(8, extension(8, 1))),
        extension(99),
        msgpack.ExtType(16, b""),
        [1, msgpack.ExtType(16, b"")],
        [msgpack.ExtType(17, b""), []],
        [msgpack.ExtType(20, b""), 1],
    ],
)
def test_a_damaged_extension_is_an_error(host, data):
    with pytest.raises((ValueError, TypeError)):
        unpack(msgpack.packb(data))


def test_damaged_bytes_give_data_or_a_plain_error(host):
    rng, packed = random.Random(0), pack([tuple(SCALARS[kind]) for kind in SCALARS if kind is not str])
    refused = 0
    for _ in range(3000):
        damaged = bytearray(packed)
        damaged[rng.randrange(len(damaged))] = rng.randrange(256)
        try:
            unpack(bytes(damaged))
        except (ValueError, TypeError):
            refused += 1
    assert refused


async def test_the_limit_on_nesting_holds_through_tuples_and_sets(runner_for):
    def nest(levels: int):
        value = 0
        for level in range(levels):
            value = (value,) if level % 10 else frozenset([value])
        return value

    async with runner_for(Chain(int).then(nest).compile()) as runner:
        assert (await runner.run(100)).output == nest(100)
        assert "100 levels deep" in (await runner.run(101)).error.message


@pytest.mark.parametrize("result", [Decimal("1.50"), TWICE])
async def test_a_result_that_a_person_supplies_arrives_exact(runner_for, result):
    def booking(name):
        async def book(_: str, ctx: Context) -> str:
            held = await ctx.step(name, lambda: repr(None))
            await ctx.ask("Go on?")
            return repr(held)

        return Chain().then(book).compile()

    async with runner_for(booking("hold")) as runner:
        paused = await runner.run("go")
    async with runner_for(booking("reserve")) as runner:
        (doubt,) = (await runner.resume(paused.run_id, {paused.interrupts[0].id: "yes"})).interrupts
        assert (await runner.resume(paused.run_id, {doubt.id: Completed(result)})).output == repr(result)
