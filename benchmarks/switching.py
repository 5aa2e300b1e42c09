"""Switching a live model between resident adapters, beside PEFT."""

import copy
from collections.abc import Iterator, Sequence
from itertools import cycle

import torch
from peft import PeftModel
from transformers import LlamaConfig, LlamaForCausalLM

from benchmarks.measuring import Row, interleaved, timed
from benchmarks.rig import Rig
from benchmarks.shapes import SMALL, Shape, write_adapter
from lorafleet.engines.torch import LoraRuntime

_NAMES = ("first", "second")


@torch.no_grad()
def switch(rig: Rig, shapes: Sequence[Shape]) -> Iterator[Row]:
    config = LlamaConfig(
        vocab_size=1024,
        hidden_size=SMALL.hidden,
        intermediate_size=SMALL.intermediate,
        num_hidden_layers=SMALL.layers,
        num_attention_heads=9,
        num_key_value_heads=3,
    )
    model = LlamaForCausalLM(config).eval()
    for seed, name in enumerate(_NAMES):
        folder = write_adapter(rig.disk / name, SMALL, seed, torch.float32).parent
        rig.client.register(name, folder)
    peft = PeftModel.from_pretrained(copy.deepcopy(model), rig.disk / _NAMES[0], _NAMES[0])
    peft.load_adapter(rig.disk / _NAMES[1], _NAMES[1])
    names, tokens = cycle(_NAMES), torch.arange(8).view(1, -1)

    with rig.agent(device_memory="256MiB") as agent:
        runtime = LoraRuntime(model, agent)

        def our_switch() -> None:
            with runtime.use(next(names)):
                pass

        def our_forward() -> torch.Tensor:
            with runtime.use(_NAMES[0]):
                return model(tokens).logits

        peft.set_adapter(_NAMES[0])
        torch.testing.assert_close(our_forward(), peft(tokens).logits)
        runs = {
            "our switch": lambda: timed(our_switch, 200),
            "their switch": lambda: timed(lambda: peft.set_adapter(next(names)), 2),
            "our forward": lambda: timed(our_forward),
            "their forward": lambda: timed(lambda: peft(tokens)),
        }
        seconds = interleaved(runs, 31)
    ours, theirs = seconds["our switch"], seconds["their switch"]
    yield Row("switch a 30-layer model", "PEFT `set_adapter`, already loaded", ours, theirs, 100)
    yield Row("forward pass, 8 tokens", "PEFT", seconds["our forward"], seconds["their forward"], 1)
