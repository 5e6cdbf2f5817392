"""Pydantic types that write themselves otherwise than they read."""

from collections import deque
from dataclasses import dataclass, field
from datetime import date, datetime
from decimal import Decimal
from enum import Enum, IntEnum, StrEnum
from pathlib import Path
from typing import Annotated, Any, Literal, NamedTuple
from uuid import UUID, uuid4
from zoneinfo import ZoneInfo

import pytest
from pydantic import BaseModel, Field, PlainSerializer, PrivateAttr, field_serializer, field_validator
from scenes import local_only
from typing_extensions import TypedDict

from greenroom import END, START, Agent, Chain, Context, DefinitionError, Workflow, tool
from greenroom.testing import ScriptedModel, call

pytestmark = local_only


class ReadByAlias(BaseModel):
    name: str = Field(validation_alias="fullName")


class WrittenByAlias(BaseModel):
    name: str = Field(serialization_alias="fullName")


class WrittenByAliasOrDefault(BaseModel):
    name: str = Field(default="nobody", serialization_alias="fullName")


class OpenAndWrittenByAlias(WrittenByAliasOrDefault, extra="allow"):
    pass


class Open(BaseModel, extra="allow"):
    name: str


class Price(BaseModel):
    cents: int

    @field_validator("cents")
    @classmethod
    def from_euros(cls, euros):
        return euros * 100


def answering(kind, answer):
    return Agent("clerk", ScriptedModel(lambda messages: call("final_answer", **answer)), output_type=kind)


@pytest.mark.parametrize(
    ("kind", "answer"),
    [
        (ReadByAlias, {"fullName": "Ana"}),
        (WrittenByAlias, {"name": "Ana"}),
        (WrittenByAliasOrDefault, {"name": "Ana"}),
        (OpenAndWrittenByAlias, {"name": "Ana", "age": 3}),
        (Open, {"name": "Ana", "age": 3}),
    ],
)
async def test_an_output_comes_back_as_its_type_reads_it(runner_for, kind, answer):
    async with runner_for(answering(kind, answer)) as runner:
        assert (await runner.run("go")).output == kind(**answer)


async def test_a_validator_is_never_silently_applied_twice(runner_for):
    agent = answering(Price, {"cents": 1})
    assert (await agent.invoke("go")).cents == 100
    async with runner_for(agent) as runner:
        assert "changes each time it is stored" in (await runner.run("go")).error.message


async def test_a_workflow_fills_an_aliased_field_by_its_name(runner_for):
    flow = Workflow(str, ReadByAlias).add_input(START, END, {"name": ""})
    async with runner_for(flow.compile()) as runner:
        assert (await runner.run("Ana")).output.name == "Ana"


async def test_a_default_that_is_coerced_once_is_stored(runner_for):
    class Sale(BaseModel):
        day: date = "2030-01-02"
        discount: float = 0

    async with runner_for(answering(Sale, {})) as runner:
        assert (await runner.run("go")).output == Sale(day=date(2030, 1, 2))


@pytest.mark.parametrize("kind", [WrittenByAlias, WrittenByAliasOrDefault])
async def test_a_model_given_as_an_answer_keeps_its_aliased_field(runner_for, kind):
    async def ask(_: str, ctx: Context) -> str:
        return (await ctx.ask("Who?", kind)).name

    async with runner_for(Chain(str, str).then(ask).compile()) as runner:
        paused = await runner.run("go")
        assert (await runner.resume(paused.run_id, {paused.interrupts[0].id: kind(name="Ana")})).output == "Ana"


async def test_a_dict_keyed_by_tuples_is_refused_with_the_mend(runner_for):
    async def grid(_: str) -> dict[tuple[int, int], str]:
        return {(0, 0): "x"}

    async with runner_for(Chain(str, dict).then(grid).compile()) as runner:
        assert "Key it by text" in (await runner.run("go")).error.message


@dataclass
class Granted:
    reason: str


@dataclass
class Denied:
    reason: str


@dataclass
class Overruled(Granted):
    pass


@dataclass
class Tagged:
    reason: str
    kind: Literal["tagged"] = "tagged"


class Case(BaseModel):
    rulings: list[Tagged | Granted] = []
    fee: Decimal | str = "waived"
    margin: int = Field(default=0, exclude=True)
    trace: UUID = Field(default_factory=uuid4, exclude=True)
    extras: dict[str, Any] = {}
    score: float = 0
    heard: datetime | None = None
    _cache: object = PrivateAttr(default_factory=object)


class Card(BaseModel):
    number: str

    @field_serializer("number")
    def masked(self, number):
        return f"*{number[-2:]}"


class Line(TypedDict):
    price: Decimal | str
    extras: dict[str, Any]


class Credit(NamedTuple):
    cents: int


class Debit(NamedTuple):
    cents: int


Size, Rank = IntEnum("Size", "SMALL"), IntEnum("Rank", "FIRST")
Stage, Region = Enum("Stage", {"NEW": "new"}), StrEnum("Region", "EU")


class Ticket(BaseModel, use_enum_values=True):
    stage: Stage = Stage.NEW


class Reading(float):
    pass


@dataclass
class Basket:
    price: float
    total: float = field(init=False)
    till: object = field(init=False)

    def __post_init__(self):
        self.total, self.till = self.price, object()

    def discounted(self):
        self.total -= 1
        return self


async def passed_on(runner_for, kind, value):
    async def give(_: str) -> kind:
        return value

    async with runner_for(Chain(str, kind).then(give).compile()) as runner:
        return await runner.run("go")


