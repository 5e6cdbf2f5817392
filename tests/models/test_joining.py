import pytest

from greenroom.schema.errors import ModelError
from greenroom.schema.messages import Audio, Block, Chunk, Reasoning, Text, ToolCall, join_chunks
from greenroom.schema.usage import Usage


def part(index: int | None, block: Block) -> Chunk:
    return Chunk(((index, block),))


def test_fragments_join_by_index_and_the_last_signature_wins():
    message = join_chunks(
        [
            part(1, Text("Hel")),
            part(0, Reasoning("a", {"signature": "old", "logprobs": [1]})),
            part(2, Audio(data=b"1", media_type="audio/wav")),
            part(0, Reasoning("b", {"signature": "new", "logprobs": [2]})),
            part(2, Audio(data=b"2")),
            part(1, Text("lo")),
        ]
    )
    assert message.content == (
        Reasoning("ab", {"signature": "new", "logprobs": [1, 2]}),
        Text("Hello"),
        Audio(data=b"12", media_type="audio/wav"),
    )


def test_calls_group_by_index_with_unindexed_ones_first_and_every_id_unique():
    calls = join_chunks(
        [
            part(0, ToolCall("same", "", "")),
            part(1, ToolCall("same", "second", " ")),
            part(0, ToolCall("", "first", '{"a"')),
            part(0, ToolCall("", "", ":1}")),
            part(None, ToolCall("22", "x", "")),
            part(None, ToolCall("", "y", "")),
        ]
    ).tool_calls
    assert [(c.name, c.arguments) for c in calls] == [
        ("x", "{}"),
        ("y", "{}"),
        ("first", '{"a":1}'),
        ("second", "{}"),
    ]
    assert (calls[0].id, calls[2].id) == ("22", "same")
    assert len({c.id for c in calls if c.id}) == 4


@pytest.mark.parametrize("other", [ToolCall("2", "a", ""), ToolCall("1", "b", ""), Text("x")])
def test_contradictions_under_one_index_fail(other):
    with pytest.raises(ModelError, match="disagree"):
        join_chunks([part(0, ToolCall("1", "a", "")), part(0, other)])


def test_usage_is_the_maximum_and_the_last_finish_reason_wins():
    chunks = [Chunk(usage=Usage(20, 15)), Chunk(finish_reason="stop"), Chunk(usage=Usage(30, 10))]
    assert join_chunks(chunks).usage == Usage(30, 15, model_calls=1)
    assert join_chunks(chunks).finish_reason == "stop"
    assert join_chunks([*chunks, Chunk(finish_reason="tool_calls")]).finish_reason == "tool_calls"


def test_a_restart_voids_content_but_not_usage():
    lost = [part(0, Text("lost")), Chunk(usage=Usage(5, 1), provider={"a": 1}), Chunk(restart=True)]
    message = join_chunks([*lost, part(0, Text("kept")), Chunk(usage=Usage(5, 2))])
    assert (message.text, message.provider, message.usage) == ("kept", None, Usage(10, 3, model_calls=2))
    assert (join_chunks(lost).content, join_chunks(lost).usage) == ((), Usage(5, 1, model_calls=1))


def test_a_call_cancelled_before_its_first_chunk_joins_to_nothing():
    assert (join_chunks([]).content, join_chunks([]).usage) == ((), Usage())
