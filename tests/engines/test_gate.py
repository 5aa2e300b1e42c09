"""The gate, before a fake engine that can be stalled. `make test-engines` runs real ones."""

import asyncio
import json
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from types import SimpleNamespace

import pytest

from lorafleet import AgentClient
from lorafleet.engines import sglang, vllm
from lorafleet.engines.serving import asgi
from lorafleet.engines.serving.choosing import choose
from lorafleet.engines.serving.export import plan_export
from lorafleet.engines.serving.gate import Gate
from lorafleet.engines.serving.loading import rejection
from lorafleet.engines.serving.replies import renaming
from lorafleet.errors import InvalidArgumentError, NoRoomError
from lorafleet.lease import Selection
from tests.support.engines import SPOILERS, contents
from tests.support.language_models import save_adapter, tiny_llama
from tests.support.leases import WEIGHTS, slots, weights_files


class FakeEngine:
    base_names, static_names, loading_routes = ("base",), ("static",), ("/load",)
    capacity, max_rank = 2, 8

    def __init__(self):
        self.held, self.loads, self.running, self.rejects = {}, 0, 0, False
        self.found_at_unload = []
        self.may_load, self.may_unload, self.may_answer = events = [
            asyncio.Event() for _ in range(3)
        ]
        for event in events:
            event.set()

    def plan(self, layout, adapter):
        return plan_export(layout)

    async def load(self, name, folder, adapter):
        self.loads += 1
        await self.may_load.wait()
        if self.rejects:
            raise rejection("Fake", adapter, f"nothing good in {folder}", folder)
        self.held[name] = folder
        return name

    async def unload(self, name):
        await self.may_unload.wait()
        self.found_at_unload.append((self.held.pop(name) / WEIGHTS).exists())

    def has_key(self, scope):
        return True

    def named(self, scope, body):
        return model if isinstance(model := body.get("model"), str) else None

    def check_route(self, route, body):
        pass

    @contextmanager
    def direct(self, scope, body, handle):
        body["model"] = handle or "base"
        yield [body["model"]]

    async def app(self, scope, receive, send):
        if scope["path"] == "/v1/models":
            cards = [{"id": name} for name in ("base", "static", *self.held)]
            await asgi.send_json(send, 200, {"data": cards})
            return
        model = json.loads(await asgi.read_body(receive))["model"]
        self.running += 1
        await self.may_answer.wait()
        size = model != "base" and (self.held[model] / WEIGHTS).stat().st_size
        await asgi.send_json(send, 200, {"model": model, "size": size})


class Call:
    """A request under way. Await it for the status and the body."""

    def __init__(self, gate, body=None, path="/v1/completions"):
        self._inbox, self._sent = asyncio.Queue(), []
        text = body if isinstance(body, bytes) else json.dumps(body).encode()
        self._inbox.put_nowait({"type": "http.request", "body": text[:5], "more_body": True})
        self._inbox.put_nowait({"type": "http.request", "body": text[5:]})
        scope = {"type": "http", "method": "POST" if body else "GET", "path": path, "headers": []}
        self._task = asyncio.create_task(gate(scope, self._inbox.get, self._send))

    async def _send(self, message):
        self._sent.append(message)

    def leave(self):
        self._inbox.put_nowait({"type": "http.disconnect"})

    def __await__(self):
        yield from self._task.__await__()
        if not self._sent:
            return None
        start, end = self._sent
        assert int(asgi.header(start, b"content-length")) == len(end["body"])
        return start["status"], json.loads(end["body"])


async def until(condition):
    async with asyncio.timeout(30):
        while not condition():
            await asyncio.sleep(0.002)


@pytest.fixture
def anyio_backend():
    return "asyncio"


pytestmark = pytest.mark.anyio


@pytest.fixture
def engine():
    return FakeEngine()


@pytest.fixture
def gate_on(engine):
    gates = []

    def new(agent, timeout=30):
        gates.append(Gate(engine.app, engine, agent, timeout))
        return gates[-1]

    yield new
    for gate in gates:
        gate.loader.abandon()


@pytest.mark.parametrize(
    ("model", "lora", "expected"),
    [
        (None, None, None),
        ("base", [], None),
        ("static", None, None),
        ("a:3", None, Selection("a:3")),
        ("a", {"scale": 0}, Selection("a", 0)),
        ("a", {"name": "a", "scale": 0.5}, Selection("a", 0.5)),
        ("base", [{"name": "a"}], Selection("a")),
        (None, "a", Selection("a")),
    ],
)
def test_model_and_lora_make_one_selection(model, lora, expected):
    assert choose(model, lora, ["base"], ["static"]) == expected


