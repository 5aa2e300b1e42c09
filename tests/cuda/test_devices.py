"""The device tier's memory. These need only torch, safetensors and pytest: see `make gpu`.

What the two devices have in common also runs on the CPU.
"""

import dataclasses
import json
import os
import subprocess
import sys
import tempfile
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file

from lorafleet import cuda_ipc
from lorafleet.errors import NoRoomError
from lorafleet.weights import map_file
from lorafleet.worker_agent.devices import open_device
from tests.support.layouts import layout_of, save_tensors

ON_GPU = [pytest.mark.cuda, pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")]
BUSY_CYCLES = 2_000_000_000  # about a second of one GPU thread

on_both = pytest.mark.parametrize("name", ["cpu", pytest.param("cuda:0", marks=ON_GPU)])
on_gpu = pytest.mark.parametrize("name", [pytest.param("cuda:0", marks=ON_GPU)])


@pytest.fixture
def folder():
    with tempfile.TemporaryDirectory(dir="/dev/shm") as path:
        yield Path(path)


@pytest.fixture
def stage(name, folder):
    """Stages a weights file, by default a new one. Returns what promotes it, and the file."""
    device, all_staged = open_device(name), []

    def run(file=None, layout=None, is_filled=True):
        file = file or write_weights(folder / str(len(all_staged)))
        layout = layout or layout_of(file)
        staged = device.stage(file, file.stat().st_size, layout, is_filled=is_filled)
        all_staged.append(staged)
        return lambda: staged.promote(str(file)), file

    yield run
    for staged in all_staged:
        staged.close()


def write_weights(path):
    """16 MiB of random values."""
    shapes = {"A": (64, 4096), "B": (4096, 64)}
    tensors = {f"{n}.lora_{m}.weight": torch.randn(shapes[m]) for n in range(8) for m in shapes}
    return save_tensors(tensors, path)


def assert_holds(weights, expected):
    weights.begin_use()
    assert weights.tensors.keys() == expected.keys()
    for key, tensor in expected.items():
        assert torch.equal(weights.tensors[key].cpu(), tensor), key


@on_both
def test_promotion_gives_the_files_tensors_as_views_of_one_block(name, stage):
    promote, file = stage()
    for weights in (promote(), promote()):
        assert_holds(weights, load_file(file))
        assert {tensor.device for tensor in weights.tensors.values()} == {torch.device(name)}
        assert len({t.untyped_storage().data_ptr() for t in weights.tensors.values()}) == 1


@on_both
def test_mixed_dtypes_and_left_out_tensors_keep_their_values(stage, folder):
    tensors = {
        "a.lora_A.weight": torch.randn(3, 5).half(),
        "a.lora_B.weight": torch.randn(7, 3).bfloat16(),
        "base": torch.randn(1001, 3),
        "alpha": torch.tensor(4.0),
        "rank": torch.tensor(3),
    }
    save_tensors(tensors, folder / "mixed")
    layout = layout_of(folder / "mixed")
    served = tuple(spec for spec in layout.tensors if spec.key != "base")
    promote, _ = stage(folder / "mixed", dataclasses.replace(layout, tensors=served))
    weights = promote()
    del tensors["base"]
    assert_holds(weights, tensors)
    assert not weights.block.is_cuda or len(weights.block) < 200


@on_both
def test_file_that_is_staged_before_it_is_filled_gives_the_final_bytes(stage, folder):
    _, source = stage()
    target = folder / "incoming"
    target.touch()
    os.truncate(target, source.stat().st_size)
    promote, _ = stage(target, layout_of(source), is_filled=False)
    with target.open("r+b") as file:
        file.write(source.read_bytes())
    assert_holds(promote(), load_file(source))


@on_both
def test_neither_staging_nor_a_stray_write_changes_the_file(stage):
    _, file = stage()
    os.utime(file, ns=(1, 1))
    original = file.read_bytes()
    weights = stage(file)[0]()
    weights.begin_use()
    assert not weights.were_written()
    next(iter(weights.tensors.values())).zero_()
    assert weights.were_written()
    assert (file.stat().st_mtime_ns, file.read_bytes() == original) == (1, True)


@pytest.mark.parametrize("shared", [True, False])
def test_missing_file_is_an_error_and_never_a_file_of_zeros(folder, shared):
    with pytest.raises(FileNotFoundError):
        map_file(folder / "gone", 4096, shared=shared)
    assert list(folder.iterdir()) == []


@on_gpu
def test_promotion_is_page_locked_and_does_not_wait_for_the_engine(stage, caplog):
    promote, file = stage()
    promote()  # so that the next one reuses its block, and the allocator need not ask the driver
    engine = torch.cuda.Stream()
    with torch.cuda.stream(engine):
        torch.cuda._sleep(BUSY_CYCLES)
    weights = promote()
    weights.copied.synchronize()
    assert not engine.query()
    assert "cannot page-lock" not in caplog.text
    assert_holds(weights, load_file(file))


@on_gpu
def test_engine_reads_only_after_the_copy(name, folder):
    device = open_device(name)
    file = write_weights(folder / "weights")
    staged = device.stage(file, file.stat().st_size, layout_of(file), is_filled=True)
    with torch.cuda.stream(device._stream):
        torch.cuda._sleep(BUSY_CYCLES)
    weights = staged.promote(str(file))
    assert not weights.copied.query()
    assert_holds(weights, load_file(file))
    staged.close()


@on_gpu
def test_evicted_memory_is_not_reused_under_a_queued_kernel(stage):
    (promote_first, file), (promote_second, _) = stage(), stage()
    weights = promote_first()
    weights.begin_use()
    key = next(iter(weights.tensors))
    torch.cuda._sleep(BUSY_CYCLES)
    read_late = weights.tensors[key].clone()
    weights.end_use()
    del weights
    promote_second().copied.synchronize()
    assert torch.equal(read_late.cpu(), load_file(file)[key])


@on_gpu
def test_gpu_that_is_out_of_memory_is_an_error_with_the_size(stage):
    promote, file = stage()
    torch.cuda.empty_cache()
    torch.cuda.set_per_process_memory_fraction(0.0)
    try:
        with pytest.raises(NoRoomError, match=r"GPU has no 16\.0 MiB free"):
            promote()
    finally:
        torch.cuda.set_per_process_memory_fraction(1.0)
    assert_holds(promote(), load_file(file))


READER = """
import json, sys, threading
from lorafleet import cuda_ipc
fields = json.loads(sys.argv[1])
shared = cuda_ipc.SharedBlock(**fields | {"handle": bytes.fromhex(fields["handle"])})
unmapped = threading.Event()
block = cuda_ipc.map_shared(shared, unmapped.set)
print(block.sum().item())
block[0] += 1
del block
print(unmapped.wait(60))
"""


@on_gpu
def test_another_process_maps_the_same_gpu_memory(stage):
    weights = stage()[0]()
    weights.copied.synchronize()
    total, first = weights.block.sum().item(), weights.block[0].item()
    shared = cuda_ipc.share(weights.block)
    fields = json.dumps(dataclasses.asdict(shared) | {"handle": shared.handle.hex()})
    output = subprocess.check_output([sys.executable, "-c", READER, fields], text=True)
    assert output.split() == [str(total), "True"]
    assert weights.block[0].item() == (first + 1) % 256
