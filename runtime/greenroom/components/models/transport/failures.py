"""Why a request failed, whether another may succeed, and what the user can mend."""

import re
import ssl
import time
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass
from email.utils import parsedate_to_datetime
from typing import Any

from greenroom.components.models.transport.endpoint import Endpoint
from greenroom.core.codec import MAX_VALUE_BYTES
from greenroom.schema.errors import ContextOverflow, ModelError, ModelUnavailable

# In a fix, <url> and <key> stand for the settings and variables of the endpoint's service.
CHECK_URL = "Check <url>, which usually ends in /v1."
CHECK_SERVER = "Check that the server is running, and <url>."
_CHECK_KEY = "Check <key>."
_GIVE_KEY = "No key was sent: give <key>. The variable goes only to the server that the environment names."
_LONGEST_DETAIL = 400
# Codes and types of error that blame the request.
_BAD_REQUEST = re.compile(r"invalid_|image|policy|context_length|data_residency")
_OVERFLOW = re.compile(
    r"context[ _](length|window|size|limit)|(prompt|input) is too long|maximum (model|prompt) length"
    r"|input token count.*exceeds|reduce the length of the messages"
)
_WINDOW = re.compile(
    r"(?:context (?:length|window|size)|(?:model|prompt) length|tokens allowed)(?: is| of)?(?: only)? \(?(\d{3,})"
    r"|(?:> |with )(\d{3,})(?: maximum|,|$)"
)
_MODERATED = re.compile(r"moderation|flagged|content[ _](policy|filter|management)|guardrail")
_FORBIDDEN = re.compile(r"country|region|territory|access to model|verif")
# The model wrote a call or an answer that the server could not parse. Another sample may do better.
_BAD_SAMPLE = ("tool_use_failed", "json_validate_failed", "output_parse_failed")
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
    overflow: bool = False  # The prompt is too long.
    window: int | None = None
    correction: str = ""  # What to tell the model when it is asked again.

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
        mend = mend.replace("<key>", endpoint.service.key_setting).replace("<url>", endpoint.service.url_setting)
        place = f" at {endpoint}" if str(endpoint) else ""
        wait = f" It asked for a wait of {self.retry_after:g} s." if self.retry_after else ""
        line = f"Model {model!r}{place} {self.what}{tries}{f': {detail}' if detail else ''}.{wait} {mend}".rstrip()
        if self.overflow:
            return ContextOverflow(line, self.window)
        error = (ModelUnavailable if self.unavailable else ModelError)(line)
        error.blames_request = not (self.retryable or self.unavailable)
        return error


def unreachable(error: BaseException, *, connected: bool = True) -> RequestFailed:
    """The failure that a network error before any response stands for. `connected`: the request may have arrived."""
    causes = [error]
    while (cause := causes[-1].__cause__ or causes[-1].__context__) and cause not in causes:
        causes.append(cause)
    detail = next(filter(None, map(str, [*causes[1:], error])), type(error).__name__)
    if any(isinstance(cause, ssl.SSLCertVerificationError) for cause in causes):
        mend = "Check <url>, or set SSL_CERT_FILE to the certificate of the authority that signed it."
        return RequestFailed("has a certificate that is not trusted", mend, detail, unavailable=True, connected=False)
    return RequestFailed(
        "cannot be reached", CHECK_SERVER, detail, retryable=True, unavailable=True, connected=connected
    )


def disconnected() -> RequestFailed:
    return RequestFailed("lost the connection, so the reply is truncated", retryable=True)


def too_large() -> RequestFailed:
    return RequestFailed(f"sent a reply of over {MAX_VALUE_BYTES >> 20} MB, which cannot be stored", "Set max_tokens.")


def refused(status: int, headers: Mapping[str, str], body: object) -> RequestFailed:
    """The failure that an HTTP error response stands for. `body` is its JSON, parsed, or else its text."""
    error = "" if isinstance(body, str) and body.lstrip().startswith("<") else body
    if isinstance(error, list) and error:  # Gemini wraps its error in a list.
        error = error[0]
    if isinstance(error, dict):
        error = error.get("error") or error
    failure = _classify(status, error)
    failure.retry_after = _retry_after(headers)
    if (advice := headers.get("x-should-retry")) in ("true", "false"):
        failure.retryable = advice == "true" and not failure.overflow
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
    if fields.get("code") == "rate_limit_exceeded" or fields.get("type") == "rate_limit_error":
        return _classify(429, error)
    kind = f"{fields.get('code')} {fields.get('type')}"
    return _classify(529 if "overloaded" in kind else 400 if _BAD_REQUEST.search(kind) else 500, error)


def _classify(status: int, error: Any) -> RequestFailed:
    fields = error if isinstance(error, dict) else {}
    detail = str(fields.get("message") or fields.get("detail") or error or "")
    code, words = fields.get("code"), detail.lower()
    failure = RequestFailed(f"answered {status}", detail=detail, status=status, unavailable=True)
    no_model = "model" in words and any(
        phrase in words for phrase in ("not found", "not exist", "invalid model", "not a valid model")
    )
    if status in (413, 429) and "request too large" in words:
        # It exceeds a whole minute's allowance, so no wait would help, and other calls need not wait.
        failure.mend, failure.unavailable = "Shorten the prompt, lower max_tokens, or raise the account's limit.", False
    elif status in (400, 413, 422, 500) and _OVERFLOW.search(f"{code} {words}"):
        stated = _WINDOW.search(words)
        window = fields.get("n_ctx") or (stated and int(stated[1] or stated[2]))
        failure.overflow, failure.window = True, window if isinstance(window, int) else None
        failure.mend, failure.unavailable = "Shorten the prompt, or add the Summarize middleware.", False
    elif code in _BAD_SAMPLE:
        failure.mend = "Simplify the tools, or use a stronger model."
        failure.correction = f"Your last reply was not valid, and nothing in it was done. Try again. {detail[:1000]}"
        failure.retryable, failure.unavailable = True, False
    elif status in (400, 403) and _MODERATED.search(f"{code} {words}"):
        failure.mend, failure.unavailable = "The provider's moderation refused this input.", False
    elif status == 400 and "/v1/responses" in words:
        failure.mend = 'Use the Responses API for this model: OpenAIResponses, or a string that starts "openai:".'
    elif status == 403 and _FORBIDDEN.search(words):
        failure.mend = "Check that the account may use this model from here."
    elif status in (401, 403) or (status == 400 and "api key" in words):
        failure.mend = _CHECK_KEY
    elif status == 402 or "insufficient_quota" in (code, fields.get("type")) or "credit balance" in words:
        failure.mend = "Add credit to the account."
    elif (
        code == "model_not_found"
        or (no_model and status in (400, 404))
        or (status == 404 and words.startswith("model:"))
    ):
        failure.mend = "Check the model's name."
    elif status in (404, 405) or status < 400:
        failure.mend = CHECK_URL
    elif status in (408, 409, 429) or status >= 500:
        failure.mend = "Try again later, or raise max_retries."
        failure.retryable, failure.unavailable = True, status in (502, 503, 504, 529)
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
