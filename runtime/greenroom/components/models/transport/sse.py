"""Server-sent event framing."""

from codecs import BOM_UTF8


class EventSplitter:
    """Turns bytes, however they were cut, into the `data` of each event.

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
