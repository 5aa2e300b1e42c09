"""Draws the cost of one miss beside its peers."""

from collections.abc import Sequence
from pathlib import Path

from matplotlib.figure import Figure

from benchmarks.measuring import Row


def plot_misses(rows: Sequence[Row], path: Path) -> None:
    """One panel for each `one miss, SIZE, WHERE` case, each with its own scale."""
    cases: dict[tuple[str, str], dict[str, float]] = {}
    for row in rows:
        kind, *case = row.what.split(", ")
        if kind == "one miss" and case[0].endswith("MB"):
            bars = cases.setdefault((case[0], case[1]), {"lorafleet, verified": row.ours})
            bars[row.beside.replace("`", "")] = row.theirs
    sizes, places = (list(dict.fromkeys(part)) for part in zip(*cases, strict=True))
    figure = Figure(figsize=(3 + 2.6 * len(sizes), 2.1 * len(places)), layout="constrained")
    panels = figure.subplots(len(places), len(sizes), sharey=True, squeeze=False)
    for (size, place), bars in cases.items():
        panel = panels[places.index(place)][sizes.index(size)]
        colours = ["#1f6feb"] + ["#aab2bd"] * (len(bars) - 1)
        drawn = panel.barh(list(bars), [1000 * s for s in bars.values()], color=colours)
        panel.bar_label(drawn, fmt="{:,.0f} ms", padding=3, fontsize=9)
        panel.set_title(f"{size}, {place}", loc="left", fontsize=10, fontweight="bold")
        panel.set(xticks=[], xlim=(0, 1350 * max(bars.values())), ylim=(len(bars) - 0.5, -0.5))
        panel.spines[["top", "right", "bottom"]].set_visible(False)
        panel.tick_params(length=0)
    figure.savefig(path, dpi=120)
