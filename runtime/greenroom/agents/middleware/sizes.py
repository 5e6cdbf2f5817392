"""How much of a model's context something takes, with no tokenizer."""

from collections.abc import Iterable, Sequence

from greenroom.schema.messages import (
    Block,
    IdentityCache,
    Media,
    Message,
    ProviderBlock,
    Reasoning,
    Text,
    ToolCall,
    ToolResult,
)

BYTES_PER_TOKEN = 4
_FRAMING = 4
_MEDIA = 1000


def bytes_in(text: str) -> int:
    return len(text) if text.isascii() else len(text.encode(errors="replace"))


def tokens_in(messages: Iterable[Message]) -> int:
    return sum(_message_tokens.map(messages))


@IdentityCache
def _message_tokens(message: Message) -> int:
    return _FRAMING + sum(map(_block_tokens, message.content))


def request_tokens(messages: Sequence[Message]) -> int:
    """The provider's last count, which covers the tools too, corrects an estimate that is low."""
    estimate = tokens_in(messages)
    for position in reversed(range(len(messages))):
        if messages[position].role == "assistant":
            usage = messages[position].usage
            # The usage of several attempts is a sum.
            if usage and usage.model_calls <= 1:
                return max(estimate, usage.input_tokens + tokens_in(messages[position:]))
            break
    return estimate


def _block_tokens(block: Block) -> int:
    match block:
        case Text() | Reasoning():
            return bytes_in(block.text) // BYTES_PER_TOKEN
        case ToolCall():
            return _FRAMING + bytes_in(block.name + block.arguments) // BYTES_PER_TOKEN
        case ToolResult():
            return _FRAMING + sum(map(_block_tokens, block.content))
        case ProviderBlock():
            return len(str(block.provider)) // BYTES_PER_TOKEN
        case Media():
            return _MEDIA


def head_and_tail(text: str, size: int, gap: str) -> str:
    """The text if it fits in `size` bytes, else as much of both ends as fits around `gap`, which is always kept."""
    data = text.encode(errors="replace")
    if len(data) <= size:
        return text
    half = max(size - bytes_in(gap), 0) // 2
    return data[:half].decode(errors="ignore") + gap + data[len(data) - half :].decode(errors="ignore")