@pytest.mark.parametrize(
    ("model", "lora", "says"),
    [
        ("a", "b", "name the same adapter"),
        ("base", ["a", "b"], "one adapter to a request"),
        ("base", {"scale": 1}, "needs a 'name'"),
        ("static", {"scale": 0.5}, "loaded by the engine itself"),
        ("a", {"path": "/tmp/a"}, "never its files"),
    ],
)
def test_unclear_selection_is_refused(model, lora, says):
    with pytest.raises(InvalidArgumentError, match=says):
        choose(model, lora, ["base"], ["static"])


def test_renaming_leaves_generated_text_alone():
    reply = {"text": 'say "model":"inner"', 'x"model': "inner", "model": "inner"}
    renamed = renaming(["inner"], "a:3")(json.dumps(reply).encode())
    assert json.loads(renamed) == reply | {"model": "a:3"}


def test_renaming_leaves_metadata_and_a_tools_input_alone():
    own = {"metadata": {"model": "base"}, "content": [{"input": {"model": "base"}}]}
    event = (
        b"event: done\ndata: %b\n\n" % json.dumps({"response": own | {"model": "base"}}).encode()
    )
    name, data, *end = renaming(["base"], "a")(event).split(b"\n")
    assert (name, end) == (b"event: done", [b"", b""])
    assert json.loads(data.removeprefix(b"data: ")) == {"response": own | {"model": "a"}}


async def test_requests_share_a_load_that_outlives_the_client_who_began_it(
    gate_on, engine, agent, publish
):
    size, gate = publish("a").size_bytes, gate_on(agent)
    engine.may_load.clear()
    first = Call(gate, {"model": "a"})
    await until(lambda: engine.loads)
    others = [Call(gate, {"model": "a:1"}) for _ in range(3)]
    first.leave()
    await asyncio.sleep(0)
    engine.may_load.set()
    await first
    assert [await call for call in others] == [(200, {"model": "a:1", "size": size})] * 3
    assert engine.loads == 1


async def test_lease_is_held_to_the_end_and_a_waiting_client_may_leave(
    gate_on, engine, start_agent, publish
):
    agent = start_agent(device_memory=slots(1, publish("a")))
    publish("b")
    gate = gate_on(agent)
    engine.may_answer.clear()
    holder = Call(gate, {"model": "a"})
    await until(lambda: engine.running)
    waiter = Call(gate, {"model": "b"})
    with pytest.raises(NoRoomError):
        await asyncio.to_thread(agent.acquire, "b", timeout=0.1)
    waiter.leave()
    assert await waiter is None
    engine.may_answer.set()
    await holder
    assert (await Call(gate, {"model": "b"}))[0] == 200


async def test_engine_keeps_its_capacity_and_folders_outlive_eviction(
    gate_on, engine, start_agent, publish, host_dir
):
    versions = [publish(name) for name in "abcd"]
    room = slots(1, versions[0])
    gate = gate_on(start_agent(device_memory=room, host_memory=room))
    for name in "abcd":
        assert (await Call(gate, {"model": name}))[0] == 200
    await until(lambda: len(list(host_dir.glob("lorafleet-engine-*/*"))) == 2)
    assert len(weights_files(host_dir)) == 1
    assert engine.found_at_unload == [True, True]
    assert [(folder / WEIGHTS).exists() for folder in engine.held.values()] == [True, True]
    await Call(gate, {"model": "c"})
    assert engine.loads == 4


async def test_adapter_asked_for_during_its_unload_is_loaded_afresh(
    gate_on, engine, agent, publish
):
    publish("a")
    gate = gate_on(agent)
    engine.may_unload.clear()
    for scale in (1, 0.5, 0.25):
        await Call(gate, {"model": "a", "lora": {"scale": scale}})
    again = Call(gate, {"model": "a"})
    await Call(gate, {"model": "a", "lora": {"scale": 0.25}})
    assert engine.loads == 3
    engine.may_unload.set()
    assert ((await again)[0], engine.loads) == (200, 4)


@pytest.mark.parametrize("spoil", SPOILERS.values(), ids=SPOILERS)
async def test_folder_that_someone_spoilt_is_made_again(gate_on, engine, agent, publish, spoil):
    publish("a")
    gate = gate_on(agent)
    await Call(gate, {"model": "a"})
    [folder] = engine.held.values()
    made = contents(folder)
    spoil(folder)
    assert (await Call(gate, {"model": "a"}))[0] == 200
    assert (contents(*engine.held.values()), engine.loads) == (made, 2)


