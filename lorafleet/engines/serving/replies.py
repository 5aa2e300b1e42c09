"""What the gate tells clients, in OpenAI's forms."""

import json
import re
from collections.abc import Callable, Collection, Iterable, Iterator
from http import HTTPStatus
from itertools import islice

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
    (errors.BusyError, HTTPStatus.TOO_MANY_REQUESTS),
    (errors.UnavailableError, HTTPStatus.SERVICE_UNAVAILABLE),
    (errors.DeadlineError, HTTPStatus.GATEWAY_TIMEOUT),
)


def refusal(error: errors.LorafleetError) -> tuple[int, object]:
    """The status and body for an error."""
    statuses = (status for kind, status in _STATUSES if isinstance(error, kind))
    status = next(statuses, HTTPStatus.INTERNAL_SERVER_ERROR)
    return status.value, {
        "error": {
            "message": str(error),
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


def renaming(inner_names: Collection[str], asked: str) -> Callable[[bytes], bytes]:
    """Puts the name that was asked for where a reply, or each of its events, has an inner one."""

    def rename_in(reply: object) -> None:
        if isinstance(reply, list):
            for item in reply:
                rename_in(item)
        elif isinstance(reply, dict):
            if str(reply.get("model")) in inner_names:
                reply["model"] = asked
            rename_in(reply.get("response") or reply.get("message"))

    def rename_line(line: bytes) -> bytes:
        text = line.removeprefix(b"data: ")
        try:
            rename_in(reply := json.loads(text))
        except ValueError:
            return line
        return line.removesuffix(text) + json.dumps(reply, separators=(",", ":")).encode()

    def rename(body: bytes) -> bytes:
        match list(islice(_MODEL_FIELD.finditer(body), 2)):
            case []:
                return body
            # Nearly always, and then a large reply need not be parsed.
            case [field] if json.loads(field[1]) in inner_names:
                return body[: field.start(1)] + json.dumps(asked).encode() + body[field.end(1) :]
        return b"\n".join(map(rename_line, body.split(b"\n")))

    return rename


# Generated text cannot match, since its quotes are escaped. Metadata and a tool's input can.
_MODEL_FIELD = re.compile(rb'"model": ?("(?:[^"\\]|\\.)*")')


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
