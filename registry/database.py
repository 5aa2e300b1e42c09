"""Transactions that behave alike on Postgres and SQLite."""

import sqlite3
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager
from functools import cache
from typing import Any

import sqlalchemy as sa
from sqlalchemy.dialects import postgresql, sqlite

from lorafleet.errors import InvalidArgumentError, UnavailableError

POOL_SIZE = 8

_OUTAGES = (
    sa.exc.OperationalError,
    sa.exc.InterfaceError,
    sa.exc.TimeoutError,
    sa.exc.InternalError,  # how Postgres refuses a write once a failover has made it a standby
)


class Database:
    def __init__(self, url: str) -> None:
        parsed = _parse(url)
        self.is_sqlite = parsed.get_backend_name() == "sqlite"
        #: Fit for a log: no password, and no query, which may hold one.
        self.description = parsed.set(query={}).render_as_string(hide_password=True)
        options: dict[str, Any] = {"pool_size": POOL_SIZE, "hide_parameters": True}
        if self.is_sqlite:
            self._engine = sa.create_engine(parsed, connect_args={"timeout": 30}, **options)
            sa.event.listen(self._engine, "connect", _configure_sqlite)
            sa.event.listen(self._engine, "begin", _begin_sqlite)
            self._reader = self._engine
            self._writer = self._engine.execution_options(writes=True)
        else:
            parsed = parsed.set(query={"connect_timeout": "5", **parsed.query})
            self._engine = sa.create_engine(parsed, pool_pre_ping=True, **options)
            self._reader = self._engine.execution_options(isolation_level="REPEATABLE READ")
            self._writer = self._engine.execution_options(isolation_level="READ COMMITTED")

    def read(self) -> AbstractContextManager[sa.Connection]:
        """A transaction whose statements all see one moment."""
        return _transaction(self._reader)

    def write(self) -> AbstractContextManager[sa.Connection]:
        """A transaction in which `FOR UPDATE` excludes other writers."""
        return _transaction(self._writer)

    def close(self) -> None:
        self._engine.dispose()


def upsert(connection: sa.Connection, table: sa.Table, rows: list[dict[str, Any]]) -> None:
    """Insert the rows, replacing any that have the same primary key."""
    if rows:
        connection.execute(_upsert_into(table, connection.dialect.name), rows)


@cache
def _upsert_into(table: sa.Table, dialect: str) -> sa.Insert:
    insert = sqlite.insert(table) if dialect == "sqlite" else postgresql.insert(table)
    others = {c.name: insert.excluded[c.name] for c in table.columns if not c.primary_key}
    return insert.on_conflict_do_update(index_elements=list(table.primary_key), set_=others)


@contextmanager
def _transaction(engine: sa.Engine) -> Iterator[sa.Connection]:
    try:
        with engine.begin() as connection:
            yield connection
    except _OUTAGES as error:
        # The driver's message names hosts and users. It is for the operator, not for callers.
        raise UnavailableError("the registry's database is unavailable; try again") from error


def driver_message(error: BaseException) -> str:
    """What the driver said, in one line, for the registry's own log."""
    cause = error.__cause__ or error
    return " ".join(str(getattr(cause, "orig", cause)).split())


def _parse(url: str) -> sa.URL:
    advice = "write postgresql://USER:PASSWORD@HOST:PORT/NAME or sqlite:///PATH"
    try:
        parsed = sa.make_url(url)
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


def _configure_sqlite(connection: sqlite3.Connection, _record: object) -> None:
    connection.isolation_level = None  # _begin_sqlite starts transactions, not the driver
    for pragma in ("journal_mode = WAL", "synchronous = FULL", "foreign_keys = ON"):
        connection.execute(f"PRAGMA {pragma}")


def _begin_sqlite(connection: sa.Connection) -> None:
    # SQLite ignores FOR UPDATE, so a writer takes the whole database at its start.
    writes = connection.get_execution_options().get("writes")
    connection.exec_driver_sql("BEGIN IMMEDIATE" if writes else "BEGIN")
