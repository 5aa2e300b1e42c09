"""One connection to a sidecar, on which all of a client's requests travel."""

import threading
from collections.abc import Callable, Sequence
from functools import partial
from itertools import count
from pathlib import Path
from queue import SimpleQueue

import grpc

from lorafleet.acquiring import Request
from lorafleet.errors import LorafleetError, UnavailableError
from lorafleet.lease import Lease, Selection
from lorafleet.refs import parse_ref
from lorafleet.remote_copy import RemoteCopy
from lorafleet.strength import as_number
from lorafleet.v1 import sidecar_pb2 as pb
from lorafleet.v1.sidecar_pb2_grpc import SidecarStub
from lorafleet.wire.channels import open_socket_channel
from lorafleet.wire.errors import error_for

#: How long the agent gets, after a timeout, to say what the request was waiting for.
_EXPLANATION_SECONDS = 1.0


class Attachment:
    def __init__(self, path: Path, target: str, device_tensors: bool) -> None:
        self.ended = threading.Event()
        self._path = path
        self._device_tensors = device_tensors
        self._request_ids = count(1)
        self._lock = threading.Lock()
        self._waiting: dict[int, Request] = {}
        #: Mappings are kept between leases, until the agent says that it has evicted them.
        self._copies: dict[int, RemoteCopy] = {}
        self._outbox: SimpleQueue[pb.AttachRequest | None] = SimpleQueue()
        self._channel = open_socket_channel(target)
        messages = iter(self._outbox.get, None)
        self._call = SidecarStub(self._channel).Attach(messages, wait_for_ready=True)
        self._reader = threading.Thread(target=self._read, name="lorafleet-client", daemon=True)
        self._reader.start()

    def request(self, selections: Sequence[Selection]) -> Request:
        request_id = next(self._request_ids)
        message = pb.AttachRequest(request_id=request_id)
        message.acquire.device_tensors = self._device_tensors
        for selection in selections:
            strength = as_number(parse_ref(selection.ref).name, selection.strength)
            message.acquire.selections.add(ref=selection.ref, strength=strength)
        request = Request(partial(self._expire, request_id), partial(self._cancel, request_id))
        with self._lock:
            if self.ended.is_set():
                raise self._lost()
            self._waiting[request_id] = request
        self._outbox.put(message)
        return request

    def close(self) -> None:
        self._call.cancel()
        self._reader.join()

    def _read(self) -> None:
        error = self._lost()
        try:
            for message in self._call:
                self._receive(message)
        except grpc.RpcError:
            if self._call.code() == grpc.StatusCode.RESOURCE_EXHAUSTED:
                error = UnavailableError(f"the agent at {self._path} has too many clients")
        finally:
            with self._lock:
                self.ended.set()
                waiting, self._waiting = self._waiting, {}
            self._copies.clear()
            self._outbox.put(None)
            self._channel.close()
            for request in waiting.values():
                request.fail(error)

    def _receive(self, message: pb.AttachResponse) -> None:
        request_id = message.request_id
        match message.WhichOneof("message"):
            case "granted":
                # Also for a request that was given up: each copy is described only once.
                leases = [
                    self._lease(grant, partial(self._release, request_id, index))
                    for index, grant in enumerate(message.granted.grants)
                ]
                if request := self._take(request_id):
                    request.grant(leases)
            case "refusal":
                if request := self._take(request_id):
                    request.fail(error_for(message.refusal.reason, message.refusal.message))
            case "evicted":
                self._copies.pop(message.evicted, None)

    def _lease(self, grant: pb.Grant, release: Callable[[], None]) -> Lease:
        if grant.HasField("copy"):
            unmapped = partial(self._outbox.put, pb.AttachRequest(unmapped=grant.copy_id))
            self._copies[grant.copy_id] = RemoteCopy(grant.copy, unmapped, self.ended)
        copy = self._copies[grant.copy_id]
        return Lease(
            grant.name,
            grant.version,
            grant.digest,
            grant.strength,
            copy.path,
            copy.weights,
            release,
        )

    def _release(self, request_id: int, index: int) -> None:
        self._outbox.put(pb.AttachRequest(request_id=request_id, release=index))

    def _cancel(self, request_id: int) -> None:
        self._take(request_id)
        self._outbox.put(pb.AttachRequest(request_id=request_id, cancel=True))

    def _expire(self, request_id: int) -> None:
        self._outbox.put(pb.AttachRequest(request_id=request_id, expire=True))
        timer = threading.Timer(_EXPLANATION_SECONDS, self._give_up, [request_id])
        timer.daemon = True
        timer.start()

    def _give_up(self, request_id: int) -> None:
        if request := self._take(request_id):
            self._cancel(request_id)
            request.fail(
                UnavailableError(
                    f"no agent answers at {self._path}; "
                    "start one with `lorafleet agent --socket`, as the same user"
                )
            )

    def _take(self, request_id: int) -> Request | None:
        with self._lock:
            return self._waiting.pop(request_id, None)

    def _lost(self) -> LorafleetError:
        return UnavailableError(f"the connection to the agent at {self._path} ended; try again")
