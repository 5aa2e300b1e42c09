"""Adapters on mixtures of experts compute what PEFT computes, in each form that trainers save."""

import copy
from contextlib import nullcontext
from itertools import count

import pytest
import torch
from peft import PeftModel
from safetensors.torch import save_file

from lorafleet.engines.torch import LoraRuntime
from lorafleet.errors import InvalidArgumentError, ModelMismatchError, UnusableFileError
from lorafleet.fit import open_base_model
from tests.support.language_models import PROJECTIONS, save_adapter
from tests.support.mixtures import (
    DOWN,
    GATE_UP,
    edit_config,
    merged,
    mixture,
    peft_changes,
    save_each_expert,
    swap,
)
from tests.support.models import needs_recent_transformers
from tests.support.shared_agent import shared_agent

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning:peft", "ignore::RuntimeWarning:peft")

TOKENS = torch.tensor([[5, 17, 3, 42, 8], [9, 1, 60, 2, 33]])
BOTH = {"target_parameters": [GATE_UP, DOWN]}
MIXTRAL = {"block": "block_sparse_moe", "names": ("w1", "w3", "w2")}
_numbers = count()


@pytest.fixture(autouse=True)
def inference():
    with torch.no_grad():
        yield


@pytest.fixture(scope="module")
def shared(tmp_path_factory):
    with shared_agent(tmp_path_factory.mktemp("fleet")) as shared:
        yield shared


@pytest.fixture
def register(shared):
    def register(folder):
        shared.client.register(name := f"experts-{next(_numbers)}", folder)
        return name

    return register


def small(family, width=24):
    return mixture(family, hidden=32, width=width)


def logits(model, tokens=TOKENS):
    return model(tokens).logits


def by_peft(model, folder):
    return logits(PeftModel.from_pretrained(copy.deepcopy(model), folder))


def served(shared, model, selection):
    with LoraRuntime(model, shared.agent).use(selection):
        return logits(model)


def assert_same(found, expected):
    torch.testing.assert_close(found, expected, rtol=0, atol=5e-5)


def assert_fits_checkpoint(shared, model, name, folder):
    model.save_pretrained(folder)
    with shared.agent.acquire(name) as lease:
        open_base_model(folder).check(lease.layout)


@pytest.mark.parametrize(
    ("family", "options"),
    [
        ("mixtral", {"target_modules": "all-linear", "use_rslora": True}),
        ("qwen2_moe", {"target_modules": PROJECTIONS}),
        pytest.param(
            "deepseek_v3", {"target_modules": "all-linear"}, marks=needs_recent_transformers
        ),
        ("gpt_oss", {"target_parameters": [f"1.mlp.{GATE_UP}", DOWN, "router.weight"]}),
        ("granitemoe", BOTH | {"rank_pattern": {DOWN: 2}, "alpha_pattern": {GATE_UP: 3}}),
        ("llama4_text", {"target_parameters": [GATE_UP, DOWN, "router.weight"]}),
        ("nemotron_h", {"target_parameters": ["experts.up_proj", DOWN]}),
        ("olmoe", {"target_parameters": ["gate.weight"], "rank_pattern": {"gate.weight": 2}}),
    ],
)
def test_fused_adapter_equals_peft_and_fits_the_checkpoint(
    shared, register, tmp_path, family, options
):
    model = small(family)
    name = register(folder := save_adapter(model, tmp_path / "adapter", 1, **options))
    assert_same(served(shared, model, name), by_peft(model, folder))
    assert_fits_checkpoint(shared, model, name, tmp_path / "base")


def test_each_expert_under_older_names_equals_peft(shared, register, tmp_path):
    model, folder = small("mixtral"), tmp_path / "adapter"
    save_each_expert(model, folder, **MIXTRAL)
    assert_same(served(shared, model, name := register(folder)), by_peft(model, folder))
    assert_fits_checkpoint(shared, model, name, tmp_path / "base")
    with shared.agent.acquire(name) as lease:
        assert not lease.layout.required_features


@pytest.mark.parametrize("family", ["qwen3_moe", "gpt_oss"])
def test_stack_of_both_forms_is_right_in_each_implementation(shared, register, tmp_path, family):
    model = small(family)
    fused = save_adapter(model, tmp_path / "fused", 1, **BOTH)
    some = save_each_expert(model, tmp_path / "some", keep=lambda name: ".2.up" not in name)
    names = register(fused), register(tmp_path / "some")
    stack = [{"name": names[0], "scale": 0.5}, {"name": names[1], "scale": 0.75}]
    expected = merged(model, (peft_changes(model, fused), 0.5), (some, 0.75))
    runtime, before = LoraRuntime(model, shared.agent), copy.deepcopy(model)
    parameters = [(each, each._version) for each in model.parameters()]

    for implementation in ["eager", "batched_mm", "grouped_mm"]:
        for each in (model, before):
            each.set_experts_implementation(implementation)
        for tokens in (TOKENS, TOKENS[:1, :1]):
            with runtime.use(stack):
                assert_same(logits(model, tokens), logits(expected, tokens))
        with runtime.use([{"name": name, "scale": 0} for name in names]):
            assert torch.equal(logits(model), logits(before))
    for now, (then, writes) in zip(model.parameters(), parameters, strict=True):
        assert now is then
        assert now._version == writes


