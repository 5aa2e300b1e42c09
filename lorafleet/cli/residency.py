"""The commands that list the workers, and what they hold."""

from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from typing import Annotated

import typer

from lorafleet.cli import candidates, options, output
from lorafleet.cli.tables import Table
from lorafleet.cli.watching import View
from lorafleet.fleet import InventoryEntry, Worker
from lorafleet.sizes import format_size

_INTERVAL_SECONDS = 2.0
_ENTRY_HEADERS = (
    *("WORKER", "NAME", "VERSION", "DIGEST", "STATE", "TIER", "PINNED"),
    *("SIZE", "HITS", "LAST USE", "ERROR"),
)
_CSV_FIELDS = (
    *("worker", "name", "version", "digest", "state", "tier", "pinned"),
    *("size_bytes", "hits", "last_use_time", "error"),
)


def workers(
    connection: options.Connection,
    pool: options.Pool = "",
    watch: options.Watch = False,
    interval: options.Interval = _INTERVAL_SECONDS,
    as_json: options.Json = False,
) -> None:
    """List the workers, with their use of memory."""
    empty = "no worker matches" if pool else "no workers; start one with `lorafleet agent`"

    def table(found: Sequence[Worker]) -> Table:
        headers = ("NAME", "POOL", "DEVICE", "STATE", "DEVICE MEMORY", "HOST MEMORY", "SEEN")
        return Table(headers, map(_worker_row, found), empty, spare=("DEVICE", "HOST MEMORY"))

    with connection.open() as client:
        fetch = partial(client.workers, pool=pool)
        view = View(fetch, table, substance=lambda worker: replace(worker, last_seen_time=None))
        if watch:
            view.watch(interval, as_json=as_json)
        else:
            view.show(as_json=as_json)


def inventory(
    connection: options.Connection,
    name: Annotated[
        str, typer.Option(help="Only this adapter.", autocompletion=candidates.names)
    ] = "",
    worker: options.Worker = "",
    pool: options.Pool = "",
    license: Annotated[str, typer.Option(help="Only what this binds, or `unknown`.")] = "",
    watch: options.Watch = False,
    interval: options.Interval = _INTERVAL_SECONDS,
    as_csv: Annotated[
        bool, typer.Option("--csv", help="Print CSV, in which no text is a formula.")
    ] = False,
    as_json: options.Json = False,
) -> None:
    """List what is resident where, and why a load failed.

    For example:

        lorafleet inventory --pool prod --watch
        lorafleet inventory --license unknown --csv > audit.csv
    """
    if as_csv and watch:
        raise typer.BadParameter("--csv gives one moment; to follow changes, use --watch --json")
    empty = "nothing matches" if name or worker or pool or license else "nothing is resident"

    def table(entries: Sequence[InventoryEntry]) -> Table:
        spare = ("DIGEST", "LAST USE", "HITS")
        return Table(_ENTRY_HEADERS, map(_entry_row, entries), empty, spare)

    with connection.open() as client:
        fetch = partial(client.inventory, name=name, worker=worker, pool=pool, license=license)
        if as_csv:
            output.print_csv(_CSV_FIELDS, fetch())
        elif watch:
            View(fetch, table).watch(interval, as_json=as_json)
        else:
            View(fetch, table).show(as_json=as_json)


def _worker_row(worker: Worker) -> Sequence[object]:
    state = "connected" if worker.connected else "lost" if worker.lost else "silent"
    return (
        worker.name,
        worker.pool,
        worker.device,
        f"{state}, {'drained' if worker.drained else 'draining'}" if worker.draining else state,
        f"{format_size(worker.device_used_bytes)} / {format_size(worker.device_budget_bytes)}",
        f"{format_size(worker.host_used_bytes)} / {format_size(worker.host_budget_bytes)}",
        output.age(worker.last_seen_time),
    )


def _entry_row(entry: InventoryEntry) -> Sequence[object]:
    return (
        entry.worker,
        entry.name,
        entry.version,
        output.short_digest(entry.digest),
        entry.state,
        entry.tier,
        "yes" if entry.pinned else "",
        format_size(entry.size_bytes),
        entry.hits,
        output.age(entry.last_use_time),
        entry.error,
    )
