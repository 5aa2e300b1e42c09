"""The folders that an engine reads, which neither an eviction nor the agent's death takes away.

An engine reads a folder again whenever it has dropped the adapter and needs it back, and vLLM
exits if the folder has gone. So each holds a hard link of its own to the weights.
"""

import errno
import json
import logging
import os
import shutil
import tempfile
import threading
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path

from lorafleet.engines.serving.export import Export
from lorafleet.errors import NoRoomError, PreconditionError, UnavailableError
from lorafleet.file_locks import try_lock
from lorafleet.lease import Lease
from lorafleet.manifest import CONFIG_FILE, WEIGHTS_FILE, Layout
from lorafleet.timeouts import DEFAULT_TIMEOUT

log = logging.getLogger(__name__)

#: Takes a layout and what to call its adapter. Raises `ModelMismatchError` for one that is refused.
Planner = Callable[[Layout, str], Export]

_PREFIX = "lorafleet-engine-"


class Folders:
    """One engine's folders, under a root that is locked while this process lives. Thread-safe."""

    def __init__(self, plan: Planner) -> None:
        self._plan = plan
        self._stamps: dict[Path, object] = {}
        self._lock = threading.Lock()
        self._root: Path | None = None
        self._descriptor: int | None = None

    def make(self, name: str, lease: Lease, timeout: float | None = DEFAULT_TIMEOUT) -> Path:
        """Write the folder for a lease's version and strength. It may wait for room."""
        adapter = f"{lease.name}:{lease.version}"
        try:
            layout = lease.layout
        except PreconditionError as error:
            raise _unreadable(adapter, error) from error
        export = self._plan(layout, adapter)
        weights = lease.path / WEIGHTS_FILE
        if export.derived:
            weights = lease.derive(export.derived, timeout)
        try:
            folder = self._own_root(lease) / name
        except OSError as error:
            raise _unreadable(adapter, error) from error
        try:
            folder.mkdir()
            _link_or_copy(weights, folder / WEIGHTS_FILE)
            (folder / CONFIG_FILE).write_text(json.dumps(export.config(lease.strength)))
            self._stamps[folder] = _stamp(folder)
        except OSError as error:
            self.remove(folder)
            raise _unreadable(adapter, error) from error
        return folder

    def is_intact(self, folder: Path) -> bool:
        """Whether it is as it was made. systemd, for one, empties /dev/shm at a logout."""
        try:
            return _stamp(folder) == self._stamps.get(folder)
        except OSError:
            return False

    def remove(self, folder: Path) -> None:
        self._stamps.pop(folder, None)
        shutil.rmtree(folder, ignore_errors=True)

    def close(self) -> None:
        with self._lock:
            self._release()

    def _release(self) -> None:
        if self._root is not None and self._descriptor is not None:
            self.remove(self._root)
            os.close(self._descriptor)
        self._root = self._descriptor = None

    def _own_root(self, lease: Lease) -> Path:
        with self._lock:
            if self._root is None or not self._root.is_dir():
                self._release()
                # Beside the agents' folders, since a link cannot leave its mount.
                host_dir = lease.path.parents[2]
                parent = host_dir if os.access(host_dir, os.W_OK) else Path(tempfile.gettempdir())
                self._root, self._descriptor = _claim(parent)
            return self._root


def _stamp(folder: Path) -> object:
    """What a write to the folder's files changes, through whichever link it comes."""
    statuses = (os.stat(f"{folder}/{file}") for file in (WEIGHTS_FILE, CONFIG_FILE))
    return [(status.st_size, status.st_mtime_ns) for status in statuses]


def _claim(parent: Path) -> tuple[Path, int]:
    """A new, locked root. Those that dead engines left are removed first."""
    for other in parent.glob(f"{_PREFIX}*"):
        with suppress(OSError):
            descriptor = _hold(other)
            shutil.rmtree(other, ignore_errors=True)
            os.close(descriptor)
    # It takes its name once it is locked, or another engine could take it for a dead one's.
    unnamed = Path(tempfile.mkdtemp(prefix=f".{_PREFIX}", dir=parent))
    descriptor = _hold(unnamed)
    return unnamed.rename(parent / unnamed.name.removeprefix(".")), descriptor


def _hold(folder: Path) -> int:
    if (descriptor := try_lock(folder, os.O_DIRECTORY)) is None:
        raise OSError(errno.EBUSY, "another engine holds its lock")
    return descriptor


def _link_or_copy(source: Path, target: Path) -> None:
    try:
        os.link(source, target)
    except OSError as error:
        if error.errno not in (errno.EXDEV, errno.EPERM):
            raise
        shutil.copyfile(source, target)


def _unreadable(adapter: str, cause: Exception) -> Exception:
    # The cause names local paths, so only the log gets it.
    log.warning("cannot prepare the files of %s: %s", adapter, cause)
    if isinstance(cause, OSError) and cause.errno == errno.ENOSPC:
        return NoRoomError(f"no space is left for the files of {adapter}; try again")
    return UnavailableError(
        f"the engine cannot reach the agent's files of {adapter}; try again, or have the "
        "operator check that both run as one user and see the host tier under one path"
    )
