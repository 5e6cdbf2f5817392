"""Server-sent events."""

from codecs import BOM_UTF8
from collections.abc import AsyncGenerator, AsyncIterable

from greenroom.components.models.transport.failures import CHECK_URL, RequestFailed, too_large
from greenroom.core.codec import MAX_VALUE_BYTES


class EventSplitter:
    """A parser of server-sent events.

    It turns bytes, however they were cut, into the `data` of each event.

    It never decodes: as text, a line would also end at a U+2028 inside a JSON string.
    """

    def __init__(self) -> None:
        self._unended: list[bytes] = []
        self._data: list[bytes] = []
        self._after_cr = False

    def feed(self, received: bytes) -> list[bytes]:
        if self._after_cr:
            received = received.removeprefix(b"\n")
        self._after_cr = received.endswith(b"\r")
        lines = received.splitlines()
        rest = lines.pop() if lines and not received.endswith((b"\n", b"\r")) else b""
        if lines and self._unended:
            lines[0] = b"".join([*self._unended, lines[0]])
            self._unended = []
        if rest:
            self._unended.append(rest)
        events = []
        for line in lines:
            if not line:
                if data := b"\n".join(self._data).strip():
                    events.append(data)
                self._data = []
            elif line.startswith((b"data:", BOM_UTF8 + b"data:")):
                self._data.append(line.partition(b":")[2])
        return events

    def finish(self) -> list[bytes]:
        """Some servers leave out the blank line after their last event."""
        return self.feed(b"\n\n\n")


async def read_events(reads: AsyncIterable[bytes], labelled: bool = True) -> AsyncGenerator[list[bytes], None]:
    """The events of each network read. A body that is not `labelled` as a stream may be one, or one JSON object."""
    splitter, pending = EventSplitter(), 0
    unframed = None if labelled else bytearray()
    async for received in reads:
        if events := splitter.feed(received):
            unframed, pending = None, 0
            yield events
        elif (pending := pending + len(received)) > 2 * MAX_VALUE_BYTES:  # Media in base64 is larger than its data.
            raise too_large()
        elif unframed is not None:
            unframed += received
    if events := splitter.finish():
        yield events
    elif unframed is not None:
        if not unframed.lstrip().startswith(b"{"):
            raise RequestFailed("answered with something other than a reply", CHECK_URL, unavailable=True)
        yield [bytes(unframed)]
