"""What a model call used and cost: as its provider reported, or else as estimated and priced here."""

from collections.abc import Sequence
from dataclasses import replace
from datetime import UTC, datetime
from decimal import Decimal
from functools import lru_cache
from typing import TYPE_CHECKING, Protocol

from greenroom.components.models.transport.endpoint import Endpoint
from greenroom.schema.messages import Chunk, Message, ToolSpec, attempt_usage, estimate_tokens, last_attempt
from greenroom.schema.usage import Price, Usage

if TYPE_CHECKING:
    from genai_prices.types import ModelInfo, TieredPrices

_RATES = "input_mtok", "output_mtok", "cache_read_mtok", "cache_write_mtok"


class Metered(Protocol):
    """A model, as its bill sees it."""

    name: str
    endpoints: Sequence[Endpoint]
    tools: Sequence[ToolSpec]
    max_tokens: int | None
    price: Price | None


def expected_usage(model: Metered, messages: Sequence[Message]) -> Usage:
    """What to reserve for a call: its prompt at the dearest rate, and its longest reply."""
    prompt = _prompt_tokens(model, messages)
    usage, price = Usage(prompt, model.max_tokens or 0, model_calls=1), price_of(model, prompt)
    if price is None:
        return usage
    return replace(usage, cost=max(price.of(usage), price.of(replace(usage, cache_write_tokens=prompt))))


def closing_chunk(model: Metered, messages: Sequence[Message], chunks: Sequence[Chunk], *, ended: bool) -> Chunk | None:
    """The chunk that completes the last attempt's usage, unless its provider has said all that can be known.

    `ended`: the stream ran to its end. A model that implements `stream` itself need not give a finish reason.
    """
    if not (attempt := last_attempt(chunks)):
        return None
    if ended and (last := attempt[-1].usage) and last.tokens and not price_of(model, last.input_tokens):
        return None
    usage = reported = attempt_usage(attempt)
    # A reply that was cut off may have reported only its prompt.
    if not usage.tokens or not (ended or any(chunk.finish_reason for chunk in reversed(attempt))):
        said = Message("assistant", tuple(block for chunk in attempt for _, block in chunk.parts))
        prompt = usage.input_tokens or _prompt_tokens(model, messages)
        usage = replace(usage, input_tokens=prompt, output_tokens=max(usage.output_tokens, estimate_tokens([said])))
    if usage.cost is None and (price := price_of(model, usage.input_tokens)):
        usage = replace(usage, cost=price.of(usage))
    return None if usage == reported else Chunk(usage=usage)


def unanswered_usage(model: Metered) -> Usage:
    """The usage of a call that got no reply at all."""
    return Usage(model_calls=1, cost=Decimal() if price_of(model, 0) else None)


def _prompt_tokens(model: Metered, messages: Sequence[Message]) -> int:
    tools = sum(len(tool.name) + len(tool.description) + len(str(tool.parameters)) for tool in model.tools)
    return estimate_tokens(messages) + tools // 4


def price_of(model: Metered, input_tokens: int) -> Price | None:
    """Listed rates may depend on the time of day and on the length of the prompt."""
    endpoint = model.endpoints[0]
    if listing := _listing(endpoint.url or endpoint.settled().url, model.name):
        listed = vars(listing.get_prices(datetime.now(UTC)))
        input, output, read, write = (_rate(listed.get(name), input_tokens) for name in _RATES)
        if input is not None and output is not None:
            return _price(input=input, output=output, cache_read=read, cache_write=write)
    return model.price


_price = lru_cache(maxsize=256)(Price)


@lru_cache(maxsize=256)
def _listing(url: str, name: str) -> "ModelInfo | None":
    """From the table that is installed with genai-prices. The URL decides, since anyone can serve a famous name."""
    # Every listed provider uses HTTPS, so a local server never pays for the import.
    if not url.startswith("https://"):
        return None
    import genai_prices

    try:
        return genai_prices.calc_price(genai_prices.Usage(), name, provider_api_url=url).model
    except LookupError:
        return None


def _rate(listed: "Decimal | TieredPrices | None", input_tokens: int) -> Decimal | None:
    if listed is None or isinstance(listed, Decimal):
        return listed
    return next((tier.price for tier in reversed(listed.tiers) if input_tokens > tier.start), listed.base)
