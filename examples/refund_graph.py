"""A refund as a typed graph: RefundRequest → OrderSnapshot → RiskContext → DecisionDraft.

    python examples/refund_graph.py                      # stops to ask why
    python examples/refund_graph.py RUN_ID "It broke."   # a new process carries on

A draft is only a proposal. It is validated against fresh order data, since days may have passed, and only a
validated draft can be adopted. The types keep the three apart, and the graph checks the types when it is built.
Set OPENAI_BASE_URL, OPENAI_API_KEY and OPENAI_MODEL to use a real model.
"""

import asyncio
import json
import sys
from decimal import Decimal
from pathlib import Path

from pydantic import BaseModel

from greenroom import END, START, Context, Graph, Message, Runner
from models import HOST, choose_model

# Stand-ins for the shop's order database and its payment service.
ORDERS = Path(".greenroom/orders.json")
PAYMENTS = Path(".greenroom/payments")


class RefundRequest(BaseModel):
    order_id: str
    reason: str | None = None


class Order(BaseModel):
    total: Decimal
    earlier_refunds: int
    revision: int


class OrderSnapshot(BaseModel):
    request: RefundRequest
    order: Order


class RiskContext(BaseModel):
    snapshot: OrderSnapshot
    reason: str
    risky: bool


class DecisionDraft(BaseModel):
    order_id: str
    amount: Decimal
    advice: str
    order_revision: int


class ValidatedDraft(BaseModel):
    draft: DecisionDraft


class Decision(BaseModel):
    adopted: bool
    note: str


class Case(BaseModel):
    """The graph's state: what later nodes need that their own input does not carry."""

    risk: RiskContext | None = None


def read_order(order_id: str) -> Order:
    return Order(**json.loads(ORDERS.read_text())[order_id])


def load(request: RefundRequest) -> OrderSnapshot:
    return OrderSnapshot(request=request, order=read_order(request.order_id))


async def assess(snapshot: OrderSnapshot, ctx: Context) -> RiskContext:
    reason = snapshot.request.reason or await ctx.ask(f"Why is order {snapshot.request.order_id} coming back?")
    risk = RiskContext(snapshot=snapshot, reason=reason, risky=snapshot.order.earlier_refunds > 2)
    ctx.state.risk = risk
    return risk


async def brief(risk: RiskContext) -> list[Message]:
    return [Message.system("Advise a clerk on this refund, in two sentences."), Message.user(risk.model_dump_json())]


async def draft(advice: Message, ctx: Context) -> DecisionDraft:
    risk: RiskContext = ctx.state.risk
    order = risk.snapshot.order
    amount = order.total / 2 if risk.risky else order.total
    order_id = risk.snapshot.request.order_id
    return DecisionDraft(order_id=order_id, amount=amount, advice=advice.text, order_revision=order.revision)


def validate(draft: DecisionDraft) -> ValidatedDraft | Decision:
    if read_order(draft.order_id).revision != draft.order_revision:
        return Decision(adopted=False, note=f"Order {draft.order_id} has changed since the draft. Nothing was paid.")
    return ValidatedDraft(draft=draft)


def adopt(validated: ValidatedDraft, ctx: Context) -> Decision:
    """The key names the payment, so making it again after a crash changes nothing."""
    PAYMENTS.mkdir(exist_ok=True)
    (PAYMENTS / ctx.idempotency_key).write_text(validated.draft.model_dump_json())
    return Decision(adopted=True, note=f"Refunded {validated.draft.amount} for order {validated.draft.order_id}.")


refund_graph = (
    Graph(RefundRequest, Decision, state=Case, name="refund")
    .add_node("load", load, idempotent=True)
    .add_node("assess", assess, idempotent=True)
    .add_node("brief", brief, idempotent=True)
    .add_node("advise", choose_model("The customer has a good record and a plain reason. Refund the whole amount."))
    .add_node("draft", draft, idempotent=True)
    .add_node("validate", validate, idempotent=True)
    .add_node("adopt", adopt, idempotent=True)
    .add_edge(START, "load")
    .add_edge("load", "assess")
    .add_edge("assess", "brief")
    .add_edge("brief", "advise")
    .add_edge("advise", "draft")
    .add_edge("draft", "validate")
    .add_branch("validate", lambda checked: "adopt" if isinstance(checked, ValidatedDraft) else END, ["adopt", END])
    .add_edge("adopt", END)
    .compile()
)


async def main(run_id: str | None = None, reason: str = "") -> None:
    async with Runner(refund_graph, host=HOST) as runner:
        if run_id is None:
            ORDERS.write_text(json.dumps({"A-1042": {"total": "34.50", "earlier_refunds": 0, "revision": 1}}))
            run = runner.run(RefundRequest(order_id="A-1042"))
        else:
            run = runner.resume(run_id, {each.id: reason for each in await runner.interrupts(run_id)})
        async for event in run:
            if event.type == "text":
                print(event.text, end="", flush=True)
        result = await run
    if result.status == "paused":
        print(f'{result.interrupts[0].info}\nAnswer with: python {sys.argv[0]} {result.run_id} "It arrived broken."')
    else:
        print(f"\n{result.output.note}")


if __name__ == "__main__":
    asyncio.run(main(*sys.argv[1:]))
