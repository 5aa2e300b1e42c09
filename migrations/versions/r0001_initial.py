"""Create the catalog, its event log and the fleet's tables."""

import sqlalchemy as sa
from alembic import op

revision = "0001"
down_revision = None

Key = sa.Text().with_variant(sa.Text(collation="C"), "postgresql")
Time = sa.DateTime(timezone=True)


def upgrade() -> None:
    _create_log()
    _create_catalog()
    _create_store()
    _create_licensing()
    _create_tokens()
    _create_fleet()
    _create_placement()


def _owned_by(table: str, column: str, target: str) -> sa.ForeignKeyConstraint:
    return sa.ForeignKeyConstraint([column], [target], f"{table}_{column}_fk", ondelete="CASCADE")


def _create_log() -> None:
    head = op.create_table(
        "log_head",
        sa.Column("id", sa.Integer, autoincrement=False),
        sa.Column("revision", sa.BigInteger, nullable=False),
        sa.PrimaryKeyConstraint("id", name="log_head_pk"),
    )
    op.bulk_insert(head, [{"id": 1, "revision": 0}])
    op.create_table(
        "events",
        sa.Column("revision", sa.BigInteger, autoincrement=False),
        sa.Column("event_id", sa.Text, nullable=False),
        sa.Column("kind", sa.Text, nullable=False),
        sa.Column("name", Key, nullable=False),
        sa.Column("actor", sa.Text, nullable=False),
        sa.Column("details", sa.JSON, nullable=False),
        sa.Column("create_time", Time, nullable=False),
        sa.PrimaryKeyConstraint("revision", name="events_pk"),
    )
    op.create_index("events_name_index", "events", ["name", "revision"])
    op.create_table(
        "requests",
        sa.Column("request_id", sa.Text),
        sa.Column("fingerprint", sa.Text, nullable=False),
        sa.Column("number", sa.Integer, nullable=False),
        sa.Column("created", sa.Boolean, nullable=False),
        sa.Column("warnings", sa.JSON, nullable=False),
        sa.Column("revision", sa.BigInteger, nullable=False),
        sa.PrimaryKeyConstraint("request_id", name="requests_pk"),
    )
    op.create_index("requests_revision_index", "requests", ["revision"])
    op.create_table(
        "receipts",
        sa.Column("request_id", sa.Text),
        sa.Column("name", Key),
        sa.Column("before", sa.LargeBinary, nullable=False),
        sa.Column("after", sa.LargeBinary, nullable=False),
        sa.Column("create_time", sa.DateTime(timezone=True), nullable=False),
        sa.PrimaryKeyConstraint("request_id", "name", name="receipts_pk"),
    )
    op.create_index("receipts_create_time_index", "receipts", ["create_time"])


