"""A gateway's calls to the registry about routing, which all run in the background."""

import logging
import secrets
import threading
from collections.abc import Callable
from contextlib import suppress
from itertools import count
from typing import Any, cast

import grpc

from lorafleet.closeable import Closeable
from lorafleet.errors import LorafleetError, UnknownCallError
from lorafleet.fleet.routes import RoutingUpdate
from lorafleet.routing.chooser import Chooser
from lorafleet.routing.watch import Watch
from lorafleet.timeouts import DEFAULT_TIMEOUT
from lorafleet.transport.dialer import Dialer
from lorafleet.transport.failover import FailoverChannel
from lorafleet.v1.registry_pb2 import PrefetchAdapterRequest
from lorafleet.v1.registry_pb2_grpc import AdapterRegistryStub
from lorafleet.v1.routing_pb2 import ReportRequestsRequest
from lorafleet.v1.routing_pb2_grpc import RoutingStub
from lorafleet.wire.errors import decode_error, is_about_token

log = logging.getLogger(__name__)

#: Each prefetch is an event in the registry's log, so a gateway asks for at most one this often.
_PREFETCH_SECONDS = 0.1
_REPORT_SECONDS = 1.0
_ANSWER_SECONDS = 3.0


class FleetLink(Closeable):
    """Keeps a chooser's view up to date, asks for its prefetches, and answers drains."""

    def __init__(self, chooser: Chooser, dialer: Dialer) -> None:
        self._chooser = chooser
        self._dialer = dialer
        self._channel = FailoverChannel(dialer)
        self._registry = AdapterRegistryStub(cast(grpc.Channel, self._channel))
        self._routing = RoutingStub(cast(grpc.Channel, self._channel))
        self._closed = threading.Event()
        self._has_reported = threading.Event()
        self._reporter = threading.Thread(target=self._report, name="lorafleet-drains", daemon=True)
        self._reporter.start()
        threading.Thread(target=self._prefetch, name="lorafleet-warming", daemon=True).start()
        self._watch = Watch(dialer, chooser.pool, self._apply)

    @property
    def has_view(self) -> bool:
        return self._watch.has_view

    @property
    def staleness(self) -> float:
        return self._watch.staleness()

    def wait_for_view(self) -> None:
        """Wait for the first view. It raises if no replica answers, and may be called again."""
        self._watch.wait_for_view()

    def sync(self, timeout: float | None = DEFAULT_TIMEOUT) -> None:
        self._watch.sync(timeout)

    def close(self) -> None:
        """Call it once the last request has ended, since drains then stop waiting for them."""
        self._closed.set()
        self._has_reported.set()
        self._watch.close()
        self._reporter.join(_ANSWER_SECONDS)
        self._channel.close()

    def _apply(self, update: RoutingUpdate) -> None:
        # A drain waits only for the gateways that it knows, so the first view waits to be known.
        self._has_reported.wait(_ANSWER_SECONDS + _REPORT_SECONDS)
        self._has_reported.set()
        self._chooser.apply(update)

    def _prefetch(self) -> None:
        has_failed = False
        while not self._closed.wait(_PREFETCH_SECONDS):
            if prefetch := self._chooser.next_prefetch():
                request = PrefetchAdapterRequest(ref=prefetch.ref, worker=prefetch.worker)
                try:
                    self._call(self._registry.PrefetchAdapter, request)
                    has_failed = False
                except LorafleetError as error:
                    if not has_failed and not self._closed.is_set():
                        log.warning("cannot warm %s on %s ahead of requests: %s", *prefetch, error)
                    has_failed = True

    def _report(self) -> None:
        name, numbers = secrets.token_hex(8), count(1)
        drained: set[str] = set()
        was_refused = False
        while not self._closed.is_set():
            running = self._chooser.set_drained(drained)
            request = ReportRequestsRequest(gateway=name, number=next(numbers), running=running)
            try:
                reply = self._call(self._routing.ReportRequests, request)
                drained = set(reply.drained_workers)
                self._chooser.set_alone(reply.alone)
                self._has_reported.set()
            except LorafleetError as error:  # The watch logs an outage.
                if isinstance(error, UnknownCallError) or is_about_token(error):
                    if not was_refused:
                        log.warning("a drain will not wait for this gateway's requests: %s", error)
                    drained, was_refused = set(), True
                    self._has_reported.set()
            if drained == running.keys():  # Otherwise a drain is waiting for the next report.
                self._closed.wait(_REPORT_SECONDS)
        with suppress(LorafleetError):
            last = ReportRequestsRequest(gateway=name, stopped=True)
            self._call(self._routing.ReportRequests, last, _REPORT_SECONDS)

    def _call(
        self, method: Callable[..., Any], request: object, timeout: float = _ANSWER_SECONDS
    ) -> Any:
        try:
            return method(request, timeout=timeout, metadata=self._dialer.metadata())
        except grpc.RpcError as failure:
            raise decode_error(failure, "the registry") from None
        except ValueError:  # gRPC raises this for a call on a closed channel.
            raise LorafleetError("the gateway is stopping") from None
