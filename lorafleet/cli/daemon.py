"""What the commands that run until they are stopped share."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Annotated, Any

import typer

from lorafleet.errors import PreconditionError


def setting(name: str, metavar: str, help: str) -> Any:
    """These describe a deployment, so their variables do not carry the command's name."""
    return typer.Option(envvar=f"LORAFLEET_{name}", metavar=metavar, help=help)


def _drain_seconds(seconds: float) -> float:
    if not 0 <= seconds <= 86400:
        raise typer.BadParameter("give seconds, from 0 to 86400")
    return seconds


DrainTimeout = Annotated[
    float,
    typer.Option(
        envvar="LORAFLEET_DRAIN_TIMEOUT",
        metavar="SECONDS",
        help="After SIGTERM, how long the work under way may take.",
        callback=_drain_seconds,
    ),
]


@contextmanager
def needs_extra(extra: str) -> Iterator[None]:
    try:
        yield
    except ModuleNotFoundError as error:
        raise PreconditionError(
            f"this command needs {error.name}; install lorafleet with its [{extra}] extra"
        ) from None
