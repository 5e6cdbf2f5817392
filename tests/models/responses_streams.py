"""Responses items and events, for a ScriptedServer to play."""

import json

from greenroom.testing import Raw


def event(kind, **fields):
    return Raw(f"data: {json.dumps({'type': kind, **fields})}\n\n".encode())


def reply(*items, status="completed", **response):
    done = [event("response.output_item.done", output_index=index, item=item) for index, item in enumerate(items)]
    return [*done, event(f"response.{status}", response={"id": "resp_1", "output": items, **response})]


def said(text, **fields):
    content = [{"type": "output_text", "text": text, "annotations": []}]
    return {"type": "message", "id": "msg_1", "role": "assistant", "content": content, **fields}
