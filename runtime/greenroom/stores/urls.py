"""Reading a store's location, and keeping passwords out of sight."""

import os
import re
from typing import Any
from urllib.parse import unquote, urlencode

from greenroom.schema.errors import StoreError

_URL = re.compile(
    r"(?P<scheme>postgres(?:ql)?://)(?:(?P<user>[^:@/?#]*)(?::(?P<password>[^@/?#]*))?@)?"
    r"(?P<host>[^@/?#]*)(?P<path>/[^@?#]*)?(?:\?(?P<query>[^@#]*))?"
)
_ANY, _TLS_VERSION = r"(?s).*", r"TLSv1(\.[123])?"
_FILES = ("passfile", "sslcert", "sslkey", "sslrootcert", "sslcrl")
# libpq's options that asyncpg carries out, with the values that it understands.
_PASSED_ON = {
    **dict.fromkeys(("host", "dbname", "user", "password", "sslpassword", "krbsrvname", "options", *_FILES), _ANY),
    "sslmode": "disable|allow|prefer|require|verify-ca|verify-full",
    "sslnegotiation": "postgres|direct",
    "ssl_min_protocol_version": _TLS_VERSION,
    "ssl_max_protocol_version": _TLS_VERSION,
    "target_session_attrs": "any|primary|standby|prefer-standby|read-write|read-only",
    "gsslib": "gssapi|sspi",
}
_OPTIONS = {
    **_PASSED_ON,
    "port": r"\d+(,\d+)*",
    "connect_timeout": r"\d+",
    "application_name": _ANY,
    # These values ask for nothing that asyncpg does not do anyway.
    "fallback_application_name": _ANY,
    "channel_binding": "disable|prefer",
    "gssencmode": "disable|prefer",
    "client_encoding": "(?i)utf-?8",
    "load_balance_hosts": "disable",
    "sslcompression": "0",
    "sslsni": "1",
    "keepalives": "0",
}
_SETTINGS = "|".join((*_OPTIONS, "hostaddr", "service", "server", "database", "username", "uid", "pwd"))
# Settings as name=value, or a URL that has lost its scheme.
_CONNECTION_STRING = re.compile(rf"(?is)(^|[\s;?&'\"])({_SETTINGS})\s*=|^[^/]*:.*@|^postgres(ql)?:")
_SHAPE = "A store is a file path or a URL like postgresql://user:password@host:5432/database"


def is_url(store: str) -> bool:
    return "://" in store


def without_password(store: str) -> str:
    """The store as it may be shown. One that could be misread is refused, and not shown at all."""
    if not is_url(store):
        if store == ":memory:" or _CONNECTION_STRING.search(store):
            raise StoreError(f"{_SHAPE}. It cannot be :memory: or a connection string such as 'host=... dbname=...'.")
        return store
    url, _ = _parse(store)
    options = (url["query"] or "").split("&")
    query = "&".join(option for option in options if option and "password" not in unquote(option.partition("=")[0]))
    user = url["user"] + "@" if url["user"] else ""
    return f"{url['scheme']}{user}{url['host']}{url['path'] or ''}{'?' + query if query else ''}"


def connection_arguments(store: str, timeout: float) -> dict[str, Any]:
    """What asyncpg needs to connect as the URL says. It would send any option that it does not know to the server."""
    _, options = _parse(store)
    for name in _FILES:
        if name in options and not os.path.isfile(options[name]):
            raise StoreError(f"The option {name} in the store's URL names no file on this machine. Give a file's path.")
    query = urlencode({name: value for name, value in options.items() if name in _PASSED_ON})
    label = options.get("application_name")
    return {
        "dsn": f"{store.partition('?')[0]}?{query}",
        "database": options.get("dbname"),
        "port": [int(port) for port in options["port"].split(",")] if "port" in options else None,
        "timeout": (int(options["connect_timeout"]) or None) if "connect_timeout" in options else timeout,
        "server_settings": {"application_name": f"greenroom: {label}" if label else "greenroom"},
    }


def _parse(store: str) -> tuple[re.Match[str], dict[str, str]]:
    if not (url := _URL.fullmatch(store)):
        raise StoreError(f"{_SHAPE}, in which any @ / ? or # in a name or password is percent-encoded.")
    given = {
        "user": url["user"],
        "password": url["password"],
        "host": url["host"],
        "port": re.search(r":\d+(,|$)", url["host"]),
        "dbname": (url["path"] or "/")[1:],
    }
    options: dict[str, str] = {}
    for option in filter(None, (url["query"] or "").split("&")):
        name, equals, value = map(unquote, option.partition("="))
        # What follows a password may be the rest of it, and so is not quoted.
        if not equals or (name not in _OPTIONS and {"password", "sslpassword"} & options.keys()):
            raise StoreError(
                "The options in a store's URL are name=value pairs, and Greenroom cannot use one of them. "
                "Percent-encode any & in a value, and put a password last."
            )
        if name not in _OPTIONS:
            raise StoreError(f"Greenroom does not support the option {name} in a store's URL. Remove it.")
        if not re.fullmatch(_OPTIONS[name], value):
            raise StoreError(
                f"Greenroom does not support this value of the option {name} in a store's URL. "
                f"Remove it, or give one that matches {_OPTIONS[name]}."
            )
        if given.get(name):
            raise StoreError(f"The store's URL gives its {name} twice. Remove one of them.")
        options[name] = value
    return url, options
