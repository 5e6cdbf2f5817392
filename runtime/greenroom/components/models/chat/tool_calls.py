"""Deciding which call each streamed tool-call fragment belongs to. Servers disagree on how to say it."""

import json
from dataclasses import dataclass, field
from typing import Any

_STANDARD_FIELDS = ("index", "id", "type", "function")


@dataclass(slots=True)
class CallDraft:
    position: int
    id: str = ""
    name: str = ""
    arguments: list[str] = field(default_factory=list)
    provider: dict[str, Any] = field(default_factory=dict)
    named_again: bool = False


class CallTracker:
    def __init__(self) -> None:
        self.calls: list[CallDraft] = []
        self._by_index: dict[int | None, CallDraft] = {}
        self._by_id: dict[str, CallDraft] = {}

    def add(self, fragment: dict[str, Any]) -> tuple[CallDraft, str] | None:
        """Return the call that the fragment extends, and the argument text that it adds."""
        function = fragment.get("function") or {}
        index, call_id, name = (
            fragment.get("index"),
            str(fragment.get("id") or ""),
            function.get("name") or "",
        )
        arguments = function.get("arguments")
        if not isinstance(arguments, str):
            arguments = "" if arguments is None else json.dumps(arguments, ensure_ascii=False)
        extras = {key: value for key, value in fragment.items() if value and key not in _STANDARD_FIELDS}
        if call_id or name or arguments:
            call = self._by_index[index] = self._find(index, call_id, name, arguments) or self._open()
        elif extras:  # A signature that travels alone.
            call = self._by_index.get(index) or (self.calls[-1] if self.calls else self._open())
            self._by_index.setdefault(index, call)
        else:
            return None
        call.named_again = bool(call.name and (name or call.named_again) and not arguments)
        call.id, call.name = call.id or call_id, call.name or str(name)
        if call_id:
            self._by_id[call_id] = call
        if arguments:
            call.arguments.append(arguments)
        call.provider |= extras
        return call, arguments

    def _find(self, index: int | None, call_id: str, name: str, arguments: str) -> CallDraft | None:
        call = self.calls[-1] if index is None and self.calls else self._by_index.get(index)
        if call and call_id and call.id and call_id != call.id:
            call = self._by_id.get(call_id)
        if call is None or (name and call.name and name != call.name):
            return None
        # Neither index nor id tells two calls to one tool apart, but a second object of arguments does.
        if (name or call.named_again) and arguments.startswith("{") and _is_whole(call.arguments):
            return self._open(call.name)
        return call

    def _open(self, name: str = "") -> CallDraft:
        self.calls.append(CallDraft(len(self.calls), name=name))
        return self.calls[-1]


def _is_whole(arguments: list[str]) -> bool:
    if not arguments or not arguments[-1].rstrip().endswith("}"):
        return False
    try:
        json.loads("".join(arguments))
    except ValueError:
        return False
    return True
