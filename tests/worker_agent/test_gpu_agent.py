"""A whole agent on a GPU. The tests that need less than a full install are in tests/cuda."""

import pytest

from lorafleet import AgentClient
from tests.support.leases import assert_serves, slots, use
from tests.support.processes import Lorafleet

pytestmark = pytest.mark.cuda


def test_versions_move_between_the_host_tier_and_the_gpu(start_agent, publish, tiers):
    first, _ = publish("a"), publish("b")
    agent = start_agent(device="cuda:0", device_memory=slots(1, first))
    use(agent, "a", "b")
    assert tiers(agent) == {"a": "host", "b": "device"}
    with agent.acquire("a") as lease:
        assert_serves(lease, first)
        assert all(tensor.is_cuda for tensor in lease.tensors.values())


@pytest.mark.parametrize("device_tensors", [True, False])
def test_sidecar_shares_its_gpu_only_with_a_client_that_asks(
    registry, publish, host_dir, tmp_path, device_tensors
):
    versions, socket = [publish(name) for name in "abc"], host_dir / "agent.sock"
    options = ["--registry", registry.address, "--device", "cuda:0", "--host-dir", host_dir]
    options += ["--device-memory", slots(1, versions[0]), "--socket", socket]
    with (
        Lorafleet("agent", *options, log=tmp_path / "log"),
        AgentClient(socket, device_tensors=device_tensors) as sidecar,
    ):
        for version in versions * 2:
            with sidecar.acquire(version.name) as lease:
                assert_serves(lease, version)
                assert {tensor.is_cuda for tensor in lease.tensors.values()} == {device_tensors}
