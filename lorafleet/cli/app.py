"""The list of commands."""

import functools
from collections.abc import Callable
from importlib.metadata import version
from typing import Annotated, Any

import typer

from lorafleet.cli import (
    agent,
    apply,
    catalog,
    fleet,
    inspect,
    licenses,
    placement,
    publishing,
    serve,
    versions,
)
from lorafleet.cli.output import complain
from lorafleet.errors import LorafleetError
from lorafleet.refs import quoted

app = typer.Typer(
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,  # its tracebacks can show local variables, secrets included
    context_settings={"auto_envvar_prefix": "LORAFLEET", "help_option_names": ["-h", "--help"]},
)


def _print_version(wanted: bool) -> None:
    if wanted:
        typer.echo(f"lorafleet {version('lorafleet')}")
        raise typer.Exit


@app.callback()
def _root(
    _version: Annotated[
        bool,
        typer.Option(
            "--version",
            callback=_print_version,
            allow_from_autoenv=False,
            help="Print the version.",
        ),
    ] = False,
) -> None:
    """A LoRA adapter registry and GPU cache."""


def _refusals_exit_with_1(command: Callable[..., None]) -> Callable[..., None]:
    @functools.wraps(command)
    def run(**arguments: Any) -> None:
        try:
            command(**arguments)
        except LorafleetError as error:
            complain("error", str(error))
            raise typer.Exit(1) from None
        except UnicodeEncodeError as error:
            # Python keeps an argument's or a path's stray bytes, which no message can carry.
            raise typer.BadParameter(
                f"{quoted(error.object)} is not UTF-8 text; type it again, or rename the folder"
            ) from None

    return run


_COMMANDS: dict[str, dict[str, Callable[..., None]]] = {
    "Run": {"serve": serve.serve, "agent": agent.agent},
    "Adapters": {
        "inspect": inspect.inspect,
        "register": publishing.register,
        "push": publishing.push,
        "list": catalog.list_adapters,
        "show": catalog.show,
        "update": catalog.update,
        "delete": catalog.delete,
        "apply": apply.apply,
        "export": apply.export,
        "gc": publishing.gc,
    },
    "Versions": {
        "resolve": versions.resolve,
        "alias": versions.alias,
        "rollback": versions.rollback,
        "correct": versions.correct,
        "revoke": versions.revoke,
        "events": versions.events,
    },
    "Licences": {
        "licenses": licenses.licenses,
        "policy": licenses.policy,
        "base-license": licenses.base_license,
    },
    "Fleet": {
        "pin": fleet.pin,
        "unpin": fleet.unpin,
        "prefetch": fleet.prefetch,
        "evict": fleet.evict,
        "workers": fleet.workers,
        "inventory": fleet.inventory,
        "explain": placement.explain,
        "drain": placement.drain,
        "undrain": placement.undrain,
        "forget": placement.forget,
    },
}

for _panel, _commands in _COMMANDS.items():
    for _name, _command in _commands.items():
        app.command(_name, rich_help_panel=_panel)(_refusals_exit_with_1(_command))
