"""Interleaved timing, and the rows in which results are reported."""

import random
import statistics
import time
from collections.abc import Callable, Mapping
from dataclasses import dataclass


@dataclass(frozen=True)
class Row:
    """`ours` beside `theirs`, in one unit, where less is better. The ratio is theirs / ours."""

    what: str
    beside: str
    ours: float
    theirs: float
    #: The least ratio that meets the target; None for a figure that is only reported.
    target: float | None = None
    unit: str = "s"

    @property
    def ratio(self) -> float:
        return self.theirs / self.ours

    @property
    def is_missed(self) -> bool:
        return self.target is not None and self.ratio < self.target

    def __str__(self) -> str:
        target = "" if self.target is None else f"≥ {self.target:.3g}"
        target += " **missed**" if self.is_missed else ""
        ratio = f"{self.ratio:,.0f}" if self.ratio >= 20 else f"{self.ratio:.2f}"
        amounts = (_amount(value, self.unit) for value in (self.ours, self.theirs))
        return "| " + " | ".join([self.what, self.beside, *amounts, ratio, target]) + " |"


HEADER = "| what | beside | ours | theirs | theirs / ours | target |\n|---|---|--:|--:|--:|---|"


def timed(action: Callable[[], object], repeats: int = 1) -> float:
    """Seconds for each repeat. What the last one returns is freed after the clock stops."""
    started = time.perf_counter()
    for _ in range(repeats):
        result = action()
    elapsed = time.perf_counter() - started
    del result
    return elapsed / repeats


def interleaved(
    runs: Mapping[str, Callable[[], float]], rounds: int, pause: float = 0.0
) -> dict[str, float]:
    """Each run's median. A round runs each once, in a new order; the first round only warms up."""
    order = random.Random(0)
    seconds: dict[str, list[float]] = {name: [] for name in runs}
    for _ in range(rounds + 1):
        for name in order.sample(list(runs), len(runs)):
            time.sleep(pause)
            seconds[name].append(runs[name]())
    return {name: statistics.median(samples[1:]) for name, samples in seconds.items()}


def _amount(value: float, unit: str) -> str:
    if unit != "s":
        return f"{value:,.0f} {unit}".strip()
    for scale, name in ((1, "s"), (1e-3, "ms"), (1e-6, "µs")):
        if value >= 0.9995 * scale:
            return f"{value / scale:.3g} {name}"
    return f"{value * 1e9:.0f} ns"
