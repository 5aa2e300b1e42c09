"""What the core lets each key ask of an engine, what it tells that key, and what it counts."""

import json
from collections import Counter
from contextlib import ExitStack, closing
from dataclasses import replace
from unittest.mock import Mock

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from lorafleet.catalog import Split
from lorafleet.catalog.entries import CatalogEntry, unknown_adapter
from lorafleet.catalog.refs import Selection
from lorafleet.errors import LorafleetError, NotFoundError, UnavailableError
from lorafleet.fleet.routes import RoutedWorker, RoutingUpdate
from lorafleet.gateway import model_list
from lorafleet.gateway.bodies import ROUTES
from lorafleet.gateway.exchange import Exchange
from lorafleet.gateway.metrics import Metrics
from lorafleet.gateway.reply_reader import Renaming, StreamReader
from lorafleet.openai_api.errors import ApiKeyError, RateLimitError, error_reply
from lorafleet.openai_api.request import read_body_selection
from lorafleet.transport.credentials import secret_hash
from tests.support.gateway_core import BareCore, adapter

RESPONSES = "/v1/responses"
DIGEST = "sha256:" + "1" * 64
OURS = "acme/sql", "acme/chat"
THEIRS = "globex/legal", "acme-corp/sql", "acme", "shared"


@pytest.fixture
def make_gateway():
    with ExitStack() as stack:

        def make(names=(*OURS, *THEIRS), **options):
            return stack.enter_context(closing(BareCore(names, **options)))

        yield make


@pytest.fixture
def gateway(make_gateway):
    return make_gateway()


@pytest.mark.parametrize(
    ("body", "stack"),
    [
        ({}, []),
        ({"model": "base", "lora": []}, []),
        ({"model": "acme/sql"}, [Selection("acme/sql:2")]),
        ({"model": f"acme/sql@{DIGEST}"}, [Selection("acme/sql:1")]),
        ({"model": "acme/sql:prod", "lora": {"scale": 0}}, [Selection("acme/sql:1", 0)]),
        ({"model": "base", "lora": "acme/sql"}, [Selection("acme/sql:2")]),
        ({"lora": {"adapter": "acme/sql", "lora_scale": "0.5"}}, [Selection("acme/sql:2", 0.5)]),
        (
            {"lora": ["acme/sql:prod", {"name": "acme/chat", "scale": 0.6}]},
            [Selection("acme/sql:1"), Selection("acme/chat:2", 0.6)],
        ),
    ],
)
def test_engines_gate_reads_the_versions_that_the_header_names(gateway, body, stack):
    ticket = gateway.admit(body)

    sent = json.loads(ticket.body)
    assert read_body_selection(sent["model"], sent.get("lora"), ["base"], []) == stack
    named = ticket.reply_headers.get("x-lorafleet-adapter", "")
    assert named == ", ".join(selection.ref for selection in stack)


@pytest.mark.parametrize("name", ["base", "default"])
def test_adapter_named_like_the_base_is_not_sent_in_sglangs_spelling(make_gateway, name):
    sent = make_gateway(names=[name]).sent({"lora": name}, "staff")

    assert (sent["model"], sent["lora"]) == ("base", [{"name": f"{name}:2", "scale": None}])


def test_engine_gets_its_own_key_and_never_the_callers(make_gateway):
    assert make_gateway().admit({}).engine_headers["authorization"] == "Bearer engine-key"
    assert "authorization" not in make_gateway(engine_key="").admit({}).engine_headers


@pytest.mark.parametrize(
    "path",
    [
        *("/v1/load_lora_adapter", "/sleep", "/reset_prefix_cache", "/generate", "/invocations"),
        *("/metrics", "/v1/responses/resp_1", "/v1/completions/", "/v1/completions/../../sleep"),
    ],
)
def test_other_routes_are_not_passed_on(gateway, path):
    assert gateway.refusal({}, "staff", path).status == 404
    with pytest.raises(NotFoundError, match="does not serve"):
        gateway.models("staff", path)
    for method in ("POST", "PUT", "DELETE"):
        with pytest.raises(NotFoundError, match="does not serve"):
            gateway.core.reserve(method, path, {"authorization": "Bearer staff"})


