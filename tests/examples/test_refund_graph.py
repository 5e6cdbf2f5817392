import json
import shlex
from pathlib import Path

import pytest

EXAMPLE = Path(__file__).parents[2] / "examples" / "refund_graph.py"


@pytest.mark.parametrize("order_changes", [False, True])
@pytest.mark.slow
def test_the_draft_is_adopted_once_and_only_if_the_order_still_stands(python, tmp_path, order_changes):
    question, command = python(EXAMPLE).splitlines()
    assert question == "Why is order A-1042 coming back?"
    if order_changes:
        orders = tmp_path / ".greenroom" / "orders.json"
        orders.write_text(orders.read_text().replace('"revision": 1', '"revision": 2'))

    answer = shlex.split(command.removeprefix("Answer with: python "))
    advice, note = python(*answer).splitlines()
    assert python(*answer).strip() == note

    assert advice.endswith("Refund the whole amount.")
    paid = [json.loads(each.read_text())["amount"] for each in tmp_path.glob(".greenroom/payments/*")]
    assert paid == ([] if order_changes else ["34.50"])
    assert ("Nothing was paid" if order_changes else "Refunded 34.50") in note


def test_the_command_line_draws_it(python):
    drawing = python("-m", "greenroom", "graph", f"{EXAMPLE}:refund_graph")
    assert drawing.startswith("flowchart TD") and drawing.count("-.->") == 2
