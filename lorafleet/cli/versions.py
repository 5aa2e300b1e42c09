"""The commands on an adapter's versions and their history."""

from collections.abc import Sequence
from typing import Annotated

import typer

from lorafleet.catalog import Event
from lorafleet.cli import options, output, waits
from lorafleet.client import Client
from lorafleet.explanations import DEFAULT_WAIT
from lorafleet.licensing import UNKNOWN
from lorafleet.refs import LATEST
from lorafleet.strength import plain
from lorafleet.wire.channels import DEFAULT_REGISTRY


def resolve(
    ref: options.Ref,
    strength: Annotated[float | None, typer.Option(help="Checked against the range.")] = None,
    registry: options.Registry = DEFAULT_REGISTRY,
    as_json: options.Json = False,
) -> None:
    """Say which version and strength a request would get."""
    with Client(registry) as client:
        found = client.resolve(ref, strength)
    if as_json:
        output.print_json(found)
    else:
        output.say(f"{found.name}:{found.version} at {plain(found.strength)}, {found.digest}")


def alias(
    name: options.Name,
    alias: Annotated[str, typer.Argument(help="Such as prod, or latest.")],
    version: Annotated[int, typer.Argument(min=1, max=2**31 - 1, help="The version's number.")],
    expected_version: Annotated[
        int | None,
        typer.Option(min=0, max=2**31 - 1, help="Only if it is there now; 0: only if it is new."),
    ] = None,
    warm: waits.Warm = False,
    timeout: waits.Timeout = DEFAULT_WAIT,
    registry: options.Registry = DEFAULT_REGISTRY,
) -> None:
    """Point an alias at a version."""
    with Client(registry) as client:
        client.set_alias(
            name,
            alias,
            version,
            expected_version=expected_version,
            warm=warm,
            timeout=timeout,
            on_progress=waits.show_progress(),
        )
    output.say(f"{name}:{alias} is now version {version}")


def rollback(
    name: options.Name,
    alias: Annotated[str, typer.Argument(help="The alias to move back.")] = LATEST,
    expected_version: Annotated[
        int | None, typer.Option(min=1, max=2**31 - 1, help="Only if it is there now.")
    ] = None,
    registry: options.Registry = DEFAULT_REGISTRY,
) -> None:
    """Move an alias back to the version that it named before, skipping revoked ones."""
    if ":" in name and alias == LATEST:
        name, _, alias = name.partition(":")
    with Client(registry) as client:
        version = client.rollback(name, alias, expected_version=expected_version)
    output.say(f"{name}:{alias} is now version {version.number}")


def correct(
    ref: options.Ref,
    license: Annotated[str | None, typer.Option(help="An expression, or `unknown`.")] = None,
    base_model: Annotated[str | None, typer.Option(help="The model it was trained on.")] = None,
    source_url: Annotated[str | None, typer.Option(help="A page about where it came from.")] = None,
    registry: options.Registry = DEFAULT_REGISTRY,
    as_json: options.Json = False,
) -> None:
    """Correct a version's licence, base model or source URL."""
    if license is None and base_model is None and source_url is None:
        raise typer.BadParameter("give --license, --base-model or --source-url")
    with Client(registry) as client:
        done = client.correct(ref, license=license, base_model=base_model, source_url=source_url)
    if as_json:
        output.print_json(done)
        return
    output.warn(done.warnings)
    output.say(f"corrected {done.version.ref}; its licence is {done.version.license or UNKNOWN}")


def revoke(
    ref: options.Ref,
    reason: Annotated[str, typer.Option(help="Shown to whoever asks for it afterwards.")] = "",
    registry: options.Registry = DEFAULT_REGISTRY,
) -> None:
    """Stop a version from being served, for good."""
    with Client(registry) as client:
        version = client.revoke(ref, reason)
        aliases = client.get(version.name).aliases
    output.say(f"revoked {version.ref}")
    output.warn(
        f"{version.name}:{alias} still names it, so requests for that fail until you move the alias"
        for alias, number in aliases.items()
        if number == version.number
    )


def events(
    name: Annotated[str, typer.Argument(help="Only this adapter's.", show_default=False)] = "",
    after: Annotated[
        int | None, typer.Option(min=0, max=2**62, help="Only after this revision.")
    ] = None,
    follow: Annotated[bool, typer.Option("--follow", "-f", help="Wait for more.")] = False,
    registry: options.Registry = DEFAULT_REGISTRY,
    as_json: options.Json = False,
) -> None:
    """List who changed what, and when."""
    with Client(registry) as client:
        if follow:
            for event in client.watch(after_revision=after, name=name):
                if as_json:
                    output.print_json(event, one_line=True)
                else:
                    output.say("  ".join(map(str, _event_row(event))))
            return
        found = client.events(after_revision=after, name=name)
    if as_json:
        output.print_json(found)
    else:
        headers = ("REVISION", "TIME", "ACTOR", "NAME", "EVENT", "DETAILS")
        output.print_table(headers, map(_event_row, found), "no events")


def _event_row(event: Event) -> Sequence[object]:
    details = dict(event.details)
    if "digest" in details:
        details["digest"] = output.short_digest(details["digest"])
    return (
        event.revision,
        f"{event.create_time:%Y-%m-%d %H:%M:%S}Z",
        event.actor,
        event.name,
        event.kind,
        " ".join(" ".join(f"{key}={value}" for key, value in details.items()).split()),
    )
