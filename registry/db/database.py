"""Transactions that behave alike on Postgres and SQLite."""

import json
import re
import sqlite3
import uuid
from collections.abc import Callable, Collection, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager
from functools import cache, lru_cache
from itertools import groupby, islice
from typing import Any, TypeVar
from urllib.parse import urlencode

import psycopg
import sqlalchemy as sa
from sqlalchemy.dialects import postgresql, sqlite

from lorafleet.errors import InvalidArgumentError, UnavailableError
from lorafleet.registry.db.impatient import AbandonableConnection, ImpatientConnection

POOL_SIZE = 8
#: Both databases limit the parameters of one statement.
_MOST_VALUES = 5000
#: Each combination of tables is a statement to compile, so only short ones are worth it.
_MOST_ROWS_TOGETHER = 12

_Value = TypeVar("_Value")
TableRow = tuple[sa.Table, dict[str, Any]]
#: From a column's name, its stored value and its new one, to the value that an upsert leaves.
Combine = Callable[[str, sa.ColumnElement[Any], sa.ColumnElement[Any]], sa.ColumnElement[Any]]

_OUTAGES = (
    sa.exc.OperationalError,
    sa.exc.InterfaceError,
    sa.exc.TimeoutError,
    sa.exc.InternalError,  # how Postgres refuses a write once a failover has made it a standby
)


UNAVAILABLE = "the registry's database is unavailable; try again"

# Without these, a server that vanishes without closing its connections holds ours for hours.
_TIMEOUTS = {
    "connect_timeout": "5",
    "keepalives_idle": "5",
    "keepalives_interval": "2",
    "keepalives_count": "3",
    "tcp_user_timeout": "10000",
}

# After a failover the old primary may be back as a standby, while its name still leads to it.
_PRIMARY_ONLY = {"target_session_attrs": "read-write"}

# libpq's form for several servers, which SQLAlchemy takes only in the query string.
_SEVERAL_HOSTS = re.compile(r"(postgres[\w+]*://(?:[^@]*@)?+)([^/?@]*,[^/?@]*)(.*)", re.S)
_HOST_AND_PORT = re.compile(r"(?:\[(.+)\]|([^:]+))(?::([0-9]+))?")

# These settings last one transaction, since a pooler shares sessions. With the first, a
# replica that freezes in mid-write loses its locks.
_SHORT_LIVED = "set_config('idle_in_transaction_session_timeout', '10s', true)"
_UNFLUSHED = "set_config('synchronous_commit', 'off', true)"
# A dump adds the keys after all the rows, so a database without this one is being restored.
_IS_WHOLE = "to_regclass('events_pk') IS NOT NULL"
_IS_WRITABLE = "current_setting('transaction_read_only') = 'off'"
# Announced writes share this lock, so whoever gets it alone knows that none is under way.
ANNOUNCEMENTS = int.from_bytes(b"lorawrit")
_ANNOUNCE = f"pg_advisory_xact_lock_shared({ANNOUNCEMENTS})"


class SchemaChangedError(UnavailableError):
    """Another release has migrated the database. Callers should try another replica."""


