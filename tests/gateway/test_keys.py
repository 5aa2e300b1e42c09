"""How API keys are made, and how a gateway comes to know them."""

from contextlib import closing, contextmanager
from dataclasses import replace
from datetime import UTC, datetime, timedelta
from functools import partial

import pytest

from lorafleet import Client, Credentials
from lorafleet.errors import (
    AccessDeniedError,
    InvalidArgumentError,
    PreconditionError,
    UnauthenticatedError,
    UnavailableError,
    UnknownCallError,
)
from lorafleet.gateway import key_watch
from lorafleet.gateway.key_watch import KeyWatch
from lorafleet.gateway.keys import ANYONE, Keys
from lorafleet.registry.feed.feed import Feed
from lorafleet.registry.handlers import key_stream
from lorafleet.transport.credentials import secret_hash
from lorafleet.transport.dialer import Dialer
from lorafleet.transport.protection import Protection
from tests.support.access import Guarded
from tests.support.proxy import Proxy
from tests.support.waiting import wait_until

KEY = replace(ANYONE, name="app")
KNOWN = {secret_hash("lft_app"): KEY}


@pytest.fixture(scope="module")
def guarded(tmp_path_factory):
    folder = tmp_path_factory.mktemp("keys")
    with Guarded(f"sqlite:///{folder / 'db'}", folder) as running:
        yield running


@contextmanager
def watching(address, secret=None):
    keys = Keys()
    with closing(KeyWatch(Dialer([address], Credentials(token=secret)), keys)) as watch:
        watch.wait_for_view()
        yield keys, watch


def verdict(keys, secret):
    """The key, or else why it is refused."""
    try:
        return keys.holder(f"Bearer {secret}")
    except UnauthenticatedError as error:
        return str(error)


def wait_for_refusal(keys, secret, words):
    wait_until(lambda: isinstance(why := verdict(keys, secret), str) and words in why)


def test_gateway_follows_keys_as_they_are_made_and_revoked(guarded, monkeypatch):
    monkeypatch.setattr(key_stream, "_PAGE_KEYS", 2)
    make = partial(guarded.token, "inference", "acme/", max_concurrent_requests=4)
    early = [make(max_tokens_per_minute=10**12) for _ in range(5)]
    own = guarded.token("gateway")
    with watching(guarded.address, own.secret) as (keys, _):
        late = make()
        wait_until(lambda: verdict(keys, late.secret) == late.token)
        guarded.admin.revoke_token(late.token.name)
        wait_for_refusal(keys, late.secret, "was revoked")

        assert [verdict(keys, each.secret) for each in early] == [each.token for each in early]
        for secret in (own.secret, guarded.secret, secret_hash(early[0].secret)):
            assert "not a known API key" in verdict(keys, secret)


def test_gateway_goes_by_its_last_keys_while_the_registry_is_down(guarded):
    lasting = guarded.token("inference")
    with watching(guarded.address, guarded.token("gateway").secret) as (keys, watch):
        brief = guarded.token("inference", ttl=timedelta(seconds=1))
        wait_until(lambda: "not a known" not in str(verdict(keys, brief.secret)))
        guarded.registry.stop()
        try:
            wait_until(watch.staleness)
            wait_for_refusal(keys, brief.secret, "expired")
            assert verdict(keys, lasting.secret) == lasting.token
        finally:
            guarded.registry.start()
            guarded.admin = guarded.client(guarded.secret)
        guarded.admin.revoke_token(lasting.token.name)
        wait_for_refusal(keys, lasting.secret, "was revoked")


def test_gateway_leaves_a_frozen_replica_and_hears_of_a_revocation(guarded, monkeypatch):
    monkeypatch.setattr(key_watch, "_SILENCE_SECONDS", 1.0)
    key = guarded.token("inference")
    with (
        Proxy(int(guarded.address.rpartition(":")[2])) as balancer,
        watching(f"127.0.0.1:{balancer.port}", guarded.token("gateway").secret) as (keys, _),
    ):
        with balancer.silence(for_good=True):
            pass
        guarded.admin.revoke_token(key.token.name)
        # gRPC's own pings would take at least 10 s.
        wait_until(lambda: "was revoked" in str(verdict(keys, key.secret)), 9)


