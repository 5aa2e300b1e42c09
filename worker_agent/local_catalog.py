"""The agent's copy of the catalog, saved so that a restart needs no registry."""

import hashlib
import logging
import threading
import time
from collections.abc import Sequence
from pathlib import Path

from google.protobuf.message import DecodeError

from lorafleet.catalog import Version
from lorafleet.errors import LorafleetError
from lorafleet.resolving import CatalogEntry, CatalogUpdate, LogPosition
from lorafleet.v1 import agent_stream_pb2 as pb
from lorafleet.wire.updates import decode_update, encode_update

log = logging.getLogger(__name__)

_CHECKSUM_SIZE = hashlib.sha256().digest_size


class LocalCatalog:
    """Any thread may read `entries` without a lock, since an entry is replaced, never changed."""

    def __init__(self, folder: Path, registries: Sequence[str]) -> None:
        self.entries: dict[str, CatalogEntry] = {}
        #: None until the registry, or a saved copy, has given us a catalog.
        self.position: LogPosition | None = None
        # A worker that is pointed at another fleet must not serve the old fleet's names.
        fleet = hashlib.sha256(",".join(sorted(registries)).encode()).hexdigest()[:16]
        self._path = folder / f"catalog-{fleet}"
        self._lock = threading.Lock()
        self._unsaved = threading.Event()
        self._closed = threading.Event()
        self._saved_position: LogPosition | None = None
        self._restore()
        self._thread = threading.Thread(target=self._keep_saved, name="lorafleet-save", daemon=True)
        self._thread.start()

    def apply(self, update: CatalogUpdate) -> tuple[set[str], list[Version]]:
        """Returns the names that were touched, and the versions that may no longer be served."""
        fresh = {entry.adapter.name: entry for entry in update.entries}
        gone = self.entries.keys() - fresh.keys() if update.snapshot else set(update.removed)
        touched = fresh.keys() | gone
        retired = [
            version
            for name in touched & self.entries.keys()
            for version in self.entries[name].versions.values()
            if version.revoked_reason is None and not _still_serves(fresh.get(name), version)
        ]
        with self._lock:
            self.entries.update(fresh)
            for name in gone:
                self.entries.pop(name, None)
            self.position = update.position
        self._unsaved.set()
        return touched, retired

    def close(self) -> None:
        self._closed.set()
        self._unsaved.set()
        self._thread.join()

    def _restore(self) -> None:
        for other in self._path.parent.glob("catalog-*"):
            if other != self._path:
                other.unlink()
        if not self._path.exists():
            return
        saved = self._path.read_bytes()
        checksum, body = saved[:_CHECKSUM_SIZE], saved[_CHECKSUM_SIZE:]
        try:
            if hashlib.sha256(body).digest() != checksum:
                raise DecodeError("its checksum is wrong")
            self.apply(decode_update([pb.CatalogUpdate.FromString(body)]))
        except (DecodeError, LorafleetError) as error:
            log.warning("ignoring the saved catalog %s: %s", self._path, error)

    def _keep_saved(self) -> None:
        while not self._closed.is_set():
            self._unsaved.wait()
            self._unsaved.clear()
            started = time.monotonic()
            self._save()
            self._closed.wait(20 * (time.monotonic() - started))  # at most 5% of a core
        self._save()

    def _save(self) -> None:
        with self._lock:
            position, entries = self.position, tuple(self.entries.values())
        if position is None or position == self._saved_position:
            return
        # Protobuf reads messages that are joined end to end as one.
        pages = encode_update(CatalogUpdate(position, entries, snapshot=True))
        body = b"".join(page.SerializeToString() for page in pages)
        partial = self._path.with_suffix(".partial")
        try:
            partial.write_bytes(hashlib.sha256(body).digest() + body)
            partial.replace(self._path)
            self._saved_position = position
        except OSError as error:
            log.warning("cannot save the catalog: %s", error)
            self._path.unlink(missing_ok=True)  # an older copy could undo a revocation


def _still_serves(entry: CatalogEntry | None, old: Version) -> bool:
    new = entry.versions.get(old.number) if entry else None
    return new is not None and new.digest == old.digest and new.revoked_reason is None
