"""Retention, last use and prune, with a real registry and real agents."""

import threading
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from datetime import UTC, datetime, timedelta
from functools import partial

import pytest

from lorafleet import Router
from lorafleet.errors import InvalidArgumentError, NotFoundError
from lorafleet.registry.db.database import Database
from lorafleet.registry.retention import policy, sweeper
from lorafleet.registry.retention.sweeper import Sweeper
from tests.support.access import Guarded
from tests.support.streams import Streams, resident
from tests.support.waiting import wait_until


@pytest.fixture(autouse=True)
def _quick(monkeypatch):
    monkeypatch.setattr("lorafleet.registry.controllers.retention.PAUSE_SECONDS", 0.05)
    monkeypatch.setattr(policy, "_SHORTEST_WINDOW", timedelta())


@pytest.fixture
def registry_database(postgres_url):
    return postgres_url


@pytest.fixture
def run(publish):
    return [publish("run", metadata={"reward": reward}) for reward in (1, 9, 2, 3, 4)]


def numbers(client):
    return sorted(version.number for version in client.versions("run"))


def until_only(client, *kept):
    wait_until(lambda: numbers(client) == list(kept))


def test_rule_that_would_keep_the_highest_loss_is_warned_of(client, publish):
    for loss in (3, 1, 2):
        publish("run", metadata={"eval_loss": loss})
    plan = partial(client.set_retention, "run", keep_best=1, validate_only=True)

    assert "rank by -eval_loss" in plan(best_by="eval_loss").warnings[0]
    lowest = plan(best_by="-eval_loss")
    assert (lowest.deletable, list(lowest.warnings)) == ((1,), [])


def test_rule_has_a_dry_run_runs_by_itself_and_is_audited(client, run, publish, agent, registry):
    rule = {"keep_last": 2, "keep_best": 1, "best_by": "reward"}
    assert client.set_retention("run", **rule, validate_only=True).deletable == (1, 3)
    assert client.get("run").retention is None
    misspelt = client.set_retention("run", keep_best=1, best_by="rewrd", validate_only=True)
    assert "check the key" in misspelt.warnings[0]
    with pytest.raises(InvalidArgumentError, match="go together"):
        client.set_retention("run", keep_best=1)

    client.set_retention("run", **rule)
    until_only(client, 2, 4, 5)
    last = client.events(name="run")[-1]
    assert (last.kind, last.actor) == ("version.deleted", "retention")
    assert last.details == {"versions": "1,3", "because": "retention"}
    publish("run")
    until_only(client, 2, 5, 6)
    assert client.set_retention("run").adapter.retention is None

    agent.sync()
    with Router(registry.address) as router:
        for ask in (client.resolve, agent.acquire, router.choose):
            with pytest.raises(NotFoundError, match="run:3 was deleted"):
                ask("run:3")


def test_uses_that_no_report_has_carried_yet_keep_their_versions(client, run, agent, monkeypatch):
    monkeypatch.setattr("lorafleet.worker_agent.uses._USES_PER_REPORT", 0)
    agent.acquire("run:2").release()
    with agent.acquire("run:1"):
        assert client.set_retention("run", keep_last=1).deletable == (1, 2, 3, 4)
        until_only(client, 1, 2, 5)
        client.set_retention("run", keep_last=1, keep_used_within=0)
        until_only(client, 1, 5)
    agent.sync()
    until_only(client, 5)
    wait_until(lambda: not client.inventory())


def test_request_between_the_answer_and_the_deletion_gets_no_lease(client, run, agent, monkeypatch):
    agent.acquire("run:1").release()
    agent.sync()
    is_decided, may_delete, conclude = threading.Event(), threading.Event(), Sweeper._conclude

    def conclude_late(*arguments):
        is_decided.set()
        may_delete.wait(15)
        return conclude(*arguments)

    monkeypatch.setattr(Sweeper, "_conclude", conclude_late)
    client.set_retention("run", keep_last=1, keep_used_within=0)
    assert is_decided.wait(15)
    agent.acquire("run:5").release()
    with ThreadPoolExecutor() as threads:
        late = threads.submit(agent.acquire, "run:1")
        wait_until(lambda: late.done() or agent._uses._open)
        may_delete.set()
        with pytest.raises(NotFoundError, match="run:1 was deleted"):
            late.result()


