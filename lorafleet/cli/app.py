"""The list of commands."""

from collections.abc import Mapping
from typing import Annotated, ClassVar

import typer

from lorafleet.cli.commands import Group


class _Lorafleet(Group):
    jobs: ClassVar[Mapping[str, Mapping[str, str]]] = {
        "Run": {"serve": "serve.serve", "agent": "agent.agent"},
        "Publish": {
            "inspect": "inspect.inspect",
            "register": "publishing.register",
            "push": "publishing.push",
            "apply": "apply.apply",
            "export": "apply.export",
        },
        "Look up": {
            "list": "catalog.list_adapters",
            "show": "catalog.show",
            "resolve": "versions.resolve",
            "events": "versions.events",
        },
        "Release and change": {
            "alias": "versions.alias",
            "rollback": "versions.rollback",
            "update": "catalog.update",
            "correct": "versions.correct",
        },
        "Retire": {
            "revoke": "versions.revoke",
            "delete": "catalog.delete",
            "gc": "publishing.gc",
        },
        "Keep warm": {
            "pin": "fleet.pin",
            "unpin": "fleet.unpin",
            "prefetch": "fleet.prefetch",
            "evict": "fleet.evict",
        },
        "Look after the fleet": {
            "workers": "residency.workers",
            "inventory": "residency.inventory",
            "explain": "placement.explain",
            "drain": "placement.drain",
            "undrain": "placement.undrain",
            "forget": "placement.forget",
        },
        "Set the rules": {
            "licenses": "licenses.licenses",
            "policy": "licenses.policy",
            "base-license": "licenses.base_license",
        },
        "Let others in": {
            "create-token": "tokens.create_token",
            "tokens": "tokens.tokens",
            "revoke-token": "tokens.revoke_token",
        },
        "Set up": {
            "doctor": "doctor.doctor",
            "completion": "completion.completion",
        },
    }
    plumbing: ClassVar[Mapping[str, str]] = {"__complete": "completion.complete"}


app = typer.Typer(
    name="lorafleet",
    cls=_Lorafleet,
    add_completion=False,
    pretty_exceptions_enable=False,  # its tracebacks can show local variables, secrets included
    context_settings={"help_option_names": ["-h", "--help"]},
)


@app.callback(invoke_without_command=True)
def _root(
    context: typer.Context,
    wants_version: Annotated[bool, typer.Option("--version", help="Print the version.")] = False,
) -> None:
    """A LoRA adapter registry and GPU cache.

    Each command takes --help. To start:

        lorafleet serve &
        lorafleet agent &
        lorafleet register sql-helper ./my-adapter
        lorafleet pin sql-helper --wait
    """
    if wants_version:
        from importlib.metadata import version  # slow to import

        typer.echo(f"lorafleet {version('lorafleet')}")
        raise typer.Exit
    if context.invoked_subcommand is None:
        typer.echo(context.get_help(), err=True)
        raise typer.Exit(2)
