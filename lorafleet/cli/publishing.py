"""The commands that bring files into the catalog, or clear them out of the store."""

import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Annotated

import typer
from rich import progress
from rich.console import Console

from lorafleet.catalog import Registration
from lorafleet.cli import options, output, waits
from lorafleet.client import Client
from lorafleet.explanations import DEFAULT_WAIT
from lorafleet.sizes import format_size
from lorafleet.wire.channels import DEFAULT_REGISTRY

FromFiles = Annotated[str, typer.Option(help="By default, what the files say.")]
SourceUrl = Annotated[str, typer.Option(help="A page about where it came from.")]
Description = Annotated[str, typer.Option(help="Free text for people.")]
Alpha = Annotated[float | None, typer.Option(help="In place of the files' own alpha.")]
Stage = Annotated[bool, typer.Option("--stage", help="Move no alias.")]


def register(
    name: options.Name,
    uri: Annotated[str, typer.Argument(help="Its folder or weights file: a URI or a path.")],
    license: FromFiles = "",
    base_model: FromFiles = "",
    source_url: SourceUrl = "",
    description: Description = "",
    label: options.Labels = None,
    default_strength: options.DefaultStrength = None,
    min_strength: options.MinStrength = None,
    max_strength: options.MaxStrength = None,
    alpha: Alpha = None,
    stage: Stage = False,
    warm: waits.Warm = False,
    timeout: waits.Timeout = DEFAULT_WAIT,
    copy: Annotated[bool, typer.Option("--copy", help="Keep a copy in the store.")] = False,
    dry_run: options.DryRun = False,
    registry: options.Registry = DEFAULT_REGISTRY,
    as_json: options.Json = False,
) -> None:
    """Check an adapter's files, and record them as its next version."""
    with Client(registry) as client:
        done = client.register(
            name,
            uri,
            license=license,
            base_model=base_model,
            source_url=source_url,
            description=description,
            labels=options.parse_labels(label),
            default_strength=default_strength,
            min_strength=min_strength,
            max_strength=max_strength,
            alpha=alpha,
            stage=stage,
            warm=warm,
            timeout=timeout,
            on_progress=waits.show_progress(),
            copy=copy,
            validate_only=dry_run,
        )
    _print_registration(done, dry_run=dry_run, as_json=as_json)


def push(
    name: options.Name,
    path: Annotated[str, typer.Argument(help="Its folder or weights file, on this machine.")],
    license: FromFiles = "",
    base_model: FromFiles = "",
    source_url: SourceUrl = "",
    description: Description = "",
    label: options.Labels = None,
    default_strength: options.DefaultStrength = None,
    min_strength: options.MinStrength = None,
    max_strength: options.MaxStrength = None,
    alpha: Alpha = None,
    stage: Stage = False,
    warm: waits.Warm = False,
    timeout: waits.Timeout = DEFAULT_WAIT,
    dry_run: options.DryRun = False,
    registry: options.Registry = DEFAULT_REGISTRY,
    as_json: options.Json = False,
) -> None:
    """Upload an adapter to the registry's store, as its next version."""
    with Client(registry) as client, _progress_bar() as advance:
        done = client.push(
            name,
            path,
            progress=advance,
            license=license,
            base_model=base_model,
            source_url=source_url,
            description=description,
            labels=options.parse_labels(label),
            default_strength=default_strength,
            min_strength=min_strength,
            max_strength=max_strength,
            alpha=alpha,
            stage=stage,
            warm=warm,
            timeout=timeout,
            on_progress=waits.show_progress(),
            validate_only=dry_run,
        )
    _print_registration(done, dry_run=dry_run, as_json=as_json)


def gc(
    dry_run: options.DryRun = False,
    registry: options.Registry = DEFAULT_REGISTRY,
    as_json: options.Json = False,
) -> None:
    """Remove the store's copies that no version refers to. Your own files are never touched."""
    with Client(registry) as client:
        removed = client.collect_garbage(validate_only=dry_run)
    if as_json:
        output.print_json(removed)
        return
    for copy in removed:
        output.say(f"{'would remove' if dry_run else 'removed'} {copy.uri}")
    size = format_size(sum(copy.size_bytes for copy in removed))
    output.say(f"{size} in all" if removed else "nothing to remove")


@contextmanager
def _progress_bar() -> Iterator[Callable[[int, int], None]]:
    with progress.Progress(
        progress.TextColumn("{task.description}"),
        progress.BarColumn(),
        progress.DownloadColumn(binary_units=True),
        progress.TransferSpeedColumn(),
        console=Console(stderr=True),
        transient=True,
        disable=not sys.stderr.isatty(),
    ) as bar:
        task = bar.add_task("uploading", total=None)

        def advance(sent: int, total: int) -> None:
            phase = "uploading" if sent < total else "checking and storing"
            bar.update(task, completed=sent, total=total, description=phase)

        yield advance


def _print_registration(done: Registration, *, dry_run: bool, as_json: bool) -> None:
    if as_json:
        output.print_json(done)
        return
    output.warn(done.warnings)
    version = done.version
    verb = "known" if not done.created else "would register" if dry_run else "registered"
    size = format_size(version.size_bytes)
    output.say(f"{verb} {version.ref}: rank {version.rank}, {size}, {version.digest}")
