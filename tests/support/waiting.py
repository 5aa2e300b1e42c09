"""Waiting for a condition rather than for a time."""

import time
from collections.abc import Callable
from typing import TypeVar

T = TypeVar("T")


def wait_until(condition: Callable[[], T | None], timeout: float = 15) -> T:
    """Call `condition` until it returns a truthy value, and return that value."""
    __tracebackhide__ = True
    deadline = time.monotonic() + timeout
    pause = 0.002
    while not (value := condition()):
        if time.monotonic() > deadline:
            raise AssertionError(f"the condition still gave {value!r} after {timeout} s")
        time.sleep(pause)
        pause = min(pause * 2, 0.05)
    return value
