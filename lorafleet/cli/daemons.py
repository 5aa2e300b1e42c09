"""The commands that run until they are stopped. Each imports its part only when it runs."""

import asyncio
import logging
import os
import signal
from collections.abc import Iterator
from contextlib import AbstractAsyncContextManager, contextmanager, suppress
from pathlib import Path
from typing import Annotated, Any

import typer

from lorafleet.errors import PreconditionError
from lorafleet.wire.channels import DEFAULT_REGISTRY


def _option(name: str, metavar: str, help: str) -> Any:
    """These describe a deployment, so their variables do not carry the command's name."""
    return typer.Option(envvar=f"LORAFLEET_{name}", metavar=metavar, help=help)


def serve(
    listen: Annotated[str, _option("LISTEN", "HOST:PORT", "Where to serve.")] = DEFAULT_REGISTRY,
    database: Annotated[
        str | None, _option("DATABASE", "URL", "postgresql://…; by default SQLite, in --data-dir.")
    ] = None,
    data_dir: Annotated[
        Path | None, _option("DATA_DIR", "DIR", "By default $XDG_DATA_HOME/lorafleet.")
    ] = None,
    allow_source: Annotated[
        list[str] | None,
        _option("ALLOW_SOURCE", "URI", "Read only below this prefix or folder; may be repeated."),
    ] = None,
) -> None:
    """Run the registry."""
    _start_logging()
    with _needs_extra("registry"):
        from lorafleet.registry.server import serving, sqlite_url

        url = database or sqlite_url(_data_folder(data_dir) / "registry.db")
        asyncio.run(_until_signalled(serving(listen, url, allow_source or ())))


def agent(
    registry: Annotated[
        str, _option("REGISTRY", "HOST:PORT[,…]", "The registry, or its replicas.")
    ] = DEFAULT_REGISTRY,
    name: Annotated[
        str | None, _option("NAME", "ID", "The worker's name; by default HOSTNAME-DEVICE.")
    ] = None,
    pool: Annotated[str, _option("POOL", "NAME", "The worker's group.")] = "default",
    device: Annotated[str, _option("DEVICE", "auto|cpu|cuda:N", "Where to cache.")] = "auto",
    device_memory: Annotated[
        str | None, _option("DEVICE_MEMORY", "SIZE", "The device tier's budget; 4GiB by default.")
    ] = None,
    host_memory: Annotated[
        str | None,
        _option("HOST_MEMORY", "SIZE", "The host tier's budget; by default twice the device's."),
    ] = None,
    unpinned_memory: Annotated[
        str | None,
        _option("UNPINNED_MEMORY", "SIZE", "What pins must leave; by default the largest version."),
    ] = None,
    host_dir: Annotated[
        Path | None, _option("HOST_DIR", "DIR", "The host tier; by default in /dev/shm.")
    ] = None,
    socket: Annotated[
        Path | None, _option("SOCKET", "PATH", "Serve engines on this Unix socket.")
    ] = None,
    max_loads: Annotated[int, _option("MAX_LOADS", "N", "Loads that run at once.")] = 4,
    stall_timeout: Annotated[
        float, _option("STALL_TIMEOUT", "SECONDS", "Kill and retry a load that stalls this long.")
    ] = 60,
) -> None:
    """Run the agent of one GPU."""
    _start_logging()
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    with _needs_extra("agent"), suppress(KeyboardInterrupt):
        from lorafleet.worker_agent import Agent

        with Agent(
            registry,
            name=name,
            pool=pool,
            device=device,
            device_memory=device_memory,
            host_memory=host_memory,
            unpinned_memory=unpinned_memory,
            host_dir=host_dir,
            socket=socket,
            max_loads=max_loads,
            stall_timeout=stall_timeout,
        ) as running:
            running.wait()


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


def _start_logging() -> None:
    logging.basicConfig(format="%(asctime)s %(levelname)s %(message)s")
    logging.getLogger("lorafleet").setLevel(logging.INFO)


@contextmanager
def _needs_extra(extra: str) -> Iterator[None]:
    try:
        yield
    except ModuleNotFoundError as error:
        raise PreconditionError(
            f"this command needs {error.name}; install lorafleet with its [{extra}] extra"
        ) from None