@pytest.mark.parametrize(
    ("kind", "value", "cause"),
    [
        (Tagged | Granted, Granted("fine"), "value would come back as Tagged, not Granted"),
        (Granted, Overruled("appeal"), "as Granted, not Overruled"),
        (dict[str, Any] | Granted, Granted("fine"), "as dict, not Granted"),
        (Case, Case(rulings=[Tagged("a"), Granted("b")]), "value.rulings[...] would come back as Tagged"),
        (Case, Case(fee=Decimal("1.5")), "value.fee would come back as str, not Decimal"),
        (list[Line], [Line(price=Decimal(2), extras={})], "as str, not Decimal"),
        (Decimal | str, Decimal(2), "as str, not Decimal"),
        (Stage | str, Stage.NEW, "as str, not Stage"),
        (dict[date | str, int], {date(2030, 1, 2): 1}, "as str, not date"),
        (set[date | str], {date(2030, 1, 2), "soon"}, "as str, not date"),
        (deque[Tagged | Granted], deque([Granted("fine")]), "as Tagged, not Granted"),
        (list[Credit | Debit], [Debit(5)], "as Credit, not Debit"),
        (Size | Rank, Rank.FIRST, "as Size, not Rank"),
        (deque[str], deque(["hi"], maxlen=5), "without its maxlen"),
        (Basket, Basket(5).discounted(), "value.total has init=False"),
        (Case, Case(margin=3), "value.margin has exclude=True"),
        (Card, Card(number="4242"), "value.number would come back changed by its serializer"),
        (list[Annotated[float, PlainSerializer(lambda x: round(x, 1))]], [1.25], "changed by its serializer"),
    ],
)
async def test_a_value_that_would_come_back_as_another_is_refused(runner_for, kind, value, cause):
    error = (await passed_on(runner_for, kind, value)).error
    assert error.code == "unstorable"
    assert cause in error.message


async def test_classes_of_one_shape_are_refused_before_the_rare_one_comes(runner_for):
    result = await passed_on(runner_for, Granted | Denied, Granted("fine"))
    assert "either would be read as Granted" in result.error.message

    async with runner_for(Chain(Granted | Denied, str).then(lambda ruling: repr(ruling)).compile()) as runner:
        with pytest.raises(DefinitionError, match="either would be read as Granted"):
            runner.run({"reason": "fraud"})


async def test_a_tag_tells_classes_of_one_shape_apart(runner_for):
    assert (await passed_on(runner_for, Granted | Tagged, Tagged("fraud"))).output == Tagged("fraud")


async def test_what_no_type_promises_to_keep_is_no_reason_to_refuse(runner_for):
    # An hour that comes twice, which Python holds to be unequal to any time in another zone.
    heard = datetime(2030, 10, 27, 2, 30, tzinfo=ZoneInfo("Europe/Paris"))
    case = Case(extras={"fee": Decimal(2), "ruling": Denied("b")}, score=float("nan"), heard=heard)
    kept = (await passed_on(runner_for, Case, case)).output
    assert (kept.extras, kept.heard.timestamp()) == ({"fee": "2", "ruling": {"reason": "b"}}, heard.timestamp())

    line = Line(price="free", extras={"was": Decimal(2)})
    assert (await passed_on(runner_for, Line, line)).output == {"price": "free", "extras": {"was": "2"}}


@pytest.mark.parametrize(
    ("kind", "value", "kept"),
    [
        (Ticket, Ticket(), Ticket(stage="new")),
        (Region | str, Region.EU, "eu"),
        (str | Path, Path("a"), "a"),
        (Credit | Debit, Credit(5), Credit(5)),
        (tuple[Size | Rank, Region | str, deque[int]], (Size.SMALL, Region.EU, deque()), (1, "eu", deque())),
        (dict[date, object], {date(2030, 1, 2): date(2030, 1, 3)}, {date(2030, 1, 2): "2030-01-03"}),
    ],
)
async def test_a_value_that_comes_back_as_good_is_stored(runner_for, kind, value, kept):
    assert (await passed_on(runner_for, kind, value)).output == kept


async def test_what_equals_nothing_is_no_reason_to_refuse(runner_for):
    assert (await passed_on(runner_for, Basket, Basket(5))).output.total == 5
    assert (await passed_on(runner_for, Basket, Basket(Reading("nan")))).status == "completed"


def test_a_model_is_not_offered_classes_that_it_cannot_tell_apart(host):
    def rule(ruling: Granted | Denied) -> None: ...

    flow = Chain(list[Granted | Denied]).then(lambda rulings: rulings).compile()
    for define in lambda: answering(Granted | Denied, {}), lambda: tool(rule), flow.as_tool:
        with pytest.raises(DefinitionError, match="either would be read as Granted"):
            define()


@pytest.mark.parametrize("as_state", [False, True])
async def test_a_question_is_not_asked_in_classes_that_cannot_be_told_apart(runner_for, as_state):
    async def ask(_: str, ctx: Context) -> None:
        if as_state:
            ctx.saved(Granted | Denied)
        await ctx.ask("Refund?", str if as_state else Granted | Denied)

    async with runner_for(Chain().then(ask).compile()) as runner:
        assert "either would be read as Granted" in (await runner.run("go")).error.message


async def test_classes_of_one_shape_may_be_told_apart_by_their_checks(runner_for):
    class Email(BaseModel):
        text: str

        @field_validator("text")
        @classmethod
        def has_at(cls, text):
            assert "@" in text
            return text

    class Phone(BaseModel):
        text: str = Field(pattern="^[0-9]+$")

    class Name(BaseModel):
        text: str

    async with runner_for(answering(Email | Phone | Name, {"answer": {"text": "Ana"}})) as runner:
        assert (await runner.run("go")).output == Name(text="Ana")
