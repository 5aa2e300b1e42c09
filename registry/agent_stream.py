"""The handlers of the AgentStream service."""

import asyncio
import logging
import uuid
from collections.abc import AsyncIterator
from contextlib import suppress
from datetime import UTC, datetime, timedelta

from lorafleet.catalog import Event
from lorafleet.errors import InvalidArgumentError, UnavailableError
from lorafleet.refs import check_fleet_name
from lorafleet.registry import fields
from lorafleet.registry.calls import Context, errors_as_status, unary
from lorafleet.registry.catalog_store import CatalogStore
from lorafleet.registry.edits import HINT_KINDS, hint_target
from lorafleet.registry.feed import Feed
from lorafleet.registry.fleet_store import FleetStore
from lorafleet.registry.manifest_cache import ManifestCache
from lorafleet.v1 import agent_stream_pb2 as pb
from lorafleet.wire.fleet import decode_report, decode_worker
from lorafleet.wire.updates import decode_position, encode_update

log = logging.getLogger(__name__)

HINT_LIFETIME = timedelta(seconds=60)


class AgentStream:
    def __init__(self, catalog: CatalogStore, fleet: FleetStore, feed: Feed) -> None:
        self._manifests = ManifestCache(catalog)
        self._fleet = fleet
        self._feed = feed

    async def Subscribe(
        self, requests: AsyncIterator[pb.SubscribeRequest], context: Context
    ) -> None:
        async with errors_as_status(context):
            first = await anext(aiter(requests), None)
            if first is None or not first.HasField("hello"):
                raise InvalidArgumentError("the first message of a stream must be a hello")
            await _Subscriber(first.hello, context, self._fleet, self._feed).serve(requests)

    @unary
    async def GetManifest(
        self, request: pb.GetManifestRequest, context: Context
    ) -> pb.GetManifestResponse:
        return await self._manifests.response(fields.check_line("digest", request.digest))


class _Subscriber:
    """One agent's stream."""

    def __init__(self, hello: pb.Hello, context: Context, fleet: FleetStore, feed: Feed) -> None:
        self._hello = hello
        self._worker = decode_worker(hello.worker)
        check_fleet_name(self._worker.name, "worker")
        check_fleet_name(self._worker.pool, "pool")
        self._context = context
        self._fleet = fleet
        self._feed = feed
        self._stream_id = uuid.uuid4().hex
        self._position = decode_position(hello.position) if hello.HasField("position") else None
        self._hinted_revision = hello.position.revision
        self._writing = asyncio.Lock()

    async def serve(self, requests: AsyncIterator[pb.SubscribeRequest]) -> None:
        hello, name = self._hello, self._worker.name
        await self._feed.refresh()
        if not hello.resuming:  # earlier hints were for an earlier run of this worker
            self._hinted_revision = self._feed.position.revision
        await asyncio.to_thread(
            self._fleet.join,
            self._worker,
            hello.instance,
            self._stream_id,
            hello.resuming,
            decode_report(hello.report),
        )
        log.info("worker %s connected", name)
        tasks = [asyncio.create_task(self._listen(requests)), asyncio.create_task(self._follow())]
        try:
            done, _ = await asyncio.wait(tasks, return_when=asyncio.FIRST_COMPLETED)
            for task in done:
                task.result()
        finally:
            for task in tasks:
                task.cancel()
            log.info("worker %s disconnected", name)
            await asyncio.gather(*tasks, return_exceptions=True)
            with suppress(UnavailableError):  # its silence will tell instead
                await asyncio.to_thread(self._fleet.leave, name, self._stream_id)

    async def _listen(self, requests: AsyncIterator[pb.SubscribeRequest]) -> None:
        async for request in requests:
            if request.HasField("report"):
                await asyncio.to_thread(
                    self._fleet.report,
                    self._worker.name,
                    self._hello.instance,
                    self._stream_id,
                    decode_report(request.report),
                )
            elif request.HasField("sync"):
                await self._feed.refresh()
                async with self._writing:
                    await self._send_news()
                    await self._context.write(pb.SubscribeResponse(synced=request.sync))

    async def _follow(self) -> None:
        while True:
            async with self._writing:
                await self._send_news()
            assert self._position is not None
            await self._feed.moved_from(self._position)

    async def _send_news(self) -> None:
        if self._position == self._feed.position:
            return
        update = self._feed.update_from(self._position, self._worker.pool)
        hints = filter(self._is_our_hint, self._feed.events_after(self._hinted_revision))
        self._position, self._hinted_revision = update.position, update.position.revision
        for page in encode_update(update):
            await self._context.write(pb.SubscribeResponse(update=page))
        for event in hints:
            hint = pb.Hint(action=HINT_KINDS[event.kind], ref=event.details["ref"])
            await self._context.write(pb.SubscribeResponse(hint=hint))

    def _is_our_hint(self, event: Event) -> bool:
        return (
            event.kind in HINT_KINDS
            and datetime.now(UTC) - event.create_time < HINT_LIFETIME
            and hint_target(event).applies_to(self._worker.name, self._worker.pool)
        )
