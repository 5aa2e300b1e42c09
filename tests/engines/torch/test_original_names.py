"""An adapter in a model's original names changes diffusers' port as merging it there would."""

import json
import logging
from functools import cache

import diffusers
import pytest
import torch
import transformers
from safetensors.torch import save_file

from lorafleet.engines.manager import AdapterManager
from lorafleet.engines.torch import LoraRuntime
from lorafleet.errors import ModelMismatchError
from lorafleet.fit import open_base_model
from tests.support import denoisers
from tests.support.denoisers import noise, pipeline_of
from tests.support.models import TEXT, adaptable, layout_of
from tests.support.shared_agent import shared_agent

STRENGTH = 0.7
A_B, DOWN_UP = ("lora_A", "lora_B"), ("lora_down", "lora_up")

runs_denoiser = pytest.mark.skipif(
    torch.__version__ < "2.5", reason="diffusers' attention needs torch 2.5"
)


@pytest.fixture(scope="module")
def shared(tmp_path_factory):
    with shared_agent(tmp_path_factory.mktemp("fleet")) as shared, torch.no_grad():
        yield shared


@pytest.fixture
def register(shared, tmp_path):
    def register(tensors, config=None, **options):
        save_file({key: t.contiguous() for key, t in tensors.items()}, tmp_path / "a.safetensors")
        if config:
            (tmp_path / "adapter_config.json").write_text(json.dumps(config))
        name = tmp_path.name.replace("_", "-").lower()
        return shared.client.register(name, tmp_path / "a.safetensors", **options).version.ref

    return register


@cache
def family(name):
    torch.manual_seed(0)
    return denoisers.FAMILIES[name]()


def comfyui(name):
    return f"diffusion_model.{name}"


def kohya(name):
    return f"lora_unet_{name.replace('.', '_')}"


def lora(shapes, spell, endings=A_B, alpha=None):
    """A file's tensors, and the changes to the weights that they stand for."""
    tensors, changes = {}, {}
    for seed, (name, (outputs, *inputs)) in enumerate(shapes.items()):
        a, b = noise(2, *inputs, seed=seed) / 5, noise(outputs, 2, seed=-seed - 1) / 5
        changes[f"{name}.weight"] = (b @ a.flatten(1)).view(outputs, *inputs) * (alpha or 2) / 2
        tensors[f"{spell(name)}.{endings[0]}.weight"] = a
        tensors[f"{spell(name)}.{endings[1]}.weight"] = b.view(*b.shape, *[1] * len(inputs[1:]))
        if alpha:
            tensors[f"{spell(name)}.alpha"] = torch.tensor(alpha)
    return tensors, changes


def assert_serves(shared, ref, denoiser, changes):
    base = denoiser.run(denoiser.model)
    with LoraRuntime(denoiser.model, shared.agent).use({"name": ref, "scale": STRENGTH}):
        served = denoiser.run(denoiser.model)

    assert (served - base).abs().max() > 0.01
    expected = denoiser.run(denoiser.merged(changes, STRENGTH))
    torch.testing.assert_close(served, expected, rtol=1e-4, atol=1e-4)
    assert torch.equal(denoiser.run(denoiser.model), base)


@pytest.mark.parametrize("name", denoisers.FAMILIES)
@pytest.mark.parametrize(
    "writer", [(comfyui, A_B), (kohya, DOWN_UP, 3.0)], ids=["ai-toolkit", "kohya"]
)
@runs_denoiser
def test_lora_on_every_layer_equals_the_merged_original(name, writer, shared, register):
    tensors, changes = lora(family(name).matrices(), *writer)
    assert_serves(shared, register(tensors), family(name), changes)


@pytest.mark.parametrize("name", denoisers.FAMILIES)
@runs_denoiser
def test_patch_on_every_parameter_equals_the_merged_original(name, shared, register, tmp_path):
    denoiser = family(name)
    shapes = enumerate(denoiser.original.items())
    changes = {key: noise(*shape, seed=seed) / 20 for seed, (key, shape) in shapes}
    tensors = {
        comfyui(f"{key.removesuffix('.weight')}.diff".replace(".bias.diff", ".diff_b")): change
        for key, change in changes.items()
    }
    assert_serves(shared, register(tensors), denoiser, changes)

    denoiser.model.save_pretrained(tmp_path / "base")
    open_base_model(tmp_path / "base").check(layout_of(tmp_path / "a.safetensors"))


