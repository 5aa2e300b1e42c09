"""What a warm request costs in a real vLLM, beside one for an adapter that was loaded by hand.

Run by `make bench-engines`. Exits 1 if the target is missed.
"""

import random
import statistics
import sys
import time
from contextlib import closing
from http.client import HTTPConnection

from tests.support.environment import isolated_environment

ROUNDS = 1500
TARGET_SECONDS = 0.002
#: The first does all of the gate's work and none of the model's, whose noise would hide that.
REQUESTS = {
    "/tokenize": {"prompt": "w1 w2 w3"},
    "/v1/completions": {"prompt": "w1 w2 w3", "max_tokens": 1, "temperature": 0},
}


def main() -> int:
    # Imported here, since some libraries read their settings on import.
    from benchmarks.rig import start_rig
    from tests.support.engines import Vllm
    from tests.support.language_models import save_adapter, save_with_tokenizer, tiny_llama
    from tests.support.processes import Lorafleet

    with start_rig() as rig:
        model = tiny_llama()
        base = save_with_tokenizer(model, rig.disk / "base")
        adapter = save_adapter(model, rig.disk / "adapter", seed=1)
        rig.client.register("by-name", rig.bucket.upload(adapter, "adapter"))
        socket = rig.memory / "agent.sock"
        agent = ["--registry", rig.address, "--device", "cpu", "--device-memory", "64MiB"]
        agent += ["--host-dir", rig.memory, "--socket", socket]
        options = ["--lora-modules", f"by-hand={adapter}", "--disable-uvicorn-access-log"]
        with (
            Lorafleet("agent", *agent, log=rig.disk / "agent.log"),
            Vllm(base, socket, *options, log=rig.disk / "vllm.log") as vllm,
        ):
            vllm.wait_ready()
            print("| request | by name | by hand | more, median | more, p95 | target |")
            print("|---|--:|--:|--:|--:|---|")
            return max([_compare(vllm, route, body) for route, body in REQUESTS.items()])


def _compare(vllm, route: str, body: dict) -> bool:
    """Print a row, and say whether it misses the target."""
    order = random.Random(0)
    seconds: dict[str, list[float]] = {"by-name": [], "by-hand": []}
    with closing(HTTPConnection("127.0.0.1", vllm.port, timeout=120)) as connection:
        for _ in range(ROUNDS + 20):
            for name in order.sample(list(seconds), 2):
                started = time.perf_counter()
                vllm.send(route, {"model": name, **body}, connection=connection)
                response = connection.getresponse()
                text = response.read()
                seconds[name].append(time.perf_counter() - started)
                assert response.status == 200, text
    ours, theirs = (statistics.quantiles(times[20:], n=20) for times in seconds.values())
    median, tail = 9, 18
    more = ours[median] - theirs[median]
    figures = (ours[median], theirs[median], more, ours[tail] - theirs[tail])
    is_missed = more >= TARGET_SECONDS
    cells = [f"`{route}`", *(f"{figure * 1000:.2f} ms" for figure in figures)]
    print("| " + " | ".join(cells) + f" | < 2 ms{' **missed**' * is_missed} |", flush=True)
    return is_missed


if __name__ == "__main__":
    with isolated_environment():
        sys.exit(main())
