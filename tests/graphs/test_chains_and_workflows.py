from dataclasses import dataclass

import pytest
from shapes import adds, approve, echo, letters, local_only, read, shout

from greenroom import END, START, Chain, DefinitionError, Stream, Workflow


async def test_a_chain_runs_in_sequence_and_in_parallel():
    flow = Chain().then(adds("1")).then(adds("2")).parallel({"loud": shout, "same": letters}).compile()
    assert await flow.invoke("a") == await flow.stream("a").join() == {"loud": "A12", "same": "a12"}


async def test_a_chain_branches_and_carries_on():
    flow = Chain().branch(lambda text: text, {"a": adds("1"), "b": adds("2")}).then(letters).compile()
    assert (await flow.invoke("a"), await read(flow.stream("b"))) == ("a1", ["b", "2"])


def test_a_fork_needs_two_arms_and_one_step_before_it():
    for chain, arms in (Chain(), "c"), (Chain().parallel({"a": echo, "b": echo}), "cd"):
        with pytest.raises(DefinitionError, match="two or more arms"):
            chain.parallel(dict.fromkeys(arms, echo))


@dataclass
class Line:
    item: str
    amount: int


async def test_fields_build_a_typed_input():
    def describe(line: Line) -> str:
        return f"{line.amount} {line.item}"

    flow = Workflow().add_node("a", describe).add_input(START, "a", {"item": "order.item"}).add_input("a", END)
    flow = flow.set_constant("a", "amount", 2).compile()
    assert await flow.invoke({"order": Line("tea", 1)}) == "2 tea"
    with pytest.raises(DefinitionError, match="lacks it"):
        await flow.invoke({"order": {}})


@pytest.mark.parametrize(("fields", "complaint"), [({"item": "amount"}, "int.*str"), ({"item": "nme"}, "field 'nme'")])
def test_mapped_fields_are_checked_when_built(fields, complaint):
    with pytest.raises(DefinitionError, match=complaint):
        Workflow(Line, Line).add_input(START, END, fields)


@local_only
async def test_a_data_only_link_crosses_a_branch(runner_for):
    flow = Workflow().add_node("1", lambda n: n + 1).add_input(START, "1", {"": lambda items: items[0]}, data_only=True)
    flow.add_branch(START, lambda items: "1" if items else END, ["1", END])
    flow.add_input("1", END, {"output": ""}).set_constant(END, "static", 2)
    assert await flow.compile().invoke([]) == {"static": 2}
    assert await flow.compile().invoke([1]) == {"output": 2, "static": 2}
    async with runner_for(flow.compile(interrupt_before=["1"])) as runner:
        assert (await approve(runner, await runner.run([1]))).output == {"output": 2, "static": 2}


async def test_mapping_passes_partial_chunks():
    flow = Workflow().add_input(START, END, {"a": "a", "b": "b"}).compile()
    assert await read(flow.transform(Stream.of({"a": 1}, {"b": 2}))) == [{"a": 1}, {"b": 2}]


async def test_constants_build_nested_input_behind_a_control_link():
    flow = Workflow().add_node("n", echo).add_dependency(START, "n").add_input("n", END)
    flow.set_constant("n", "a.b", 1).set_constant("n", "c.d", 2).set_constant("n", "a.d", 3)
    assert await flow.compile().invoke("ignored") == {"a": {"b": 1, "d": 3}, "c": {"d": 2}}


async def test_a_node_that_changes_a_constant_changes_no_other_run():
    async def append(given):
        given["seen"].append(given["item"])
        return given["seen"]

    flow = Workflow().add_node("n", append).add_input(START, "n", {"item": ""}).add_input("n", END)
    flow = flow.set_constant("n", "seen", []).compile()
    assert [await flow.invoke("a"), await flow.invoke("b")] == [["a"], ["b"]]


async def test_a_constant_can_be_the_whole_input():
    assert await Workflow().add_dependency(START, END).set_constant(END, "", 7).compile().invoke(0) == 7


def test_a_constant_for_an_unknown_node_is_refused():
    with pytest.raises(DefinitionError, match="no node 'typo'"):
        Workflow().add_input(START, END).set_constant("typo", "a", 1).compile()


@pytest.mark.parametrize(
    "clash",
    [
        lambda flow: flow.add_input("n", END).set_constant(END, "a", 1),
        lambda flow: flow.add_input("n", END, {"a": ""}).set_constant(END, "a", 1),
        lambda flow: flow.add_input("n", END, {"a": ""}).add_input(START, END, {"a.b": ""}),
    ],
)
def test_overlapping_targets_are_refused(clash):
    with pytest.raises(DefinitionError, match="both set"):
        clash(Workflow().add_node("n", echo).add_input(START, "n")).compile()
