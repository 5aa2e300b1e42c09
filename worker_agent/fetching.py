"""Gets one version into the host tier, from the nearest place that has it."""

import logging
import mmap
import os
import time
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

from lorafleet.catalog import Version
from lorafleet.errors import LorafleetError, NoRoomError, UnusableFileError
from lorafleet.hashing import Chunks
from lorafleet.manifest import WEIGHTS_FILE, Layout, Manifest
from lorafleet.scan import scan
from lorafleet.storage import Storage, parse_location
from lorafleet.worker_agent.devices import Device, Staged
from lorafleet.worker_agent.downloading import Downloader, Spare, overwritten, without_location
from lorafleet.worker_agent.host_tier import HostTier, is_sealed

log = logging.getLogger(__name__)

_PEER_POLL_SECONDS = 0.01


@dataclass(frozen=True, slots=True)
class HostCopy:
    """A verified version in the host tier."""

    folder: Path
    weights_file: str
    size: int
    layout: Layout
    staged: Staged
    was_downloaded: bool

    def is_intact(self) -> bool:
        return is_sealed(self.weights_file, self.size)


@dataclass(slots=True)
class Attempt:
    """One try at fetching a version."""

    version: Version
    #: Set to None by whoever takes it.
    spare: Spare | None
    #: Says that this attempt is waiting rather than working, so that another may start.
    on_slow: Callable[[], None]
    is_wanted: Callable[[], bool]


class Fetcher:
    def __init__(
        self,
        host: HostTier,
        device: Device,
        downloader: Downloader,
        ask_registry: Callable[[str], Manifest | None],
        peer_timeout: float,
    ) -> None:
        self._host = host
        self._device = device
        self._downloader = downloader
        self._ask_registry = ask_registry
        self._peer_timeout = peer_timeout

    def fetch(self, attempt: Attempt) -> HostCopy:
        try:
            manifest = self._manifest(attempt)
            rejected: set[Path] = set()
            give_up_on_peer = time.monotonic() + self._peer_timeout
            while True:
                if copy := self._adopt(attempt, manifest, rejected):
                    return copy
                with self._host.download_lock(attempt.version.digest) as is_ours:
                    # A peer that is frozen, not dead, would keep its lock for ever.
                    if is_ours or time.monotonic() > give_up_on_peer:
                        adopted = self._adopt(attempt, manifest, rejected)
                        return adopted or self._download(attempt, manifest)
                if not attempt.is_wanted():
                    raise LorafleetError("nobody is waiting for it any more")
                self._drop_spare(attempt)
                attempt.on_slow()
                time.sleep(_PEER_POLL_SECONDS)
        except OSError as error:
            raise NoRoomError(
                f"cannot write to the host tier ({error.strerror}); check the agent's --host-dir"
            ) from None
        finally:
            self._drop_spare(attempt)

    def _manifest(self, attempt: Attempt) -> Manifest:
        """The registry's; while that is away, one made again from files with the same digest."""
        version = attempt.version
        if manifest := self._ask_registry(version.digest):
            return manifest
        attempt.on_slow()
        for copy in self._host.copies(version.digest):
            with suppress(LorafleetError):
                return _rescan(version, str(copy / WEIGHTS_FILE))
        return _rescan(version, version.uri)

    def _adopt(self, attempt: Attempt, manifest: Manifest, rejected: set[Path]) -> HostCopy | None:
        for copy in set(self._host.copies(attempt.version.digest)) - rejected:
            try:
                link = self._host.link(copy)
            except FileNotFoundError:  # it is being published, or evicted
                continue
            except OSError:
                rejected.add(copy)
                continue
            self._drop_spare(attempt)
            try:
                if _holds(link, manifest.chunks):
                    return self._publish(link, attempt.version, manifest, was_downloaded=False)
            finally:
                link.unlink(missing_ok=True)
            log.warning("not adopting %s: it does not match its registered hashes", copy)
            rejected.add(copy)
        return None

    def _download(self, attempt: Attempt, manifest: Manifest) -> HostCopy:
        spare, attempt.spare = attempt.spare, None
        file = self._downloader.download(attempt.version, manifest.chunks, spare, attempt.on_slow)
        try:
            return self._publish(file, attempt.version, manifest, was_downloaded=True)
        finally:
            file.unlink(missing_ok=True)

    def _publish(
        self, file: Path, version: Version, manifest: Manifest, *, was_downloaded: bool
    ) -> HostCopy:
        folder = self._host.publish(file, version.digest, manifest.config)
        weights, size, layout = folder / WEIGHTS_FILE, version.size_bytes, manifest.layout
        try:
            staged = self._device.stage(weights, size, layout)
        except BaseException:
            self._host.remove(folder)
            raise
        return HostCopy(folder, str(weights), size, layout, staged, was_downloaded)

    def _drop_spare(self, attempt: Attempt) -> None:
        spare, attempt.spare = attempt.spare, None
        if spare:
            self._downloader.drop_spare(spare)


def _rescan(version: Version, uri: str) -> Manifest:
    try:
        files = scan(Storage(), parse_location(uri), alpha=version.alpha)
    except UnusableFileError:
        raise overwritten() from None
    except LorafleetError as error:
        raise without_location(version, error) from None
    if files.digest != version.digest:
        raise overwritten()
    return files.manifest


def _holds(path: Path, chunks: Chunks) -> bool:
    """Whether a file that was found lying about is a plain one with the registered bytes."""
    if path.is_symlink() or not path.is_file() or not os.access(path, os.R_OK | os.W_OK):
        return False
    with path.open("rb") as file:
        if os.fstat(file.fileno()).st_size != chunks.file_size:
            return False
        with mmap.mmap(file.fileno(), 0, prot=mmap.PROT_READ) as memory, memoryview(memory) as view:
            return chunks.match(view, 0, chunks.file_size)
