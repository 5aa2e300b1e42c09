"""Printing. Whatever users wrote is shown as text, never read as markup or terminal codes."""

import dataclasses
import json
import re
import sys
from collections.abc import Iterable, Mapping, Sequence
from datetime import UTC, datetime

from rich.console import Console
from rich.table import Column, Table
from rich.text import Text

_CONTROL = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f]")
_UNLIMITED_WIDTH = 100_000


def say(text: str) -> None:
    print(_printable(text), flush=True)


def note(text: str) -> None:
    print(_printable(text), file=sys.stderr, flush=True)


def complain(kind: str, text: str) -> None:
    note(f"{kind}: {text}")


def warn(warnings: Iterable[str]) -> None:
    for warning in warnings:
        complain("warning", warning)


def print_json(value: object, *, one_line: bool = False) -> None:
    print(json.dumps(value, default=_jsonable, indent=None if one_line else 2), flush=True)


def print_table(headers: Sequence[str], rows: Iterable[Sequence[object]], empty: str) -> None:
    table = _table(len(headers), headers)
    for row in rows:
        table.add_row(*map(_cell, row))
    if table.rows:
        _print(table)
    else:
        say(empty)


def print_fields(fields: Mapping[str, object]) -> None:
    """Two columns, leaving out the fields that are empty."""
    table = _table(2, ())
    for name, value in fields.items():
        if value not in ("", None):
            table.add_row(Text(name, style="bold"), _cell(value))
    _print(table)


def age(time: datetime | None) -> str:
    if time is None:
        return ""
    seconds = max(0, int((datetime.now(UTC) - time).total_seconds()))
    for unit, name in ((86400, "d"), (3600, "h"), (60, "min")):
        if seconds >= unit:
            return f"{seconds // unit} {name} ago"
    return f"{seconds} s ago"


def short_digest(digest: str) -> str:
    return digest.removeprefix("sha256:")[:12]


def _table(width: int, headers: Sequence[str]) -> Table:
    columns = [Column(header, overflow="fold") for header in headers or [""] * width]
    return Table(*columns, box=None, pad_edge=False, show_header=bool(headers))


def _cell(value: object) -> Text:
    return Text("-" if value in ("", None) else _printable(str(value)))


def _print(table: Table) -> None:
    # Piped output is for programs, which want each row on one line.
    console = Console(width=None if sys.stdout.isatty() else _UNLIMITED_WIDTH)
    with console.capture() as capture:
        console.print(table)
    print("\n".join(line.rstrip() for line in capture.get().splitlines()))


def _printable(text: str) -> str:
    return _CONTROL.sub(lambda match: ascii(match[0])[1:-1], text)


def _jsonable(value: object) -> object:
    if isinstance(value, datetime):
        return value.isoformat()
    if dataclasses.is_dataclass(value):
        return {field.name: getattr(value, field.name) for field in dataclasses.fields(value)}
    raise TypeError(f"{type(value).__name__} has no JSON form")