def spellings(name):
    for ref in (name, name.upper(), f"{name}:1", f"{name}:9", f"{name}:prod", f"{name}@{DIGEST}"):
        yield {"model": ref}
        yield {"model": f"base:{ref}"}
        yield {"model": f"acme/../{ref}"}
        yield {"model": "base", "lora": ref}
        yield {"model": "acme/sql", "lora": {"name": ref}}
        yield {"lora": ["acme/sql", ref]}
        yield from ({"lora": {field: ref, "scale": 9}} for field in ("lora_name", "adapter"))
        yield from ({"model": "acme/sql", field: ref} for field in ("lora_path", "lora_id", "LoRA"))
        yield {"lora_path": [ref]}
        yield b'{"model": "acme/sql", "\\u006dodel": "%b"}' % ref.encode()
        yield json.dumps({"model": ref}).encode("utf-16")


@pytest.mark.parametrize("name", THEIRS)
def test_another_tenants_name_is_refused_exactly_as_if_it_did_not_exist(make_gateway, name):
    shared, alone = make_gateway(), make_gateway(names=OURS)
    assert shared.admit({"model": name}, "staff").adapter == f"{name}:2"

    for path in ROUTES:
        for body in spellings(name):
            assert shared.refusal(body, path=path) == alone.refusal(body, path=path)


def test_engine_never_sees_the_first_of_two_equal_keys(gateway):
    ticket = gateway.admit(
        b'{"model": "globex/legal", "lora": "shared", "lora": null, "model": ""}'
    )

    assert b"globex" not in ticket.body
    assert b"shared" not in ticket.body


def test_key_lists_only_the_base_and_its_own_models(gateway):
    def ids(secret):
        return {card["id"] for card in gateway.models(secret)["data"]}

    assert ids("acme") == {"base", *OURS}
    assert ids("staff") == {"base", *OURS, *THEIRS}
    assert gateway.models("acme", "/v1/models/acme/sql")["lorafleet"]["versions"] == [1, 2]
    with pytest.raises(NotFoundError):
        gateway.models("acme", "/v1/models/globex/legal")


def test_list_of_models_follows_the_catalog(gateway):
    gateway.models("acme")
    gateway.chooser.apply(RoutingUpdate([adapter("acme/new")]))
    assert gateway.models("acme", "/v1/models/acme/new")["id"] == "acme/new"

    gateway.chooser.apply(RoutingUpdate(removed_adapters=["acme/new"]))
    assert {card["id"] for card in gateway.models("acme")["data"]} == {"base", *OURS}


def test_change_to_one_adapter_has_no_other_described_again(gateway, monkeypatch):
    monkeypatch.setattr(model_list, "offers_of", offers := Mock(wraps=model_list.offers_of))
    gateway.chooser.apply(RoutingUpdate([adapter("acme/sql")]))

    assert len(gateway.models("staff")["data"]) == 1 + len(OURS + THEIRS)
    assert offers.call_count == 1


def test_worker_of_one_tenant_gets_no_prompt_of_anothers(gateway):
    theirs = RoutedWorker("y", "default", 99, 99, "http://y", prefix="globex/")
    gateway.chooser.apply(RoutingUpdate(workers=[theirs]))

    tickets = [gateway.admit({}, secret) for secret in ("acme", "staff") * 10]
    assert (gateway.running(), tickets[0].fallbacks(1)) == ({"x": 20}, [])
    assert "y" in {gateway.admit({}, "globex").worker for _ in range(20)}
    for_them = gateway.admit({"model": "globex/legal"}, "staff", among="http://y".__eq__)
    assert for_them.worker == "y"


def engine_said(message, code=400):
    return json.dumps({"error": {"message": message, "code": code}}).encode()


