"""The read by which a replica learns, for its routers, what has changed in the fleet."""

from collections import defaultdict
from collections.abc import Mapping
from dataclasses import dataclass, replace
from datetime import UTC, datetime
from functools import lru_cache

import sqlalchemy as sa

from lorafleet.errors import ModelMismatchError
from lorafleet.fleet import State, Tier
from lorafleet.registry.db.database import Database
from lorafleet.registry.db.tables import inventory, versions, worker_marks, workers
from lorafleet.registry.fleet.fleet_store import SILENCE
from lorafleet.routing.values import Copy, RoutedWorker

#: The most workers to name in one statement.
_BATCH = 1000

_NAMES = sa.bindparam("names", expanding=True, type_=sa.Text)
_STAMPS = (
    sa.select(workers.c.name, workers.c.stream_id, workers.c.inventory_time, worker_marks.c.drained)
    .outerjoin(worker_marks)
    .where(workers.c.stream_id.is_not(None), workers.c.last_seen_time > sa.bindparam("heard_after"))
)
_WORKERS = (
    sa.select(
        *workers.c["name", "pool", "host_budget_bytes", "device_budget_bytes", "engine_url"],
        workers.c.prefix,
        worker_marks.c.drained,
    )
    .outerjoin(worker_marks)
    .where(workers.c.name.in_(_NAMES))
)
_COPIES = (
    sa.select(
        *inventory.c["worker", "digest", "size_bytes"],
        sa.func.coalesce(versions.c.device_bytes, inventory.c.size_bytes),
        *inventory.c["state", "tier", "pinned", "error_reason"],
    )
    .outerjoin(
        versions, (versions.c.name == inventory.c.name) & (versions.c.number == inventory.c.version)
    )
    .where(inventory.c.worker.in_(_NAMES))
)

#: Changes whenever anything that routers are told about a worker may have.
Stamp = tuple[object, ...]


@dataclass(frozen=True, slots=True)
class FleetChanges:
    #: Of every connected worker, by name.
    stamps: dict[str, Stamp]
    #: Those whose stamps are new.
    workers: list[RoutedWorker]


class RoutingStore:
    def __init__(self, database: Database) -> None:
        self._database = database

    def changes(self, known: Mapping[str, Stamp]) -> FleetChanges:
        """It reads one short row for each worker, and the inventory only of those that changed."""
        with self._database.read() as connection:
            rows = connection.execute(_STAMPS, {"heard_after": datetime.now(UTC) - SILENCE}).all()
            stamps = {row[0]: tuple(row) for row in rows}
            names = [name for name, stamp in stamps.items() if known.get(name) != stamp]
            changed = []
            for start in range(0, len(names), _BATCH):
                changed += _workers(connection, names[start : start + _BATCH])
        return FleetChanges(stamps, changed)


def _workers(connection: sa.Connection, names: list[str]) -> list[RoutedWorker]:
    copies: dict[str, dict[str, Copy]] = defaultdict(dict)
    for worker, digest, *fields in connection.execute(_COPIES, {"names": names}).all():
        copy = _copy(*fields)
        if other := copies[worker].get(digest):  # the same weights under another name
            copy = replace(other if copy.failed else copy, pinned=copy.pinned or other.pinned)
        copies[worker][digest] = copy
    return [
        RoutedWorker(
            name=row.name,
            pool=row.pool,
            host_budget_bytes=row.host_budget_bytes,
            device_budget_bytes=row.device_budget_bytes,
            engine_url=row.engine_url,
            drained=bool(row.drained),
            copies=copies[row.name],
            prefix=row.prefix,
        )
        for row in connection.execute(_WORKERS, {"names": names})
    ]


@lru_cache(maxsize=16384)
def _copy(
    size_bytes: int, device_bytes: int, state: str, tier: str | None, pinned: bool, reason: str
) -> Copy:
    has_failed = state == State.FAILED
    return Copy(
        size_bytes,
        device_bytes,
        Tier(tier) if tier else None,
        pinned=pinned and not has_failed,
        failed=has_failed and not tier,  # with a tier, only its pin has failed
        misfit=has_failed and reason == ModelMismatchError.reason,
    )
