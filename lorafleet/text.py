"""Formats values for messages, and reads the sizes and times that people type."""

import re
from collections.abc import Iterable, Sequence
from datetime import timedelta
from decimal import Decimal

from lorafleet.errors import InvalidArgumentError

KIB, MIB, GIB, TIB = (1024**power for power in range(1, 5))

_SIZE = re.compile(r"\s*([0-9]+(?:\.[0-9]+)?)\s*(?:([kmgt])(i?))?b?\s*", re.IGNORECASE)
_DURATION = re.compile(r"([0-9]{1,8}(?:\.[0-9]+)?)([dhms])")
_UNIT_SECONDS = {"d": 86400, "h": 3600, "m": 60, "s": 1}


def pluralize(number: int, noun: str) -> str:
    """`1 copy`, or `1,200 copies`."""
    plural = f"{noun[:-1]}ies" if noun.endswith("y") else f"{noun}s"
    return f"{number:,} {noun if number == 1 else plural}"


def abbreviate(names: Sequence[str], most: int = 5) -> str:
    """The first names, and how many more there are."""
    rest = f" and {len(names) - most:,} more" if len(names) > most else ""
    return ", ".join(names[:most]) + rest


def quoted(text: str) -> str:
    """Quote a user's text for a message: escaped, cut short, and without a URL's signature."""
    shown, query, _ = text.partition("?")
    return repr(shown[:160] + ("…" if query or len(shown) > 160 else ""))


def format_number(number: float) -> str:
    """A number with every digit that it needs, but no `.0`."""
    return str(number).removesuffix(".0")


def format_percent(share: float | None) -> str:
    """A share that is not 0 or 1 never reads as 0% or 100%."""
    if share is None:
        return "n/a"
    if 0 < share < 0.001:
        return "<0.1%"
    return f"{share if share == 1 else min(share, 0.999):.1%}".replace(".0%", "%")


def format_seconds(seconds: float | None) -> str:
    """A measured time, to three digits."""
    if seconds is None:
        return "n/a"
    if seconds < 0.9995:
        return f"{seconds * 1000:.3g} ms"
    return f"{seconds:.3g} s" if seconds < 100 else f"{seconds:,.0f} s"


def parse_size(size: int | str) -> int:
    """Read `4GiB`, `500MB`, `8Gi` or a number of bytes. As in Kubernetes, `G` is 10**9."""
    match = _SIZE.fullmatch(str(size))
    if not match:
        raise InvalidArgumentError(
            f"{size!r} is not a size; write it like 512MiB or 4GiB, or as a number of bytes"
        )
    number, prefix, binary = match.groups()
    power = "kmgt".index(prefix.lower()) + 1 if prefix else 0
    return int(Decimal(number) * (1024 if binary else 1000) ** power)


def format_size(size: int) -> str:
    """A size in the largest binary unit that fits, such as `1.5 GiB`."""
    for unit, name in ((TIB, "TiB"), (GIB, "GiB"), (MIB, "MiB"), (KIB, "KiB")):
        if round(size / unit * 1024, 1) >= 1024:  # Never print "1024.0" of a unit.
            return f"{size / unit:.1f} {name}"
    return f"{size} B"


def parse_duration(text: str) -> timedelta:
    if not (match := _DURATION.fullmatch(text)):
        raise InvalidArgumentError(
            f"{quoted(text)} is not a length of time; write it like 90d, 12h, 30m or 45s"
        )
    return timedelta(seconds=float(match[1]) * _UNIT_SECONDS[match[2]])


def format_duration(duration: timedelta) -> str:
    """A length of time in the largest unit that divides it, as `parse_duration` reads it."""
    seconds = duration.total_seconds()
    for unit, size in _UNIT_SECONDS.items():
        if seconds and seconds % size == 0:
            return f"{seconds / size:.0f}{unit}"
    return f"{seconds:f}".rstrip("0").rstrip(".") + "s"


def format_runs(numbers: Iterable[int]) -> list[str]:
    """Whole numbers in order, with each run as a range: `1-40`, `42`."""
    runs: list[list[int]] = []
    for number in sorted(numbers):
        if runs and runs[-1][1] == number - 1:
            runs[-1][1] = number
        else:
            runs.append([number, number])
    return [f"{first}" if first == last else f"{first}-{last}" for first, last in runs]