class Database:
    """A pool of connections to Postgres or SQLite. It raises `UnavailableError` in an outage."""

    def __init__(self, url: str) -> None:
        parsed = _parse(url)
        self.is_sqlite = parsed.get_backend_name() == "sqlite"
        self.description = describe(url)
        #: This replica puts this id in its notifications, so that it can ignore its own.
        self.origin = uuid.uuid4().hex
        #: Whether a pooler such as PgBouncer stands between, as of the last new connection.
        self.is_pooled = False
        #: Once this is set, a database at any other schema revision is neither read nor written.
        self.schema_revision: str | None = None
        self._found_revision: str | None = None
        options: dict[str, Any] = {"pool_size": POOL_SIZE, "hide_parameters": True}
        if self.is_sqlite:
            self._engine = sa.create_engine(parsed, connect_args={"timeout": 30}, **options)
            sa.event.listen(self._engine, "connect", _configure_sqlite)
            sa.event.listen(self._engine, "begin", _begin_sqlite)
            self._reader = self._autocommit = self._engine
            self._writer = self._engine.execution_options(writes=True)
        else:
            parsed = parsed.set(query={**_TIMEOUTS, **_PRIMARY_ONLY, **parsed.query})
            self._engine = sa.create_engine(parsed, isolation_level="READ COMMITTED", **options)
            sa.event.listen(self._engine, "connect", self._configure_postgres, insert=True)
            sa.event.listen(self._engine, "do_connect", _connect_impatiently)
            sa.event.listen(self._engine, "checkout", self._set_patience)
            self._autocommit = self._engine.execution_options(isolation_level="AUTOCOMMIT")
            self._reader = self._engine.execution_options(isolation_level="REPEATABLE READ")
            self._writer = self._engine.execution_options(origin=self.origin)

    @contextmanager
    def read(self) -> Iterator[sa.Connection]:
        """A transaction whose statements all see one moment."""
        self._check_schema()
        with _transaction(self._reader) as connection:
            yield connection

    @contextmanager
    def write(self, *, durable: bool = True, announced: bool = False) -> Iterator[sa.Connection]:
        """A transaction in which `FOR UPDATE` excludes other writers. Migrations wait for it.

        One that is not `durable` commits sooner, and may be lost if Postgres crashes. On Postgres,
        a `Probe` tells of one that is `announced`, from the start of the block until its end.
        """
        settings = [_SHORT_LIVED] + [_UNFLUSHED] * (not durable) + [_ANNOUNCE] * announced
        with _transaction(self._writer) as connection:
            if self.schema_revision or announced:
                query = self.checked_query([] if self.is_sqlite else settings)
                self.check(connection.exec_driver_sql(query).first())
            yield connection

    def rows(
        self, query: sa.Executable, values: dict[str, Any] | None = None
    ) -> Sequence[sa.Row[*tuple[Any, ...]]]:
        """Run one query by itself, in one round trip."""
        self._check_schema()
        with _transaction(self._autocommit) as connection:
            return connection.execute(query, values).all()

    def unchecked(self) -> AbstractContextManager[sa.Connection]:
        """A connection for a `checked_query`, which must run whatever the last check found."""
        return _transaction(self._autocommit)

    def checked_query(self, columns: list[str]) -> str:
        """A query for these columns, which also shows `check` whether writes would work."""
        checks = ["1", "1"] if self.is_sqlite else [_IS_WHOLE, _IS_WRITABLE]
        return f"SELECT {', '.join(['version_num', *checks, *columns])} FROM alembic_version"

    def check(self, row: Sequence[Any] | None) -> list[Any]:
        """Returns the columns that were asked for, from the row of a `checked_query`."""
        if row is None or not row[1]:
            raise UnavailableError("the registry's database is being restored; try again")
        if not row[2]:
            # Open connections would stay with this server, even once its name leads to another.
            self.drop_connections()
            raise UnavailableError("the registry's database is read-only for now; try again")
        self._found_revision = row[0]
        self._check_schema()
        return list(row[3:])

    async def connect_async(self) -> psycopg.AsyncConnection[Any]:
        """A connection to Postgres outside the pool. The caller closes it."""
        _, settings = self._engine.dialect.create_connect_args(self._engine.url)
        return await AbandonableConnection.connect(**settings, autocommit=True)

    def drop_connections(self) -> None:
        """Close the pool's connections. Later transactions open new ones."""
        self._engine.dispose()

    def close(self) -> None:
        self._engine.dispose()

    def _configure_postgres(self, connection: psycopg.Connection[Any], _record: object) -> None:
        # A pooler gives itself away by making up the process id that it tells its clients.
        real_id = connection.execute("SELECT pg_backend_pid()").fetchone()
        connection.rollback()
        self.is_pooled = real_id != (connection.info.backend_pid,)
        if self.is_pooled:
            connection.prepare_threshold = None  # a prepared statement belongs to a session

    def _set_patience(self, connection: ImpatientConnection, *_: object) -> None:
        connection.is_patient = self.schema_revision is None

    def _check_schema(self) -> None:
        ours, found = self.schema_revision, self._found_revision
        if ours and found and found != ours:
            raise SchemaChangedError(
                f"the database has moved to schema revision {found}, but this replica needs "
                f"{ours}; use another replica, and restart this one with the current release"
            )


