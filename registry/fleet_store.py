"""The transactions on workers and their inventories."""

from collections.abc import Callable
from dataclasses import asdict
from datetime import UTC, datetime, timedelta
from itertools import islice
from typing import Any

import sqlalchemy as sa

from lorafleet.errors import ConflictError, UnavailableError
from lorafleet.fleet import InventoryEntry, Report, State, Tier, Worker
from lorafleet.registry.database import Database, upsert
from lorafleet.registry.tables import inventory, worker_marks, workers

#: An agent reports every 5 s. After this much silence its inventory is unknown.
SILENCE = timedelta(seconds=15)
_BATCH = 1024


class FleetStore:
    def __init__(self, database: Database) -> None:
        self._database = database

    def join(
        self, worker: Worker, instance: str, stream_id: str, resuming: bool, report: Report
    ) -> None:
        """Make this stream the one that speaks for the worker, and replace its inventory."""
        with self._database.write() as connection:
            holder = _locked(connection, worker.name)
            if resuming and holder and holder.instance != instance and _is_connected(holder):
                raise _displaced(holder)
            row = asdict(worker) | _usage(report) | {"instance": instance, "stream_id": stream_id}
            del row["connected"]
            upsert(connection, workers, [_storable(row)])
            connection.execute(sa.delete(inventory).filter_by(worker=worker.name))
            _apply(connection, worker.name, report)

    def report(self, name: str, instance: str, stream_id: str, report: Report) -> None:
        with self._database.write() as connection:
            holder = _locked(connection, name)
            if holder and holder.instance != instance and _is_connected(holder):
                raise _displaced(holder)
            if not holder or holder.stream_id != stream_id:
                raise UnavailableError(f"this stream no longer speaks for {name}; open a new one")
            connection.execute(sa.update(workers).filter_by(name=name).values(_usage(report)))
            _apply(connection, name, report)

    def leave(self, name: str, stream_id: str) -> None:
        ours = sa.update(workers).filter_by(name=name, stream_id=stream_id)
        with self._database.write() as connection:
            connection.execute(ours.values(stream_id=None))

    def workers(
        self, *, name: str = "", pool: str = "", after: str = "", limit: int | None = None
    ) -> list[Worker]:
        query = sa.select(workers, worker_marks.c.draining, worker_marks.c.lost_seen_time)
        query = query.outerjoin(worker_marks).where(workers.c.name > after)
        query = query.order_by("name").limit(limit)
        if name:
            query = query.where(workers.c.name == name)
        if pool:
            query = query.where(workers.c.pool == pool)
        with self._database.read() as connection:
            return [_worker(row) for row in connection.execute(query)]

    def inventory(
        self,
        *,
        name: str = "",
        worker: str = "",
        pool: str = "",
        after: tuple[str, str, int] = ("", "", 0),
        limit: int | None = None,
        keep: Callable[[InventoryEntry], bool] = lambda entry: True,
    ) -> list[InventoryEntry]:
        key = (inventory.c.worker, inventory.c.name, inventory.c.version)
        query = sa.select(inventory, workers.c.stream_id, workers.c.last_seen_time).join(workers)
        filters = {inventory.c.name: name, inventory.c.worker: worker, workers.c.pool: pool}
        query = query.where(*(column == value for column, value in filters.items() if value))
        query = query.where(sa.tuple_(*key) > after).order_by(*key)
        with (
            self._database.read() as connection,
            connection.execute(query.execution_options(yield_per=_BATCH)) as rows,
        ):
            return list(islice(filter(keep, map(_entry, rows)), limit))


def _locked(connection: sa.Connection, name: str) -> sa.Row[Any] | None:
    query = sa.select(workers).filter_by(name=name).with_for_update()
    return connection.execute(query).one_or_none()


def _usage(report: Report) -> dict[str, Any]:
    return {
        "device_used_bytes": report.device_used_bytes,
        "host_used_bytes": report.host_used_bytes,
        "last_seen_time": datetime.now(UTC),
    }


def _apply(connection: sa.Connection, worker: str, report: Report) -> None:
    if report.removed:
        one = sa.delete(inventory).filter_by(
            worker=worker, name=sa.bindparam("gone"), version=sa.bindparam("number")
        )
        connection.execute(one, [{"gone": name, "number": n} for name, n in report.removed])
    rows = [_storable(asdict(entry) | {"worker": worker}) for entry in report.changed]
    upsert(connection, inventory, rows)


def _storable(row: dict[str, Any]) -> dict[str, Any]:
    """Postgres takes no NUL, which an error can quote from a file."""
    return {k: v.replace("\0", "\ufffd") if isinstance(v, str) else v for k, v in row.items()}


def _displaced(holder: sa.Row[Any]) -> ConflictError:
    return ConflictError(
        f"another agent, on {holder.hostname}, took the worker name {holder.name}; "
        "give each agent a name of its own"
    )


def _is_connected(row: sa.Row[Any]) -> bool:
    return row.stream_id is not None and datetime.now(UTC) - row.last_seen_time < SILENCE


def _worker(row: sa.Row[Any]) -> Worker:
    fields = row._asdict()
    del fields["instance"], fields["stream_id"]
    fields["draining"] = bool(row.draining)
    fields["lost"] = fields.pop("lost_seen_time") == row.last_seen_time
    return Worker(**fields, connected=_is_connected(row))


def _entry(row: sa.Row[Any]) -> InventoryEntry:
    return InventoryEntry(
        worker=row.worker,
        name=row.name,
        version=row.version,
        digest=row.digest,
        state=State(row.state) if _is_connected(row) else State.UNKNOWN,
        tier=Tier(row.tier) if row.tier else None,
        pinned=row.pinned,
        size_bytes=row.size_bytes,
        error=row.error,
        error_reason=row.error_reason,
        hits=row.hits,
        last_use_time=row.last_use_time,
        rollout=row.rollout,
    )
