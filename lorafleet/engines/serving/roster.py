"""Decides which adapters stay in an engine: those in use, and the latest others that fit."""

from collections import Counter, OrderedDict
from typing import Generic, TypeVar

from lorafleet.lease import Lease

T = TypeVar("T")


def engine_name(lease: Lease) -> str:
    """What an engine calls a version at a strength, and keys its prefix cache by. It is no ref."""
    return f"{lease.digest.removeprefix('sha256:')}+{lease.strength!r}"


class Roster(Generic[T]):
    """The entries of one engine, by name. It has no lock and does no I/O."""

    def __init__(self, capacity: int) -> None:
        self._capacity = capacity
        self.entries: OrderedDict[str, T] = OrderedDict()
        self._users: Counter[str] = Counter()

    def enter(self, name: str) -> None:
        """Count a user of a name, which may have no entry yet."""
        self._users[name] += 1

    def leave(self, name: str) -> None:
        self._users[name] -= 1
        if not self._users[name]:
            del self._users[name]
        if name in self.entries:
            self.entries.move_to_end(name)

    def is_in_use(self, name: str) -> bool:
        return name in self._users

    def take_surplus(self) -> list[tuple[str, T]]:
        """Remove the least recently used of the idle entries, until the rest fit."""
        excess = len(self.entries) - self._capacity
        if excess <= 0:
            return []
        idle = [name for name in self.entries if not self.is_in_use(name)]
        return [(name, self.entries.pop(name)) for name in idle[:excess]]
