"""SGLang's released server and adapter reader, with a stand-in for its GPU scheduler."""

import json
import os
import sys
from functools import partial
from pathlib import Path

import pytest
import torch

from tests.support.engines import API_KEY, ROOT, START_SECONDS, EngineServer, engines_program
from tests.support.language_models import PROJECTIONS, RECIPES, peft_logprobs, save_with_tokenizer
from tests.support.processes import Process, free_port
from tests.support.waiting import wait_until

pytestmark = pytest.mark.timeout(START_SECONDS)

TOKENS = [10, 11, 12]
TEXT = "w10 w11 w12"
MESSAGES = [{"role": "user", "content": TEXT}]
#: Each route's body, and where its reply has the text.
ROUTES = {
    "/v1/completions": ({"prompt": TEXT}, lambda r: r["choices"][0]["text"]),
    "/v1/chat/completions": (
        {"messages": MESSAGES},
        lambda r: r["choices"][0]["message"]["content"],
    ),
    "/invocations": ({"messages": MESSAGES}, lambda r: r["choices"][0]["message"]["content"]),
    "/v1/messages": ({"messages": MESSAGES, "max_tokens": 1}, lambda r: r["content"][0]["text"]),
    "/generate": ({"text": TEXT}, lambda r: r["text"]),
}
PARTIAL_STACKS = {
    "value-and-up": {"target_modules": ["v_proj", "up_proj"]},
    "key-and-gate": {"target_modules": ["k_proj", "gate_proj"]},
}
# All but this one, so that there is an adapter which SGLang itself refuses.
LEFT_OUT = "o_proj"
TARGETS = [name for name in PROJECTIONS if name != LEFT_OUT]


class Sglang(EngineServer):
    health_route = "/v1/models"

    def __init__(self, fleet, *options):
        self.port = free_port()
        command = [engines_program("python"), Path(__file__).with_name("sglang_without_gpu.py")]
        command += ["--model-path", fleet.folder / "base", "--served-model-name", "base"]
        command += ["--host", "127.0.0.1", "--port", self.port, "--api-key", API_KEY]
        command += ["--admin-api-key", API_KEY]  # Without one, SGLang shuts some routes itself.
        command += ["--device", "cpu", "--skip-server-warmup", "--enable-lora"]
        command += ["--max-lora-rank", 8, "--max-device-loras", 2, "--max-host-loras", 2]
        command += ["--lora-target-modules", *TARGETS, "embed_tokens", "lm_head", *options]
        env = {
            "LORAFLEET_SOCKET": str(fleet.socket),
            "PYTHONPATH": f"{ROOT}:{os.environ['ENGINES_ENV']}/sglang",
            "SGLANG_HOST_IP": "127.0.0.1",
        }
        super().__init__(command, fleet.folder / f"sglang-{self.port}.log", env)

    def logprobs(self, route="/generate", **fields):
        body, text = ROUTES[route]
        reply = self.call(route, body | fields)
        assert reply.status == 200, reply.text
        return torch.tensor(json.loads(text(reply.json)))


@pytest.fixture(scope="module")
def sglang(fleet, llama):
    save_with_tokenizer(llama, fleet.folder / "base")
    with Sglang(fleet) as server:
        yield server.wait_ready()


@pytest.fixture
def peft(llama):
    return partial(peft_logprobs, llama, TOKENS)


assert_close = partial(torch.testing.assert_close, atol=1e-4, rtol=0)


@pytest.mark.parametrize("recipe", RECIPES | PARTIAL_STACKS)
def test_sglang_reads_what_peft_computes(sglang, fleet, llama, peft, recipe):
    options = (RECIPES | PARTIAL_STACKS)[recipe]
    if recipe == "patterns":
        options = options | {"target_modules": TARGETS}
    folder = fleet.publish(recipe, llama, **options)
    for scale in (1, 0.3, 0):
        assert_close(sglang.logprobs(lora={"name": recipe, "scale": scale}), peft(folder, scale))


