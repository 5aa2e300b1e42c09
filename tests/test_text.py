"""Sizes, as people write them."""

import pytest

from lorafleet.errors import InvalidArgumentError
from lorafleet.text import format_percent, format_size, parse_size


def test_sizes_are_read_as_people_write_them():
    texts = ["4GiB", "4Gi", "1.5 gib", "500MB", "8G", "1024", 7]
    sizes = [4 << 30, 4 << 30, 3 << 29, 500 * 10**6, 8 * 10**9, 1024, 7]
    assert [parse_size(text) for text in texts] == sizes
    assert [format_size(size) for size in (0, 1536, 4 << 30)] == ["0 B", "1.5 KiB", "4.0 GiB"]
    for text in ("", "-1GiB", "4 gigs", "1,5GiB", "nan"):
        with pytest.raises(InvalidArgumentError):
            parse_size(text)


def test_rate_reads_as_none_or_all_only_if_it_is():
    rates = [None, 0, 1e-6, 0.995, 0.99999, 1]
    assert list(map(format_percent, rates)) == ["n/a", "0%", "<0.1%", "99.5%", "99.9%", "100%"]