@pytest.mark.parametrize(
    ("status", "body"),
    [
        (404, error_reply(unknown_adapter("acme/sql", THEIRS), "id").body),
        (400, b'{"object": "error", "message": "All loaded adapters: [\'globex/legal\']"}'),
        (400, engine_said("globex/legal:2 has rank 64, above 16", "model_mismatch")),
        (500, engine_said("KeyError: globex/legal", 500)),
        (400, b"globex/legal"),
    ],
)
def test_engines_error_names_no_other_tenant(gateway, status, body):
    told_status, told = gateway.admit({"model": "acme/sql"}).engine_error(status, body)

    assert told_status == status
    assert b"globex" not in told
    assert "acme/sql:2" in json.loads(told)["error"]["message"]
    assert gateway.admit({}, "staff").engine_error(status, body) == (status, body)


@pytest.mark.parametrize(
    "body",
    [
        engine_said("This model's maximum context length is 128 tokens"),
        engine_said("acme/sql:2 has rank 64, above --max-lora-rank", "model_mismatch"),
    ],
)
def test_engines_error_about_the_request_is_passed_on(gateway, body):
    assert gateway.admit({"model": "acme/sql"}).engine_error(400, body) == (400, body)


@pytest.mark.parametrize(
    "event",
    [
        b"data: %b\n\n" % engine_said('cannot load "globex/legal"'),
        b'event: error\ndata: {"type":"error","message":"globex/legal"}\n\n',
        b'event: response.failed\ndata: {"response":{"error":{"message":"globex/legal"}}}\n\n',
    ],
)
def test_error_inside_a_stream_names_no_other_tenant(gateway, event):
    def told(secret):
        hides_errors = gateway.admit({}, secret).is_confined
        return StreamReader(Renaming("base", "base"), True, True, hides_errors).read(event, True)

    assert b"globex" not in told("acme")
    assert json.loads(told("acme").partition(b"data: ")[2])
    assert told("staff") == event


def test_wrong_engine_key_is_not_blamed_on_the_caller(gateway):
    status, body = gateway.admit({}, "staff").engine_error(401, b'{"error": "Unauthorized"}')

    assert status == 502
    assert b"LORAFLEET_ENGINE_KEY" in body


@pytest.mark.parametrize("path", [path for path in ROUTES if "tokenize" not in path])
def test_tenants_share_no_cache_salt_even_by_sending_anothers(gateway, make_gateway, path):
    def salt(secret, **body):
        sent = gateway.sent(body, secret, path)
        assert "extra_key" not in sent
        return sent["cache_salt"]

    ours = salt("acme")
    assert ours == salt("acme-too") == make_gateway().sent({}, "acme", path)["cache_salt"]
    others = [salt("globex"), salt("staff"), salt("guest"), salt("acme", cache_salt="user-7")]
    others += [salt("globex", **{field: ours}) for field in ("cache_salt", "extra_key")]
    others += [make_gateway(engine_key="another").sent({}, "acme", path)["cache_salt"]]
    assert len({ours, *others}) == 1 + len(others)


def test_tenants_share_no_cached_image_by_its_uuid(gateway):
    body = {"messages": [{"role": "user", "content": [{"type": "image_url", "uuid": "scan-1"}]}]}

    def uuid(secret):
        return gateway.sent(body, secret)["messages"][0]["content"][0]["uuid"]

    assert uuid("acme") == uuid("acme-too") != uuid("globex")


@pytest.mark.parametrize(
    ("field", "value"),
    [
        ("priority", -1),
        ("kv_transfer_params", {"do_remote_prefill": True}),
        ("vllm_xargs", {"kv_transfer_params": "x"}),
        ("session_params", {"id": "theirs"}),
        ("previous_response_id", "resp_1"),
        ("background", True),
        ("stream", "yes"),
        ("stream_options", []),
        ("cache_salt", ["a"]),
        ("model", ["globex/legal"]),
    ],
)
def test_field_that_is_not_the_callers_to_set_is_refused_by_name(gateway, field, value):
    refusal = gateway.refusal({field: value}, path=RESPONSES)

    assert refusal.status == 400
    assert repr(field) in json.loads(refusal.body)["error"]["message"]


