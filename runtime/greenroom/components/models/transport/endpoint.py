"""Where a model is served, and the credentials that belong to that place."""

import base64
import os
import re
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from urllib.parse import unquote, urlsplit

from greenroom.core.addresses import digest
from greenroom.schema.errors import DefinitionError

OPENAI_URL = "https://api.openai.com/v1"

_HEADER_VARIABLES = {"openai-organization": "OPENAI_ORG_ID", "openai-project": "OPENAI_PROJECT_ID"}
_URL_SECRETS = re.compile(r"(?<=://)[^/]*@|\?.*")
_HEADER_NAME = re.compile(r"[\w!#$%&'*+.^`|~-]+", re.ASCII)


@dataclass(frozen=True, repr=False)
class Endpoint:
    """The URL at which a model is served, with its credentials.

    An empty `url` or `api_key` is not known yet. The names in `headers` are in lower case.
    """

    url: str = ""
    api_key: str = ""
    headers: dict[str, str] = field(default_factory=dict)
    secrets: tuple[str, ...] = ()  # To redact as well, such as credentials that travel in the body.

    @classmethod
    def configured(cls, url: str | None, api_key: str | None, headers: Mapping[str, str] | None) -> "Endpoint":
        given = [url or "", api_key or "", *(part for header in (headers or {}).items() for part in header)]
        if not all(isinstance(each, str) for each in given):
            raise DefinitionError("api_key, and the names and values in headers, must be text.")
        lowered = {name.lower(): value for name, value in (headers or {}).items()}
        return cls((url or "").strip(), (api_key or "").strip(), lowered)._checked()._with_environment()

    def _with_environment(self) -> "Endpoint":
        """Fill the gaps from the OPENAI_* variables, whose secrets go only to the server that they name."""
        their_url = os.environ.get("OPENAI_BASE_URL", "").strip()
        their_key = os.environ.get("OPENAI_API_KEY", "").strip()
        if not their_url and not their_key:
            return self
        their_url = their_url or OPENAI_URL
        if self.url and _origin(self.url) != _origin(their_url):
            return self
        key = self.api_key or ("" if "authorization" in self.headers else their_key)
        return Endpoint(self.url or their_url, key, _environment_headers() | self.headers, self.secrets)._checked()

    def _checked(self) -> "Endpoint":
        """With any user and password moved from the URL to a header. No error quotes what may be a secret."""
        values = "".join([self.api_key, *self.headers.values()])
        if not (values.isascii() and values.isprintable() and all(map(_HEADER_NAME.fullmatch, self.headers))):
            raise DefinitionError(
                "HTTP cannot carry the model's key or headers. "
                "Check api_key or OPENAI_API_KEY, and headers, for stray characters."
            )
        if not self.url:
            return self
        scheme, host, _ = _origin(self.url)
        if scheme not in ("http", "https") or not host or re.search(r"[\s#]", self.url):
            raise DefinitionError(
                "base_url or OPENAI_BASE_URL must be an http:// or https:// URL, such as http://localhost:8000/v1."
            )
        parts = urlsplit(self.url)
        if parts.username is None:
            return self
        if self.api_key or "authorization" in self.headers:
            raise DefinitionError("The model has both a key and a user in its URL, but a request carries only one.")
        user, password = unquote(parts.username), unquote(parts.password or "")
        token = base64.b64encode(f"{user}:{password}".encode()).decode()
        url = parts._replace(netloc=parts.netloc.rpartition("@")[2]).geturl()
        return Endpoint(url, "", self.headers | {"authorization": f"Basic {token}"}, (token, password or user))

    def settled(self) -> "Endpoint":
        """The endpoint to call: this process's environment supplies what the constructing one lacked."""
        if self.url and self.api_key:
            return self
        filled = self._with_environment()
        return filled if filled.url else replace(filled, url=OPENAI_URL)

    @property
    def host(self) -> str:
        return _origin(self.url)[1]

    @property
    def account(self) -> str:
        """Tells one holder of credentials from another, and gives none away."""
        credentials = sorted(header for header in self.headers.items() if "auth" in header[0] or "key" in header[0])
        return digest(self.api_key, credentials, secrets_in_url(self.url), size=6).hex()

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
