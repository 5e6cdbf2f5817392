"""A Chat Completions server that costs almost nothing, as it shares its cores with what is measured.

It parses no JSON: the URL names the agent, and counting marks in the body gives the turn. A history that
lacks a tool's real result is refused. GET / gives the number of calls so far, and GET /rows that of each job row.
GET /first gives the time of the first call since it was last asked.
"""

import asyncio
import json
import re
import subprocess
import sys
import time
from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any, ClassVar, cast
from urllib.request import ProxyHandler, build_opener

import uvloop

from benchmarks.workloads import LAST_WORD, PROMPT, RESULT_MARK, ROW, WORKLOADS, AgentPlan

_LENGTH = re.compile(rb"content-length: *(\d+)", re.IGNORECASE)
_STREAM_HEAD = b"HTTP/1.1 200 OK\r\ncontent-type: text/event-stream\r\ntransfer-encoding: chunked\r\n\r\n"
_CHUNK_END = re.compile(rb"(?<=}\n\n\r\n)")
_SERIAL = b"########"
_ROW_PROMPT = re.compile(rb"Row (\d{8})\.")


@contextmanager
def running_server() -> Iterator[str]:
    """Start the server in a process of its own, and give its URL."""
    with subprocess.Popen([sys.executable, "-m", "benchmarks.server"], stdout=subprocess.PIPE, text=True) as process:
        try:
            assert process.stdout
            yield process.stdout.readline().strip()
        finally:
            process.terminate()


def calls_served(server: str) -> int:
    return int(_get(server))


def calls_by_row(server: str) -> dict[int, int]:
    return {int(row): calls for row, calls in _get(f"{server}/rows").items()}


def first_call_at(server: str) -> float:
    return float(_get(f"{server}/first"))


def _get(url: str) -> Any:
    with build_opener(ProxyHandler({})).open(url) as response:
        return json.load(response)


class Replies:
    """One agent's responses, encoded beforehand."""

    def __init__(self, plan: AgentPlan) -> None:
        self._plan = plan
        self.delay, self.pace = plan.delay, plan.pace
        self._mark = (f" {LAST_WORD.strip()}" if plan.delegate else RESULT_MARK).encode()
        self._answer = _stream([{"content": word} for word in plan.answer], "stop")
        arguments = {"request": PROMPT} if plan.delegate else {"key": 1}
        fragments = []
        for index, name in enumerate(plan.callees):
            opening = {"index": index, "id": f"call_{_SERIAL.decode()}_{index}", "type": "function"}
            fragments.append(opening | {"function": {"name": name, "arguments": ""}})
            fragments.append({"index": index, "function": {"arguments": json.dumps(arguments)}})
        self._calls = _stream([{"tool_calls": [fragment]} for fragment in fragments], "tool_calls")

    def to(self, body: bytes, serial: int) -> bytes:
        results = body.count(b'"tool_call_id"')
        if body.count(self._mark) < results:
            return _plain(b"400 Bad Request", b"A tool message does not hold the tool's result.")
        # A lead's history also holds the prompts that it passed on.
        prompts = body.count(PROMPT.encode()) - (results if self._plan.delegate else 0)
        if results >= prompts * self._plan.turns * self._plan.width:
            return self._answer.replace(_SERIAL, b"%08x" % serial)
        return self._calls.replace(_SERIAL, b"%08x" % serial)


def _stream(deltas: list[dict[str, Any]], finish_reason: str) -> bytes:
    head = {
        "id": f"chatcmpl-{_SERIAL.decode()}",
        "object": "chat.completion.chunk",
        "created": 1,
        "model": "m",
    }
    choices: list[dict[str, Any]] = [
        {"delta": delta, "finish_reason": None} for delta in ({"role": "assistant"}, *deltas)
    ]
    choices.append({"delta": {}, "finish_reason": finish_reason})
    usage = {"prompt_tokens": 100, "completion_tokens": len(deltas), "total_tokens": 100 + len(deltas)}
    events = [json.dumps(head | {"choices": [{"index": 0} | choice]}) for choice in choices]
    events += json.dumps(head | {"choices": [], "usage": usage}), "[DONE]"
    chunks = [*(f"data: {event}\n\n".encode() for event in events), b""]
    return _STREAM_HEAD + b"".join(b"%x\r\n%b\r\n" % (len(chunk), chunk) for chunk in chunks)


