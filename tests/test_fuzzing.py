"""Seeded damage to what our own parsers read. GREENROOM_FUZZ=50 tries fifty times as many cases."""

import json
import os
import re
import sqlite3
from contextlib import closing, suppress
from functools import partial
from pathlib import Path
from random import Random

import pytest

from greenroom import ModelError, StoreError
from greenroom.components.models.openai.chat_stream import DeltaReader
from greenroom.components.models.openai.responses_stream import EventReader
from greenroom.components.models.transport.connections import EventSplitter
from greenroom.components.models.transport.failures import RequestFailed, refused
from greenroom.core.codec import MESSAGE, pack, unpack
from greenroom.schema.messages import join_chunks
from greenroom.stores import open_store
from greenroom.stores.rows import add_checksum

SCALE = int(os.environ.get("GREENROOM_FUZZ", "1"))
ODD = [None, True, 0, -1, 7, 1.5, 10**30, float("inf"), float("nan"), [], [1], ["x"], [{}], {}, {"a": 1}]
ODD += ["", "x", "0", "{}", "\ud83d", "\ude00", "\u2028", "<think>", "</think>"]


def delta(**fields):
    return {"choices": [{"index": 0, "delta": fields}]}


def item_done(index, **item):
    return {"type": "response.output_item.done", "output_index": index, "item": {"id": f"item_{index}", **item}}


def text_delta(kind, index, text):
    return {"type": f"response.{kind}.delta", "output_index": index, "summary_index": 0, "delta": text}


CHAT = [
    delta(reasoning_content="hm", reasoning_details=[{"type": "reasoning.text", "text": "hm", "index": 0}]),
    delta(content=" <thi"),
    delta(content="nk>so</th"),
    delta(content=[{"thinking": [{"text": "more"}]}, {"text": "ink> é"}], refusal="no"),
    delta(content="😀"),
    delta(tool_calls=[{"index": 0, "id": "a", "function": {"name": "look", "arguments": '{"q":'}}]),
    delta(tool_calls=[{"index": 0, "function": {"arguments": "1}"}}], extra_content={"signature": "s"}),
    {"choices": [{"finish_reason": "tool_calls"}], "usage": {"prompt_tokens": 3, "completion_tokens": 4}},
]
RESPONSES = [
    text_delta("reasoning_summary_text", 0, "hm"),
    item_done(0, type="reasoning", summary=[{"text": "hm"}]),
    text_delta("output_text", 1, "é"),
    item_done(1, type="message", content=[{"text": "é😀", "annotations": [{"start_index": 0}]}]),
    item_done(2, type="function_call", call_id="a", name="look", arguments="{}"),
    item_done(3, type="mcp_approval_request", server_label="shop", name="buy", arguments="{}"),
    item_done(4, type="image_generation_call", result="aGk=", output_format="png"),
    item_done(5, type="web_search_call", action={"query": "q"}),
    {"type": "response.completed", "response": {"id": "r", "output": [], "usage": {"input_tokens": 3}}},
]
APIS = {"chat": (DeltaReader, CHAT), "responses": (partial(EventReader, str), RESPONSES)}


def places(data):
    for key in list(data) if isinstance(data, dict) else range(len(data)) if isinstance(data, list) else ():
        yield data, key
        yield from places(data[key])


def with_odd_values(random, events):
    events = json.loads(json.dumps(events))
    for holder, key in random.sample(list(places(events)), random.randint(0, 2)):
        holder[key] = random.choice(ODD)
    if random.random() < 0.3:
        events.insert(random.randrange(len(events)), random.choice(events))
    return events


def with_odd_bytes(random, data):
    at = random.randrange(len(data))
    return (
        data[:at]
        + random.choice([b"", random.randbytes(1), data[at : at + 9] * 2])
        + data[at + random.choice([1, 9, 9999]) :]
    )


def framed(events, end="\n"):
    return "".join(f"data: {json.dumps(event)}{end}{end}" for event in events).encode()


def cut(random, data):
    ends = sorted({len(data), *random.choices(range(1, len(data) + 1), k=20)}) if data else []
    return [data[start:end] for start, end in zip([0, *ends], ends, strict=False)]


def split(pieces):
    splitter = EventSplitter()
    return [*map(splitter.feed, pieces), splitter.finish()]


def outcome(api, pieces):
    """The message as the store gives it back, or None for a reply that was refused."""
    reader = APIS[api][0]()
    try:
        chunks = [reader.read(events) for events in split(pieces) if not reader.ended]
        message = join_chunks(filter(None, chunks if reader.ended else [*chunks, reader.end()]))
    except (RequestFailed, ModelError):
        return None
    assert min(message.usage.counts()) >= 0
    stored = MESSAGE.load(unpack(pack(MESSAGE.dump(message))))
    return re.sub("call_[0-9a-f]{24}", "made up", repr(stored))


