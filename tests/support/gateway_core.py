"""A gateway's core by itself, with keys and a catalog that need no registry."""

import json
from collections import Counter
from contextlib import closing
from datetime import UTC, datetime
from functools import partial

import pytest

from lorafleet.errors import LorafleetError
from lorafleet.fleet.routes import RoutedWorker, RoutingUpdate
from lorafleet.gateway.core import Core
from lorafleet.gateway.keys import Keys
from lorafleet.gateway.usage import UsageMeter
from lorafleet.openai_api.errors import error_reply
from lorafleet.routing.chooser import Chooser
from lorafleet.tokens import Role, Token
from lorafleet.transport.credentials import secret_hash
from lorafleet.v1 import routing_pb2 as pb
from lorafleet.wire.routing import decode_routed_adapter

CHAT = "/v1/chat/completions"
WORKERS = "x", "y"


def key(name, prefix="", **limits):
    return Token(name, Role.INFERENCE, prefix, "", datetime.now(UTC), **limits)


KEYS = [
    key("acme", "acme/"),
    key("acme-too", "acme/"),
    key("globex", "globex/"),
    key("staff"),
    key("guest"),
    key("two-at-once", "acme/", max_concurrent_requests=2),
    # So slow a refill that a test's own time is of no account.
    key("metered", "acme/", max_tokens_per_minute=1),
]


def adapter(name):
    versions = [
        pb.RoutedVersion(number=n, digest=f"sha256:{str(n) * 64}", size_bytes=1, rank=8)
        for n in (1, 2)
    ]
    aliases = {"latest": 2, "prod": 1}
    return decode_routed_adapter(
        pb.RoutedAdapter(
            name=name, default_strength=1, max_strength=2, aliases=aliases, versions=versions
        )
    )


class BareCore:
    """A core with two healthy workers. Each key's secret is its name."""

    def __init__(self, names=(), engine_key="engine-key"):
        self.keys, self._rows = Keys(), []
        self.keys.apply({secret_hash(each.name): each for each in KEYS})
        self.chooser = Chooser()
        workers = [RoutedWorker(name, "default", 99, 99, f"http://{name}") for name in WORKERS]
        self.chooser.apply(RoutingUpdate(list(map(adapter, names)), workers))
        self.set_healthy(True)
        self.meter = UsageMeter(lambda sender, number, rows: self._rows.extend(rows))
        self.core = Core("base", self.keys, self.chooser, self.meter, engine_key=engine_key)

    def set_healthy(self, is_healthy):
        for name in WORKERS:
            self.chooser.set_healthy(name, f"http://{name}", is_healthy)

    def admit(self, body, secret="acme", path=CHAT, session="", **choice):
        raw = body if isinstance(body, bytes) else json.dumps(body).encode()
        headers = {"authorization": f"Bearer {secret}", "x-session-id": session}
        return self.core.admit(path, headers, raw, **choice)

    def sent(self, *args, **options):
        ticket = self.admit(*args, **options)
        ticket.finish(200, (0, 0))
        return json.loads(ticket.body)

    def refusal(self, *args, **options):
        with pytest.raises(LorafleetError) as refused:
            self.admit(*args, **options)
        return error_reply(refused.value, "id")

    def models(self, secret, path="/v1/models"):
        return json.loads(self.core.models(path, {"authorization": f"Bearer {secret}"}))

    def running(self):
        counts = self.chooser.set_drained(WORKERS)
        self.chooser.set_drained(())
        return +Counter(counts)

    def close(self):
        self.meter.close()

    def usage(self, field):
        self.close()
        sums = Counter()
        for row in self._rows:
            sums[row.token, row.name, row.version] += getattr(row, field)
        return +sums


def check_tenants_are_kept_apart(engine, name, paths):
    """Sends a real engine what the core makes of two tenants' requests.

    `name` is an adapter of the tenant acme's with one version. `paths` gives each route's body.
    """
    with closing(BareCore([name])) as gateway:

        def cached(path, secret, **fields):
            reply = engine.call(path, gateway.sent(paths[path] | fields, secret, path))
            assert reply.status == 200, reply.text
            usage = reply.json["usage"]
            details = usage.get("prompt_tokens_details") or usage.get("input_tokens_details") or {}
            return details.get("cached_tokens", 0)

        for path in paths:
            # The routes may render one prompt, so each gets a corner of the tenants' caches.
            ask = partial(cached, path, cache_salt=path)
            assert [bool(ask(key)) for key in ("acme", "globex", "acme-too")] == [
                False,
                False,
                True,
            ]
            stolen = gateway.sent({"cache_salt": path}, "acme", path)["cache_salt"]
            assert not cached(path, "globex", cache_salt=stolen)

        tuned = partial(cached, CHAT, model=f"{name}:1", lora={"scale": 0.5})
        assert [bool(tuned(key)) for key in ("acme", "staff", "acme")] == [False, False, True]
