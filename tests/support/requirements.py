"""What becomes of a test whose service or tool is missing: skipped, but failed in CI."""

import os
from typing import NoReturn

import pytest

LEFT_OUT = "left out: "


def in_ci() -> bool:
    return os.environ.get("CI", "").lower() in {"1", "true"}


def missing(reason: str) -> NoReturn:
    """End the test. `reason` says what it needs and how to get that."""
    __tracebackhide__ = True
    if in_ci():
        pytest.fail(f"CI may not leave this test out, but it {reason}", pytrace=False)
    pytest.skip(LEFT_OUT + reason)
