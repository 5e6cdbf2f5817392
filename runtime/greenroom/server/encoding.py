"""Greenroom's values as the JSON that a tenant is sent."""

import json
from dataclasses import replace
from typing import Any

from fastapi.responses import JSONResponse
from pydantic_core import to_jsonable_python

from greenroom.schema.errors import Failure


def json_text(value: Any) -> str:
    """One line of ASCII, whatever the value holds."""
    return json.dumps(to_jsonable_python(value, bytes_mode="base64", inf_nan_mode="strings"), separators=(",", ":"))


def shown(failure: Failure | None, tracebacks: bool) -> Failure | None:
    return failure if tracebacks or failure is None else replace(failure, traceback="")


class Json(JSONResponse):
    def render(self, content: Any) -> bytes:
        return json_text(content).encode()