class Store:
    """The base of each group of transactions."""

    def __init__(self, database: Database) -> None:
        self._database = database


def upsert(connection: sa.Connection, table: sa.Table, rows: list[dict[str, Any]]) -> None:
    """Insert the rows, replacing any that have the same primary key."""
    if rows:
        connection.execute(_upsert_into(table, connection.dialect.name), rows)


def upsert_many(
    connection: sa.Connection,
    table: sa.Table,
    rows: list[dict[str, Any]],
    if_later: str = "",
    combine: Combine | None = None,
) -> None:
    """`upsert` in one statement, for whole rows of text, numbers and times, with distinct keys.

    The driver gives up the interpreter's lock for each row that it sends, and getting that back
    from a busy event loop takes milliseconds. So Postgres gets the rows as one JSON value.

    With `if_later`, a row replaces another only if it has a greater value in that column. With
    `combine`, it is merged into the other.
    """
    if rows and connection.dialect.name == "sqlite":
        connection.execute(_upsert_into(table, "sqlite", if_later, combine), rows)
    elif rows:
        connection.execute(
            _upsert_from_json(table, if_later, combine), {"rows": json.dumps(rows, default=str)}
        )


def upsert_and_notify(connection: sa.Connection, rows: Sequence[TableRow], channel: str) -> None:
    """`upsert` into several tables, and have Postgres tell a channel this replica's `origin`.

    That takes one statement, unless the rows are many. A row goes after those that it refers to.
    """
    origin = connection.get_execution_options().get("origin")
    together = rows[-_MOST_ROWS_TOGETHER:] if origin else []
    for table, same in groupby(rows[: len(rows) - len(together)], key=lambda row: row[0]):
        upsert(connection, table, [row for _, row in same])
    if together:
        shapes = tuple((table, tuple(row)) for table, row in together)
        values = {f"{k}_{n}": v for n, (_, row) in enumerate(together) for k, v in row.items()}
        connection.execute(
            _upsert_together(shapes), values | {"channel": channel, "origin": origin}
        )


def in_batches(values: Collection[_Value]) -> Iterator[list[_Value]]:
    """Yield as many values at a time as one `IN` can take."""
    remaining = iter(values)
    while batch := list(islice(remaining, _MOST_VALUES)):
        yield batch


@lru_cache(128)
def _upsert_together(shapes: tuple[tuple[sa.Table, tuple[str, ...]], ...]) -> sa.Select[Any]:
    query = sa.select(sa.func.pg_notify(sa.bindparam("channel"), sa.bindparam("origin")))
    for index, (table, names) in enumerate(shapes):
        row = {name: sa.bindparam(f"{name}_{index}", type_=table.c[name].type) for name in names}
        query = query.add_cte(_replacing(postgresql.insert(table).values(row)).cte(f"row_{index}"))
    return query


@cache
def _upsert_into(
    table: sa.Table, dialect: str, if_later: str = "", combine: Combine | None = None
) -> sa.Insert:
    insert = sqlite.insert(table) if dialect == "sqlite" else postgresql.insert(table)
    return _replacing(insert, if_later, combine)


@cache
def _upsert_from_json(table: sa.Table, if_later: str, combine: Combine | None) -> sa.Insert:
    records = sa.text(f"json_populate_recordset(NULL::{table.name}, CAST(:rows AS json))")
    names = table.c.keys()
    rows: Any = sa.select(*map(sa.column, names)).select_from(records)
    return _replacing(postgresql.insert(table).from_select(names, rows), if_later, combine)


