"""The command that runs the registry."""

import asyncio
import os
import signal
from contextlib import AbstractAsyncContextManager
from pathlib import Path
from typing import Annotated

from lorafleet.cli.daemon import needs_extra, setting, start_logging
from lorafleet.errors import PreconditionError
from lorafleet.wire.channels import DEFAULT_REGISTRY


def serve(
    listen: Annotated[str, setting("LISTEN", "HOST:PORT", "Where to serve.")] = DEFAULT_REGISTRY,
    database: Annotated[
        str | None, setting("DATABASE", "URL", "postgresql://…; by default SQLite, in --data-dir.")
    ] = None,
    data_dir: Annotated[
        Path | None, setting("DATA_DIR", "DIR", "By default $XDG_DATA_HOME/lorafleet.")
    ] = None,
    allow_source: Annotated[
        list[str] | None,
        setting("ALLOW_SOURCE", "URI", "Read only below this prefix or folder; may be repeated."),
    ] = None,
) -> None:
    """Run the registry."""
    start_logging()
    with needs_extra("registry"):
        from lorafleet.registry.server import serving, sqlite_url

        url = database or sqlite_url(_data_folder(data_dir) / "registry.db")
        asyncio.run(_until_signalled(serving(listen, url, allow_source or ())))


async def _until_signalled(service: AbstractAsyncContextManager[object]) -> None:
    stop = asyncio.Event()
    for signum in (signal.SIGINT, signal.SIGTERM):
        asyncio.get_running_loop().add_signal_handler(signum, stop.set)
    async with service:
        await stop.wait()


def _data_folder(given: Path | None) -> Path:
    base = os.environ.get("XDG_DATA_HOME") or "~/.local/share"
    folder = (given or Path(base) / "lorafleet").expanduser().absolute()
    try:
        folder.mkdir(mode=0o700, parents=True, exist_ok=True)
    except OSError as error:
        raise PreconditionError(
            f"cannot keep data in {folder}: {error.strerror}; choose another --data-dir"
        ) from None
    return folder