def test_engine_keeps_nothing_under_an_id_of_the_callers(gateway):
    ids = {"request_id": "a", "rid": "a", "session_id": "a", "routed_dp_rank": 0, "lora_path": None}
    sent = gateway.sent({"store": True, "top_k": 3, **ids}, path=RESPONSES)

    assert sent.keys() == {"model", "store", "top_k", "cache_salt"}
    assert sent["store"] is False


@pytest.mark.parametrize(
    "raw", [b"", b"[]", b"\xff{}", b"[" * 100_000, b'{"n": %b}' % (b"9" * 5000)]
)
def test_body_that_cannot_be_read_reaches_no_engine(gateway, raw):
    assert gateway.refusal(raw).status == 400


FIELDS = st.sampled_from(
    [
        *("model", "lora", "name", "scale", "messages", "content", "uuid", "prompt", "input"),
        *("role", "n", "max_tokens", "stream", "stream_options", "include_usage", "cache_salt"),
    ]
)
WORDS = st.sampled_from([*OURS, *THEIRS, "base", "", "\ud800", None, True, 0, 1, 10**400, 1e999])
VALUES = st.recursive(WORDS, lambda v: st.lists(v) | st.dictionaries(FIELDS, v), max_leaves=5)


def test_any_body_is_refused_as_bad_or_selects_only_the_keys_own(gateway):
    @settings(max_examples=60, derandomize=True, deadline=None, database=None)
    @given(st.dictionaries(FIELDS, VALUES, max_size=3), st.sampled_from(list(ROUTES)))
    def check(body, path):
        try:
            sent = gateway.sent(body, path=path)
        except LorafleetError as error:
            assert error_reply(error, "id").status in (400, 404)  # noqa: PT017
        else:
            stack = read_body_selection(sent["model"], sent.get("lora"), ["base"], [])
            assert all(selection.ref.startswith("acme/") for selection in stack)
        assert not gateway.running()

    check()


@pytest.mark.parametrize(
    ("options", "hidden"),
    [
        (None, (True, True)),
        ({"include_usage": False, "continuous_usage_stats": True}, (True, True)),
        ({"include_usage": True}, (False, True)),
        ({"include_usage": True, "continuous_usage_stats": True}, (False, False)),
    ],
)
def test_stream_counts_its_tokens_whatever_the_caller_asked(gateway, options, hidden):
    ticket = gateway.admit({"stream": True, "stream_options": options})

    sent = json.loads(ticket.body)["stream_options"]
    assert sent == {"include_usage": True, "continuous_usage_stats": True}
    assert (ticket.hides_usage, ticket.hides_running_usage) == hidden


def test_split_is_drawn_once_and_a_session_keeps_its_version(gateway):
    entry = adapter("acme/sql")
    split = replace(entry.adapter, splits=(Split("prod", {1: 90, 2: 10}),))
    gateway.chooser.apply(RoutingUpdate([CatalogEntry(split, entry.versions)]))

    def drawn(session=""):
        ticket = gateway.admit({"model": "acme/sql:prod"}, session=session)
        ticket.move()
        ticket.finish(200, None)
        assert json.loads(ticket.body)["model"] == ticket.adapter
        return ticket.adapter

    assert Counter(drawn() for _ in range(200))["acme/sql:2"] in range(18, 23)
    sessions = [{drawn(f"user-{n}") for _ in range(4)} for n in range(50)]
    assert set(map(len, sessions)) == {1}
    assert set.union(*sessions) == {"acme/sql:1", "acme/sql:2"}