def test_expiry_of_a_registry_that_died_is_called_off(client, run, agent, monkeypatch):
    with monkeypatch.context() as dying:
        dying.setattr(Sweeper, "_conclude", lambda *_: [])
        wait_until(lambda: client.prune_versions(0.001) and client.get("run").expiry)
        agent.sync()
    monkeypatch.setattr("lorafleet.registry.controllers.retention.EXPIRY_LIFETIME", timedelta())
    with agent.acquire("run:1"):
        assert (client.get("run").expiry, numbers(client)) == (None, [1, 2, 3, 4, 5])


def test_what_an_unsure_worker_last_held_stays_until_it_reports_or_is_forgotten(
    client, run, registry, start_agent
):
    with start_agent(name="silent") as silent:
        silent.acquire("run:1").release()
    wait_until(lambda: not client.workers()[0].connected)
    with Streams(registry) as streams:
        streams.open("old", holds=[resident(run[1])]).sync()  # Like release 0.1, it reports no use.
        (warning,) = client.set_retention("run", keep_last=1, keep_used_within=0).warnings
        assert "(old, silent)" in warning
        until_only(client, 1, 2, 5)
    client.forget("silent")
    until_only(client, 2, 5)
    start_agent(name="old")
    until_only(client, 5)


def test_restored_database_deletes_nothing_before_its_workers_have_reported(
    client, run, publish, agent, registry
):
    with agent.acquire("run:1"), closing(Database(registry.database_url)) as database:
        client.set_retention("run", keep_last=1)
        until_only(client, 1, 5)
        agent.sync()
        with database.write() as connection:  # The backup is from before the lease.
            connection.exec_driver_sql(
                "DELETE FROM inventory; DELETE FROM last_uses;"
                "UPDATE workers SET stream_id = NULL;"
                "UPDATE events SET event_id = reverse(event_id)"
            )
        time.sleep(0.5)
        agent.sync()
        publish("run")
        until_only(client, 1, 6)


def test_last_use_outlives_eviction_and_restarts(client, run, registry, start_agent):
    revision = client.events()[-1].revision
    with start_agent() as agent:
        agent.acquire("run").release()
        agent.sync()
        before = datetime.now(UTC)
        agent.acquire("run").release()  # Only the agent's last report can carry this hit.
    assert client.events()[-1].revision == revision
    registry.stop()
    registry.start()
    start_agent().sync()
    assert client.inventory() == []
    used = {v.number: v.last_use_time for v in client.versions("run") if v.last_use_time}
    assert list(used) == [5]
    assert before <= used[5] == client.get("run").latest.last_use_time <= datetime.now(UTC)


def test_use_during_an_outage_is_reported_after_it(client, run, registry, agent):
    agent.acquire("run:1").release()
    registry.stop()
    before = datetime.now(UTC)
    agent.acquire("run:1").release()
    registry.start()
    wait_until(lambda: (client.versions("run")[-1].last_use_time or before) > before)


def test_prune_deletes_the_unused_and_names_wholly_unused_adapters(
    client, run, publish, agent, monkeypatch
):
    monkeypatch.setattr(sweeper, "_VERSIONS_PER_SWEEP", 2)
    monkeypatch.setattr("lorafleet.registry.handlers.paging.MAX_PAGE_SIZE", 1)
    publish("abandoned")
    assert client.prune_versions("1h") == []
    with agent.acquire("run:2"):
        agent.sync()
        planned = client.prune_versions(0.001, validate_only=True)
        outcome = [(each.name, each.deleted, each.wholly_unused) for each in planned]
        assert outcome == [("abandoned", (), True), ("run", (1, 3, 4), False)]
        assert len(numbers(client)) == 5
        assert client.prune_versions(0.001) == planned
    assert (numbers(client), len(client.adapters())) == ([2, 5], 2)


def test_team_prunes_only_its_own_adapters(tmp_path):
    with Guarded(f"sqlite:///{tmp_path / 'db'}", tmp_path) as fleet:
        for name in ("team-a/run", "team-b/run") * 2:
            fleet.publish(name)
        pruned = fleet.client_of("publisher", "team-a/").prune_versions(0.001)
        assert [(each.name, each.deleted) for each in pruned] == [("team-a/run", (1,))]
        assert len(fleet.admin.versions("team-b/run")) == 2
