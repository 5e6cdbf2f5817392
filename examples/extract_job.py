"""Extract an order number and an amount from every support ticket in a file.

    greenroom job examples/extract_job.py:extractor examples/tickets.csv --out claims.jsonl \\
        --template "{subject}: {body}"

Kill it at any point and run it again: no ticket that was read is paid for twice.
"""

import re
import sys
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from pydantic import BaseModel

from greenroom import Agent, Message, Runner
from greenroom.testing import Reply, call
from models import HOST, choose_model


class Claim(BaseModel):
    order_id: str | None
    amount: float | None


def extractor() -> Runner[Any, Claim]:
    instruction = "Find the order number in this ticket, and the dollars claimed. Give null for what is not there."
    return Runner(Agent("extractor", choose_model(understudy), instruction=instruction, output_type=Claim), host=HOST)


def understudy(messages: Sequence[Message]) -> Reply:
    ticket = messages[-1].text
    order, amount = re.search(r"[A-Z]-\d+", ticket), re.search(r"\$(\d+(\.\d+)?)", ticket)
    return call("final_answer", order_id=order and order[0], amount=amount and float(amount[1]))


if __name__ == "__main__":
    from greenroom.cli import main

    files = [str(Path(__file__).with_name("tickets.csv")), "--out", "claims.jsonl"]
    sys.exit(main(["job", f"{sys.argv[0]}:extractor", *files, "--template", "{subject}: {body}"]))
