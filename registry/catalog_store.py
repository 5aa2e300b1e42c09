"""The catalog's transactions. Each write commits together with its event."""

import hashlib
import json
from collections.abc import Callable
from dataclasses import asdict, dataclass
from datetime import UTC, datetime

import sqlalchemy as sa

from lorafleet.catalog import Adapter, Event, Registration, Version
from lorafleet.errors import AlreadyExistsError, InvalidArgumentError, NotFoundError
from lorafleet.refs import Ref
from lorafleet.registry import catalog_rows, event_log, registration
from lorafleet.registry.database import Database, upsert
from lorafleet.registry.edits import HINT_KINDS, Edit, revised
from lorafleet.registry.event_log import LoggedEvent
from lorafleet.registry.registration import Submission
from lorafleet.registry.tables import adapters, manifests, requests, version_counters, versions
from lorafleet.resolving import CatalogEntry, LogPosition, unknown_adapter
from lorafleet.scan import ScannedAdapter


@dataclass(frozen=True, slots=True)
class Written:
    """An adapter's entry before and after a write. After a delete, both are its last state."""

    before: CatalogEntry
    after: CatalogEntry


@dataclass(frozen=True, slots=True)
class Changes:
    """Events, with the entries that they touched as of the last of them."""

    events: list[LoggedEvent]
    entries: dict[str, CatalogEntry]
    #: `entries` is the whole catalog, and `events` is the end of the log.
    whole: bool


class CatalogStore:
    def __init__(self, database: Database) -> None:
        self._database = database

    def register(
        self, submission: Submission, files: ScannedAdapter, manifest: bytes, actor: str
    ) -> Registration:
        name = submission.name
        with self._database.write() as connection:
            revision, now = event_log.lock(connection), datetime.now(UTC)
            if earlier := _earlier_answer(connection, submission):
                return earlier
            _check_letter_case(connection, name)
            old = catalog_rows.load_entries(connection, [name]).get(name)
            counter = sa.select(version_counters.c.last_number).filter_by(folded_name=name.lower())
            number = (connection.scalar(counter) or 0) + 1
            outcome = registration.register(old, submission, files, number, now)
            entry = outcome.edit.entry
            if not submission.validate_only:
                if outcome.created:
                    counted = {"folded_name": name.lower(), "last_number": number}
                    upsert(connection, version_counters, [counted])
                    upsert(connection, manifests, [{"digest": files.digest, "body": manifest}])
                entry = _commit(connection, name, old, outcome.edit, actor, revision, now)
                _remember_answer(connection, submission, outcome)
        assert entry is not None
        return Registration(entry.adapter, outcome.version, outcome.warnings, outcome.created)

    def earlier_answer(self, submission: Submission) -> Registration | None:
        """What a call with the same request id was answered, if there was one."""
        with self._database.read() as connection:
            return _earlier_answer(connection, submission)

    def write(self, name: str, actor: str, decide: Callable[[CatalogEntry], Edit]) -> Written:
        """Apply an edit to an existing adapter, with every other writer shut out."""
        with self._database.write() as connection:
            revision, now = event_log.lock(connection), datetime.now(UTC)
            if old := catalog_rows.load_entries(connection, [name]).get(name):
                new = _commit(connection, name, old, decide(old), actor, revision, now)
                return Written(old, new or old)
        raise self._unknown(name)

    def adapter(self, name: str) -> Adapter:
        with self._database.read() as connection:
            if found := catalog_rows.load_adapters(connection, [name]):
                return found[0]
        raise self._unknown(name)

    def adapters(self, after: str, limit: int) -> list[Adapter]:
        folded = adapters.c.folded_name
        page = sa.select(adapters.c.name).where(folded > after.lower()).order_by(folded)
        with self._database.read() as connection:
            names = connection.scalars(page.limit(limit)).all()
            return catalog_rows.load_adapters(connection, names)

    def versions(self, name: str, below: int, limit: int) -> list[Version]:
        """Newest first. A `below` of 0 starts from the newest."""
        query = sa.select(versions).filter_by(name=name).order_by(versions.c.number.desc())
        if below:
            query = query.where(versions.c.number < sa.literal(below, sa.BigInteger))
        with self._database.read() as connection:
            found = [catalog_rows.version_from(r) for r in connection.execute(query.limit(limit))]
        if not found and not below:
            raise self._unknown(name)
        return found

    def manifest(self, digest: str) -> bytes:
        with self._database.read() as connection:
            query = sa.select(manifests.c.body).filter_by(digest=digest)
            body: bytes | None = connection.scalar(query)
        if body is None:
            raise NotFoundError("no version has this digest; its adapter was deleted")
        return body

    def events(self, after: int, limit: int, name: str) -> list[Event]:
        with self._database.read() as connection:
            return [logged.event for logged in event_log.after(connection, after, limit, name)]

    def changes(self, position: LogPosition | None, most: int) -> Changes:
        """What followed a position, or everything if the log lacks it or it is too far back."""
        with self._database.read() as connection:
            if position is not None:
                events = event_log.after(connection, position.revision - 1, most)
                is_in_log = not position.revision or (events and events.pop(0).position == position)
                if is_in_log and len(events) < most - 1:
                    names = {logged.event.name for logged in events}
                    entries = catalog_rows.load_entries(connection, names) if names else {}
                    return Changes(events, entries, whole=False)
            events = event_log.newest(connection, most)
            return Changes(events, catalog_rows.load_entries(connection, None), whole=True)

    def _unknown(self, name: str) -> NotFoundError:
        with self._database.read() as connection:
            known = connection.scalars(sa.select(adapters.c.name)).all()
        return unknown_adapter(name, known)


