"""An order that waits days for a payment webhook, with a reminder and a timeout.

    greenroom worker examples/await_payment.py:order
    greenroom submit order A-1042                       # prints the run's id
    greenroom send RUN_ID payment '{"amount": "19.90"}' --id evt_1

Stop or kill the worker whenever you like. While the order waits, it is only rows in the store.
"""

from datetime import timedelta
from decimal import Decimal

from pydantic import BaseModel

from greenroom import Chain, Context, Expired

# A stand-in for a mail service, which sends one mail for each idempotency key.
OUTBOX: dict[str, str] = {}


class Payment(BaseModel):
    amount: Decimal


def mail(ctx: Context, text: str) -> None:
    OUTBOX[ctx.idempotency_key] = text


async def collect(order_id: str, ctx: Context) -> str:
    for days, notice in (3, "Please pay for"), (4, "We have cancelled"):
        try:
            payment = await ctx.receive("payment", Payment, timeout=timedelta(days=days))
        except Expired:
            await ctx.step("mail", mail, f"{notice} {order_id}.", idempotent=True)
        else:
            await ctx.step("mail", mail, f"Thank you for {payment.amount}.", idempotent=True)
            return "paid"
    return "cancelled"


# Its effects are all in steps, so after a crash it can restart without asking anyone.
order = Chain(name="order").then(collect, idempotent=True).compile()
