"""Brings a version's weights from storage into a file, or says why it could not."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path

from lorafleet.catalog import Version
from lorafleet.errors import (
    AccessDeniedError,
    IntegrityError,
    LorafleetError,
    NoRoomError,
    SourceNotFoundError,
    UnavailableError,
)
from lorafleet.manifest import Chunks
from lorafleet.sizes import format_size
from lorafleet.storage import Storage, parse_location
from lorafleet.worker_agent.host_tier import HostTier
from lorafleet.worker_agent.loader_messages import Outcome, Prepare, Read, Reply
from lorafleet.worker_agent.loaders import Loader, LoaderPool
from lorafleet.worker_agent.s3_settings import S3Settings

_REPAIR = "put the original back, or register the same files from another place"


@dataclass(frozen=True, slots=True)
class Spare:
    """A file that was never used, with the loader in which its pages are ready."""

    path: Path
    loader: Loader


class Downloader:
    """Its errors reach those who only select adapters, so none of them names a location."""

    def __init__(self, host: HostTier, stall_timeout: float) -> None:
        self._host = host
        self._stall_timeout = stall_timeout
        self._loaders = LoaderPool()
        self._s3 = S3Settings()

    def make_spare(self, size: int) -> Spare:
        spare = Spare(self._host.new_file(), self._loaders.take())
        spare.loader.send(Prepare(str(spare.path), size))
        return spare

    def drop_spare(self, spare: Spare) -> None:
        spare.loader.send(Prepare(str(spare.path), 0))
        spare.path.unlink(missing_ok=True)
        self._loaders.give_back(spare.loader)

    @contextmanager
    def download(
        self,
        version: Version,
        get_chunks: Callable[[], Chunks],
        spare: Spare | None,
        on_slow: Callable[[], None],
    ) -> Iterator[Path]:
        """Yield a new file while it is being filled. It is verified when the block ends.

        The spare is used up, whatever happens.
        """
        loader = spare.loader if spare else None
        path = spare.path if spare else self._host.new_file()

        def expect_progress(loader: Loader) -> bool:
            reply = loader.receive(self._stall_timeout, on_slow)
            if reply.outcome in (Outcome.PROGRESS, Outcome.VERIFIED):
                return reply.outcome is Outcome.PROGRESS
            loader.kill()
            on_slow()
            raise _explain(version, reply)

        try:
            self._host.make_space(version.size_bytes)
            settings = self._s3.current() if version.uri.startswith("s3://") else None
            read = Read(version.uri, str(path), version.size_bytes, settings)
            if loader and not loader.can_take(read):
                self._loaders.discard(loader)
                loader = None
            loader = loader or self._loaders.take(lambda idle: idle.can_take(read))
            loader.send(read)
            loader.send(get_chunks())
            expect_progress(loader)
            yield path
            while expect_progress(loader):
                pass
        except BaseException:
            if loader:
                self._loaders.discard(loader)
            path.unlink(missing_ok=True)
            self._s3.forget()
            raise
        self._loaders.give_back(loader)

    def close(self) -> None:
        self._loaders.close()


def overwritten() -> IntegrityError:
    return IntegrityError(
        f"its file in storage was overwritten after it was registered; {_REPAIR}. "
        "To serve the new content, register it as a new version"
    )


def without_location(version: Version, error: LorafleetError) -> LorafleetError:
    """What an error from storage means for a registered version."""
    if isinstance(error, SourceNotFoundError):
        if version.uri.startswith("/"):
            return IntegrityError(
                "its file was deleted after it was registered, or is on a disk that this worker "
                f"cannot reach; {_REPAIR}"
            )
        return IntegrityError(f"its file in storage was deleted after it was registered; {_REPAIR}")
    if isinstance(error, AccessDeniedError):
        return AccessDeniedError("storage denied this worker access; check the agent's credentials")
    return UnavailableError(
        "this worker cannot reach storage; check the agent's AWS_ENDPOINT_URL and network"
    )


def _explain(version: Version, reply: Reply) -> LorafleetError:
    if reply.outcome is Outcome.MISMATCH:
        return overwritten()
    if reply.outcome is Outcome.NO_SPACE:
        return NoRoomError(
            f"the host tier's file system has no {format_size(version.size_bytes)} free, although "
            "the budget has; free some, or lower --host-memory"
        )
    # The streamer gives one message for every cause, so ask storage directly.
    try:
        with Storage().open(parse_location(version.uri)) as reader:
            size = reader.size
    except LorafleetError as error:
        return without_location(version, error)
    if size != version.size_bytes:
        return overwritten()
    return UnavailableError(
        f"its file is there, but streaming it failed ({reply.detail}); "
        "if this lasts, check the network, and that AWS_REGION is the bucket's region"
    )
