"""Printing. Whatever users wrote is shown as text, never read as markup, codes or formulas."""

import csv
import dataclasses
import json
import re
import sys
from collections.abc import Iterable, Sequence
from datetime import UTC, datetime, timedelta

from lorafleet.text import format_duration, format_percent, format_seconds

# Control codes, Unicode's other line breaks, and the marks that turn a line's direction.
_ACTIVE = r"\x00-\x08\x0b-\x1f\x7f-\x9f\u061c\u200e\u200f\u2028-\u202e\u2066-\u2069"
_UNSAFE = re.compile(f"[{_ACTIVE}]")
_UNSAFE_IN_LINE = re.compile(f"[\t\n{_ACTIVE}]")
# Also after a semicolon, where spreadsheets in much of Europe start a new cell.
_FORMULA = re.compile(r"""(^|;)(?=[\s"]*[=+\-@\uff1d\uff0b\uff0d\uff20])""")


def say(text: str) -> None:
    print(printable(text), flush=True)


def note(text: str) -> None:
    print(printable(text), file=sys.stderr, flush=True)


def warn(warnings: Iterable[str]) -> None:
    for warning in warnings:
        note(f"warning: {warning}")


def print_json(value: object, *, one_line: bool = False) -> None:
    print(json.dumps(value, default=_jsonable, indent=None if one_line else 2), flush=True)


def print_csv(fields: Sequence[str], records: Iterable[object]) -> None:
    """A row for each record. Text that a spreadsheet would run gets an apostrophe before it."""
    writer = csv.writer(sys.stdout, lineterminator="\n")
    writer.writerow(fields)
    writer.writerows([_csv_cell(getattr(record, field)) for field in fields] for record in records)
    sys.stdout.flush()


def printable(text: str) -> str:
    return _UNSAFE.sub(_escape, text)


def one_line(text: str) -> str:
    return _UNSAFE_IN_LINE.sub(_escape, text)


def age(time: datetime | None) -> str:
    if time is None:
        return ""
    seconds = max(0, int((datetime.now(UTC) - time).total_seconds()))
    for unit, name in ((86400, "d"), (3600, "h"), (60, "min")):
        if seconds >= unit:
            return f"{seconds // unit} {name} ago"
    return f"{seconds} s ago"


def share(part: float, whole: float) -> str:
    return format_percent(part / whole) if whole else ""


def duration(seconds: float | None) -> str:
    return "" if seconds is None else format_seconds(seconds)


def short_digest(digest: str) -> str:
    return digest.removeprefix("sha256:")[:12]


def _escape(match: re.Match[str]) -> str:
    return ascii(match[0])[1:-1]


def _csv_cell(value: object) -> object:
    if isinstance(value, str):
        return _FORMULA.sub(r"\1'", one_line(value))
    if isinstance(value, datetime):
        return value.isoformat(timespec="seconds")
    return str(value).lower() if isinstance(value, bool) else value


def _jsonable(value: object) -> object:
    if isinstance(value, datetime):
        return value.isoformat()
    if isinstance(value, timedelta):
        return format_duration(value)
    if isinstance(value, frozenset):
        return sorted(value)
    if dataclasses.is_dataclass(value):
        return {field.name: getattr(value, field.name) for field in dataclasses.fields(value)}
    raise TypeError(f"{type(value).__name__} has no JSON form")
