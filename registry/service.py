"""The handlers of the AdapterRegistry service."""

from asyncio import to_thread
from collections.abc import Callable
from contextlib import suppress

from lorafleet.catalog import Pin
from lorafleet.errors import InvalidArgumentError, NotFoundError, UnavailableError
from lorafleet.fleet import Worker
from lorafleet.refs import check_alias, check_name, parse_ref
from lorafleet.registry import edits, fields, request_fields, targeting
from lorafleet.registry.calls import Context, caller, errors_as_status, unary
from lorafleet.registry.catalog_store import CatalogStore, Written
from lorafleet.registry.edits import Edit
from lorafleet.registry.feed import Feed
from lorafleet.registry.fleet_store import FleetStore
from lorafleet.registry.paging import MAX_PAGE_SIZE, Page
from lorafleet.registry.registrar import Registrar
from lorafleet.resolving import CatalogEntry, resolve
from lorafleet.v1 import registry_pb2 as pb
from lorafleet.wire.catalog import encode_adapter, encode_event, encode_pin, encode_version
from lorafleet.wire.fleet import encode_inventory_entry, encode_worker


class AdapterRegistry:
    def __init__(
        self, catalog: CatalogStore, fleet: FleetStore, feed: Feed, registrar: Registrar
    ) -> None:
        self._catalog = catalog
        self._fleet = fleet
        self._feed = feed
        self._registrar = registrar

    @unary
    async def RegisterAdapter(
        self, request: pb.RegisterAdapterRequest, context: Context
    ) -> pb.RegisterAdapterResponse:
        done = await self._registrar.register(request_fields.submission(request), caller(context))
        await self._catch_up()
        return pb.RegisterAdapterResponse(
            adapter=encode_adapter(done.adapter),
            version=encode_version(done.version),
            warnings=done.warnings,
            created=done.created,
        )

    @unary
    async def GetAdapter(
        self, request: pb.GetAdapterRequest, context: Context
    ) -> pb.GetAdapterResponse:
        adapter = await to_thread(self._catalog.adapter, check_name(request.name))
        return pb.GetAdapterResponse(adapter=encode_adapter(adapter))

    @unary
    async def ListAdapters(
        self, request: pb.ListAdaptersRequest, context: Context
    ) -> pb.ListAdaptersResponse:
        page = Page(request.page_size, request.page_token, ["adapters"], start=("",))
        found = await to_thread(self._catalog.adapters, *page.after, page.limit)
        found, token = page.cut(found, lambda adapter: (adapter.name,))
        return pb.ListAdaptersResponse(adapters=map(encode_adapter, found), next_page_token=token)

    @unary
    async def UpdateAdapter(
        self, request: pb.UpdateAdapterRequest, context: Context
    ) -> pb.UpdateAdapterResponse:
        changes = request_fields.updated_fields(request)
        written = await self._write(
            request.name, context, lambda entry: edits.update(entry, changes, request.etag)
        )
        return pb.UpdateAdapterResponse(adapter=encode_adapter(written.after.adapter))

    @unary
    async def DeleteAdapter(
        self, request: pb.DeleteAdapterRequest, context: Context
    ) -> pb.DeleteAdapterResponse:
        await self._write(
            request.name, context, lambda entry: edits.delete(entry, request.force, request.etag)
        )
        return pb.DeleteAdapterResponse()

    @unary
    async def ListVersions(
        self, request: pb.ListVersionsRequest, context: Context
    ) -> pb.ListVersionsResponse:
        name = check_name(request.name)
        page = Page(request.page_size, request.page_token, ["versions", name], start=(0,))
        found = await to_thread(self._catalog.versions, name, *page.after, page.limit)
        found, token = page.cut(found, lambda version: (version.number,))
        return pb.ListVersionsResponse(versions=map(encode_version, found), next_page_token=token)

    @unary
    async def SetAlias(self, request: pb.SetAliasRequest, context: Context) -> pb.SetAliasResponse:
        alias = check_alias(request.alias)
        if request.version < 1:
            raise InvalidArgumentError(f"version is a number from 1 up; got {request.version}")
        expected = request.expected_version if request.HasField("expected_version") else None
        written = await self._write(
            request.name,
            context,
            lambda entry: edits.set_alias(entry, alias, request.version, expected),
        )
        return pb.SetAliasResponse(adapter=encode_adapter(written.after.adapter))

    @unary
    async def RevokeVersion(
        self, request: pb.RevokeVersionRequest, context: Context
    ) -> pb.RevokeVersionResponse:
        ref, reason = parse_ref(request.ref), fields.check_line("reason", request.reason)
        written = await self._write(ref.name, context, lambda e: edits.revoke(e, ref, reason))
        return pb.RevokeVersionResponse(version=encode_version(written.after.find(ref)))

    @unary
    async def ResolveAdapter(
        self, request: pb.ResolveAdapterRequest, context: Context
    ) -> pb.ResolveAdapterResponse:
        ref = parse_ref(request.ref)
        asked = request.strength if request.HasField("strength") else None
        try:
            version, strength = resolve(self._feed.catalog, ref, asked)
        except NotFoundError:
            await self._feed.refresh()  # another replica may have just registered it
            version, strength = resolve(self._feed.catalog, ref, asked)
        return pb.ResolveAdapterResponse(
            name=version.name,
            version=version.number,
            digest=version.digest,
            strength=strength,
            license=version.license,
        )

    @unary
    async def PinAdapter(
        self, request: pb.PinAdapterRequest, context: Context
    ) -> pb.PinAdapterResponse:
        ref, pin = request_fields.target(request)
        workers = await self._workers(pin)

        def decide(entry: CatalogEntry) -> Edit:
            targeting.check_room(entry.servable(ref), pin, workers)
            return edits.add_pin(entry, pin)

        written = await self._write(ref.name, context, decide)
        warnings = targeting.pin_warnings(written.after.find(ref), workers)
        return pb.PinAdapterResponse(pin=encode_pin(pin), warnings=warnings)

    @unary
    async def UnpinAdapter(
        self, request: pb.UnpinAdapterRequest, context: Context
    ) -> pb.UnpinAdapterResponse:
        ref, pattern = request_fields.target(request)
        written = await self._write(ref.name, context, lambda e: edits.remove_pins(e, pattern))
        lifted = edits.matching_pins(written.before, pattern)
        return pb.UnpinAdapterResponse(pins=map(encode_pin, lifted))

    @unary
    async def PrefetchAdapter(
        self, request: pb.PrefetchAdapterRequest, context: Context
    ) -> pb.PrefetchAdapterResponse:
        ref, target = request_fields.target(request)
        workers = await self._workers(target)
        targeting.check_known(target, workers)
        await self._write(ref.name, context, lambda entry: edits.prefetch(entry, target))
        return pb.PrefetchAdapterResponse(workers=[w.name for w in workers if w.connected])

    @unary
    async def EvictAdapter(
        self, request: pb.EvictAdapterRequest, context: Context
    ) -> pb.EvictAdapterResponse:
        ref, target = request_fields.target(request)
        workers = await self._workers(target)
        targeting.check_known(target, workers)
        await self._write(ref.name, context, lambda entry: edits.evict(entry, target, workers))
        return pb.EvictAdapterResponse(workers=[w.name for w in workers if w.connected])

    @unary
    async def ListWorkers(
        self, request: pb.ListWorkersRequest, context: Context
    ) -> pb.ListWorkersResponse:
        fields.check_target("", request.pool)
        page = Page(request.page_size, request.page_token, ["workers", request.pool], start=("",))
        found = await to_thread(
            self._fleet.workers, pool=request.pool, after=page.after[0], limit=page.limit
        )
        found, token = page.cut(found, lambda worker: (worker.name,))
        return pb.ListWorkersResponse(workers=map(encode_worker, found), next_page_token=token)

    @unary
    async def ListInventory(
        self, request: pb.ListInventoryRequest, context: Context
    ) -> pb.ListInventoryResponse:
        fields.check_target(request.worker, request.pool)
        name = request.name and check_name(request.name)
        filters = {"name": name, "worker": request.worker, "pool": request.pool}
        page = Page(request.page_size, request.page_token, ["inventory", filters], ("", "", 0))
        found = await to_thread(
            self._fleet.inventory, **filters, after=page.after, limit=page.limit
        )
        found, token = page.cut(found, lambda entry: (entry.worker, entry.name, entry.version))
        entries = map(encode_inventory_entry, found)
        return pb.ListInventoryResponse(entries=entries, next_page_token=token)

    @unary
    async def ListEvents(
        self, request: pb.ListEventsRequest, context: Context
    ) -> pb.ListEventsResponse:
        name = request.name and check_name(request.name)
        start = (request.after_revision,)
        page = Page(request.page_size, request.page_token, ["events", name], start)
        found = await to_thread(self._catalog.events, *page.after, page.limit, name)
        found, token = page.cut(found, lambda event: (event.revision,))
        return pb.ListEventsResponse(events=map(encode_event, found), next_page_token=token)

    async def WatchEvents(self, request: pb.WatchEventsRequest, context: Context) -> None:
        async with errors_as_status(context):
            name = request.name and check_name(request.name)
            revision = request.after_revision
            while True:
                position = self._feed.position
                events = await to_thread(self._catalog.events, revision, MAX_PAGE_SIZE, name)
                for event in events:
                    await context.write(pb.WatchEventsResponse(event=encode_event(event)))
                    revision = event.revision
                if len(events) < MAX_PAGE_SIZE:
                    await self._feed.moved_from(position)

    async def _write(
        self, name: str, context: Context, decide: Callable[[CatalogEntry], Edit]
    ) -> Written:
        written = await to_thread(self._catalog.write, check_name(name), caller(context), decide)
        await self._catch_up()
        return written

    async def _catch_up(self) -> None:
        """Let the writer read its own write. If this is skipped, the feed's next poll does it."""
        with suppress(UnavailableError):
            await self._feed.refresh()

    async def _workers(self, target: Pin) -> list[Worker]:
        return await to_thread(self._fleet.workers, name=target.worker, pool=target.pool)
