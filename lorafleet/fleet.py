"""The values that describe workers."""

from dataclasses import dataclass
from datetime import datetime
from enum import StrEnum


class State(StrEnum):
    WANTED = "wanted"
    LOADING = "loading"
    RESIDENT = "resident"
    FAILED = "failed"
    #: The worker is silent, so what it last reported may no longer hold.
    UNKNOWN = "unknown"


class Tier(StrEnum):
    HOST = "host"
    DEVICE = "device"


class HintAction(StrEnum):
    PREFETCH = "prefetch"
    EVICT = "evict"


@dataclass(frozen=True, slots=True)
class Worker:
    """A fleet member: one agent and its device."""

    name: str
    pool: str
    device: str
    hostname: str
    device_budget_bytes: int
    host_budget_bytes: int
    device_used_bytes: int = 0
    host_used_bytes: int = 0
    connected: bool = False
    last_seen_time: datetime | None = None


@dataclass(frozen=True, slots=True)
class InventoryEntry:
    """One version on one worker. `tier` is the fastest that holds it."""

    worker: str
    name: str
    version: int
    digest: str
    state: State
    tier: Tier | None
    pinned: bool
    size_bytes: int
    error: str


@dataclass(frozen=True, slots=True)
class Report:
    """An agent's use of its budgets, with the changes to its inventory."""

    device_used_bytes: int
    host_used_bytes: int
    changed: tuple[InventoryEntry, ...] = ()
    #: By name and version number.
    removed: tuple[tuple[str, int], ...] = ()
