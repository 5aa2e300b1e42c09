"""A gateway's stream of API keys from the registry."""

from typing import Any

import grpc

from lorafleet.backoff import Backoff
from lorafleet.errors import LorafleetError, PreconditionError, UnavailableError, UnknownCallError
from lorafleet.gateway.keys import Keys
from lorafleet.tokens import Token
from lorafleet.transport.dialer import Dialer
from lorafleet.transport.reconnect import FollowingStream
from lorafleet.v1 import tokens_pb2 as pb
from lorafleet.v1.tokens_pb2_grpc import TokensStub
from lorafleet.wire.errors import is_about_token
from lorafleet.wire.tokens import decode_token

# A key that is revoked just after the registry returns must still stop within a second.
_BACKOFF = Backoff(first_seconds=0.1, longest_seconds=0.5)
#: A replica speaks twice a second, unless it is frozen or has lost its database.
_SILENCE_SECONDS = 2.0


class KeyWatch(FollowingStream[pb.WatchKeysResponse]):
    """Keeps a gateway's keys up to date. While the registry is down, they stay as they were."""

    def __init__(self, dialer: Dialer, keys: Keys) -> None:
        super().__init__(dialer, _BACKOFF, "lorafleet-keys", _SILENCE_SECONDS)
        self._keys = keys
        self._arrived: dict[str, Token] = {}
        #: Why every replica refused the stream, if waiting will not cure it.
        self._refusal: LorafleetError | None = None
        self.start()

    def wait_for_view(self) -> None:
        """Wait for the first keys, for as long as the registry is merely down."""
        with self._changed:
            self._changed.wait_for(lambda: self._keys.has_view or self._refusal or self.is_closed)
            if not self._keys.has_view:
                raise self._refusal or UnavailableError("the gateway is closed")

    def _open(self, channel: grpc.Channel) -> Any:
        self._arrived = {}
        return TokensStub(channel).WatchKeys(
            pb.WatchKeysRequest(), metadata=self._dialer.metadata()
        )

    def _receive(self, page: pb.WatchKeysResponse) -> bool:
        self._arrived |= {sha256: decode_token(key) for sha256, key in page.keys.items()}
        if page.continues:
            return False
        keys, self._arrived = self._arrived, {}
        with self._changed:
            self._keys.apply(
                keys, page.removed, is_whole=page.all_keys, needs_key=not page.keys_optional
            )
            self._lost_time = None
            self._changed.notify_all()
        return True

    def _on_unreachable(self, error: LorafleetError) -> None:
        with self._changed:
            if isinstance(error, UnknownCallError):
                self._refusal = PreconditionError(
                    "the registry is too old for a gateway, since it has no API keys; "
                    "upgrade the registry first"
                )
            elif is_about_token(error):
                self._refusal = error
            self._changed.notify_all()