@pytest.mark.parametrize(("family", "width"), [("olmoe", 16), ("gpt_oss", 32), ("llama4_text", 32)])
def test_square_stack_is_told_apart_by_its_sibling(shared, register, tmp_path, family, width):
    model = small(family, width)
    folder = save_adapter(model, tmp_path / "adapter", 1, **BOTH)
    expected = by_peft(model, folder)
    assert_same(served(shared, model, register(folder)), expected)
    swap(folder)
    assert_same(served(shared, model, register(folder)), expected)


def test_lone_stack_is_told_by_the_model_or_by_the_release_of_peft(shared, register, tmp_path):
    model = small("olmoe", 16)
    down = save_adapter(model, tmp_path / "down", 1, target_parameters=[DOWN])
    square = save_adapter(model, tmp_path / "square", 1, target_parameters=[GATE_UP])
    assert_same(served(shared, model, register(square)), by_peft(model, square))
    expected = by_peft(model, down)
    swap(down)
    assert_same(served(shared, model, register(down)), expected)
    for version in ("0.19.0", None):
        edit_config(square, peft_version=version)
        with pytest.raises(UnusableFileError, match=r"gate_up_proj' is square.*train with both"):
            register(square)


def test_lone_square_stack_of_a_transposed_model_is_refused(shared, register, tmp_path):
    model = small("gpt_oss", 32)
    name = register(save_adapter(model, tmp_path / "adapter", 1, target_parameters=[DOWN]))
    with pytest.raises(ModelMismatchError, match="is square"):
        served(shared, model, name)


def test_packed_checkpoint_of_gpt_oss_shows_its_stacks(shared, register, tmp_path):
    name = register(
        save_adapter(small("gpt_oss", 64), tmp_path / "a", 1, target_modules=[], **BOTH)
    )
    for width, outcome in [(64, nullcontext()), (32, pytest.raises(ModelMismatchError))]:
        blocks = {GATE_UP: (4, 2 * width, 1, 16), DOWN: (4, 32, width // 32, 16)}
        tensors = {
            f"model.layers.{n}.mlp.{stack}_blocks": torch.zeros(shape, dtype=torch.uint8)
            for n in range(2)
            for stack, shape in blocks.items()
        }
        save_file(tensors, file := tmp_path / f"{width}.safetensors")
        with shared.agent.acquire(name) as lease, outcome:
            open_base_model(file).check(lease.layout)


def test_what_cannot_be_applied_is_refused(shared, register, tmp_path):
    model = small("qwen3_moe")
    name = register(save_adapter(model, tmp_path / "adapter", 1, **BOTH))
    with pytest.raises(ModelMismatchError, match="has 4 experts of rank 4, but the model 8"):
        served(shared, mixture("qwen3_moe", 32, 24, num_experts=8), name)
    with pytest.raises(ModelMismatchError, match="each expert has 32 inputs and 16 outputs"):
        served(shared, small("qwen3_moe", 8), name)
    with pytest.raises(ModelMismatchError, match="is quantised"):
        served(shared, copy.deepcopy(model).to(torch.float8_e4m3fn), name)
    with (
        pytest.raises(InvalidArgumentError, match="changes experts"),
        LoraRuntime(model, shared.agent).use_batch([name, None]),
    ):
        pass


@pytest.mark.skipif(torch.__version__ < "2.5", reason="torch 2.4 compiles the hooks in pieces")
def test_compiled_experts_follow_each_selection(shared, register, tmp_path):
    model = small("qwen3_moe")
    model.set_experts_implementation("batched_mm")
    name = register(save_adapter(model, tmp_path / "adapter", 1, target_modules="all-linear"))
    runtime, block, x = (
        LoraRuntime(model, shared.agent),
        model.model.layers[0].mlp,
        torch.randn(1, 3, 32),
    )
    compiled = torch.compile(block, backend="eager", fullgraph=True)
    for selection in [None, name, {"name": name, "scale": 0.5}, None]:
        with runtime.use(selection):
            assert_same(compiled(x), block(x))
