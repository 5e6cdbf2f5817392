"""Text on its way to readers, before the record that holds all of it."""

from typing import Self

from greenroom.core.frame import Frame
from greenroom.core.journal.protocol import Channel


class LiveText:
    """Sends nothing while nobody reads or the way is full, and catches up when that changes."""

    def __init__(self, frame: Frame, speaker: str) -> None:
        self._frame, self._speaker = frame, speaker
        self._pieces: dict[Channel, list[str]] = {}
        # For each channel: how many pieces, and how many characters, have been sent.
        self._sent: dict[Channel, tuple[int, int]] = {}
        self._subscription = 0

    def __enter__(self) -> Self:
        if journal := self._frame.env.journal:
            journal.speakers[self._frame.address] = self.show
        return self

    def __exit__(self, *_: object) -> None:
        if journal := self._frame.env.journal:
            del journal.speakers[self._frame.address]

    def restart(self) -> None:
        self._pieces, self._sent = {}, {}

    def add(self, channel: Channel, text: str) -> None:
        if text:
            self._pieces.setdefault(channel, []).append(text)

    def show(self) -> None:
        journal = self._frame.env.journal
        if journal is None or not journal.subscription:
            return
        if journal.subscription != self._subscription:
            self._subscription, self._sent = journal.subscription, {}
        for channel, pieces in self._pieces.items():
            count, offset = self._sent.get(channel, (0, 0))
            if count < len(pieces):
                text = "".join(pieces[count:])
                if journal.show(self._frame.address, self._speaker, channel, offset, text):
                    self._sent[channel] = len(pieces), offset + len(text)
