"""Greenroom's values as the JSON that a tenant is sent."""

from dataclasses import replace
from typing import Any

from fastapi.responses import JSONResponse

from greenroom.core.codec import json_text
from greenroom.schema.errors import Failure


def shown(failure: Failure | None, tracebacks: bool) -> Failure | None:
    return failure if tracebacks or failure is None else replace(failure, traceback="")


class Json(JSONResponse):
    def render(self, content: Any) -> bytes:
        return json_text(content).encode()
