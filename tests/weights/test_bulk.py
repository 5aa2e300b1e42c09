"""An adapter with very many tensors gives the garbage collector nothing more to do."""

import gc
import subprocess
import sys
import weakref

import torch

from lorafleet.weights.bulk import wait_until_freed
from lorafleet.weights.manifest import Layout, ModuleKind, ModuleSpec, TensorSpec
from lorafleet.weights.tensors import Weights
from lorafleet.wire.manifests import decode_layout, encode_layout

MODULES = 2500
LAYOUT = Layout(
    "mlx",
    tuple(TensorSpec(f"t{n}", "I32", (1, 1), 4 * n, 4) for n in range(2 * MODULES)),
    tuple(
        ModuleSpec(f"m{n}", ModuleKind.LINEAR, f"t{2 * n}", f"t{2 * n + 1}", 1, 1.0, n > 0)
        for n in range(MODULES)
    ),
)


def load():
    layout = decode_layout(encode_layout(LAYOUT))
    block = torch.arange(2 * MODULES, dtype=torch.int32).view(torch.uint8)
    return Weights(block, {spec.key: spec.offset for spec in layout.tensors}, layout)


def test_many_tensors_add_no_objects_to_the_collector():
    weights = load()
    modules = list(weights.modules.values())
    made = [*weights.tensors.values(), *modules, *(module.a for module in modules)]
    assert not any(map(gc.is_tracked, [*made, *weights.layout.tensors, *weights.layout.modules]))
    assert weights.layout == LAYOUT
    assert [module.b.item() for module in modules] == list(range(1, 2 * MODULES, 2))


def test_layout_of_an_ordinary_size_adds_none_either():
    layout = decode_layout(encode_layout(Layout("mlx", LAYOUT.tensors[:4], LAYOUT.modules[:2])))
    assert [gc.is_tracked(spec) for spec in (*layout.tensors, *layout.modules)] == [False] * 6


def test_many_tensors_are_freed_with_their_weights_unless_kept():
    weights = load()
    kept, dropped = weights.modules["m7"].a, weakref.ref(weights.tensors["t0"])
    del weights
    wait_until_freed()
    assert dropped() is None
    assert kept.item() == 14


FORKING = """
import os, weakref
from lorafleet.weights.bulk import free_slowly_after, wait_until_freed

def frees():
    owner, group = set(), [set() for _ in range(5000)]
    first = weakref.ref(group[0])
    free_slowly_after(owner, group)
    del owner, group
    wait_until_freed()
    return first() is None

assert frees()
if not os.fork():
    os._exit(not frees())
assert os.wait()[1] == 0
"""


def test_forked_child_frees_its_own_objects():
    subprocess.run([sys.executable, "-c", FORKING], check=True, timeout=60)
