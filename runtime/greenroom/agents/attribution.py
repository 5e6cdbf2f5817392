"""What other agents said and did, as user messages that name them."""

from collections.abc import Iterable

from greenroom.schema.messages import Audio, Content, File, Image, Message, Text


def said_by(agent: str, text: str) -> Message:
    return Message.user(_quote(f"[{agent}] said", text))


def attributed(agent: str, messages: Iterable[Message]) -> list[Message]:
    """An agent's conversation for another to read, who has neither its tools nor its reasoning."""
    retold = []
    for message in messages:
        if message.role in ("system", "user"):
            retold.append(message)
            continue
        lines = [_quote(f"[{agent}] said", message.text)] if message.text else []
        lines += [_quote(f"[{agent}] called {call.name}", call.arguments) for call in message.tool_calls]
        lines += [_quote(f"[{agent}] got from {result.name}", result.text) for result in message.tool_results]
        blocks = [*message.content, *(block for result in message.tool_results for block in result.content)]
        media: list[Content] = [block for block in blocks if isinstance(block, Image | Audio | File)]
        if lines or media:
            retold.append(Message.user(Text("\n".join(lines) or f"[{agent}] showed:"), *media))
    return retold


def _quote(heading: str, text: str) -> str:
    """Every line is marked, so none can pass for the heading of another speaker."""
    return "\n> ".join([f"{' '.join(heading.splitlines())}:", *text.splitlines()])