async def test_adapters_that_need_derived_files_take_turns_in_a_small_host_tier(
    gate_on, start_agent, client, tmp_path
):
    llama, names = tiny_llama(), "abcdef"
    for seed, name in enumerate(names):
        folder = save_adapter(llama, tmp_path / name, seed, alpha_pattern={"q_proj": 2})
        version = client.register(name, folder).version
    room = slots(3, version)
    gate = gate_on(start_agent(device_memory=room, host_memory=room))
    asyncio.get_running_loop().set_default_executor(ThreadPoolExecutor(1))
    calls = [Call(gate, {"model": name}) for name in names]
    assert [(await call)[0] for call in calls] == [200] * len(names)


async def test_derived_file_that_can_never_fit_is_refused_at_once(
    gate_on, start_agent, client, tmp_path
):
    folder = save_adapter(tiny_llama(), tmp_path / "a", 1, alpha_pattern={"q_proj": 2})
    room = slots(1, client.register("a", folder).version)
    agent = start_agent(device_memory=room, host_memory=room)
    status, body = await Call(gate_on(agent, timeout=3600), {"model": "a"})
    assert (status, "raise --host-memory" in body["error"]["message"]) == (429, True)


async def test_rejected_load_is_a_400_that_leaves_nothing_and_is_tried_again(
    gate_on, engine, agent, publish, host_dir
):
    publish("a")
    gate, engine.rejects = gate_on(agent), True
    status, body = await Call(gate, {"model": "a"})
    assert (status, body["error"]["message"]) == (400, "Fake cannot load a:1: nothing good in a:1")
    assert not list(host_dir.glob("lorafleet-engine-*/*"))
    engine.rejects = False
    assert (await Call(gate, {"model": "a"}))[0] == 200


async def test_models_are_the_engines_own_and_those_that_it_can_take(
    gate_on, client, agent, publish
):
    publish("a")
    publish("base")
    publish("large", rank=16)
    publish("staged", stage=True)
    agent.sync()
    gate = gate_on(agent)
    await Call(gate, {"model": "a"})
    _, listing = await Call(gate, path="/v1/models")
    assert [card["id"] for card in listing["data"]] == ["base", "static", "a", "staged:1"]
    assert await Call(gate, {"model": "base"}) == (200, {"model": "base", "size": False})


async def test_without_the_agent_adapters_are_a_503_and_the_base_is_served(gate_on, host_dir):
    socket = str(host_dir / "absent.sock")
    with AgentClient(socket) as agent:
        gate = gate_on(agent, timeout=0.01)
        status, body = await Call(gate, {"model": "a"})
        assert (await Call(gate, {"model": "base"}))[0] == 200
    assert status == 503
    assert "no agent answers at its socket" in body["error"]["message"]


async def test_model_that_is_no_name_is_refused(gate_on):
    assert (await Call(gate_on(None), {"model": ["b"], "lora": "a"}))[0] == 400


async def test_body_that_only_the_engine_might_read_is_refused(gate_on):
    huge = b'{"model": "a", "seed": ' + b"9" * 5000 + b"}"
    assert (await Call(gate_on(None), huge))[0] == 400


@pytest.mark.parametrize(
    ("module", "settings", "says"),
    [
        (vllm, {}, "LORAFLEET_SOCKET is not set"),
        (vllm, {"SOCKET": "/a", "ACQUIRE_TIMEOUT": "soon"}, "a number of seconds"),
        (vllm, {"SOCKET": "/a"}, "engine_client, which is missing"),
        (sglang, {"SOCKET": "/a"}, "lorafleet needs SGLang's"),
    ],
)
async def test_server_that_cannot_serve_adapters_does_not_start(
    monkeypatch, module, settings, says
):
    for name, value in settings.items():
        monkeypatch.setenv(f"LORAFLEET_{name}", value)

    async def app(scope, receive, send):
        await send({"type": "lifespan.startup.complete"})

    sent = asyncio.Queue()
    scope = {"type": "lifespan", "app": SimpleNamespace(state=SimpleNamespace())}
    await module.Middleware(app)(scope, None, sent.put)
    message = sent.get_nowait()
    assert message["type"] == "lifespan.startup.failed"
    assert says in message["message"]


def test_modules_import_no_engine_and_none_of_the_extras():
    heavy = {"vllm", "sglang", "torch", "transformers", "boto3", "blake3", "sqlalchemy"}
    code = "import sys, lorafleet.engines.vllm, lorafleet.engines.sglang; print(*sys.modules)"
    imported = subprocess.check_output([sys.executable, "-c", code], text=True).split()
    assert not heavy & set(imported)