def _create_catalog() -> None:
    op.create_table(
        "version_counters",
        sa.Column("folded_name", Key),
        sa.Column("last_number", sa.Integer, nullable=False),
        sa.PrimaryKeyConstraint("folded_name", name="version_counters_pk"),
    )
    op.create_table(
        "adapters",
        sa.Column("name", Key),
        sa.Column("folded_name", Key, nullable=False),
        sa.Column("description", sa.Text, nullable=False),
        sa.Column("folded_text", sa.Text, nullable=False),
        sa.Column("labels", sa.JSON, nullable=False),
        sa.Column("default_strength", sa.Double, nullable=False),
        sa.Column("min_strength", sa.Double, nullable=False),
        sa.Column("max_strength", sa.Double, nullable=False),
        sa.Column("etag", sa.Text, nullable=False),
        sa.Column("create_time", Time, nullable=False),
        sa.Column("update_time", Time, nullable=False),
        sa.Column("rollout", sa.JSON(none_as_null=True)),
        sa.PrimaryKeyConstraint("name", name="adapters_pk"),
        sa.UniqueConstraint("folded_name", name="adapters_folded_name_unique"),
    )
    op.create_table(
        "manifests",
        sa.Column("digest", sa.Text),
        sa.Column("body", sa.LargeBinary, nullable=False),
        sa.PrimaryKeyConstraint("digest", name="manifests_pk"),
    )
    op.create_table(
        "versions",
        sa.Column("name", Key),
        sa.Column("number", sa.Integer, autoincrement=False),
        sa.Column("digest", sa.Text, nullable=False),
        sa.Column("weights_sha256", sa.Text, nullable=False),
        sa.Column("size_bytes", sa.BigInteger, nullable=False),
        sa.Column("device_bytes", sa.BigInteger, nullable=False),
        sa.Column("rank", sa.Integer, nullable=False),
        sa.Column("license", sa.Text, nullable=False),
        sa.Column("base_model", sa.Text, nullable=False),
        sa.Column("source_url", sa.Text, nullable=False),
        sa.Column("uri", sa.Text, nullable=False),
        sa.Column("alpha", sa.Double),
        sa.Column("revoked_reason", sa.Text),
        sa.Column("create_time", Time, nullable=False),
        sa.PrimaryKeyConstraint("name", "number", name="versions_pk"),
        sa.ForeignKeyConstraint(["digest"], ["manifests.digest"], "versions_digest_fk"),
        _owned_by("versions", "name", "adapters.name"),
    )
    op.create_index("versions_digest_index", "versions", ["digest"])
    op.create_table(
        "aliases",
        sa.Column("name", Key),
        sa.Column("alias", sa.Text),
        sa.Column("number", sa.Integer, nullable=False),
        sa.PrimaryKeyConstraint("name", "alias", name="aliases_pk"),
        _owned_by("aliases", "name", "adapters.name"),
    )
    op.create_table(
        "alias_history",
        sa.Column("name", Key),
        sa.Column("alias", sa.Text),
        sa.Column("revision", sa.BigInteger, autoincrement=False),
        sa.Column("number", sa.Integer, nullable=False),
        sa.PrimaryKeyConstraint("name", "alias", "revision", name="alias_history_pk"),
        _owned_by("alias_history", "name", "adapters.name"),
    )
    op.create_table(
        "facets",
        sa.Column("facet", Key),
        sa.Column("folded_name", Key),
        sa.PrimaryKeyConstraint("facet", "folded_name", name="facets_pk"),
        _owned_by("facets", "folded_name", "adapters.folded_name"),
    )
    op.create_index("facets_folded_name_index", "facets", ["folded_name"])
    op.create_table(
        "pins",
        sa.Column("name", Key),
        sa.Column("ref", sa.Text),
        sa.Column("worker", sa.Text),
        sa.Column("pool", sa.Text),
        sa.Column("copies", sa.Integer, nullable=False),
        sa.Column("placed", sa.JSON, nullable=False),
        sa.PrimaryKeyConstraint("name", "ref", "worker", "pool", name="pins_pk"),
        _owned_by("pins", "name", "adapters.name"),
    )


def _create_store() -> None:
    op.create_table(
        "copies",
        sa.Column("uri", sa.Text),
        sa.Column("digest", sa.Text, nullable=False),
        sa.Column("size_bytes", sa.BigInteger, nullable=False),
        sa.Column("state", sa.Text, nullable=False),
        sa.Column("held_until", Time, nullable=False),
        sa.Column("create_time", Time, nullable=False),
        sa.PrimaryKeyConstraint("uri", name="copies_pk"),
    )
    op.create_index("copies_digest_index", "copies", ["digest"])


def _create_licensing() -> None:
    op.create_table(
        "license_policies",
        sa.Column("pool", sa.Text),
        sa.Column("allow", sa.JSON, nullable=False),
        sa.Column("deny", sa.JSON, nullable=False),
        sa.Column("allow_unknown", sa.Boolean, nullable=False),
        sa.PrimaryKeyConstraint("pool", name="license_policies_pk"),
    )
    op.create_table(
        "base_licenses",
        sa.Column("base_model", sa.Text),
        sa.Column("license", sa.Text, nullable=False),
        sa.PrimaryKeyConstraint("base_model", name="base_licenses_pk"),
    )


