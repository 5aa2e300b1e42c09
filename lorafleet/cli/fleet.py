"""The commands on workers and what they hold."""

from collections.abc import Sequence
from typing import Annotated

import typer

from lorafleet.catalog import Pin
from lorafleet.cli import options, output, waits
from lorafleet.client import Client
from lorafleet.explanations import DEFAULT_WAIT
from lorafleet.fleet import InventoryEntry, Worker
from lorafleet.refs import parse_ref
from lorafleet.sizes import format_size
from lorafleet.wire.channels import DEFAULT_REGISTRY

_ENTRY_HEADERS = (
    "WORKER",
    "NAME",
    "VERSION",
    "DIGEST",
    "STATE",
    "TIER",
    "PINNED",
    "SIZE",
    "HITS",
    "LAST USE",
    "ERROR",
)


def pin(
    ref: options.Ref,
    worker: options.Worker = "",
    pool: options.Pool = "",
    copies: Annotated[
        int | None, typer.Option(min=1, max=1000, help="Only on this many, chosen for you.")
    ] = None,
    wait: Annotated[bool, typer.Option("--wait", help="Wait until it is resident.")] = False,
    timeout: waits.Timeout = DEFAULT_WAIT,
    registry: options.Registry = DEFAULT_REGISTRY,
) -> None:
    """Keep a ref on the devices of a worker, a pool or every worker, or on some of them."""
    with Client(registry) as client:
        warnings = client.pin(
            ref,
            worker=worker,
            pool=pool,
            copies=copies or 0,
            wait=wait,
            timeout=timeout,
            on_progress=waits.show_progress(),
        )
    output.warn([] if wait else warnings)  # they foretell what the wait has since found out
    output.say(f"pinned {Pin(str(parse_ref(ref)), worker, pool, copies or 0)}")


def unpin(
    ref: options.Ref,
    worker: options.Worker = "",
    pool: options.Pool = "",
    registry: options.Registry = DEFAULT_REGISTRY,
) -> None:
    """Lift a ref's pins, or only those that name a worker or a pool."""
    with Client(registry) as client:
        for lifted in client.unpin(ref, worker=worker, pool=pool):
            output.say(f"unpinned {lifted}")


def prefetch(
    ref: options.Ref,
    worker: options.Worker = "",
    pool: options.Pool = "",
    registry: options.Registry = DEFAULT_REGISTRY,
) -> None:
    """Ask workers to load a version, if that displaces nothing in recent use."""
    with Client(registry) as client:
        asked = client.prefetch(ref, worker=worker, pool=pool)
    _say_asked(asked, f"load {ref}", "no connected worker matches in a pool that permits it")


def evict(
    ref: options.Ref,
    worker: options.Worker = "",
    pool: options.Pool = "",
    registry: options.Registry = DEFAULT_REGISTRY,
) -> None:
    """Ask workers to drop a version from both tiers, once no lease holds it."""
    with Client(registry) as client:
        asked = client.evict(ref, worker=worker, pool=pool)
    _say_asked(asked, f"drop {ref}", "no connected worker matches")


def workers(
    pool: options.Pool = "",
    registry: options.Registry = DEFAULT_REGISTRY,
    as_json: options.Json = False,
) -> None:
    """List the workers, with their use of memory."""
    with Client(registry) as client:
        found = client.workers(pool=pool)
    if as_json:
        output.print_json(found)
        return
    headers = ("NAME", "POOL", "DEVICE", "STATE", "DEVICE MEMORY", "HOST MEMORY", "SEEN")
    advice = "no workers; start one with `lorafleet agent`"
    output.print_table(headers, map(_worker_row, found), advice)


def inventory(
    name: Annotated[str, typer.Option(help="Only this adapter.", show_default=False)] = "",
    worker: options.Worker = "",
    pool: options.Pool = "",
    license: Annotated[str, typer.Option(help="Only what this binds, or `unknown`.")] = "",
    registry: options.Registry = DEFAULT_REGISTRY,
    as_json: options.Json = False,
) -> None:
    """List what is resident where, and why a load failed."""
    with Client(registry) as client:
        entries = client.inventory(name=name, worker=worker, pool=pool, license=license)
    if as_json:
        output.print_json(entries)
        return
    empty = "nothing matches" if name or worker or pool or license else "nothing is resident"
    output.print_table(_ENTRY_HEADERS, map(_entry_row, entries), empty)


def _say_asked(asked: Sequence[str], what: str, why_none: str) -> None:
    if asked:
        who = ", ".join(asked) if len(asked) <= 5 else f"{len(asked)} workers"
        output.say(f"asked {who} to {what}")
    else:
        output.warn([f"{why_none}, so none was asked"])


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
