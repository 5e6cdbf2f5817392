"""Separating reasoning that a server leaves in the text, between <think> tags."""

_OPEN, _CLOSE = "<think>", "</think>"


class ThinkTags:
    """Only a tag that opens the reply counts, so an answer can mention one."""

    def __init__(self) -> None:
        self._state = "opening"
        self._held = ""

    def split(self, piece: str, last: bool) -> tuple[str, str]:
        """Return (reasoning, text), holding back whatever may be the start of a tag."""
        if self._state == "answering":
            return "", piece
        text, self._held = self._held + piece, ""
        if self._state == "opening":
            start = text.lstrip()
            if start.startswith(_OPEN):
                self._state, text = "thinking", start.removeprefix(_OPEN)
            elif _OPEN.startswith(start) and not last:
                self._held = text
                return "", ""
            else:
                self._state = "answering"
                return "", text
        reasoning = ""
        if self._state == "thinking":
            reasoning, closed, text = text.partition(_CLOSE)
            if not closed:
                tag = reasoning.rfind("<")
                if tag >= 0 and _CLOSE.startswith(reasoning[tag:]) and not last:
                    reasoning, self._held = reasoning[:tag], reasoning[tag:]
                return reasoning, ""
        text = text.lstrip()
        self._state = "answering" if text else "closed"
        return reasoning, text
