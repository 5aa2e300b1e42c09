"""The parts of the registry that every group of handlers works with."""

from asyncio import to_thread
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass

from lorafleet.errors import UnavailableError
from lorafleet.refs import check_name
from lorafleet.registry.calls import Context, caller
from lorafleet.registry.catalog_store import CatalogStore, Written
from lorafleet.registry.edits import Edit
from lorafleet.registry.event_store import EventStore
from lorafleet.registry.feed import Feed
from lorafleet.registry.fleet_store import FleetStore
from lorafleet.registry.license_store import LicenseStore
from lorafleet.registry.registrar import Registrar
from lorafleet.resolving import CatalogEntry


@dataclass(frozen=True, eq=False)
class Handlers:
    catalog: CatalogStore
    events: EventStore
    licenses: LicenseStore
    fleet: FleetStore
    feed: Feed
    registrar: Registrar

    async def write(
        self,
        name: str,
        context: Context,
        decide: Callable[[CatalogEntry], Edit],
        validate_only: bool = False,
    ) -> Written:
        written = await to_thread(
            self.catalog.write, check_name(name), caller(context), decide, validate_only
        )
        await self.catch_up()
        return written

    async def catch_up(self) -> None:
        """Let the writer read its own write. If this is skipped, the feed's next poll does it."""
        with suppress(UnavailableError):
            await self.feed.refresh()