@runs_denoiser
def test_wan_as_lightx2v_extracts_it_has_pairs_beside_patches(shared, register):
    wan = family("wan")
    tensors, changes = lora(wan.matrices("attn|ffn"), comfyui, DOWN_UP)
    for key, parameter in {
        "blocks.0.ffn.0.diff_b": "blocks.0.ffn.0.bias",
        "blocks.1.diff_m": "blocks.1.modulation",
        "head.diff_m": "head.modulation",
        "blocks.1.norm3.w_norm": "blocks.1.norm3.weight",
        "blocks.1.norm3.b_norm": "blocks.1.norm3.bias",
    }.items():
        tensors[comfyui(key)] = changes[parameter] = noise(*wan.original[parameter]) / 5
    assert_serves(shared, register(tensors), wan, changes)


@pytest.mark.parametrize("kind", ["lokr", "loha"])
@runs_denoiser
def test_lycoris_is_split_over_fused_and_swapped_layers(kind, shared, register):
    flux, tensors, changes = family("flux"), {}, {}
    for name, (outputs, inputs) in flux.matrices("qkv|linear1|adaLN").items():
        if kind == "lokr":  # The blocks of this product straddle the parts of a fused layer.
            w1, w2 = noise(4, 2) / 3, noise(outputs // 4, inputs // 2) / 3
            # ai-toolkit's alpha for whole factors is too large for fp16.
            own = {"lokr_w1": w1, "lokr_w2": w2, "alpha": torch.tensor(1e10).half()}
            changes[f"{name}.weight"] = torch.kron(w1, w2)
        else:
            own = {f"hada_w{n}_a": noise(outputs, 2, seed=n) / 2 for n in (1, 2)}
            own |= {f"hada_w{n}_b": noise(2, inputs, seed=-n) / 2 for n in (1, 2)}
            w1, w2 = (own[f"hada_w{n}_a"] @ own[f"hada_w{n}_b"] for n in (1, 2))
            own["alpha"], changes[f"{name}.weight"] = torch.tensor(1.0), w1 * w2 / 2
        tensors |= {f"{kohya(name)}.{role}": tensor for role, tensor in own.items()}
    assert_serves(shared, register(tensors), flux, changes)


@runs_denoiser
def test_diffusion_pipe_has_its_scale_in_a_config(shared, register):
    wan = family("wan")
    shapes = wan.matrices("attn|ffn")
    tensors, changes = lora(shapes, comfyui)
    config = {"peft_type": "LORA", "r": 2, "lora_alpha": 4, "target_modules": list(shapes)}
    assert_serves(shared, register(tensors, config), wan, {k: 2 * c for k, c in changes.items()})


@runs_denoiser
def test_onetrainer_numbers_the_parts_of_a_fused_layer(shared, register):
    parts = {"double_blocks.1.txt_attn.qkv.1": (32, 32), "single_blocks.0.linear1.3": (128, 32)}
    tensors, changes = lora(parts, "transformer.{}".format, DOWN_UP, 1.0)
    k, mlp = changes.values()
    whole = {
        "double_blocks.1.txt_attn.qkv.weight": torch.cat([0 * k, k, 0 * k]),
        "single_blocks.0.linear1.weight": torch.cat([0 * k, 0 * k, 0 * k, mlp]),
    }
    assert_serves(shared, register(tensors), family("flux"), whole)


@runs_denoiser
def test_xlabs_equals_diffusers_own_loader(shared, register):
    sizes = {"qkv_lora1": 96, "qkv_lora2": 96, "proj_lora1": 32, "proj_lora2": 32}
    shapes = {f"double_blocks.1.processor.{name}": (size, 32) for name, size in sizes.items()}
    shapes["single_blocks.0.processor.qkv_lora"] = (96, 32)
    shapes["single_blocks.0.processor.proj_lora"] = (32, 160)
    tensors, _ = lora(shapes, str, ("down", "up"))
    flux = family("flux")
    theirs = pipeline_of(diffusers.FluxPipeline, transformer=flux.merged({}))
    theirs.load_lora_weights(dict(tensors))

    with LoraRuntime(flux.model, shared.agent).use(register(tensors)):
        torch.testing.assert_close(flux.run(flux.model), flux.run(theirs.transformer))


@pytest.fixture(scope="module")
def flux_pipeline():
    t5 = transformers.T5Config(vocab_size=64, d_model=8, d_kv=4, d_ff=12, num_layers=1)
    return pipeline_of(
        diffusers.FluxPipeline,
        transformer=family("flux").merged({}),
        text_encoder=transformers.CLIPTextModel(transformers.CLIPTextConfig(**TEXT)).eval(),
        text_encoder_2=transformers.T5EncoderModel(t5).eval(),
    )


@pytest.mark.parametrize(
    ("clip", "t5"),
    [
        ("lora_te1_", "lora_te3_"),
        ("lora_te1_", "lora_te2_"),
        ("text_encoders.clip_l.transformer.", "text_encoders.t5xxl.transformer."),
        ("clip_l.", "t5."),
    ],
    ids=["kohya", "onetrainer", "comfyui", "omi"],
)
def test_text_encoders_are_found_by_each_prefix(clip, t5, flux_pipeline, shared, register):
    tensors, expected = {}, {}
    for encoder, prefix in (("text_encoder", f"{clip}text_model."), ("text_encoder_2", t5)):
        layers = adaptable(getattr(flux_pipeline, encoder))
        layers = {name.removeprefix("text_model."): layer for name, layer in layers.items()}
        separator = "_" if prefix.startswith("lora_") else "."
        spelled = {(prefix + name).replace(".", separator): layers[name] for name in layers}
        own, changes = lora({name: layer.weight.shape for name, layer in spelled.items()}, str)
        tensors |= own
        for layer, change in zip(spelled.values(), changes.values(), strict=True):
            expected[layer] = layer(torch.eye(layer.in_features)) + change.T

    with LoraRuntime(flux_pipeline, shared.agent).use(register(tensors)):
        for layer, output in expected.items():
            torch.testing.assert_close(layer(torch.eye(layer.in_features)), output)


def test_checkpoint_of_a_pipeline_checks_the_sum_of_a_fused_layers_parts(
    flux_pipeline, register, tmp_path
):
    flux_pipeline.save_pretrained(tmp_path / "base")
    base = open_base_model(tmp_path / "base")
    shapes = family("flux").matrices()
    register(lora(shapes, kohya)[0] | lora({"fc1": (48, 32)}, _in_clip)[0])
    base.check(layout_of(tmp_path / "a.safetensors"))

    register(lora(shapes | {"single_blocks.1.linear1": (96, 32)}, kohya)[0])
    with pytest.raises(ModelMismatchError, match=r"linear1' has .* takes \[2, 32\] and \[224, 2\]"):
        base.check(layout_of(tmp_path / "a.safetensors"))


def _in_clip(name):
    return f"lora_te1_text_model_encoder_layers_0_mlp_{name}"


@pytest.mark.parametrize("name", ["flux", "flux2", "wan", "z_image"])
def test_original_checkpoint_takes_adapters_in_either_names(name, register, tmp_path):
    denoiser = family(name)
    original = {key: torch.zeros(shape) for key, shape in denoiser.original.items()}
    save_file(original, tmp_path / "base.safetensors")
    base = open_base_model(tmp_path / "base.safetensors")
    ported = {name: layer.weight.shape for name, layer in adaptable(denoiser.model).items()}

    for shapes, spell in ((denoiser.matrices(), kohya), (ported, "transformer.{}".format)):
        register(lora(shapes, spell)[0])
        assert base.check(layout_of(tmp_path / "a.safetensors")) is None
    dora = {
        f"transformer.{n}.dora_scale": torch.ones(s[0]) for n, s in ported.items() if len(s) == 2
    }
    register(lora(ported, "transformer.{}".format)[0] | dora)
    assert base.check(layout_of(tmp_path / "a.safetensors")) is None


def test_fused_layer_beside_one_of_its_parts_is_refused(shared, register):
    shapes = {"layers.0.attention.qkv": (96, 32), "layers.0.attention.to_k": (32, 32)}
    runtime = LoraRuntime(family("z_image").model, shared.agent)
    ref = register(lora(shapes, comfyui)[0])
    with pytest.raises(ModelMismatchError, match="means the same layer as"), runtime.use(ref):
        pass


def test_unknown_names_are_not_blamed_on_the_base_model(shared, register):
    runtime = LoraRuntime(family("wan").model, shared.agent)
    ref = register(lora({"stages.0.mix.query": (32, 32)}, comfyui)[0])
    with pytest.raises(ModelMismatchError, match="names its layers in a way"), runtime.use(ref):
        pass


def test_manager_places_the_parts_of_a_fused_layer_as_views(shared, register):
    flux = family("flux")
    tensors, changes = lora(flux.matrices(), kohya, DOWN_UP, 3.0)
    ref, model = register(tensors), flux.merged({})

    with (
        AdapterManager(model, shared.agent, slots=1) as manager,
        shared.agent.acquire(ref) as lease,
    ):
        cached = {tensor.untyped_storage().data_ptr() for tensor in lease.tensors.values()}
        for placed in manager.set_active([manager.resolve(ref)]).adapters[0].modules:
            weight = model.get_submodule(placed.layer).weight
            weight[placed.outputs] += placed.scale * placed.b @ placed.a
            assert placed.b.untyped_storage().data_ptr() in cached or "norm_out" in placed.layer

    torch.testing.assert_close(model.state_dict(), flux.merged(changes).state_dict())


@pytest.fixture
def wan_2_2():
    first, second = (family("wan").merged({}) for _ in range(2))
    return pipeline_of(diffusers.WanPipeline, transformer=first, transformer_2=second)


@pytest.mark.parametrize(
    ("component", "spell"),
    [("transformer_2", comfyui), ("transformer_2", kohya), ("transformer", comfyui), ("", kohya)],
)
@runs_denoiser
def test_adapter_changes_only_its_denoiser(component, spell, wan_2_2, shared, register, caplog):
    wan = family("wan")
    tensors, changes = lora(wan.matrices("attn"), spell)
    expected = dict.fromkeys(["transformer", "transformer_2"], wan.run(wan.model))
    expected[component or "transformer"] = wan.run(wan.merged(changes))
    ref = register(tensors, component=component)

    with caplog.at_level(logging.WARNING), LoraRuntime(wan_2_2, shared.agent).use(ref):
        served = {name: wan.run(getattr(wan_2_2, name)) for name in expected}

    torch.testing.assert_close(served, expected)
    assert ("fits both transformer and transformer_2" in caplog.text) == (not component)


def test_component_overrides_the_prefix_that_diffusers_saves(wan_2_2, shared, register):
    tensors, changes = lora({"proj_out": (16, 32)}, "transformer.{}".format)
    x, base = torch.eye(32), family("wan").model.proj_out(torch.eye(32))

    with LoraRuntime(wan_2_2, shared.agent).use(register(tensors, component="transformer_2")):
        assert torch.equal(wan_2_2.transformer.proj_out(x), base)
        second = wan_2_2.transformer_2.proj_out(x)
    torch.testing.assert_close(second, base + changes["proj_out.weight"].T)


def test_component_that_is_not_there_is_refused(wan_2_2, register, tmp_path, shared):
    ref = register(lora(family("wan").matrices("ffn"), comfyui)[0], component="transformer_2")
    wan_2_2.save_pretrained(tmp_path / "base")
    with shared.agent.acquire(ref) as lease:
        layout = lease.layout
    open_base_model(tmp_path / "base").check(layout)

    one = pipeline_of(diffusers.WanPipeline, transformer=wan_2_2.transformer)
    with pytest.raises(ModelMismatchError, match=r"'transformer_2'.* has only 'transformer'"):
        open_base_model(one).check(layout)
    with pytest.raises(ModelMismatchError, match="give the whole pipeline"):
        open_base_model(wan_2_2.transformer_2).check(layout)
