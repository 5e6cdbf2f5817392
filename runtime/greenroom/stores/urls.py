"""Store URLs, and keeping their passwords out of sight."""

import re
from urllib.parse import unquote_plus

from greenroom.schema.errors import StoreError

_URL = re.compile(
    r"(?P<scheme>postgres(?:ql)?://)(?:(?P<user>[^:@/?#]*)(?::[^@/?#]*)?@)?"
    r"(?P<place>[^@/?#]*(?:/[^@?#]*)?)(?:\?(?P<query>[^@#]*))?"
)


def is_url(store: str) -> bool:
    return "://" in store


def without_password(store: str) -> str:
    """The store as it may be shown. A URL that could be read in two ways is refused, and not shown at all."""
    if not is_url(store):
        return store
    if not (url := _URL.fullmatch(store)):
        raise StoreError(
            "A store is a file path or a URL like postgresql://user:password@host:5432/database, "
            "in which any @ / ? or # in a name or password is percent-encoded."
        )
    options = [each for each in (url["query"] or "").split("&") if each]
    if not all("=" in each for each in options):
        raise StoreError("The options in a store's URL are name=value pairs. Percent-encode any & in a value.")
    query = "&".join(each for each in options if "password" not in unquote_plus(each.partition("=")[0]).lower())
    return f"{url['scheme']}{url['user'] + '@' if url['user'] else ''}{url['place']}{'?' + query if query else ''}"
