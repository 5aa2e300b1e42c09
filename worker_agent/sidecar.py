"""Serves the agent's leases to other processes on a Unix socket."""

import fcntl
import logging
import os
import threading
from collections.abc import Iterator
from pathlib import Path
from typing import Any, cast

import grpc

from lorafleet.errors import InvalidArgumentError, PreconditionError
from lorafleet.sizes import MIB
from lorafleet.v1 import sidecar_pb2 as pb
from lorafleet.v1.sidecar_pb2_grpc import add_SidecarServicer_to_server
from lorafleet.wire.channels import socket_target
from lorafleet.worker_agent.daemon_pool import DaemonPool
from lorafleet.worker_agent.dispatcher import Dispatcher
from lorafleet.worker_agent.sidecar_session import Session

log = logging.getLogger(__name__)

#: Each client keeps two threads, however many leases it holds or waits for.
MAX_CLIENTS = 256
_LARGEST_RECIPE = 64 * MIB


class Sidecar:
    def __init__(self, path: Path, dispatcher: Dispatcher) -> None:
        self._dispatcher = dispatcher
        self._sessions: set[Session] = set()
        target = socket_target(path)
        self._lock_file = _claim_path(path)
        self._threads = DaemonPool("lorafleet-sidecar")
        self._server = grpc.server(
            cast(Any, self._threads),
            options=[("grpc.max_receive_message_length", _LARGEST_RECIPE)],
            maximum_concurrent_rpcs=MAX_CLIENTS,
        )
        add_SidecarServicer_to_server(cast(Any, self), self._server)
        try:
            self._server.add_insecure_port(target)
        except RuntimeError:
            os.close(self._lock_file)
            raise PreconditionError(f"cannot listen on {path}; choose another --socket") from None
        path.chmod(0o600)
        dispatcher.cache.contents.on_demote = self._tell_of_demotion
        self._server.start()
        log.info("serving leases on %s", path)

    def Attach(
        self, requests: Iterator[pb.AttachRequest], context: grpc.ServicerContext
    ) -> Iterator[pb.AttachResponse]:
        session = Session(self._dispatcher)
        self._sessions.add(session)
        threading.Thread(
            target=self._listen, args=(session, requests), name="lorafleet-session", daemon=True
        ).start()
        return session.responses()

    def Ping(self, request: pb.PingRequest, context: grpc.ServicerContext) -> pb.PingResponse:
        return pb.PingResponse()

    def close(self) -> None:
        self._server.stop(grace=None).wait()
        self._threads.shutdown()
        os.close(self._lock_file)

    def _listen(self, session: Session, requests: Iterator[pb.AttachRequest]) -> None:
        try:
            for request in requests:
                session.handle(request)
        except grpc.RpcError:  # the client has gone
            pass
        finally:
            self._sessions.discard(session)
            session.close()

    def _tell_of_demotion(self, resident_id: int) -> None:
        for session in list(self._sessions):
            session.demoted(resident_id)


def _claim_path(path: Path) -> int:
    """Lock a file beside the socket. gRPC would take over a live server's path without a word."""
    if os.path.lexists(path) and not path.is_socket():
        raise InvalidArgumentError(f"{path} exists and is not a socket; choose another --socket")
    try:
        path.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
        descriptor = os.open(f"{path}.lock", os.O_RDONLY | os.O_CREAT, 0o600)
    except OSError as error:
        raise PreconditionError(
            f"cannot listen on {path}: {error.strerror}; choose another --socket"
        ) from None
    try:
        fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
    except BlockingIOError:
        os.close(descriptor)
        raise PreconditionError(
            f"another agent is serving on {path}; stop it, or choose another --socket"
        ) from None
    return descriptor
