"""What tokens and TLS cost a registry on its hot paths: `python -m benchmarks.access [AGENTS]`."""

import os
import sys
import tempfile
from collections.abc import Callable
from contextlib import ExitStack
from itertools import count
from pathlib import Path
from unittest import mock

import psutil

from benchmarks.measuring import HEADER, Row, interleaved
from benchmarks.registries import entry, fill, name_of
from benchmarks.swarm import Swarm, allow_many_files, start_agents
from lorafleet import Client, Credentials
from lorafleet.registry.access.bootstrap import create_locally
from lorafleet.tokens import Role
from tests.support.access import Authority
from tests.support.environment import isolated_environment
from tests.support.processes import Replica

ROUNDS, RESOLVES, CHANGES = 7, 1000, 5
OPEN, GUARDED = "no protection", ("tokens", "tokens and TLS")


class _Registry:
    """It is timed by the processor time of its process, which a busy machine disturbs least."""

    def __init__(self, stack: ExitStack, folder: Path, protection: str) -> None:
        folder.mkdir()
        url = f"sqlite:///{folder / 'db'}"
        fill(url, [entry(name_of(index), 3) for index in range(100)])
        admin, agent = (
            create_locally(url, role.value, role, "", "", None).secret
            for role in (Role.ADMIN, Role.AGENT)
        )
        options: list[object] = ["--database", url]
        self._environment, ca_file = {}, None
        if protection != OPEN:
            options.append("--auth")
            self._environment["LORAFLEET_TOKEN"] = agent
        if "TLS" in protection:
            authority, ca_file = Authority("benchmark"), folder / "ca"
            authority.issue(folder / "cert", folder / "key")
            ca_file.write_bytes(authority.pem)
            options += ["--tls-cert", folder / "cert", "--tls-key", folder / "key"]
            self._environment["LORAFLEET_CA_FILE"] = str(ca_file)
        self._replica = stack.enter_context(Replica(folder, *options)).ready()
        credentials = Credentials(token=None if protection == OPEN else admin, ca_file=ca_file)
        self._client = stack.enter_context(Client(self._replica.address, credentials=credentials))
        self._turns = count()

    def resolve(self) -> float:
        return self._processor_time(lambda: self._client.resolve(name_of(0)), RESOLVES)

    def fan_out(self, agents: int) -> float:
        with mock.patch.dict(os.environ, self._environment):
            starting = Swarm(start_agents, agents, [self._replica.address])
        with starting as swarm:

            def change() -> None:
                adapter = self._client.set_alias(name_of(0), f"a{next(self._turns)}", 1)
                swarm.arrivals(int(adapter.etag))

            runs = {"change": lambda: self._processor_time(change, CHANGES)}
            return interleaved(runs, ROUNDS)["change"]

    def _processor_time(self, action: Callable[[], object], repeats: int) -> float:
        process = psutil.Process(self._replica.pid)
        before = sum(process.cpu_times()[:2])
        for _ in range(repeats):
            action()
        return (sum(process.cpu_times()[:2]) - before) / repeats


def main(agents: int) -> None:
    allow_many_files()
    with isolated_environment(), ExitStack() as stack:
        folder = Path(stack.enter_context(tempfile.TemporaryDirectory()))
        registries = {
            name: _Registry(stack, folder / name.replace(" ", "-"), name)
            for name in (OPEN, *GUARDED)
        }

        def report(what: str, seconds: dict[str, float]) -> None:
            for name in GUARDED:
                print(Row(f"{what}, with {name}", OPEN, seconds[name], seconds[OPEN]), flush=True)

        print(HEADER)
        report("a resolve", interleaved({n: r.resolve for n, r in registries.items()}, ROUNDS))
        report(
            f"a change to {agents:,} agents", {n: r.fan_out(agents) for n, r in registries.items()}
        )


if __name__ == "__main__":
    main(int(sys.argv[1]) if len(sys.argv) > 1 else 1000)
