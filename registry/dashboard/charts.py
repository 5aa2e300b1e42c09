"""Turns counts over time into the shapes and words of charts. No I/O.

A chart is one unit wide for each step and 100 units high. The page stretches it, and sets its text
as HTML, so it needs no script and reads the same at any width.
"""

import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from datetime import datetime, timedelta
from typing import NamedTuple

from lorafleet.fleet.cache_history import CacheCounts, History
from lorafleet.text import format_percent, format_seconds, pluralize

#: None stands for a step without a value, such as the miss rate of no requests.
_Values = Sequence[float | None]


class Shape(NamedTuple):
    #: Its classes in the style sheet.
    style: str
    path: str


@dataclass(frozen=True, slots=True)
class Chart:
    title: str
    #: The figure for the whole span, and a remark on it.
    total: str
    remark: str
    #: The value at its upper edge. The lower edge is zero.
    top: str
    shapes: Sequence[Shape]
    #: What each step says under the pointer. Empty if nothing happened in it.
    tips: Sequence[str]


def steps(history: History) -> Iterator[tuple[datetime, CacheCounts]]:
    for index, counts in enumerate(history.points):
        yield history.start + timedelta(seconds=index * history.step_seconds), counts


def requests(history: History, at_least: int = 0) -> Chart:
    """Charts that stand side by side share a scale through `at_least`."""
    served, missed = ([getattr(p, name) for p in history.points] for name in ("requests", "misses"))
    top, total = _round_up(max(1, at_least, *served)), history.total
    shapes = [Shape("served", _bars(served, top)), Shape("missed", _bars(missed, top))]
    tips = _tips(history, lambda p: p.requests and f"{_requests(p)}, {p.misses:,} missed")
    remark = f"{total.misses:,} missed"
    return Chart("Requests", f"{total.requests:,}", remark, f"{top:,.0f}", shapes, tips)


def miss_rate(history: History) -> Chart:
    rates = [point.miss_rate for point in history.points]
    top = _round_up(max([0.01, *filter(None, rates)]))
    tips = _tips(
        history, lambda p: p.requests and f"{format_percent(p.miss_rate)} of {_requests(p)}"
    )
    shapes = [Shape("missed line", _line(rates, top))]
    return Chart(
        "Miss rate", format_percent(history.total.miss_rate), "", format_percent(top), shapes, tips
    )


def evictions(history: History) -> Chart:
    counts = [point.evictions for point in history.points]
    top = _round_up(max(1, *counts))
    tips = _tips(history, lambda p: p.evictions and pluralize(p.evictions, "eviction"))
    shapes = [Shape("evicted", _bars(counts, top))]
    return Chart("Evictions", f"{sum(counts):,}", "", f"{top:,.0f}", shapes, tips)


def load_times(history: History) -> Chart:
    """The line is each step's mean, and the bar behind it is that step's slowest load."""
    slowest, total = [point.slowest_load_seconds for point in history.points], history.total
    top = _round_up(max(0.001, *slowest))
    means = [point.mean_load_seconds for point in history.points]
    shapes = [Shape("slowest", _bars(slowest, top)), Shape("mean line", _line(means, top))]
    tips = _tips(history, lambda p: p.loads and _loads(p))
    remark = f"slowest {format_seconds(total.slowest_load_seconds)}" if total.loads else ""
    mean = format_seconds(total.mean_load_seconds)
    return Chart("Mean load time", mean, remark, format_seconds(top), shapes, tips)


def of_cache(history: History) -> list[Chart]:
    return [draw(history) for draw in (requests, miss_rate, evictions, load_times)]


def _requests(counts: CacheCounts) -> str:
    return pluralize(counts.requests, "request")


def _loads(counts: CacheCounts) -> str:
    mean, slowest = (
        format_seconds(counts.mean_load_seconds),
        format_seconds(counts.slowest_load_seconds),
    )
    return f"{pluralize(counts.loads, 'load')}, mean {mean}, slowest {slowest}"


def _tips(history: History, words_of: Callable[[CacheCounts], str | int]) -> list[str]:
    return [
        f"{start:%a %H:%M} UTC: {words}" if (words := words_of(counts)) else ""
        for start, counts in steps(history)
    ]


def _round_up(value: float) -> float:
    """Round up to one significant digit."""
    power = 10.0 ** math.floor(math.log10(value))
    return math.ceil(round(value / power, 9)) * power


def _bars(values: _Values, top: float) -> str:
    """The smallest value still gets a bar that can be seen."""
    heights = ((step, max(1.5, 100 * value / top)) for step, value in enumerate(values) if value)
    return "".join(f"M{step}.1 100v-{height:.1f}h.8V100z" for step, height in heights)


def _line(values: _Values, top: float) -> str:
    """It breaks where a step has no value. A step by itself is a dash of that step's width."""
    parts = []
    padded = [None, *values, None]
    for step, (before, value, after) in enumerate(zip(padded, values, padded[2:], strict=False)):
        if value is not None:
            y = f"{100 - 100 * value / top:.1f}"
            parts.append(f"M{step}.1 {y}h.4" if before is None else f"L{step}.5 {y}")
            parts.append("h.4" if after is None else "")
    return "".join(parts)