@pytest.mark.parametrize("route", ROUTES)
def test_route_serves_an_adapter_in_each_spelling_until_it_is_revoked(
    sglang, fleet, llama, peft, route
):
    name = route.strip("/").replace("/", "-")
    expected = peft(fleet.publish(name, llama))
    spellings = [
        {"model": f"{name}:1"},
        {"model": f"base:{name}"},
        {"model": "default", "lora_path": name},
        {"model": "base", "lora": name},
    ]
    for fields in spellings:
        assert_close(sglang.logprobs(route, **fields), expected)
        reply = sglang.call(route, ROUTES[route][0] | fields)
        assert route == "/generate" or reply.json["model"] == fields["model"]
        assert reply.headers["x-lorafleet-adapter"] == f"{name}:1"

    digest = reply.headers["x-lorafleet-digest"]
    [inner] = [f.name for f in fleet.engine_folders() if f.name.startswith(digest[7:])]
    fleet.client.revoke(f"{name}:1")
    wait_until(lambda: sglang.call(route, ROUTES[route][0] | spellings[0]).status == 410)
    for fields in spellings:
        assert sglang.call(route, ROUTES[route][0] | fields).status in (404, 410)
    for fields in ({"model": f"base:{inner}"}, {"lora_path": inner}, {"lora_path": [inner]}):
        assert sglang.call(route, ROUTES[route][0] | fields).status == 400
    assert sglang.call(f"/v1/models/{inner}").status == 404


def test_what_sglang_would_ignore_or_reject_is_refused(sglang, fleet, llama):
    fleet.publish("fine", llama)
    fleet.publish("untargeted", llama, target_modules=[LEFT_OUT])
    vertex = {"instances": [{"text": TEXT}], "parameters": {"lora_path": "fine"}}
    for route, body, status, says in [
        ("/generate", {"text": TEXT, "lora": "untargeted"}, 400, "SGLang cannot load untargeted:1"),
        ("/v1/responses", {"model": "fine", "input": TEXT}, 400, "applies no adapter"),
        ("/vertex_generate", vertex, 400, "takes no adapter"),
        ("/load_lora_adapter", {"lora_name": "a", "lora_path": "/tmp"}, 403, "from lorafleet"),
        ("/load_lora_adapter_from_tensors", {"lora_name": "a"}, 403, "from lorafleet"),
    ]:
        reply = sglang.call(route, body)
        assert (reply.status, says in reply.text) == (status, True), reply.text
        assert "/dev/shm" not in reply.text
    assert sglang.call("/generate", {"text": TEXT, "lora": "fine"}, key=None).status == 401


def test_many_adapters_pass_through_and_are_listed_by_name(sglang, fleet, llama, peft):
    folders = {f"many-{number}": fleet.publish(f"many-{number}", llama) for number in range(5)}
    for name in [*folders, *folders]:
        assert_close(sglang.logprobs(lora_path=name), peft(folders[name]))
    wait_until(lambda: len(fleet.engine_folders()) == 2)
    listed = {card["id"] for card in sglang.call("/v1/models").json["data"]}
    assert listed >= folders.keys()
    assert listed - {adapter.name for adapter in fleet.client.adapters()} == {"base"}


def test_example_runs(sglang, fleet, llama, tmp_path):
    fleet.publish("example", llama)
    arguments = [f"http://127.0.0.1:{sglang.port}", "example", TEXT, API_KEY]
    command = [sys.executable, ROOT / "examples/sglang_client.py", *arguments]
    with Process(command, tmp_path / "log") as example:
        assert example.wait(120) == 0, example.log
    assert "example:1 at 0.5:" in example.log


@pytest.mark.usefixtures("sglang")
def test_launcher_refuses_http_workers_that_would_lack_the_middleware(fleet):
    with Sglang(fleet, "--tokenizer-worker-num", 2) as server:
        assert server.wait(START_SECONDS) == 1
    assert "drop --tokenizer-worker-num" in server.log