def _replacing(
    insert: sqlite.Insert | postgresql.Insert, if_later: str = "", combine: Combine | None = None
) -> sa.Insert:
    table = insert.table
    others: dict[str, Any] = {c.name: insert.excluded[c.name] for c in table.c if not c.primary_key}
    if combine:
        others = {name: combine(name, table.c[name], new) for name, new in others.items()}
    where = insert.excluded[if_later] > table.c[if_later] if if_later else None
    return insert.on_conflict_do_update(
        index_elements=list(table.primary_key), set_=others, where=where
    )


@contextmanager
def _transaction(engine: sa.Engine) -> Iterator[sa.Connection]:
    try:
        with engine.begin() as connection:
            yield connection
    except _OUTAGES as error:
        # The driver's message names hosts and users. It is for the operator, not for callers.
        raise UnavailableError(UNAVAILABLE) from error
    except sa.exc.ProgrammingError as error:
        if isinstance(error.orig, psycopg.errors.UndefinedTable):  # a restore has dropped it
            raise UnavailableError(UNAVAILABLE) from error
        raise


def driver_message(error: BaseException) -> str:
    """What the driver said, in one line, for the registry's own log."""
    cause = error.__cause__ or error
    return " ".join(str(getattr(cause, "orig", cause)).split())


def _parse(url: str) -> sa.URL:
    advice = "write postgresql://USER:PASSWORD@HOST:PORT/NAME or sqlite:///PATH"
    try:
        parsed = _make_url(url)
    except (sa.exc.ArgumentError, ValueError):
        raise InvalidArgumentError(f"the database URL cannot be read; {advice}") from None
    if "@" in (parsed.host or ""):
        raise InvalidArgumentError("the database URL has an '@' in its password; write it as %40")
    backend = parsed.get_backend_name()
    if backend in ("postgresql", "postgres"):
        return parsed.set(drivername="postgresql+psycopg")
    if backend == "sqlite" and parsed.database not in (None, "", ":memory:"):
        return parsed.set(drivername="sqlite")
    raise InvalidArgumentError(f"the database must be Postgres or a SQLite file; {advice}")


def _make_url(url: str) -> sa.URL:
    if not (several := _SEVERAL_HOSTS.fullmatch(url)):
        return sa.make_url(url)
    start, servers, rest = several.groups()
    hosts, ports = [], []
    for server in servers.split(","):
        if not (parts := _HOST_AND_PORT.fullmatch(server)):
            raise ValueError("a server is not HOST or HOST:PORT")
        hosts.append(parts[1] or parts[2])
        ports.append(parts[3] or "5432")
    query = {"host": ",".join(hosts), "port": ",".join(ports)}
    return sa.make_url(start + rest).update_query_dict(query)


def describe(database_url: str) -> str:
    """The URL, safe to log. The query string may hold a password, so only its servers are shown."""
    url = _parse(database_url)
    servers = {key: value for key, value in url.query.items() if key in ("host", "port")}
    place = url.set(query={}).render_as_string(hide_password=True)
    return f"{place}?{urlencode(servers, doseq=True, safe=',:/')}" if servers else place


def _connect_impatiently(
    _dialect: object, _record: object, args: list[Any], settings: dict[str, Any]
) -> ImpatientConnection:
    return ImpatientConnection.connect(*args, **settings)


def _configure_sqlite(connection: sqlite3.Connection, _record: object) -> None:
    connection.isolation_level = None  # _begin_sqlite starts transactions, not the driver
    for pragma in ("journal_mode = WAL", "synchronous = FULL", "foreign_keys = ON"):
        connection.execute(f"PRAGMA {pragma}")


def _begin_sqlite(connection: sa.Connection) -> None:
    # SQLite ignores FOR UPDATE, so a writer takes the whole database at its start.
    writes = connection.get_execution_options().get("writes")
    connection.exec_driver_sql("BEGIN IMMEDIATE" if writes else "BEGIN")
