"""The command that says how well the workers' caches do."""

from collections.abc import Sequence
from typing import Annotated

import typer

from lorafleet.cli.options import shared
from lorafleet.cli.options.connection import ConnectionOptions
from lorafleet.cli.terminal import output
from lorafleet.cli.terminal.tables import Table
from lorafleet.fleet.cache_history import WorkerCache
from lorafleet.text import format_percent, format_size

_MEASURED = ("REQUESTS", "MISSED", "EVICTIONS", "LOADS", "MEAN LOAD")
_ESTIMATED = ("AT 0.5X", "AT 1X", "AT 2X", "AT 4X")


def caches(
    connection: ConnectionOptions,
    worker: shared.Worker = "",
    pool: shared.Pool = "",
    within: Annotated[
        str, typer.Option(metavar="DURATION", help="How far back to count; 7d at most.")
    ] = "1h",
    as_json: shared.Json = False,
) -> None:
    """Show each worker's misses, and what more memory would buy.

    The last four columns estimate the share of its latest 10,000 requests that would have missed
    with half, all, twice and four times its budgets. For example:

        lorafleet caches --pool prod --within 24h
    """
    with connection.open() as client:
        found = client.caches(worker=worker, pool=pool, within=within)
    if as_json:
        output.print_json(found)
        return
    empty = "no worker matches" if worker or pool else "there is no worker"
    headers = ("WORKER", "BUDGET", *_MEASURED, *_ESTIMATED)
    Table(headers, map(_row, found), empty, ("LOADS", "MEAN LOAD", "EVICTIONS")).print()
    if any(cache.counts is None for cache in found):
        output.note("an agent of release 0.1 reports no counts; upgrade it to see them")


def _row(cache: WorkerCache) -> Sequence[str]:
    measured = ["unknown"] * len(_MEASURED)
    if counts := cache.counts:
        measured = [
            f"{counts.requests:,}",
            output.share(counts.misses, counts.requests),
            f"{counts.evictions:,}",
            f"{counts.loads:,}",
            output.duration(counts.mean_load_seconds),
        ]
    estimated = [""] * len(_ESTIMATED)
    if cache.estimate:
        estimated = [format_percent(rate) for rate in cache.estimate.rates]
    return cache.worker, format_size(cache.budget_bytes), *measured, *estimated
