from greenroom import END, START, Agent, Chain, Workflow, mermaid, tool
from greenroom.testing import ScriptedModel


@tool(approval=True)
def refund() -> str:
    return "Refunded."


def test_an_agent_tree_shows_shared_tools_once_and_marks_approvals():
    clerk = Agent("clerk", ScriptedModel("Done."), tools=[refund])
    lead = Agent("lead", ScriptedModel("Done."), tools=[clerk.as_tool(), refund])

    assert mermaid(lead).splitlines() == [
        "flowchart TD",
        '  n0(["lead"])',
        '  n1(["clerk"])',
        '  n2[/"refund"/]',
        '  n1 ---|"approval"| n2',
        "  n0 --- n1",
        '  n0 ---|"approval"| n2',
    ]


def test_a_graph_shows_its_subgraphs_and_kinds_of_link_and_keeps_names_as_text():
    flow = (
        Workflow(name="outer")
        .add_node('"] <b>', Chain().then(ScriptedModel("Hi"), name="greet").compile())
        .add_branch(START, lambda _: END, ['"] <b>', END])
        .add_input('"] <b>', END, {"greeting": ""}, data_only=True)
    )

    assert mermaid(flow.compile()).splitlines() == [
        "flowchart TD",
        '  subgraph n0["outer"]',
        '    n1(("START"))',
        '    subgraph n2["#34;#93; #60;b#62;"]',
        '      n3(("START"))',
        '      n4{{"greet"}}',
        '      n5(("END"))',
        "    end",
        '    n6(("END"))',
        "  end",
        "  n3 --> n4",
        "  n4 --> n5",
        '  n2 --o|"greeting"| n6',
        "  n1 -.-> n2",
        "  n1 -.-> n6",
    ]
