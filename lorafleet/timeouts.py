"""The timeouts that callers give to an agent."""

import math
import threading

from lorafleet.errors import InvalidArgumentError

DEFAULT_TIMEOUT = 120.0


def checked_timeout(timeout: float | None) -> float | None:
    """The timeout as the waits take it. None is for ever."""
    if timeout is None or timeout == math.inf:
        return None
    if not isinstance(timeout, int | float) or not timeout >= 0:
        raise InvalidArgumentError(f"a timeout is a number of seconds, or None; got {timeout!r}")
    return min(timeout, threading.TIMEOUT_MAX / 2)