def test_gateway_leaves_a_replica_that_has_lost_its_database(guarded, monkeypatch):
    async def fail(*_):
        raise UnavailableError("the database is gone")

    key = guarded.token("inference")
    with watching(guarded.address, guarded.token("gateway").secret) as (keys, watch):
        with monkeypatch.context() as outage:
            outage.setattr(Feed, "_read", fail)
            wait_until(watch.staleness)
            assert verdict(keys, key.secret) == key.token
        wait_until(lambda: not watch.staleness())


@pytest.mark.parametrize("role", ["inference", "admin"])
def test_only_a_gateways_token_gets_the_keys(guarded, role):
    with (
        pytest.raises(AccessDeniedError, match="needs gateway"),
        watching(guarded.address, guarded.token(role).secret),
    ):
        pass


def test_without_authentication_anyone_is_served_and_a_key_still_counts(registry, client):
    made = client.create_token("app", "inference", prefix="acme/")
    with watching(registry.address) as (keys, _):
        assert keys.holder(None) is verdict(keys, "unused") is ANYONE
        assert verdict(keys, made.secret) == made.token
        with pytest.raises(PreconditionError, match="--auth on the registry"):
            Protection().check_gateway("0.0.0.0:8080", needs_key=keys.needs_key)


def test_gateway_with_keys_still_needs_tls_beyond_loopback():
    with pytest.raises(PreconditionError, match="without TLS"):
        Protection().check_gateway("0.0.0.0:8080", needs_key=True)
    Protection().check_gateway("127.0.0.1:8080", needs_key=False)
    Protection(insecure=True).check_gateway("0.0.0.0:8080", needs_key=False)


def test_nobody_is_served_before_the_first_keys_arrive():
    with pytest.raises(UnavailableError):
        Keys().holder("Bearer lft_app")


def test_replica_without_authentication_cannot_open_a_closed_gateway():
    keys = Keys()
    keys.apply(KNOWN)
    keys.apply(KNOWN, needs_key=False)

    assert "send an API key" in verdict(keys, "")


def test_replica_that_is_behind_cannot_bring_a_revoked_key_back():
    keys = Keys()
    keys.apply({secret_hash("lft_app"): replace(KEY, revoke_time=datetime.now(UTC))})
    keys.apply(KNOWN)

    assert "was revoked" in verdict(keys, "lft_app")


def test_key_that_a_restored_registry_lacks_is_forgotten():
    keys = Keys()
    keys.apply(KNOWN)
    keys.apply({}, removed=KNOWN, is_whole=False)

    assert "not a known" in verdict(keys, "lft_app")


@pytest.mark.parametrize(
    ("role", "fields", "words"),
    [
        ("reader", {"max_tokens_per_minute": 5}, "only the role inference"),
        ("inference", {"max_concurrent_requests": 0}, "a limit is from 1"),
        ("inference", {"max_tokens_per_minute": 1e6}, "a whole number"),
        ("inference", {"max_tokens_per_minute": 2**63}, "a whole number"),
        ("gateway", {"prefix": "acme/"}, "has no prefix"),
    ],
)
def test_senseless_token_is_refused(guarded, role, fields, words):
    with pytest.raises(InvalidArgumentError, match=words):
        guarded.token(role, **fields)


def test_tenants_admin_makes_keys_for_its_own_prefix_only(guarded):
    admin = guarded.client_of("admin", "acme/")

    assert admin.create_token("acme/app", "inference", prefix="acme/").token in admin.tokens()
    for role in ("inference", "gateway"):
        with pytest.raises(AccessDeniedError):
            admin.create_token("acme/wide", role)


def test_released_client_lists_only_the_roles_that_it_knows(guarded, released):
    script = """
import json, sys, lorafleet
client = lorafleet.Client(sys.argv[1], credentials=lorafleet.Credentials(token=sys.argv[2]))
print(json.dumps([token.role for token in client.tokens()]))
"""
    made = [guarded.token(role).token for role in ("inference", "gateway", "reader")]

    assert set(released.run(script, guarded.address, guarded.secret)) == {"admin", "reader"}
    assert set(made) <= set(guarded.admin.tokens())


def test_released_registry_is_named_as_too_old(released, tmp_path):
    with released.replica(tmp_path) as old, Client(old.ready().address) as client:
        with pytest.raises(PreconditionError, match="too old to know the role inference"):
            client.create_token("app", "inference")
        with pytest.raises(PreconditionError, match="too old for a gateway"), watching(old.address):
            pass
        with pytest.raises(UnknownCallError, match=r"too old for this call.* upgrade it"):
            client.usage()