def test_framing_is_the_same_wherever_the_bytes_are_cut():
    random = Random(1)
    tokens = [b"data:", b"data: x", b"\r", b"\n", b"\r\n", b":", b" ", b"\xef\xbb\xbf", b"\xff", b"\x0b", b"event: e"]
    for _ in range(1000 * SCALE):
        data = b"".join(random.choices(tokens, k=20))
        whole, pieces = ([event for read in split(each) for event in read] for each in ([data], cut(random, data)))
        assert whole == pieces, data


@pytest.mark.parametrize("api", APIS)
def test_a_damaged_reply_is_refused_or_can_be_stored_wherever_it_is_cut(api):
    assert "é" in outcome(api, [framed(APIS[api][1])])
    for seed in range(700 * SCALE):
        random = Random(seed)
        data = framed(with_odd_values(random, APIS[api][1]), random.choice(["\n", "\r\n", "\r"]))
        if random.random() < 0.2:
            data = with_odd_bytes(random, data)
        assert outcome(api, [data]) == outcome(api, cut(random, data)), seed


@pytest.mark.parametrize(
    ("api", "event"),
    [
        ("chat", {"usage": {"prompt_tokens": float("inf")}}),
        ("responses", text_delta("output_text", float("inf"), "x")),
        ("responses", item_done("x", type="message")),
        ("responses", item_done(9, type=7)),
        ("responses", item_done(9, type="function_call", name=None)),
        ("responses", item_done(9, type="function_call", name="look", arguments=7)),
    ],
)
def test_a_field_of_the_wrong_type_refuses_the_reply(api, event):
    assert outcome(api, [framed([event, *APIS[api][1]])]) is None


@pytest.mark.parametrize(
    "events",
    [
        [delta(content="<think>first"), delta(reasoning_content="second")],
        [delta(content="a") | {"usage": {"prompt_tokens": 5}}, {"usage": {"completion_tokens": 2}}],
        [delta(tool_calls=[{"index": 0, "id": "a", "function": {"name": "look"}, "marks": [1]}])] * 2,
    ],
    ids=["two kinds of reasoning", "partial usage", "repeated provider field"],
)
def test_events_mean_the_same_in_one_read_as_in_several(events):
    assert outcome("chat", [framed(events)]) == outcome("chat", [framed([event]) for event in events])


def test_a_negative_count_gives_no_budget_back():
    assert "input_tokens=0" in outcome("chat", [framed([{"usage": {"prompt_tokens": -5}}])])


def test_an_error_body_too_deep_to_parse_still_gives_its_status():
    assert refused(503, {}, "[" * 100_000).retryable


@pytest.mark.parametrize(
    "column", ["journal.record", "snapshots.body", "large_values.body", "runs.usage", "notes.body", "interrupts.answer"]
)
async def test_a_damaged_row_is_read_or_refused(store, column):
    table, name = column.split(".")
    with closing(sqlite3.connect(store, isolation_level=None)) as database:
        database.execute("PRAGMA synchronous = OFF")
        database.executescript((Path(__file__).parent / "stores/format_1.sql").read_text())
        note = add_checksum(pack({"kind": "pause", "cursor": 1}))
        database.execute("INSERT INTO notes VALUES (1, 'n', 1, ?)", [note])
        database.execute("UPDATE interrupts SET answer = ?", [add_checksum(pack({"kind": "approve", "by": "someone"}))])
        opened, refusals = await open_store(store), 0
        values = database.execute(f"SELECT {'id' if table == 'runs' else 'run'}, {name} FROM {table}").fetchall()
        update = f"UPDATE {table} SET {name} = ? WHERE {name} = ?"
        try:
            for seed in range(25 * SCALE):
                random = Random(seed)
                run, sound = random.choice(values)
                damaged = random.choice([with_odd_bytes(random, sound)] * 3 + [pack(random.choice(ODD)), "text", 7])
                database.execute(update, [damaged, sound])
                refusals += 1
                with suppress(StoreError):
                    await read_everything(opened, run, database)
                    refusals -= 1
                database.execute(update, [sound, damaged])
        finally:
            await opened.close()
    assert refusals


async def read_everything(store, run, database):
    ((tenant, run_id),) = database.execute("SELECT tenant, run_id FROM runs WHERE id = ?", [run])
    await store.stored(tenant, [run_id])
    await store.usage(tenant, None)
    await store.records(run)
    for (scope,) in database.execute("SELECT scope FROM snapshots WHERE run = ?", [run]).fetchall():
        await store.scope(run, scope)
    inbox = await store.inbox(run)
    assert all(note.kind in ("pause", "cancel") for note in inbox.notes)
    assert all(each.answer.kind == "approve" for each in inbox.interrupts)
