"""The cookie of a browser that has signed in. No I/O.

Browsers send a cookie to every port of its host, so it is not the token: it is a note, signed with
the token's hash, that only the dashboard accepts. Any replica can check it.
"""

import hmac
from collections.abc import Mapping

from lorafleet.tokens import Token

LIFETIME_SECONDS = 12 * 3600


def issue(key: str, name: str, now: float) -> str:
    """`key` is the hash of the token that has this name."""
    note = f"{name.encode().hex()}.{int(now) + LIFETIME_SECONDS}"
    return f"{note}.{_signature(key, note)}"


def key_of(cookie: str, tokens: Mapping[str, Token], now: float) -> str | None:
    """The hash of the token that signed a cookie, unless the cookie is forged or too old."""
    note, _, signature = cookie.rpartition(".")
    name, _, expiry = note.partition(".")
    key = next((key for key, token in tokens.items() if token.name.encode().hex() == name), None)
    if key and cookie.isascii() and hmac.compare_digest(signature, _signature(key, note)):
        return key if now < int(expiry) else None
    return None


def _signature(key: str, note: str) -> str:
    return hmac.new(key.encode(), f"dashboard session {note}".encode(), "sha256").hexdigest()
