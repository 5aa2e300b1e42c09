"""Errors as gRPC statuses, and back."""

from collections.abc import Iterator
from typing import Any, TypeGuard, cast

import grpc
from google.rpc import error_details_pb2, status_pb2
from grpc_status import rpc_status

from lorafleet.errors import (
    AccessDeniedError,
    DeadlineError,
    LorafleetError,
    UnauthenticatedError,
    UnavailableError,
    UnknownCallError,
)

_DOMAIN = "lorafleet"
# A status travels in trailers, twice over, and clients drop trailers beyond 8 KiB.
_MAX_MESSAGE_BYTES = 1500


def encode_error(error: LorafleetError) -> grpc.Status:
    message = str(error).encode(errors="replace")
    if len(message) > _MAX_MESSAGE_BYTES:
        # The advice comes last, so the cut is in the middle.
        message = message[: _MAX_MESSAGE_BYTES - 505] + " … ".encode() + message[-500:]
    status = status_pb2.Status(
        code=grpc.StatusCode[error.code].value[0], message=message.decode(errors="ignore")
    )
    status.details.add().Pack(error_details_pb2.ErrorInfo(reason=error.reason, domain=_DOMAIN))
    return cast(grpc.Status, rpc_status.to_status(status))


def decode_error(failure: grpc.RpcError, peer: str) -> LorafleetError:
    """The error that a call raised on the server, or what became of the call to `peer`."""
    call = cast(Any, failure)
    status = rpc_status.from_call(call)
    for detail in status.details if status else ():
        info = error_details_pb2.ErrorInfo()
        if detail.Unpack(info) and info.domain == _DOMAIN:
            return error_for(info.reason, call.details())
    if call.code() in (grpc.StatusCode.UNAVAILABLE, grpc.StatusCode.CANCELLED):
        return UnavailableError(
            f"cannot reach {peer}; check that it is running, and the address{_tls_hint(call)} "
            f"({call.details()})"
        )
    if call.code() == grpc.StatusCode.DEADLINE_EXCEEDED:
        return DeadlineError(f"{peer} did not answer in time; try again, or with a longer timeout")
    if call.code() == grpc.StatusCode.UNIMPLEMENTED:
        return UnknownCallError(
            f"{peer} is too old for this call, or is not lorafleet; upgrade it, or check the "
            f"address (UNIMPLEMENTED: {call.details()})"
        )
    if "header with status: 413" in (call.details() or ""):
        return LorafleetError(
            f"a proxy before {peer} refused the request as too large (HTTP 413); lift its limit "
            "on a request's body, which in nginx is `client_max_body_size 0`"
        )
    return error_for(call.code().name, f"{peer} answered {call.code().name}: {call.details()}")


def is_about_token(error: LorafleetError | None) -> TypeGuard[LorafleetError]:
    """Whether a stream was refused for a cause that waiting will not cure."""
    return isinstance(error, UnauthenticatedError | AccessDeniedError)


def _tls_hint(call: Any) -> str:
    """A port that answers and then hangs up usually speaks TLS when we do not, or the reverse."""
    signs = ("handshake", "ssl", "tls", "socket closed", "connection reset", "verification")
    is_likely = any(sign in (call.details() or "").lower() for sign in signs)
    return " and TLS settings" if is_likely else ""


def error_for(reason: str, message: str) -> LorafleetError:
    kinds = (kind for kind in _kinds(LorafleetError) if kind.reason == reason)
    return next(kinds, LorafleetError)(message)


def _kinds(base: type[LorafleetError]) -> Iterator[type[LorafleetError]]:
    yield base
    for kind in base.__subclasses__():
        yield from _kinds(kind)
