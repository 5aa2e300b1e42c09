"""Decides which adapter has which of an engine's slots."""

from collections.abc import Collection, Hashable
from typing import Generic, TypeVar

from lorafleet.errors import NoRoomError

Key = TypeVar("Key", bound=Hashable)


class SlotTable(Generic[Key]):
    """A key keeps its slot for as long as it stays."""

    def __init__(self, size: int) -> None:
        self._size = size
        #: The least recently used comes first.
        self.slots: dict[Key, int] = {}
        self.pinned: set[Key] = set()

    def others(self, wanted: Collection[Key]) -> list[Key]:
        """The keys that could give way to `wanted`, the least recently used first."""
        return [key for key in self.slots if key not in wanted and key not in self.pinned]

    def shortfall(self, wanted: Collection[Key]) -> int:
        """How many must give way to `wanted`. Raises `NoRoomError` if too few can."""
        pins = len(self.pinned.difference(wanted))
        if len(wanted) + pins > self._size:
            raise NoRoomError(
                f"{len(wanted)} adapters are needed at once, but the engine has {self._size} slots"
                + (f", of which pins hold {pins} for others" if pins else "")
                + f"; batch fewer adapters{', unpin one,' if pins else ''} or add slots"
            )
        return max(0, len(self.slots.keys() | set(wanted)) - self._size)

    def use(self, key: Key) -> None:
        """Make the key the most recent. A new one takes the lowest free slot."""
        if key in self.slots:
            self.slots[key] = self.slots.pop(key)
        else:
            self.slots[key] = min(set(range(self._size)).difference(self.slots.values()))

    def drop(self, key: Key) -> None:
        del self.slots[key]
        self.pinned.discard(key)

    def hand_over(self, old: Key, new: Key) -> None:
        """Give `new` the slot and the pin of `old`."""
        slot, was_pinned = self.slots[old], old in self.pinned
        self.drop(old)
        self.slots.pop(new, None)
        self.slots[new] = slot
        if was_pinned:
            self.pinned.add(new)
