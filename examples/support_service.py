"""A support desk for two shops, each with its own model and tools, on one set of actors.

python examples/support_service.py

Only the class GreenroomAssistant knows Greenroom. With a real model, BOOKS_MODEL and BIKES_MODEL choose one per shop.
"""

import asyncio
import os
from collections.abc import AsyncIterator, Callable, Mapping, Sequence
from contextlib import asynccontextmanager
from dataclasses import dataclass
from typing import Any, Protocol, Self

import greenroom as gr
from greenroom.testing import call
from models import HOST, MODEL_NAME, choose_model

# The application


@dataclass(frozen=True)
class Action:
    """Something a shop can do to an order."""

    description: str
    perform: Callable[[str], str]
    needs_staff: bool = False


@dataclass(frozen=True)
class Shop:
    model: str
    actions: Mapping[str, Action]


@dataclass(frozen=True)
class Answer:
    text: str


@dataclass(frozen=True)
class Review:
    """A request that waits for a member of staff, for as long as that takes."""

    ticket: str
    request: str
    summary: str


class Assistant(Protocol):
    async def ask(self, shop: str, customer: str, text: str) -> Answer | Review: ...

    async def decide(self, shop: str, review: Review, allowed: bool) -> Answer | Review: ...

    async def tokens_used(self, shop: str) -> int: ...


SHOPS = {
    "books": Shop(
        os.environ.get("BOOKS_MODEL") or MODEL_NAME or "small-model",
        {"track": Action("Find an order's parcel.", lambda order: f"Order {order} arrives on Friday.")},
    ),
    "bikes": Shop(
        os.environ.get("BIKES_MODEL") or MODEL_NAME or "large-model",
        {"refund": Action("Pay an order back.", lambda order: f"Order {order} is refunded.", needs_staff=True)},
    ),
}


async def handle(assistant: Assistant, shop: str, customer: str, text: str, staff: Callable[[str], bool]) -> str:
    outcome = await assistant.ask(shop, customer, text)
    while isinstance(outcome, Review):
        outcome = await assistant.decide(shop, outcome, await asyncio.to_thread(staff, outcome.summary))
    return outcome.text


# The adapter


class GreenroomAssistant:
    """A shop is a tenant, a customer a session, and a review an interrupt."""

    @dataclass(frozen=True)
    class Broker:
        shops: Mapping[str, Shop]

        async def list_tools(self, ctx: gr.Context) -> list[gr.ToolSpec]:
            schema = {"type": "object", "properties": {"order": {"type": "string"}}, "required": ["order"]}
            actions = self.shops[ctx.tenant].actions
            return [gr.ToolSpec(name, action.description, schema) for name, action in actions.items()]

        async def invoke(self, name: str, arguments: dict[str, Any], ctx: gr.Context) -> str:
            return self.shops[ctx.tenant].actions[name].perform(arguments["order"])

    def __init__(self, runner: gr.Runner[Any, str]) -> None:
        self._runner = runner

    @classmethod
    @asynccontextmanager
    async def open(cls, shops: Mapping[str, Shop]) -> AsyncIterator[Self]:
        def build(profile: gr.ModelProfile) -> gr.ChatModel:
            def script(messages: Sequence[gr.Message]) -> Any:
                if results := messages[-1].tool_results:
                    return f"{results[0].text} ({profile.model})"
                verb, *_, order = messages[-1].text.split()
                return call(verb.lower(), order=order)

            return gr.OpenAIChat(profile.model) if MODEL_NAME else choose_model(script)

        profiles = {name: gr.ModelProfile(shop.model) for name, shop in shops.items()}
        grants = {
            name: gr.ToolGrant(list(shop.actions), approval=[n for n, each in shop.actions.items() if each.needs_staff])
            for name, shop in shops.items()
        }
        agent = gr.Agent(
            "support",
            gr.TenantModels(profiles, build=build),
            instruction="Help the customer with their order, using your tools.",
            tools=[gr.BrokerTools("shop", cls.Broker(shops), grants)],
        )
        async with gr.Runner(agent, host=HOST) as runner:
            yield cls(runner)

    async def ask(self, shop: str, customer: str, text: str) -> Answer | Review:
        return self._outcome(await self._runner.run(text, tenant=shop, session=customer, on_busy="supersede"))

    async def decide(self, shop: str, review: Review, allowed: bool) -> Answer | Review:
        answer = gr.Approve() if allowed else gr.Reject("The shop declined.")
        return self._outcome(await self._runner.resume(review.ticket, {review.request: answer}, tenant=shop))

    async def tokens_used(self, shop: str) -> int:
        return (await self._runner.usage(tenant=shop)).tokens

    @staticmethod
    def _outcome(result: gr.Result[str]) -> Answer | Review:
        for waiting in result.interrupts:
            if waiting.kind == "approval":
                return Review(result.run_id, waiting.id, f"{waiting.info['tool']} {waiting.info['arguments']}")
        return Answer(result.output)


async def main() -> None:
    def staff(summary: str) -> bool:
        return input(f"Allow {summary}? [y/N] ").strip().lower() in ("y", "yes")

    async with GreenroomAssistant.open(SHOPS) as assistant:
        for shop, text in ("books", "Track order B-7"), ("bikes", "Refund order K-2"), ("books", "Refund order B-7"):
            print(f"{shop}: {await handle(assistant, shop, 'customer-1', text, staff)}")
        for shop in SHOPS:
            print(f"{shop} has used {await assistant.tokens_used(shop)} tokens.")


if __name__ == "__main__":
    asyncio.run(main())
