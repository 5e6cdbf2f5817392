"""Numbers and dates as people write them. Text with two readings is refused, never guessed."""

import json
import re
from contextlib import suppress
from datetime import datetime
from decimal import Decimal
from functools import partial
from typing import Any

from greenroom.schema.errors import InvalidInput

_ONE_GROUP = re.compile(r"[-+]?[1-9]\d{0,2}([.,])\d{3}")
_DECIMAL_COMMA = re.compile(r"[-+]?(\d+|[1-9]\d{0,2}(\.\d{3})+),\d+|[-+]?[1-9]\d{0,2}(\.\d{3}){2,}")
_DECIMAL_POINT = re.compile(r"[-+]?[1-9]\d{0,2}(,\d{3})+(\.\d+)?")
_SPACED = re.compile(r"[-+]?[1-9]\d{0,2}(\s\d{3})+([.,]\d+)?")
# As accountants write a negative number: (15.75) or 15.75-.
_NEGATIVE = re.compile(r"\((\d[\d.,\s]*)\)|(\d[\d.,\s]*)-")
# The minus sign, and the full-width forms of + , - . / and the digits.
_ASCII = {0x2212: "-"} | {code + 0xFEE0: chr(code) for code in range(ord("+"), ord("9") + 1)}
_UNIX_TIME = re.compile(r"\d{9,}(\.\d*)?")
_PLAIN_ZONE = re.compile(r"(\dZ| UTC| GMT|\d ?[-+]\d\d(:?\d\d)?)$")


def exact(number: str | Decimal) -> float | Decimal:
    """A float, unless that would lose a digit."""
    near, written = float(number), Decimal(number)
    return near if Decimal(repr(near)) == written else written


def exact_json(text: str) -> Any:
    """Raises ValueError if the text is not JSON."""
    try:
        return json.loads(text, parse_float=exact)
    except (RecursionError, ArithmeticError):
        raise ValueError("it is nested too deeply, or has a number out of range") from None


def number_in(column: str, text: str, separator: str) -> str:
    """The number with a decimal point and no grouping. Other text is left for its type to refuse."""
    if negative := _NEGATIVE.fullmatch(text := text.strip().translate(_ASCII)):
        text = f"-{(negative[1] or negative[2]).strip()}"
    if _SPACED.fullmatch(text):
        return "".join(text.split()).replace(",", ".")
    # Spreadsheets separate with semicolons where the decimal mark is a comma, and a point groups digits.
    if (found := _ONE_GROUP.fullmatch(text)) and (found[1] == "," or separator == ";"):
        raise InvalidInput(
            f"In {column!r}, the {found[1]!r} of {text} may mark thousands or decimals. "
            "Remove it for thousands, or add a 0 at the end for decimals."
        )
    if _DECIMAL_COMMA.fullmatch(text):
        return text.replace(".", "").replace(",", ".")
    return text.replace(",", "") if _DECIMAL_POINT.fullmatch(text) else text


def date_in(column: str, text: str) -> str:
    """The date in ISO 8601, or as the Unix time that it is."""
    from dateutil import parser

    text = text.strip().translate(_ASCII)
    if _UNIX_TIME.fullmatch(text):
        return text
    readings: set[datetime] = set()
    # A bare number may be a spreadsheet's count of days, and a year of two digits may be a day.
    if re.search(r"\d{4}", text) and not re.fullmatch(r"\d+(\.\d*)?", text):
        with suppress(ValueError):
            datetime.fromisoformat(text)
            return text
        orders = [False] if re.match(r"\d{4}", text) else [False, True]
        with suppress(ValueError, ArithmeticError):
            # Whatever the text leaves out comes from the default, so two defaults show that it is incomplete.
            readings = {
                parser.parse(text, default=default, dayfirst=day_first, tzinfos=partial(_zone, text))
                for default in (datetime(2000, 1, 1), datetime(2004, 3, 2))
                for day_first in orders
            }
    if len(readings) != 1:
        problem = "could be more than one date" if readings else "is no date"
        raise InvalidInput(f"In {column!r}, {text[:60]} {problem}. Write one such as 2030-01-15 or 2030-01-15T09:30.")
    return readings.pop().isoformat()


def _zone(text: str, name: str | None, offset: int | None) -> int | None:
    """Names such as CST stand for several zones, and programs disagree on the sign of GMT+3."""
    if (name or offset is not None) and (offset is None or not _PLAIN_ZONE.search(text)):
        raise ValueError(name)
    return offset
