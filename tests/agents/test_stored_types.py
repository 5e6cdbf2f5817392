"""Pydantic types that write themselves otherwise than they read."""

from collections import defaultdict, deque
from dataclasses import dataclass, field
from datetime import date, datetime
from decimal import Decimal
from enum import Enum, IntEnum, StrEnum
from pathlib import Path
from typing import Annotated, Any, Generic, Literal, NamedTuple, TypeVar
from zoneinfo import ZoneInfo

import pytest
from pydantic import (
    BaseModel,
    Field,
    PlainSerializer,
    PrivateAttr,
    RootModel,
    SecretStr,
    field_serializer,
    field_validator,
)
from scenes import local_only
from typing_extensions import TypedDict

from greenroom import END, START, Agent, Chain, Context, DefinitionError, Message, Workflow, tool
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
        assert "value.cents would come back changed" in (await runner.run("go")).error.message


async def test_a_workflow_fills_an_aliased_field_by_its_name(runner_for):
    flow = Workflow(str, ReadByAlias).add_input(START, END, {"name": ""})
    async with runner_for(flow.compile()) as runner:
        assert (await runner.run("Ana")).output.name == "Ana"


async def test_a_default_of_another_type_than_its_field_is_kept(runner_for):
    class Sale(BaseModel):
        day: date = "2030-01-02"
        discount: float = 0

    async with runner_for(answering(Sale, {})) as runner:
        assert (await runner.run("go")).output == Sale()


@pytest.mark.parametrize("kind", [WrittenByAlias, WrittenByAliasOrDefault])
async def test_a_model_given_as_an_answer_keeps_its_aliased_field(runner_for, kind):
    async def ask(_: str, ctx: Context) -> str:
        return (await ctx.ask("Who?", kind)).name

    async with runner_for(Chain(str, str).then(ask).compile()) as runner:
        paused = await runner.run("go")
        assert (await runner.resume(paused.run_id, {paused.interrupts[0].id: kind(name="Ana")})).output == "Ana"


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
    extras: dict[str, Any] = {}
    score: float = 0
    heard: datetime | None = None
    _cache: object = PrivateAttr(default_factory=object)

    def having_cached(self, value):
        self._cache = value
        return self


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


Item = TypeVar("Item")


class Page(BaseModel, Generic[Item]):
    items: list[Item]
    number: int = 1


class Strict(BaseModel, strict=True):
    day: date
    pair: tuple[int, Stage]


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
        (Case, Case(rulings=[Tagged("a"), Granted("b")]), "value.rulings[1] would come back as Tagged"),
        (list[Line], [Line(price="free", extras={"at": Stage.NEW})], "value[0]['extras']['at'] would come back as str"),
        (Region | str, Region.EU, "as str, not Region"),
        (dict[str, list], defaultdict(list), "convert it to dict first"),
        (Case, Case().having_cached(3), "value._cache would come back"),
        (Case, Case(extras={"key": SecretStr("k")}), "A secret cannot be stored"),
        (Stage | str, Stage.NEW, "as str, not Stage"),
        (deque[Tagged | Granted], deque([Granted("fine")]), "as Tagged, not Granted"),
        (list[Credit | Debit], [Debit(5)], "as Credit, not Debit"),
        (Size | Rank, Rank.FIRST, "as Size, not Rank"),
        (deque[str], deque(["hi"], maxlen=5), "without its maxlen"),
        (Basket, Basket(5).discounted(), "value.total would come back changed"),
        (Case, Case(margin=3), "value.margin would come back changed"),
        (Card, Card(number="4242"), "value.number would come back changed"),
        (Annotated[Decimal, PlainSerializer(lambda x: round(x, 1))], Decimal("1.25"), "when_used='json'"),
    ],
)
async def test_a_value_that_would_come_back_as_another_is_refused(runner_for, kind, value, cause):
    error = (await passed_on(runner_for, kind, value)).error
    assert error.code == "unstorable"
    assert cause in error.message


async def test_classes_of_one_shape_are_never_taken_for_each_other(runner_for):
    result = await passed_on(runner_for, Granted | Denied, Denied("fraud"))
    assert "as Granted, not Denied" in result.error.message

    async with runner_for(Chain(Granted | Denied, str).then(lambda ruling: repr(ruling)).compile()) as runner:
        with pytest.raises(DefinitionError, match="either would be read as Granted"):
            runner.run({"reason": "fraud"})


async def test_a_tag_tells_classes_of_one_shape_apart(runner_for):
    assert (await passed_on(runner_for, Granted | Tagged, Tagged("fraud"))).output == Tagged("fraud")


async def test_a_class_under_no_annotation_comes_back_as_a_dict(runner_for):
    # An hour that comes twice, which Python holds to be unequal to any time in another zone.
    heard = datetime(2030, 10, 27, 2, 30, tzinfo=ZoneInfo("Europe/Paris"))
    case = Case(extras={"fee": Decimal(2), "ruling": Denied("b")}, score=float("nan"), heard=heard)
    kept = (await passed_on(runner_for, Case, case)).output
    assert (kept.extras, kept.heard.timestamp()) == ({"fee": Decimal(2), "ruling": {"reason": "b"}}, heard.timestamp())


@pytest.mark.parametrize(
    ("kind", "value"),
    [
        (Ticket, Ticket()),
        (Case, Case(fee=Decimal("1.5"))),
        (str | Path, Path("a")),
        (Credit | Debit, Credit(5)),
        (dict[date | str, object], {date(2030, 1, 2): date(2030, 1, 3)}),
        (Strict, Strict(day=date(2030, 1, 2), pair=(1, Stage.NEW))),
        (list[Message], [Message.user("hi")]),
        (float, 0),
        (RootModel[list[Case]], RootModel[list[Case]]([Case()])),
    ],
)
async def test_a_value_comes_back_as_it_went_in(runner_for, kind, value):
    assert repr((await passed_on(runner_for, kind, value)).output) == repr(value)


@pytest.mark.parametrize(
    ("kind", "value", "made"),
    [
        (list[Open], [{"name": "Ana"}], [Open(name="Ana")]),
        (Decimal, sum([]), Decimal(0)),
        (Page[int], Page(items=[1]), Page[int](items=[1])),
    ],
)
async def test_what_stands_for_the_declared_type_becomes_it(runner_for, kind, value, made):
    assert repr((await passed_on(runner_for, kind, value)).output) == repr(made)


async def test_an_input_may_be_mere_data_for_its_type(runner_for):
    async with runner_for(Chain(list[date]).then(lambda days: days).compile()) as runner:
        assert (await runner.run(["2030-01-02"])).output == [date(2030, 1, 2)]


async def test_what_equals_nothing_is_no_reason_to_refuse(runner_for):
    assert (await passed_on(runner_for, Basket, Basket(5))).output.total == 5
    assert (await passed_on(runner_for, Basket, Basket(float("nan")))).status == "completed"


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