def test_request_runs_on_one_worker_at_a_time_and_tries_each_once(gateway):
    ticket = gateway.admit({}, among="http://y".__eq__)
    assert (gateway.running(), ticket.fallbacks(2)) == ({"y": 1}, [])
    ticket.finish(200, None)

    ticket = gateway.admit({})
    [other] = ticket.fallbacks(2)
    ticket.move()
    assert (ticket.engine_url, gateway.running()) == (other, {ticket.worker: 1})
    with pytest.raises(UnavailableError):
        ticket.move()
    ticket.finish(503, None)
    assert not gateway.running()


def test_key_at_its_limit_waits_for_one_of_its_own_requests_to_end(gateway):
    first, _ = (gateway.admit({}, "two-at-once") for _ in range(2))

    refusal = gateway.refusal({}, "two-at-once")
    assert (refusal.status, refusal.headers["retry-after"]) == (429, "1")
    gateway.admit({}, "acme")
    first.finish(200, None)
    first.finish(200, None)
    gateway.admit({}, "two-at-once")
    assert gateway.refusal({}, "two-at-once").status == 429


def test_key_that_is_revoked_while_its_body_arrives_is_refused(gateway):
    exchange = Exchange(RESPONSES, {"authorization": "Bearer two-at-once"}, Metrics())
    exchange.expect_body(gateway.core, "POST")
    key = gateway.keys.holder("Bearer two-at-once")
    revoked = replace(key, revoke_time=key.create_time)
    gateway.keys.apply({secret_hash("two-at-once"): revoked}, is_whole=False)
    with pytest.raises(ApiKeyError, match="was revoked"):
        exchange.admit(gateway.core, b"{}")


def test_body_that_is_still_arriving_counts_in_the_limit(gateway):
    def begin():
        exchange = Exchange(RESPONSES, {"authorization": "Bearer two-at-once"}, Metrics())
        exchange.expect_body(gateway.core, "POST")
        return exchange

    arrives, leaves = begin(), begin()
    with pytest.raises(RateLimitError):
        begin()
    arrives.admit(gateway.core, b"{}")
    with pytest.raises(RateLimitError):
        begin()
    arrives.end()
    leaves.end()
    begin(), begin()
    with pytest.raises(RateLimitError):
        begin()


@pytest.mark.parametrize("secret", ["two-at-once", "metered"])
def test_request_that_is_refused_or_fails_takes_nothing_from_a_limit(gateway, secret):
    for _ in range(3):
        assert gateway.refusal({"model": "acme/sql", "lora": {"scale": 9}}, secret).status == 400
        gateway.admit({}, secret).finish(502, None)
        gateway.set_healthy(False)
        assert gateway.refusal({}, secret).status == 503
        gateway.set_healthy(True)


def test_client_that_leaves_a_stream_before_its_usage_pays_an_estimate(gateway):
    image = {"image_url": "data:image/png;base64," + "A" * 40_000}
    body = {"model": "acme/sql", "stream": True, "input": ["word " * 80, image]}
    ticket = gateway.admit(body, "metered", RESPONSES)
    assert gateway.refusal({}, "metered").status == 429

    ticket.finish(499, None, events=30)

    minutes = int(gateway.refusal({}, "metered").headers["retry-after"]) / 60
    assert 130 < minutes < 160
    assert gateway.usage("completion_tokens") == {("metered", "acme/sql", 2): 30}
    assert 100 < gateway.usage("prompt_tokens").total() < 130


def test_usage_names_what_served_and_never_what_the_caller_wrote(gateway):
    gateway.admit({"model": "acme/sql:prod"}).finish(200, (5, 7))
    gateway.admit({"model": "acme/sql:prod"}).finish(502, None, events=3)
    gateway.admit({}, "globex").finish(499, None)
    gateway.refusal({"model": "acme/my-secret"})
    assert gateway.refusal({}, "no key").headers["www-authenticate"] == "Bearer"

    sql, refused = ("acme", "acme/sql", 1), ("acme", "", 0)
    assert gateway.usage("requests") == {sql: 2, ("globex", "base", 0): 1, refused: 1}
    assert gateway.usage("errors") == {sql: 1, refused: 1}
    assert gateway.usage("completion_tokens") == {sql: 7}
