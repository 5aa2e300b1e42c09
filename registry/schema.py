"""Bringing a database to the schema that this release needs."""

import sqlalchemy as sa
from alembic import command
from alembic.config import Config
from alembic.runtime.migration import MigrationContext
from alembic.script import ScriptDirectory

from lorafleet.errors import PreconditionError
from lorafleet.registry.database import Database

_MIGRATION_LOCK = int.from_bytes(b"loraflee")


def upgrade(database: Database) -> None:
    """Apply the missing migrations in one transaction. Replicas that start together take turns."""
    config = Config()
    config.set_main_option("script_location", "lorafleet.migrations:")
    known = {script.revision for script in ScriptDirectory.from_config(config).walk_revisions()}
    with database.write() as connection:
        if not database.is_sqlite:
            connection.execute(sa.select(sa.func.pg_advisory_xact_lock(_MIGRATION_LOCK)))
        current = MigrationContext.configure(connection).get_current_revision()
        if current is not None and current not in known:
            raise PreconditionError(
                f"the database is at schema revision {current}, which this release does not know; "
                "upgrade lorafleet, or give the registry a database of its own"
            )
        config.attributes["connection"] = connection
        command.upgrade(config, "head")
