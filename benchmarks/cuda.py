"""Host to GPU, beside a bare copy and `load_file`. It needs only torch and safetensors."""

import sys
import tempfile
from collections.abc import Callable
from pathlib import Path

import torch
from safetensors.torch import load_file

from benchmarks.measuring import HEADER, Row, interleaved, timed
from benchmarks.shapes import SHAPES, Shape, write_adapter
from lorafleet.worker_agent.devices import open_device
from tests.support.layouts import layout_of


def host_to_gpu(shape: Shape, folder: Path) -> list[Row]:
    file = write_adapter(folder, shape)
    size = file.stat().st_size
    staged = open_device("cuda:0").stage(file, size, layout_of(file), is_filled=True)
    page_locked = torch.empty(size, dtype=torch.uint8, pin_memory=True)
    runs = {
        "ours": _until_done(lambda: staged.promote(str(file))),
        "copy": _until_done(lambda: page_locked.to("cuda:0", non_blocking=True)),
        "load_file": _until_done(lambda: load_file(file, device="cuda:0")),
    }
    seconds = interleaved(runs, rounds=31)
    staged.close()
    what = f"host to GPU, {shape.label}"
    return [
        Row(what, "one page-locked copy", seconds["ours"], seconds["copy"], 0.9),
        Row(what, '`load_file(device="cuda")`', seconds["ours"], seconds["load_file"], 4),
    ]


def _until_done(action: Callable[[], object]) -> Callable[[], float]:
    return lambda: timed(lambda: (action(), torch.cuda.synchronize()))


def main() -> int:
    if not torch.cuda.is_available():
        sys.exit("this benchmark needs a GPU, and torch sees none")
    print(f"{torch.cuda.get_device_name(0)}, torch {torch.__version__}\n\n{HEADER}")
    rows = []
    for shape in SHAPES:
        with tempfile.TemporaryDirectory(dir="/dev/shm") as folder:
            rows += host_to_gpu(shape, Path(folder))
    print(*rows, sep="\n")
    return any(row.is_missed for row in rows)


if __name__ == "__main__":
    sys.exit(main())
