"""What the commands that run until they are stopped share."""

import logging
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import typer

from lorafleet.errors import PreconditionError


def setting(name: str, metavar: str, help: str) -> Any:
    """These describe a deployment, so their variables do not carry the command's name."""
    return typer.Option(envvar=f"LORAFLEET_{name}", metavar=metavar, help=help)


def start_logging() -> None:
    logging.basicConfig(format="%(asctime)s %(levelname)s %(message)s")
    logging.getLogger("lorafleet").setLevel(logging.INFO)


@contextmanager
def needs_extra(extra: str) -> Iterator[None]:
    try:
        yield
    except ModuleNotFoundError as error:
        raise PreconditionError(
            f"this command needs {error.name}; install lorafleet with its [{extra}] extra"
        ) from None
