"""What the gate tells clients, in OpenAI's forms."""

import json
import re
from collections.abc import Callable, Iterable, Iterator
from http import HTTPStatus

from lorafleet import errors
from lorafleet.engines.serving.asgi import Headers
from lorafleet.lease import Lease
from lorafleet.offers import Offer
from lorafleet.strength import plain

# The first that matches counts. OpenAI's clients retry a 429 or a 5xx, and none of the others.
_STATUSES = (
    (errors.NotFoundError, HTTPStatus.NOT_FOUND),
    (errors.RevokedError, HTTPStatus.GONE),
    (errors.LicenseError, HTTPStatus.FORBIDDEN),
    (errors.AccessDeniedError, HTTPStatus.FORBIDDEN),
    (errors.InvalidArgumentError, HTTPStatus.BAD_REQUEST),
    (errors.PreconditionError, HTTPStatus.BAD_REQUEST),
    (errors.NoRoomError, HTTPStatus.TOO_MANY_REQUESTS),
    (errors.UnavailableError, HTTPStatus.SERVICE_UNAVAILABLE),
    (errors.DeadlineError, HTTPStatus.GATEWAY_TIMEOUT),
)


def refusal(error: errors.LorafleetError, socket: str) -> tuple[int, object]:
    """The status and body for an error, less the path of the agent's socket."""
    statuses = (status for kind, status in _STATUSES if isinstance(error, kind))
    status = next(statuses, HTTPStatus.INTERNAL_SERVER_ERROR)
    return status.value, {
        "error": {
            "message": str(error).replace(socket, "its socket"),
            "type": "invalid_request_error" if status < 500 else "server_error",
            "param": None,
            "code": error.reason.lower(),
        }
    }


def served_by(lease: Lease) -> Headers:
    return [
        (b"x-lorafleet-adapter", f"{lease.name}:{lease.version}".encode()),
        (b"x-lorafleet-digest", lease.digest.encode()),
        (b"x-lorafleet-strength", plain(lease.strength).encode()),
    ]


def renaming(inner_names: Iterable[str], asked: str) -> Callable[[bytes], bytes]:
    """Puts the name that was asked for in each `model` field that has one of the engine's."""
    inner = set(inner_names)
    field = b'"model":' + json.dumps(asked).encode()

    def rename(match: re.Match[bytes]) -> bytes:
        return field if json.loads(match[1]) in inner else match[0]

    return lambda body: _MODEL_FIELD.sub(rename, body)


# Generated text cannot match, since its quotes are escaped.
_MODEL_FIELD = re.compile(rb'(?<!\\)"model": ?("(?:[^"\\]|\\.)*")')


def model_cards(
    offers: Iterable[Offer], base: str, max_rank: int | None
) -> Iterator[dict[str, object]]:
    """A card for each adapter's name, or for each of its versions where the name gives none."""
    for offer in offers:
        if max_rank is not None and offer.rank > max_rank:
            continue
        details = {
            "version": offer.version,
            "versions": offer.versions,
            "aliases": dict(offer.aliases),
            "default_strength": offer.default_strength,
            "min_strength": offer.min_strength,
            "max_strength": offer.max_strength,
            "description": offer.description,
            "license": offer.license,
            "source_url": offer.source_url,
        }
        numbered = [f"{offer.name}:{number}" for number in offer.versions]
        for ref in numbered if offer.version is None else [offer.name]:
            yield {
                "id": ref,
                "object": "model",
                "created": 0,
                "owned_by": "lorafleet",
                "parent": base,
                "lorafleet": details,
            }
