"""Where a model is served, and the credentials that belong to that place."""

import base64
import os
import re
from collections.abc import Awaitable, Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import lru_cache
from urllib.parse import unquote, urlsplit

from greenroom.core.addresses import digest
from greenroom.core.functions import call_anywhere
from greenroom.schema.errors import DefinitionError

ApiKey = str | Callable[[], str | Awaitable[str]]

_URL_SECRETS = re.compile(r"(?<=://)[^/]*@|\?.*")
_HEADER_NAME = re.compile(r"[\w!#$%&'*+.^`|~-]+", re.ASCII)


@dataclass(frozen=True)
class Service:
    """A provider's usual URL, and the environment variables that give its key, another URL, and headers."""

    url: str = ""
    key_variable: str = ""
    url_variable: str = ""
    headers: Callable[[], dict[str, str]] = dict

    def endpoints(
        self, base_url: str | Sequence[str] | None, api_key: ApiKey | None, headers: Mapping[str, str] | None
    ) -> list["Endpoint"]:
        """The endpoints that a model's settings describe, checked, and filled in from the environment."""
        urls = base_url if isinstance(base_url, Sequence) and not isinstance(base_url, str) else [base_url]
        # A blank one would send the key and the prompts to the default server.
        if base_url is not None and not (urls and all(isinstance(url, str) and url.strip() for url in urls)):
            raise DefinitionError("base_url is a URL, or a list of one or more URLs, none of them blank.")
        key, key_function = ("", api_key) if callable(api_key) else (api_key or "", None)
        if not all(isinstance(text, str) for pair in [(key,), *(headers or {}).items()] for text in pair):
            raise DefinitionError("api_key, and the names and values in headers, must be text.")
        lowered = {name.lower(): value for name, value in (headers or {}).items()}
        given = [Endpoint((url or "").strip(), key.strip(), lowered, (), self, key_function) for url in urls]
        return [endpoint._checked()._with_environment() for endpoint in given]

    @property
    def key_setting(self) -> str:
        return " or ".join(filter(None, ["api_key", self.key_variable]))

    @property
    def url_setting(self) -> str:
        return " or ".join(filter(None, ["base_url", self.url_variable]))


@dataclass(frozen=True, repr=False)
class Endpoint:
    """The URL at which a model is served, with its credentials.

    An empty `url` or `api_key` is not known yet. The names in `headers` are in lower case.
    """

    url: str = ""
    api_key: str = ""
    headers: dict[str, str] = field(default_factory=dict)
    secrets: tuple[str, ...] = ()  # To redact as well, such as credentials that travel in the body.
    service: Service = Service()
    key_function: Callable[[], str | Awaitable[str]] | None = None

    def _with_environment(self) -> "Endpoint":
        """Fill the gaps from the service's variables, whose secrets go only to the server that they name."""
        their_url = os.environ.get(self.service.url_variable, "").strip()
        their_key = os.environ.get(self.service.key_variable, "").strip()
        if not their_url and not their_key:
            return self
        their_url = their_url or self.service.url
        if self.url and _origin(self.url) != _origin(their_url):
            return self
        key = self.api_key or ("" if self.key_function or "authorization" in self.headers else their_key)
        headers = self.service.headers() | self.headers
        return replace(self, url=self.url or their_url, api_key=key, headers=headers)._checked()

    def _checked(self) -> "Endpoint":
        """With any user and password moved from the URL to a header. No error quotes what may be a secret."""
        values = "".join([self.api_key, *self.headers.values()])
        if not (values.isascii() and values.isprintable() and all(map(_HEADER_NAME.fullmatch, self.headers))):
            raise DefinitionError(
                "HTTP cannot carry the model's key or headers. "
                f"Check {self.service.key_setting}, and headers, for stray characters."
            )
        if not self.url:
            return self
        scheme, host, _ = _origin(self.url)
        if scheme not in ("http", "https") or not host or re.search(r"[\s#]", self.url):
            raise DefinitionError(
                f"{self.service.url_setting} must be an http:// or https:// URL, such as http://localhost:8000/v1."
            )
        parts = urlsplit(self.url)
        if parts.username is None:
            return self
        if self.api_key or self.key_function or "authorization" in self.headers:
            raise DefinitionError("The model has both a key and a user in its URL, but a request carries only one.")
        user, password = unquote(parts.username), unquote(parts.password or "")
        token = base64.b64encode(f"{user}:{password}".encode()).decode()
        url = parts._replace(netloc=parts.netloc.rpartition("@")[2]).geturl()
        headers = self.headers | {"authorization": f"Basic {token}"}
        return replace(self, url=url, headers=headers, secrets=(*self.secrets, token, password or user))

    def settled(self) -> "Endpoint":
        """The endpoint to call: this process's environment supplies what the constructing one lacked."""
        if self.url and self.api_key:
            return self
        filled = self._with_environment()
        return filled if filled.url else replace(filled, url=self.service.url)

    async def with_fresh_key(self) -> "Endpoint":
        """A key function is asked before each attempt, since its tokens expire."""
        if self.key_function is None:
            return self
        key: object = await call_anywhere(self.key_function)
        if not isinstance(key, str) or not key.strip():
            raise DefinitionError("The function given as api_key must return the key, as text.")
        return replace(self, api_key=key.strip())._checked()

    @property
    def host(self) -> str:
        return _origin(self.url)[1]

    @property
    def account(self) -> str:
        """Tells one holder of credentials from another, and gives none away."""
        credentials = sorted(header for header in self.headers.items() if "auth" in header[0] or "key" in header[0])
        key = getattr(self.key_function, "__qualname__", self.api_key)
        return digest(key, credentials, secrets_in_url(self.url), size=6).hex()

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
        return _URL_SECRETS.sub("", self.url or self.service.url)


def show_urls(endpoints: Sequence[Endpoint]) -> str:
    """For a model's repr, with no secrets."""
    urls = [str(endpoint) for endpoint in endpoints]
    return repr(urls if len(urls) > 1 else urls[0])


def secrets_in_url(url: str) -> list[str]:
    return [part for found in _URL_SECRETS.findall(url) for part in re.split("[?&=:@]", found)]


@lru_cache(maxsize=256)
def _origin(url: str) -> tuple[str, str, int]:
    try:
        parts = urlsplit(url)
        return parts.scheme, parts.hostname or "", parts.port or (443 if parts.scheme == "https" else 80)
    except ValueError:
        return url, "", 0
