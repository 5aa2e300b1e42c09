"""The commands on where copies are kept, and why."""

from typing import Annotated

import typer

from lorafleet.cli import options, output, waits
from lorafleet.client import Client
from lorafleet.explanations import DEFAULT_WAIT, Phase
from lorafleet.wire.channels import DEFAULT_REGISTRY

WorkerName = Annotated[str, typer.Argument(help="The worker's name.", show_default=False)]


def explain(
    ref: options.Ref,
    worker: options.Worker = "",
    pool: options.Pool = "",
    registry: options.Registry = DEFAULT_REGISTRY,
    as_json: options.Json = False,
) -> None:
    """Say, for each worker, why a version is there or is not."""
    with Client(registry) as client:
        found = client.explain(ref, worker=worker, pool=pool)
    if as_json:
        output.print_json(found)
        return
    rows = ((s.worker, s.verdict.words, "yes" if s.pinned else "", s.detail) for s in found.workers)
    advice = "no workers; start one with `lorafleet agent`"
    output.print_table(("WORKER", found.ref, "PINNED", "WHY"), rows, advice)
    words = {Phase.DONE: "met", Phase.UNDER_WAY: "under way", Phase.STUCK: "cannot be met"}
    shown = {(standing.worker, standing.detail) for standing in found.workers}
    for each in found.pins:
        output.say(f"\npin {each.pin}: {words[each.progress.phase]}: {each.progress.summary}")
        for obstacle in each.progress.obstacles:
            if (obstacle.worker, obstacle.detail) not in shown:
                output.say(f"  {obstacle}")


def drain(
    worker: WorkerName,
    wait: Annotated[bool, typer.Option(help="Wait until the copies have moved.")] = True,
    timeout: waits.Timeout = DEFAULT_WAIT,
    registry: options.Registry = DEFAULT_REGISTRY,
) -> None:
    """Move a worker's placed copies to other workers, which load them first."""
    with Client(registry) as client:
        client.drain(worker, wait=wait, timeout=timeout, on_progress=waits.show_progress())
    output.say(f"{'drained' if wait else 'draining'} {worker}; `lorafleet undrain` undoes that")


def undrain(worker: WorkerName, registry: options.Registry = DEFAULT_REGISTRY) -> None:
    """Let a drained worker take copies again."""
    with Client(registry) as client:
        client.undrain(worker)
    output.say(f"{worker} takes copies again")


def forget(worker: WorkerName, registry: options.Registry = DEFAULT_REGISTRY) -> None:
    """Remove a dead worker and its inventory, and replace its copies at once."""
    with Client(registry) as client:
        client.forget(worker)
    output.say(f"forgot {worker}")