def _create_tokens() -> None:
    op.create_table(
        "tokens",
        sa.Column("name", Key),
        sa.Column("sha256", sa.Text, nullable=False),
        sa.Column("role", sa.Text, nullable=False),
        sa.Column("prefix", sa.Text, nullable=False),
        sa.Column("pool", sa.Text, nullable=False),
        sa.Column("create_time", Time, nullable=False),
        sa.Column("expire_time", Time),
        sa.Column("revoke_time", Time),
        sa.PrimaryKeyConstraint("name", name="tokens_pk"),
    )


def _create_fleet() -> None:
    op.create_table(
        "workers",
        sa.Column("name", Key),
        sa.Column("pool", sa.Text, nullable=False),
        sa.Column("device", sa.Text, nullable=False),
        sa.Column("hostname", sa.Text, nullable=False),
        sa.Column("engine_url", sa.Text, nullable=False),
        sa.Column("unpinned_bytes", sa.BigInteger),
        sa.Column("base_shapes", sa.Text, nullable=False),
        sa.Column("prefix", sa.Text, nullable=False),
        sa.Column("device_budget_bytes", sa.BigInteger, nullable=False),
        sa.Column("host_budget_bytes", sa.BigInteger, nullable=False),
        sa.Column("device_used_bytes", sa.BigInteger, nullable=False),
        sa.Column("device_pinned_bytes", sa.BigInteger, nullable=False),
        sa.Column("device_leased_bytes", sa.BigInteger, nullable=False),
        sa.Column("host_used_bytes", sa.BigInteger, nullable=False),
        sa.Column("instance", sa.Text, nullable=False),
        sa.Column("stream_id", sa.Text),
        sa.Column("last_seen_time", Time, nullable=False),
        sa.Column("inventory_time", Time),
        sa.PrimaryKeyConstraint("name", name="workers_pk"),
    )
    op.create_table(
        "inventory",
        sa.Column("worker", Key),
        sa.Column("name", Key),
        sa.Column("version", sa.Integer, autoincrement=False),
        sa.Column("digest", sa.Text, nullable=False),
        sa.Column("state", sa.Text, nullable=False),
        sa.Column("tier", sa.Text),
        sa.Column("pinned", sa.Boolean, nullable=False),
        sa.Column("size_bytes", sa.BigInteger, nullable=False),
        sa.Column("error", sa.Text, nullable=False),
        sa.Column("error_reason", sa.Text, nullable=False),
        sa.Column("hits", sa.BigInteger, nullable=False),
        sa.Column("last_use_time", Time),
        sa.Column("rollout", sa.Text, nullable=False),
        sa.PrimaryKeyConstraint("worker", "name", "version", name="inventory_pk"),
        _owned_by("inventory", "worker", "workers.name"),
    )
    op.create_index("inventory_name_index", "inventory", ["name"])


def _create_placement() -> None:
    failed = sa.text("state = 'failed'")
    op.create_index(
        "inventory_failed_index",
        "inventory",
        ["name"],
        postgresql_where=failed,
        sqlite_where=failed,
    )
    op.create_table(
        "worker_marks",
        sa.Column("worker", Key),
        sa.Column("draining", sa.Boolean, nullable=False),
        sa.Column("drained", sa.Boolean, nullable=False),
        sa.Column("lost_seen_time", Time),
        sa.PrimaryKeyConstraint("worker", name="worker_marks_pk"),
        _owned_by("worker_marks", "worker", "workers.name"),
    )
    lease = op.create_table(
        "planner_lease",
        sa.Column("id", sa.Integer, autoincrement=False),
        sa.Column("holder", sa.Text, nullable=False),
        sa.Column("beats", sa.BigInteger, nullable=False),
        sa.PrimaryKeyConstraint("id", name="planner_lease_pk"),
    )
    op.bulk_insert(lease, [{"id": 1, "holder": "", "beats": 0}])