def _plain(status: bytes, body: bytes) -> bytes:
    return b"HTTP/1.1 %b\r\ncontent-length: %d\r\n\r\n%b" % (status, len(body), body)


_ROW_ANSWER = _stream([{"content": text} for text in ("Answer ", "@@@@@@@@", ".")], "stop")


class Connection(asyncio.Protocol):
    served = 0
    first_call_at = 0.0
    rows: ClassVar[Counter[int]] = Counter()

    def __init__(self, agents: dict[bytes, Replies]) -> None:
        self._agents = agents
        self._buffer = bytearray()

    def connection_made(self, transport: asyncio.BaseTransport) -> None:
        self._transport = cast(asyncio.Transport, transport)

    def data_received(self, data: bytes) -> None:
        self._buffer += data
        while (head_end := self._buffer.find(b"\r\n\r\n")) >= 0:
            head = bytes(self._buffer[:head_end])
            length = _LENGTH.search(head)
            end = head_end + 4 + (int(length[1]) if length else 0)
            if len(self._buffer) < end:
                return
            agent = head.split(b"/", 2)[1]
            response = self._respond(head, agent, bytes(self._buffer[head_end + 4 : end]))
            if (replies := self._agents.get(agent)) and (replies.delay or replies.pace):
                packets = _CHUNK_END.split(response) if replies.pace else [response]
                asyncio.get_running_loop().call_later(replies.delay, self._trickle, iter(packets), replies.pace)
            else:
                self._send(response)
            del self._buffer[:end]

    def _trickle(self, packets: Iterator[bytes], pace: float) -> None:
        if packet := next(packets, None):
            self._send(packet)
            asyncio.get_running_loop().call_later(pace, self._trickle, packets, pace)

    def _send(self, response: bytes) -> None:
        if not self._transport.is_closing():
            self._transport.write(response)

    def _respond(self, head: bytes, agent: bytes, body: bytes) -> bytes:
        if head.startswith(b"GET /rows"):
            return _plain(b"200 OK", json.dumps(Connection.rows).encode())
        if head.startswith(b"GET /first"):
            first, Connection.first_call_at = Connection.first_call_at, 0.0
            return _plain(b"200 OK", b"%f" % first)
        if head.startswith(b"GET"):
            return _plain(b"200 OK", b"%d" % Connection.served)
        Connection.served += 1
        Connection.first_call_at = Connection.first_call_at or time.time()
        if agent == ROW.name.encode():
            if not (row := _ROW_PROMPT.search(body)):
                return _plain(b"400 Bad Request", b"The prompt names no row.")
            Connection.rows[int(row[1])] += 1
            return _ROW_ANSWER.replace(b"@@@@@@@@", row[1]).replace(_SERIAL, b"%08x" % Connection.served)
        return self._agents[agent].to(body, Connection.served)


async def serve() -> None:
    agents = {}
    for workload in WORKLOADS.values():
        plan: AgentPlan | None = workload.agent
        while plan:
            agents[plan.name.encode()] = Replies(plan)
            plan = plan.delegate
    loop = asyncio.get_running_loop()
    server = await loop.create_server(lambda: Connection(agents), "127.0.0.1", 0, backlog=4096)
    print(f"http://127.0.0.1:{server.sockets[0].getsockname()[1]}", flush=True)
    await server.serve_forever()


if __name__ == "__main__":
    uvloop.run(serve())
