"""A view of storage that asks permission before it touches any location."""

from collections.abc import Callable
from contextlib import AbstractContextManager
from dataclasses import dataclass

from lorafleet.storage.backend import Listing, Reader
from lorafleet.storage.location import Location
from lorafleet.storage.router import Storage


@dataclass(frozen=True, slots=True)
class GuardedStorage:
    storage: Storage
    #: Raises to refuse a location.
    permit: Callable[[Location], None]

    def pin(self, location: Location) -> Location:
        self.permit(location)
        return self.storage.pin(location)

    def size(self, location: Location) -> int:
        self.permit(location)
        return self.storage.size(location)

    def list(self, folder: Location) -> Listing:
        self.permit(folder)
        return self.storage.list(folder)

    def open(self, location: Location) -> AbstractContextManager[Reader]:
        self.permit(location)
        return self.storage.open(location)
