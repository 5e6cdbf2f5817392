"""Conversations as a Parquet table for training, with their scores, token ids and logprobs."""

import json
from collections.abc import Mapping, Sequence
from importlib.util import find_spec
from typing import Any, BinaryIO

from greenroom.components.models.openai.chat import chat_json
from greenroom.components.models.requests import RecordedRequest
from greenroom.core.extras import install_advice
from greenroom.core.journal.records import Created
from greenroom.jobs.export import Conversation, Transcript, token_data, with_reply
from greenroom.jobs.report import row_key
from greenroom.schema.errors import InvalidInput

GROUP_ROWS, GROUP_BYTES = 2000, 32 << 20


class ConversationTable:
    """A writer of one row for each conversation. Messages and tools are JSON text, since their fields vary."""

    def __init__(self, file: BinaryIO) -> None:
        if find_spec("pyarrow") is None:
            raise InvalidInput(f"Parquet needs pyarrow. {install_advice('parquet')}")
        import pyarrow
        from pyarrow import parquet

        text, whole, real = pyarrow.string(), pyarrow.int64(), pyarrow.float64()
        ids = dict.fromkeys(("prompt_token_ids", "completion_token_ids"), pyarrow.list_(whole))
        reply = pyarrow.struct({"position": whole, "model": text, **ids, "logprobs": pyarrow.list_(real)})
        sample = {"run_id": text, "id": text, "sample": whole, "status": text, "scores": pyarrow.map_(text, real)}
        said = {"agent": text, "messages": text, "tools": text, "replies": pyarrow.list_(reply)}
        self._writer = parquet.ParquetWriter(file, pyarrow.schema(sample | said))
        self._batches: list[Any] = []
        self._bytes = 0

    def add(
        self,
        transcript: Transcript,
        scores: Mapping[str, float],
        conversation: Conversation,
        requests: Sequence[RecordedRequest],
    ) -> None:
        import pyarrow

        run = transcript.row
        row = {
            "run_id": run.run_id,
            "id": run.job and row_key(run.job, run.run_id),
            "sample": transcript.records[0].read(Created).sample,
            "status": run.status,
            "scores": scores or None,
            "agent": conversation["agent"],
            "messages": json.dumps(conversation["messages"]),
            "tools": json.dumps(conversation["tools"]) if "tools" in conversation else None,
            "replies": [
                {"position": _position(each), "model": each.served_model, **token_data(each)} for each in requests
            ],
        }
        self._batches.append(batch := pyarrow.RecordBatch.from_pylist([row], self._writer.schema))
        self._bytes += batch.nbytes
        if self._bytes >= GROUP_BYTES or len(self._batches) >= GROUP_ROWS:
            self._flush()

    def _flush(self) -> None:
        import pyarrow

        if self._batches:
            self._writer.write_table(pyarrow.Table.from_batches(self._batches))
        self._batches, self._bytes = [], 0

    def close(self) -> None:
        with self._writer:
            self._flush()


def _position(request: RecordedRequest) -> int:
    """Where its reply is among the exported messages, in which each tool result is a message of its own."""
    messages, _ = chat_json(with_reply(request), request.tools)
    return max((position for position, each in enumerate(messages) if each["role"] == "assistant"), default=0)
