import pytest


@pytest.mark.slow
def test_the_order_waits_for_approval(example):
    shown = example("mcp_tools.py", typed="yes")
    assert shown.count("Type yes") == 1 and "Ordered 4 bags of flour." in shown
