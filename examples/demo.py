"""Runs a registry with two agents, and serves adapters that it has just trained.

Everything lives in a temporary folder. Nothing is downloaded, and no GPU is needed.
"""

import os
import signal
import socket
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path

import tiny_model
import torch
from transformers import LlamaForCausalLM

from lorafleet import Client, LorafleetError
from lorafleet.engines.request import LoraRequest
from lorafleet.engines.torch import LoraRuntime
from lorafleet.errors import UnavailableError
from lorafleet.fleet import State, Tier
from lorafleet.worker_agent import Agent

LORAFLEET = [sys.executable, "-m", "lorafleet"]


def demo(folder: Path) -> None:
    with ExitStack() as running:
        address = running.enter_context(run_registry(folder))
        registry = running.enter_context(Client(address))
        step(f"Started a registry on {address}, with its embedded database")

        step("Training a tiny language model, then two LoRA adapters for it with PEFT")
        model = tiny_model.train_base()
        tiny_model.train_adapter(model, tiny_model.FRENCH, folder / "french")
        tiny_model.train_adapter(model, tiny_model.PRAISE, folder / "praise")

        step("Registering them; new weights under a name become its next version")
        for run in ("french/final", "praise/early", "praise/final"):
            name = run.partition("/")[0]
            version = registry.register(name, folder / run, license="MIT", max_strength=1.5).version
            print(f"  {name}:{version.number}  {version.digest[:19]}…  from {run}")

        step("Starting two agents, each with room on its device for two adapters")
        first, _ = (
            running.enter_context(
                Agent(
                    registry=address,
                    name=name,
                    device="cpu",
                    device_memory=version.size_bytes * 5 // 2,
                    host_memory="16MiB",
                    host_dir=folder / "host",
                )
            )
            for name in ("worker-0", "worker-1")
        )
        show_answers(model, first)
        show_eviction(registry, first)

        step("lorafleet inventory")
        inventory = [*LORAFLEET, "inventory", "--registry", address]
        subprocess.run(inventory, check=True, start_new_session=True)  # Ctrl-C is ours to handle


def show_answers(model: LlamaForCausalLM, agent: Agent) -> None:
    runtime = LoraRuntime(model, agent)
    step(f"One model, and another adapter or strength for each request: {tiny_model.SOUP}")
    requests: dict[str, LoraRequest] = {"no adapter": None, "french": "french"}
    for strength in (0, 0.5, 1, 1.5, 80):
        requests[f"praise at {strength}"] = {"name": "praise", "scale": strength}
    requests["prase"] = "prase"
    for label, request in requests.items():
        try:
            with runtime.use(request):
                print(f"  {label:<14} {tiny_model.answer(model, tiny_model.SOUP)}")
        except LorafleetError as error:
            print(f"  {label:<14} refused: {error}")


def show_eviction(registry: Client, agent: Agent) -> None:
    def on_device(worker: str) -> list[str]:
        return sorted(
            f"{entry.name}:{entry.version}{' (pinned)' if entry.pinned else ''}"
            for entry in registry.inventory(worker=worker)
            if entry.state is State.RESIDENT and entry.tier is Tier.DEVICE
        )

    step("Pinning french on every worker, then asking worker-0 for a third adapter")
    registry.pin("french")
    wait_for("the pin to reach worker-1", lambda: "french:1 (pinned)" in on_device("worker-1"))
    before = ["french:1 (pinned)", "praise:2"]
    wait_for("the pin to reach worker-0", lambda: on_device("worker-0") == before)
    print(f"  on its device before: {', '.join(before)}")

    agent.acquire("praise:1").release()
    wait_for("worker-0 to report", lambda: "praise:1" in on_device("worker-0"))
    print(f"  on its device after:  {', '.join(on_device('worker-0'))}")
    print("  french:1 was the least recently used, but it is pinned, so praise:2 made room.")


@contextmanager
def run_registry(folder: Path) -> Iterator[str]:
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        address = f"127.0.0.1:{probe.getsockname()[1]}"
    command = [*LORAFLEET, "serve", "--listen", address, "--data-dir", str(folder / "registry")]
    log = folder / "registry.log"

    def answers() -> bool:
        if server.poll() is not None:
            sys.exit(f"The registry did not start:\n{log.read_text()}")
        with suppress(UnavailableError), Client(address) as client:
            client.workers()
            return True
        return False

    with log.open("w") as output, subprocess.Popen(command, stdout=output, stderr=output) as server:
        try:
            wait_for("the registry", answers)
            yield address
        finally:
            server.terminate()


def wait_for(what: str, condition: Callable[[], bool]) -> None:
    deadline = time.monotonic() + 60
    while not condition():
        if time.monotonic() > deadline:
            sys.exit(f"Gave up waiting for {what}.")
        time.sleep(0.05)


def step(title: str) -> None:
    print(f"\n▸ {title}", flush=True)


def main() -> int:
    # The shell's settings may name a real database or registry, which the demo must not touch.
    for name in [name for name in os.environ if name.startswith("LORAFLEET_")]:
        del os.environ[name]
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    torch.set_num_threads(1)  # fastest, for a model this small
    try:
        with tempfile.TemporaryDirectory(prefix="lorafleet-demo-") as folder:
            demo(Path(folder))
    except KeyboardInterrupt:
        step("Interrupted. The servers are stopped and their files removed.")
        return 130
    step("Done. The servers are stopped and their files removed.")
    return 0


if __name__ == "__main__":
    sys.exit(main())
