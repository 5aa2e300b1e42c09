"""What a router remembers of the requests that it has routed. Its clock ticks once for each."""

import math
from collections import OrderedDict, deque
from collections.abc import Iterable
from dataclasses import dataclass

from lorafleet.routing.members import Member

#: Each worker's share of the window, which is this many requests times the number of workers.
SHARE = 32
#: The most digests whose past is kept.
_REMEMBERED = 65_536


@dataclass(slots=True)
class _Demand:
    """Requests for one digest come in bursts: runs with no long pause in them."""

    last_tick: int
    bursts: int = 0
    burst_length: int = 0


class Traffic:
    def __init__(self) -> None:
        self.tick = 0
        self.window = SHARE
        self._recent: deque[Member] = deque()
        self._demand: OrderedDict[str, _Demand] = OrderedDict()
        self._bursts = 1

    def arrive(self, digests: Iterable[str], workers: int) -> None:
        """Note a request, and make room for it in the window."""
        self.tick += 1
        self.window = SHARE * workers
        while len(self._recent) >= self.window:
            self._recent.popleft().load -= 1
        for digest in digests:
            demand = self._demand.pop(digest, None) or _Demand(self.tick)
            if not demand.bursts or self.tick - demand.last_tick > self.window // 8:
                demand.bursts += 1
                demand.burst_length = 0
                self._bursts += 1
            demand.burst_length += 1
            demand.last_tick = self.tick
            self._demand[digest] = demand
        while len(self._demand) > _REMEMBERED:
            self._demand.popitem(last=False)

    def assign(self, member: Member) -> None:
        self._recent.append(member)
        member.load += 1
        member.momentum, member.momentum_tick = self._momentum(member) + 1, self.tick

    def coming_load(self, member: Member) -> float:
        """Halfway between its load now, and the load to which its latest requests point."""
        return (member.load + 2 * self._momentum(member)) / 2

    def expected_burst(self, digests: Iterable[str]) -> float:
        """How many more requests to expect. Bursts have a heavy tail: a long one tends to go on."""
        so_far = max((self._demand[digest].burst_length for digest in digests), default=0)
        return so_far + self.tick / self._bursts

    def worth(self, digest: str, last_sent: int) -> float:
        """From 0 to 1, how likely a copy is to be wanted again.

        Coming back is evidence of popularity, and the length of a burst is not: that is one user.
        """
        demand = self._demand.get(digest)
        patience = ((demand.bursts if demand else 1) - 0.5) * self.window
        return patience / (patience + self.tick - last_sent)

    def _momentum(self, member: Member) -> float:
        """It settles at half the load under steady traffic."""
        return member.momentum * math.exp(2 * (member.momentum_tick - self.tick) / self.window)
