"""Pydantic types that write themselves otherwise than they read."""

from datetime import date

import pytest
from pydantic import BaseModel, Field, field_validator
from scenes import local_only

from greenroom import END, START, Agent, Chain, Context, Workflow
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
