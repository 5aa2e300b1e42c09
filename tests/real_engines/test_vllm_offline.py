"""vLLM's engine classes, and a server on the sharded checkpoint that one of them saves."""

import json
from functools import partial
from pathlib import Path

import pytest

from tests.support.language_models import peft_logprobs, save_with_tokenizer
from tests.support.vllm import START_SECONDS, EngineProcess, Vllm, distance, engines_program

pytestmark = pytest.mark.timeout(2 * START_SECONDS)

TOKENS = list(range(10, 80))
EXACT = 1e-4


@pytest.fixture(scope="module")
def base(fleet, llama):
    return save_with_tokenizer(llama, fleet.folder / "base")


@pytest.fixture(scope="module")
def cases(fleet, llama):
    """Requests, with PEFT's logprobs for each. There are more than vLLM has slots."""
    first = fleet.publish("first", llama)
    second = fleet.publish("second", llama, use_rslora=True, rank_pattern={"v_proj": 2})
    peft = partial(peft_logprobs, llama, TOKENS)
    return [
        ("first", peft(first)),
        ("first:1", peft(first)),
        ("second", peft(second)),
        ({"name": "second", "scale": 0.5}, peft(second, 0.5)),
        ({"name": "first", "scale": 0}, peft()),
        (None, peft()),
        ("first", peft(first)),
    ]


def drive(fleet, mode, **job):
    report = fleet.folder / f"{mode}.json"
    job = json.dumps({"socket": str(fleet.socket), "tokens": TOKENS, **job})
    script = Path(__file__).with_name("offline_driver.py")
    command = [engines_program("python"), script, mode, job, report]
    with EngineProcess(command, fleet.folder / f"{mode}.log") as driver:
        assert driver.wait(START_SECONDS) == 0, driver.log
    return json.loads(report.read_text()) | {"log": driver.log}


@pytest.fixture(scope="module")
def offline(fleet, llama, base, cases):
    fleet.publish("untargeted", llama, target_modules=["q_proj", "o_proj"])
    requests = [request for request, _ in cases] + ["untargeted"]
    sharded = str(fleet.folder / "sharded")
    return drive(fleet, "LLM", model=str(base), requests=requests, sharded=sharded)


def assert_equals_peft(outcomes, cases):
    for outcome, (request, expected) in zip(outcomes, cases, strict=True):
        for token, logprob in outcome["logprobs"].items():
            assert logprob == pytest.approx(float(expected[int(token)]), abs=EXACT), request
    assert outcomes[0]["id"] == outcomes[1]["id"], "one version and strength is loaded once"


def test_llm_equals_peft_and_keeps_nothing_once_closed(fleet, offline, cases):
    assert_equals_peft(offline["outcomes"][:-1], cases)
    assert offline["outcomes"][0]["id"] != offline["outcomes"][-2]["id"], "it had to make room"
    assert offline["left"] == fleet.engine_folders() == []


def test_layer_that_the_engine_leaves_out_is_refused(offline):
    assert "o_proj' is not among this server's --lora-target" in offline["outcomes"][-1]["error"]


def test_example_runs(offline):
    assert "\nfirst: " in offline["log"]


def test_async_engine_equals_peft_for_concurrent_requests(fleet, base, cases):
    uri = fleet.bucket.upload(base, "base")
    found = drive(fleet, "AsyncLLM", model=uri, requests=[request for request, _ in cases])
    assert_equals_peft(found["outcomes"], cases)
    assert found["left"] == fleet.engine_folders() == []


@pytest.mark.usefixtures("offline")
def test_server_works_beside_a_sharded_base_from_s3(fleet, cases):
    uri = fleet.bucket.upload(fleet.folder / "sharded", "sharded")
    options = ["--load-format", "runai_streamer_sharded"]
    with Vllm(uri, fleet.socket, *options, log=fleet.folder / "vllm.log") as vllm:
        vllm.wait_ready()
        for request, expected in cases:
            assert distance(vllm.complete("base", TOKENS, lora=request), expected) < EXACT
