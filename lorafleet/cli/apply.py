"""The commands that keep the catalog in a file."""

import sys
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Annotated

import typer

from lorafleet.cli import options, output
from lorafleet.cli.catalog_file import AdapterSpec, describe, read_catalog, write_catalog
from lorafleet.cli.planning import AdapterPlan, Step, plan_delete
from lorafleet.client import Client
from lorafleet.errors import LorafleetError, NotFoundError
from lorafleet.wire.channels import DEFAULT_REGISTRY


def apply(
    file: Annotated[
        Path, typer.Option("--file", "-f", help="As `export` writes it, or a FastVideo config.")
    ],
    prune: Annotated[
        bool, typer.Option("--prune", help="Delete the adapters that the file lacks.")
    ] = False,
    dry_run: options.DryRun = False,
    registry: options.Registry = DEFAULT_REGISTRY,
    as_json: options.Json = False,
) -> None:
    """Make the catalog match a file. All of the file is checked before anything changes."""
    specs = _read(file)
    steps: list[Step] = []
    with Client(registry) as client:
        unlisted = {adapter.name: adapter for adapter in client.adapters()}
        for spec in specs:
            with _about(f"{file}: line {spec.line}, {spec.name}"):
                plan = AdapterPlan(client, spec, unlisted.pop(spec.name, None))
            output.warn(plan.warnings)
            steps += plan.steps
        if prune:
            steps += [plan_delete(client, adapter) for adapter in unlisted.values()]
        for done, step in enumerate(steps):
            if not dry_run:
                with _about(f"stopped after {done} of {len(steps)} changes, at `{step.change}`"):
                    step.run()
            if not as_json:
                output.say(step.change)
    kept = [] if prune else list(unlisted)
    if as_json:
        output.print_json({"changes": [step.change for step in steps], "unlisted": kept})
        return
    if kept:
        names = ", ".join(kept[:5]) + (f" and {len(kept) - 5} more" if len(kept) > 5 else "")
        output.say(f"kept, although the file lacks them (--prune deletes): {names}")
    changes = f"{len(steps)} change{'s' * (len(steps) != 1)}"
    output.say(f"{'would make' if dry_run else 'made'} {changes}" if steps else "no changes")


def export(registry: options.Registry = DEFAULT_REGISTRY, as_json: options.Json = False) -> None:
    """Print the catalog as a file for `apply`."""
    with Client(registry) as client:
        entries = [describe(each, client.versions(each.name)) for each in client.adapters()]
    if as_json:
        output.print_json({"adapters": entries})
    else:
        sys.stdout.buffer.write(write_catalog(entries).encode())


def _read(file: Path) -> list[AdapterSpec]:
    try:
        content = sys.stdin.buffer.read() if str(file) == "-" else file.read_bytes()
    except OSError as error:
        raise NotFoundError(f"cannot read {file}: {error.strerror}") from None
    with _about(str(file)):
        return read_catalog(content, file.absolute().parent)


@contextmanager
def _about(subject: str) -> Iterator[None]:
    try:
        yield
    except LorafleetError as error:
        raise type(error)(f"{subject}: {error}") from None