def _commit(
    connection: sa.Connection,
    name: str,
    old: CatalogEntry | None,
    edit: Edit,
    actor: str,
    revision: int,
    now: datetime,
) -> CatalogEntry | None:
    new = edit.entry
    if new == old:
        if edit.kind not in HINT_KINDS:
            return old
    elif new is not None:
        new = revised(new, etag=str(revision), update_time=now)
        catalog_rows.save_entry(connection, old, new)
    elif old is not None:
        catalog_rows.delete_entry(connection, old)
    event_log.append(connection, revision, edit.kind, name, actor, edit.details, now)
    return new


def _check_letter_case(connection: sa.Connection, name: str) -> None:
    other = connection.scalar(sa.select(adapters.c.name).filter_by(folded_name=name.lower()))
    if other not in (None, name):
        raise AlreadyExistsError(
            f"{name} differs from the adapter {other} only in letter case; "
            f"write {other} to add a version, or choose another name"
        )


def _fingerprint(submission: Submission) -> str:
    return hashlib.sha256(json.dumps(asdict(submission), sort_keys=True).encode()).hexdigest()


def _remember_answer(
    connection: sa.Connection, submission: Submission, outcome: registration.Outcome
) -> None:
    if submission.request_id:
        answer = sa.insert(requests).values(
            request_id=submission.request_id,
            fingerprint=_fingerprint(submission),
            number=outcome.version.number,
            created=outcome.created,
            warnings=list(outcome.warnings),
        )
        connection.execute(answer)


def _earlier_answer(connection: sa.Connection, submission: Submission) -> Registration | None:
    if not submission.request_id:
        return None
    query = sa.select(requests).filter_by(request_id=submission.request_id)
    answer = connection.execute(query).one_or_none()
    if answer is None:
        return None
    if answer.fingerprint != _fingerprint(submission):
        raise InvalidArgumentError("this request_id was used for another request; use a new one")
    name = submission.name
    entry = catalog_rows.load_entries(connection, [name]).get(name)
    if entry is None:
        raise NotFoundError(f"this request_id registered {name}, since deleted; use a new one")
    version = entry.servable(Ref(name, number=answer.number))
    return Registration(entry.adapter, version, tuple(answer.warnings), answer.created)
