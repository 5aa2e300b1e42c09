"""Byte counts as people write them."""

import re
from decimal import Decimal

from lorafleet.errors import InvalidArgumentError

KIB, MIB, GIB, TIB = (1024**power for power in range(1, 5))

_SIZE = re.compile(r"\s*([0-9]+(?:\.[0-9]+)?)\s*(?:([kmgt])(i?))?b?\s*", re.IGNORECASE)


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
    for unit, name in ((TIB, "TiB"), (GIB, "GiB"), (MIB, "MiB"), (KIB, "KiB")):
        if round(size / unit * 1024, 1) >= 1024:  # or a size just short of it would be 1024.0
            return f"{size / unit:.1f} {name}"
    return f"{size} B"
