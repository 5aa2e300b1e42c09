"""The catalog and the fleet at one moment, as placing and explaining read them. No I/O."""

from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass, field
from typing import NamedTuple

from lorafleet.catalog import Pin, Version
from lorafleet.errors import LicenseError, ModelMismatchError, NoRoomError
from lorafleet.fleet import State, Tier, Worker
from lorafleet.licensing import Licensing
from lorafleet.refs import has_prefix, parse_ref
from lorafleet.resolving import CatalogEntry


class Holding(NamedTuple):
    """What a worker last said of one version, whether or not it is silent now."""

    state: str = ""
    tier: str | None = None
    pinned: bool = False
    error: str = ""
    error_reason: str = ""
    rollout: str = ""

    @property
    def is_warm(self) -> bool:
        return self.state == State.RESIDENT and self.tier == Tier.DEVICE

    @property
    def has_failed(self) -> bool:
        return self.state == State.FAILED

    @property
    def lacks_room(self) -> bool:
        return self.error_reason == NoRoomError.reason

    @property
    def was_banned(self) -> bool:
        """The catalog, not this, says whether the ban still holds."""
        return self.error_reason == LicenseError.reason

    @property
    def is_misfit(self) -> bool:
        return self.error_reason == ModelMismatchError.reason


NOTHING = Holding()

#: By an adapter's name and a version's number, and then by worker.
Holdings = Mapping[tuple[str, int], Mapping[str, Holding]]


class Order(NamedTuple):
    """A pin, with the version that it names now."""

    pin: Pin
    version: Version


@dataclass(frozen=True, slots=True)
class FleetView:
    catalog: Mapping[str, CatalogEntry]
    licensing: Licensing
    workers: Mapping[str, Worker]
    #: Whole for the adapters in question. Of the others, failures are enough.
    holdings: Holdings
    _permitted: dict[tuple[str, str, str], bool] = field(default_factory=dict, init=False)
    _misfits: dict[str, dict[tuple[str, str], str]] = field(default_factory=dict, init=False)

    def holders(self, version: Version) -> Mapping[str, Holding]:
        return self.holdings.get((version.name, version.number), {})

    def permits(self, pool: str, version: Version) -> bool:
        key = (pool, version.license, version.base_model)
        if key not in self._permitted:
            self._permitted[key] = self.licensing.terms(pool).refusal(version) is None
        return self._permitted[key]

    def admits(self, worker: Worker, version: Version) -> bool:
        """Whether both its pool's licence policy and its token let the worker have the version."""
        return has_prefix(version.name, worker.prefix) and self.permits(worker.pool, version)

    def may_load(self, worker: Worker, version: Version) -> bool:
        return version.revoked_reason is None and self.admits(worker, version)

    def misfit_twin(self, worker: Worker, version: Version) -> str | None:
        """A worker whose word that the version does not fit holds for this one too, or is its own.

        Without that, a pin would try each worker of the wrong model in turn. An agent speaks
        for its own pool only.
        """
        holders = self.holders(version)
        if holders.get(worker.name, NOTHING).is_misfit:
            return worker.name
        # Saved copies of base weights can fit one model and not another of the same shapes.
        if not worker.base_shapes or version.device_bytes != version.size_bytes:
            return None
        if version.ref not in self._misfits:
            self._misfits[version.ref] = {
                (self.workers[name].pool, self.workers[name].base_shapes): name
                for name, held in holders.items()
                if held.is_misfit and name in self.workers
            }
        return self._misfits[version.ref].get((worker.pool, worker.base_shapes))

    def is_ready(self, worker: str, version: Version) -> bool:
        """Whether the worker says, as of now, that a pin holds the version on its device."""
        held = self.holders(version).get(worker, NOTHING)
        return held.pinned and held.is_warm and self.workers[worker].connected


def orders(entries: Iterable[CatalogEntry]) -> Iterator[Order]:
    for entry in entries:
        for pin in entry.adapter.pins:
            yield Order(pin, entry.find(parse_ref(pin.ref)))
