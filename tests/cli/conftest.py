"""Runs commands in the test's process, against its registry."""

import json

import pytest
from typer.testing import CliRunner

from lorafleet.cli.app import app
from tests.registry.streams import Streams


@pytest.fixture
def run(registry):
    """Runs a command and checks its exit status. With `--json`, returns what it printed, parsed."""

    def invoke(*arguments, status=0, **environment):
        result = CliRunner().invoke(
            app,
            list(map(str, arguments)),
            env={"LORAFLEET_REGISTRY": registry.address, **environment},
            catch_exceptions=False,
        )
        assert result.exit_code == status, result.output
        return json.loads(result.stdout) if "--json" in arguments else result

    return invoke


@pytest.fixture
def connect(registry):
    with Streams(registry) as streams:
        yield streams.open
