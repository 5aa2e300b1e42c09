"""The set-up that docs/production.md gives, with the real commands and grpcurl."""

import json
import os
import re
import subprocess

import pytest
from typer.testing import CliRunner

from lorafleet.cli.app import app
from lorafleet.transport.protection import Protection
from tests.support.access import Authority
from tests.support.processes import Replica, free_port


def run(*arguments, status=0, **environment):
    result = CliRunner().invoke(app, list(map(str, arguments)), env=environment)
    assert result.exit_code == status, result.output
    return result


def test_local_command_names_the_database_that_the_environment_chose(tmp_path):
    command = ("create-token", "admin", "--role", "admin", "--local", "--data-dir", tmp_path)
    place = f"127.0.0.1:{free_port()}/production"
    said = run(*command, status=1, LORAFLEET_DATABASE=f"postgresql://me:hunter2@{place}").stderr
    assert re.search(f"writing to the database at .*{place}", said)
    assert "hunter2" not in said


def test_local_command_bootstraps_a_registry_with_authentication(tmp_path, tool, monkeypatch):
    authority, admin = Authority("ours"), tmp_path / "admin.token"
    ca, cert, key = (tmp_path / name for name in ("ca", "cert", "key"))
    authority.issue(cert, key)
    ca.write_bytes(authority.pem)
    first = ("create-token", "admin", "--role", "admin", "--local", "--data-dir", tmp_path)

    with Replica(tmp_path, "--auth", "--tls-cert", cert, "--tls-key", key).ready() as registry:
        assert "there is no token yet" in registry.log
        monkeypatch.setenv("LORAFLEET_REGISTRY", registry.address)
        monkeypatch.setenv("LORAFLEET_CA_FILE", str(ca))
        assert "needs a token" in run("list", status=1).stderr

        assert "lft_" not in run(*first, "--out", admin).output
        assert admin.stat().st_mode & 0o777 == 0o600
        assert "File exists" in run(*first, "--out", admin, status=1).stderr
        run(*first, "--out", tmp_path / "again", status=1)
        assert not (tmp_path / "again").exists()
        as_admin = ("--token-file", admin)
        secret = run(
            "create-token", "ci", "--role", "reader", "--ttl", "1d", *as_admin
        ).stdout.strip()
        assert json.loads(run("list", "--json", LORAFLEET_TOKEN=secret).stdout) == []

        def grpcurl(target, token):
            header = ("-H", "authorization: Bearer ${TOKEN}", "-expand-headers")
            command = [tool("grpcurl"), "-cacert", ca, *header, registry.address, target]
            environment = os.environ | {"TOKEN": token}
            done = subprocess.run(command, env=environment, capture_output=True, text=True)
            return done.stdout + done.stderr

        assert "lorafleet.v1.Tokens" in grpcurl("list", secret)
        assert json.loads(grpcurl("lorafleet.v1.AdapterRegistry/ListAdapters", secret)) == {}
        assert "PermissionDenied" in grpcurl("lorafleet.v1.Tokens/ListTokens", secret)
        run("revoke-token", "ci", *as_admin)
        assert "the token ci was revoked" in grpcurl("list", secret)
        assert "revoked" in run("tokens", *as_admin).stdout

        limits = ("--max-concurrent-requests", 8, "--max-tokens-per-minute", 60_000)
        for name, way in (("app", as_admin), ("job", ("--local", "--data-dir", tmp_path))):
            run("create-token", name, "--role", "inference", *limits, *way)
        assert run("tokens", *as_admin).stdout.count("8 at once, 60,000 tokens/min") == 2
    assert "lft_" not in registry.log


@pytest.mark.parametrize("flags", [(), ("--auth",)])
def test_serve_refuses_an_unprotected_address_before_it_binds(tmp_path, flags, monkeypatch):
    monkeypatch.setattr("lorafleet.cli.commands.serve.start_logging", lambda *_: None)
    # Asked for just before the bind, so that even a broken guard opens no port.
    monkeypatch.setattr(Protection, "grpc_credentials", lambda _: pytest.fail("it went on"))
    refusal = run("serve", "--listen", "0.0.0.0:0", "--data-dir", tmp_path, *flags, status=1)
    assert "--insecure" in refusal.stderr
