"""Where a model is served, and the credentials that belong to that place."""

import os
import re
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from urllib.parse import urlsplit

OPENAI_URL = "https://api.openai.com/v1"

_HEADER_VARIABLES = {"openai-organization": "OPENAI_ORG_ID", "openai-project": "OPENAI_PROJECT_ID"}
_URL_SECRETS = re.compile(r"(?<=://)[^/]*@|\?.*")


@dataclass(frozen=True, repr=False)
class Endpoint:
    """An empty `url` or `api_key` is not known yet. The names in `headers` are in lower case."""

    url: str = ""
    api_key: str = ""
    headers: dict[str, str] = field(default_factory=dict)
    secrets: tuple[str, ...] = ()  # Credentials that travel in the body.

    @classmethod
    def configured(cls, url: str | None, api_key: str | None, headers: Mapping[str, str] | None) -> "Endpoint":
        lowered = {name.lower(): value for name, value in (headers or {}).items()}
        return cls((url or "").strip(), (api_key or "").strip(), lowered).with_environment()

    def with_environment(self) -> "Endpoint":
        """Fill the gaps from the OPENAI_* variables, whose secrets go only to the server that they name."""
        their_url = os.environ.get("OPENAI_BASE_URL", "").strip()
        their_key = os.environ.get("OPENAI_API_KEY", "").strip()
        if not their_url and not their_key:
            return self
        their_url = their_url or OPENAI_URL
        if self.url and _origin(self.url) != _origin(their_url):
            return self
        return Endpoint(self.url or their_url, self.api_key or their_key, _environment_headers() | self.headers)

    def settled(self) -> "Endpoint":
        """The endpoint to call: this process's environment supplies what the constructing one lacked."""
        if self.url and self.api_key:
            return self
        filled = self.with_environment()
        return filled if filled.url else replace(filled, url=OPENAI_URL)

    @property
    def host(self) -> str:
        return _origin(self.url)[1]

    def redact(self, text: str) -> str:
        """Servers and libraries quote what they were sent."""
        sent = (*self.headers.values(), *secrets_in_url(self.url), *self.secrets)
        others = [value.removeprefix("Bearer ") for value in sent]
        for secret in (self.api_key, *others):
            if len(secret) >= 8:
                text = text.replace(secret, "***")
        # A placeholder key, such as "x", is also a part of ordinary words.
        return re.sub(rf"(?<!\w){re.escape(self.api_key)}(?!\w)", "***", text) if self.api_key else text

    def __repr__(self) -> str:
        return _URL_SECRETS.sub("", self.url or OPENAI_URL)


def secrets_in_url(url: str) -> list[str]:
    return [part for found in _URL_SECRETS.findall(url) for part in re.split("[?&=:@]", found)]


def _origin(url: str) -> tuple[str, str, int]:
    try:
        parts = urlsplit(url)
        return parts.scheme, parts.hostname or "", parts.port or (443 if parts.scheme == "https" else 80)
    except ValueError:
        return url, "", 0


def _environment_headers() -> dict[str, str]:
    headers = {name: value for name, source in _HEADER_VARIABLES.items() if (value := os.environ.get(source))}
    for line in os.environ.get("OPENAI_CUSTOM_HEADERS", "").splitlines():
        name, colon, value = line.partition(":")
        if colon:
            headers[name.strip().lower()] = value.strip()
    return headers
