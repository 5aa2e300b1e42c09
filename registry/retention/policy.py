"""Decides which of an adapter's versions may be deleted. No I/O, and the caller brings the time."""

import heapq
import math
from collections.abc import Collection, Iterable, Mapping
from dataclasses import dataclass
from datetime import datetime, timedelta

from lorafleet.catalog import Retention, Version
from lorafleet.catalog.entries import CatalogEntry
from lorafleet.registry.catalog.references import references
from lorafleet.registry.usage.last_use import LastUse

#: An agent reports a lease every 5 s, so one that has not been reported for this long has ended.
#: Should that be wrong, the agent says so before anything is deleted.
_LEASE_LIFETIME = timedelta(seconds=15)
#: One replica times an expiry, and another may time the answer. Their clocks may differ by this.
_SHORTEST_WINDOW = timedelta(seconds=1)


@dataclass(frozen=True, slots=True)
class Activity:
    """What the fleet has said of one adapter's versions, by number."""

    last_uses: Mapping[int, LastUse]
    #: The workers that last held each version, and cannot say now whether they use it.
    unsure: Mapping[int, Collection[str]]
    #: When the registry began to record uses.
    start_time: datetime


@dataclass(frozen=True, slots=True)
class Plan:
    """What may be deleted of one adapter."""

    entry: CatalogEntry
    #: The versions' numbers, the oldest first.
    deletable: tuple[int, ...]
    #: The versions that stay only for the sake of unsure workers, with those workers.
    held_back: Mapping[int, Collection[str]]
    #: Only a prune sets this.
    is_wholly_unused: bool

    @property
    def name(self) -> str:
        return self.entry.adapter.name


def plan(
    entry: CatalogEntry, activity: Activity, unused_for: timedelta | None, now: datetime
) -> Plan:
    """Apply the adapter's rule, if it has one. A prune adds the condition `unused_for`."""
    rule, unsure = entry.adapter.retention, activity.unsure
    if rule is None and unused_for is None:
        return Plan(entry, (), {}, False)
    idle = [v.number for v in unwanted(entry) if _is_idle(v, activity, rule, unused_for, now)]
    is_wholly_unused = unused_for is not None and all(
        version.number not in unsure and _is_idle(version, activity, None, unused_for, now)
        for version in entry.versions.values()
    )
    deletable = tuple(number for number in idle if number not in unsure)
    return Plan(entry, deletable, {n: unsure[n] for n in idle if n in unsure}, is_wholly_unused)


def unwanted(entry: CatalogEntry) -> list[Version]:
    """Return the versions, oldest first, that nothing refers to and the adapter's rule lets go.

    The newest always stays, so an adapter is never empty, and a staged version can be rolled out.
    """
    rule = entry.adapter.retention or Retention()
    servable = [v for v in entry.versions.values() if v.revoked_reason is None]
    kept = {max(entry.versions), *references(entry)}
    kept.update(heapq.nlargest(rule.keep_last, (version.number for version in servable)))
    if rule.keep_best:
        best = heapq.nlargest(rule.keep_best, scores(servable, rule.best_by))
        kept.update(number for _, number in best)
    return [entry.versions[number] for number in sorted(entry.versions.keys() - kept)]


def scores(versions: Iterable[Version], best_by: str) -> list[tuple[float, int]]:
    """Return the score and the number of each version that `best_by` ranks. The highest is best."""
    key, sign = best_by.removeprefix("-"), -1 if best_by.startswith("-") else 1
    found = ((_as_number(version.metadata.get(key, "")), version.number) for version in versions)
    return [(sign * score, number) for score, number in found if not math.isnan(score)]


def _is_idle(
    version: Version,
    activity: Activity,
    rule: Retention | None,
    unused_for: timedelta | None,
    now: datetime,
) -> bool:
    """Whether a version's record of use lets it go, by the rule and by a prune's `unused_for`."""
    use = activity.last_uses.get(version.number)
    if use and use.was_leased and now - use.time < _LEASE_LIFETIME:
        return False
    if rule and (rule.keep_last or rule.keep_best):
        if use and now - use.time < max(rule.keep_used_within, _SHORTEST_WINDOW):
            return False
    elif rule:  # A rule that goes by use alone is a standing prune.
        unused_for = max(rule.keep_used_within, unused_for or timedelta())
    # Having no record is not being unused: the version, or the record itself, may be new.
    since = max(version.create_time, activity.start_time, use.time if use else version.create_time)
    return unused_for is None or now - since >= max(unused_for, _SHORTEST_WINDOW)


def _as_number(text: str) -> float:
    try:
        return float(text)
    except ValueError:
        return math.nan
