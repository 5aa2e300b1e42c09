"""The SQL of the event log, which serves agents, watchers and the audit trail."""

import uuid
from collections.abc import Mapping
from dataclasses import dataclass
from datetime import datetime
from typing import Any

import sqlalchemy as sa

from lorafleet.catalog import Event
from lorafleet.registry.tables import events, log_head
from lorafleet.resolving import LogPosition


@dataclass(frozen=True, slots=True)
class LoggedEvent:
    position: LogPosition
    event: Event


def lock(connection: sa.Connection) -> int:
    """Shut out other writers until the transaction ends. Returns the revision it may append."""
    last: int = connection.execute(sa.select(log_head.c.revision).with_for_update()).scalar_one()
    return last + 1


def append(
    connection: sa.Connection,
    revision: int,
    kind: str,
    name: str,
    actor: str,
    details: Mapping[str, str],
    now: datetime,
) -> None:
    connection.execute(sa.update(log_head), {"revision": revision})
    row = {"kind": kind, "name": name, "actor": actor, "details": details, "create_time": now}
    connection.execute(
        sa.insert(events), {"revision": revision, "event_id": uuid.uuid4().hex} | row
    )


def after(
    connection: sa.Connection, revision: int, limit: int, name: str = ""
) -> list[LoggedEvent]:
    query = sa.select(events).where(events.c.revision > revision)
    if name:
        query = query.where(events.c.name == name)
    return [_logged(row) for row in connection.execute(query.order_by("revision").limit(limit))]


def newest(connection: sa.Connection, limit: int) -> list[LoggedEvent]:
    """The last events, oldest first."""
    query = sa.select(events).order_by(events.c.revision.desc()).limit(limit)
    return [_logged(row) for row in connection.execute(query)][::-1]


def _logged(row: sa.Row[Any]) -> LoggedEvent:
    event = Event(row.revision, row.kind, row.name, row.actor, row.details, row.create_time)
    return LoggedEvent(LogPosition(row.revision, row.event_id), event)
