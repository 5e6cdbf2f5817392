"""Why a request failed, whether another may succeed, and what the user can mend."""

import json
import re
import time
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass
from email.utils import parsedate_to_datetime
from typing import Any

from greenroom.components.models.transport.endpoint import Endpoint
from greenroom.schema.errors import ModelError, ModelUnavailable

CHECK_URL = "Check base_url or OPENAI_BASE_URL, which usually ends in /v1."
CHECK_SERVER = "Check that the server is running, and base_url or OPENAI_BASE_URL."
_CHECK_KEY = "Check api_key or OPENAI_API_KEY."
_GIVE_KEY = "No key was sent: pass api_key, or set OPENAI_API_KEY with OPENAI_BASE_URL naming this server."
_LONGEST_DETAIL = 400
# Codes and types of error that blame the request.
_BAD_REQUEST = re.compile(r"invalid_|image|policy|context_length|data_residency")
# What reading JSON of the wrong shape raises.
MISSHAPEN = (ValueError, TypeError, AttributeError, LookupError, OverflowError, RecursionError)


@dataclass
class RequestFailed(Exception):
    """One attempt's failure. `detail` is someone else's text, so it is redacted before it is shown."""

    what: str
    mend: str = ""
    detail: str = ""
    status: int = 0
    retryable: bool = False
    unavailable: bool = False
    retry_after: float | None = None
    connected: bool = True
    reported: bool = False  # To the limiter.

    @property
    def throttled(self) -> bool:
        """An exhausted quota is also a 429, but waiting does not mend it."""
        return self.status == 429 and self.retryable and not self.unavailable

    @property
    def turned_away(self) -> bool:
        """For a failure before any reply: the server is known not to have acted on the request."""
        if self.status:
            return self.status < 500 and self.status not in (408, 424)
        # With no status, what cannot be retried is a mistake in the settings.
        return not self.connected or not self.retryable

    def for_user(self, model: str, endpoint: Endpoint, attempts: int) -> ModelError:
        detail = " ".join(endpoint.redact(self.detail).split())[:_LONGEST_DETAIL].rstrip(".")
        detail = "".join(filter(str.isprintable, detail))
        tries = f" after {attempts} attempts" if attempts > 1 else ""
        keyless = not endpoint.api_key and "authorization" not in endpoint.headers
        mend = _GIVE_KEY if self.status == 401 and keyless else self.mend
        line = f"Model {model!r} at {endpoint} {self.what}{tries}{f': {detail}' if detail else ''}. {mend}"
        return (ModelUnavailable if self.unavailable else ModelError)(line.rstrip())


def refused(status: int, headers: Mapping[str, str], body: bytes) -> RequestFailed:
    """The failure that an HTTP error response stands for."""
    text = body.decode(errors="replace")
    error: Any = "" if text.lstrip().startswith("<") else text
    with suppress(ValueError, RecursionError):
        error = json.loads(text)
    if isinstance(error, list) and error:  # Gemini wraps its error in a list.
        error = error[0]
    if isinstance(error, dict):
        error = error.get("error") or error
    failure = _classify(status, error)
    failure.retry_after = _retry_after(headers)
    if (advice := headers.get("x-should-retry")) in ("true", "false"):
        failure.retryable = advice == "true"
    return failure


def malformed() -> RequestFailed:
    return RequestFailed("sent a truncated or malformed event", retryable=True)


def reported(error: Any) -> RequestFailed:
    """The failure that an error inside a 200 response stands for."""
    fields = error if isinstance(error, dict) else {}
    codes = [str(fields.get(name)) for name in ("code", "status_code", "status")]
    statuses = [int(code) for code in codes if code.isdecimal() and 400 <= int(code) < 600]
    if statuses:
        return _classify(statuses[0], error)
    if fields.get("code") == "rate_limit_exceeded":
        return _classify(429, error)
    return _classify(400 if _BAD_REQUEST.search(f"{fields.get('code')} {fields.get('type')}") else 500, error)


def _classify(status: int, error: Any) -> RequestFailed:
    fields = error if isinstance(error, dict) else {}
    detail = str(fields.get("message") or fields.get("detail") or error or "")
    code, words = fields.get("code"), detail.lower()
    failure = RequestFailed(f"answered {status}", detail=detail, status=status, unavailable=True)
    no_model = "model" in words and any(
        phrase in words for phrase in ("not found", "not exist", "invalid model", "not a valid model")
    )
    if status in (401, 403) or (status == 400 and "api key" in words):
        failure.mend = _CHECK_KEY
    elif status == 402 or "insufficient_quota" in (code, fields.get("type")):
        failure.mend = "Add credit to the account."
    elif code == "model_not_found" or (no_model and status in (400, 404)):
        failure.mend = "Check the model's name."
    elif status in (404, 405) or status < 400:
        failure.mend = CHECK_URL
    elif status in (408, 409, 429) or status >= 500:
        failure.mend = "Try again later, or raise max_retries."
        failure.retryable, failure.unavailable = True, status in (502, 503, 504)
    else:
        failure.unavailable = False
    return failure


def _retry_after(headers: Mapping[str, str]) -> float | None:
    with suppress(ValueError):
        return max(0, float(headers.get("retry-after-ms", "")) / 1000)
    value = headers.get("retry-after", "")
    with suppress(ValueError):
        return max(0, float(value))
    with suppress(ValueError, OverflowError):
        return max(0, parsedate_to_datetime(value).timestamp() - time.time())
    return None
