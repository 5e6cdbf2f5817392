import pytest

from greenroom import Agent, DefinitionError, Graph, OpenAIChat, Runner


def test_a_model_class_is_refused_when_the_agent_is_defined():
    with pytest.raises(DefinitionError, match=r"write OpenAIChat\(\.\.\.\)"):
        Agent("clerk", OpenAIChat)


def test_a_runner_says_to_compile_a_graph():
    with pytest.raises(DefinitionError, match=r"Add \.compile\(\)"):
        Runner(Graph(str, str))
