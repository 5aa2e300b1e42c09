"""Which versions a rule or a prune lets go."""

from dataclasses import replace
from datetime import UTC, datetime, timedelta

import pytest

from lorafleet.catalog import Adapter, Expiry, Pin, Retention, Rollout, Version
from lorafleet.catalog.entries import CatalogEntry
from lorafleet.registry.catalog import deletions
from lorafleet.registry.catalog.edits import revised
from lorafleet.registry.retention import expiries
from lorafleet.registry.retention.policy import Activity, plan
from lorafleet.registry.usage.last_use import LastUse

NOW = datetime(2030, 1, 1, tzinfo=UTC)
DAY, MINUTE = timedelta(days=1), timedelta(minutes=1)
LONG_AGO = NOW - 100 * DAY


def run(rewards=("",) * 6, **fields):
    """An old adapter with a version for each reward."""
    blank = Version("run", 0, "", "", 1, 1, 1, "", "", "", "", None, None, LONG_AGO)
    versions = {
        number: replace(blank, number=number, digest=f"d{number}", metadata={"reward": reward})
        for number, reward in enumerate(rewards, 1)
    }
    adapter = Adapter("run", "", {}, 1, 0, 2, {}, None, (), "1", LONG_AGO, LONG_AGO)
    return CatalogEntry(replace(adapter, **fields), versions)


def decide(entry, uses=None, unsure=None, unused_for=None, start=LONG_AGO):
    return plan(entry, Activity(uses or {}, unsure or {}, start), unused_for, NOW)


def used(ago, *, leased=False):
    return LastUse(NOW - ago, leased)


def test_nothing_goes_without_a_rule():
    assert decide(run()).deletable == ()


def test_best_are_ranked_as_numbers_and_the_newer_wins_a_tie():
    rewards = ["9", "10", "nan", "good", "9", "-inf", "", "0"]
    entry = run(rewards, retention=Retention(keep_best=2, best_by="reward"))
    assert decide(entry).deletable == (1, 3, 4, 6, 7)


def test_minus_before_the_key_keeps_the_lowest():
    entry = run(["2", "0.5", "nan", "10", "0.5", "", "7"], retention=Retention(0, 1, "-reward"))
    assert decide(entry).deletable == (1, 2, 3, 4, 6)


def test_revoked_versions_take_no_place_among_the_last_or_the_best():
    entry = run("123499", retention=Retention(2, 1, "reward"))
    revoked = (replace(entry.versions[number], revoked_reason="") for number in (5, 6))
    assert decide(revised(entry, *revoked)).deletable == (1, 2, 5)


@pytest.mark.parametrize(
    "naming",
    [
        {"aliases": {"prod": 2}},
        {"pins": (Pin("run:2"),)},
        {"rollout": Rollout("id", "prod", 6, 2, NOW)},
    ],
)
def test_named_version_stays_even_if_it_was_named_after_the_notice(naming):
    assert decide(run(retention=Retention(1), **naming)).deletable == (1, 3, 4, 5)
    assert decide(run(**naming), unused_for=DAY).deletable == (1, 3, 4, 5)
    expiry = Expiry(frozenset({1, 2}), NOW)
    edit = expiries.conclude(run(expiry=expiry, **naming), expiry, {1, 2}, "retention")
    assert list(edit.entry.versions) == [2, 3, 4, 5, 6]


def test_version_stays_if_the_rule_came_to_keep_it_after_the_notice():
    expiry, rule = Expiry(frozenset({1, 2, 3}), NOW), Retention(1, 1, "reward")
    entry = run(["1", "2", "3", "4", "5"], retention=rule, expiry=expiry)
    best = replace(entry.versions[1], metadata={"reward": "9"})
    revoked = [replace(entry.versions[number], revoked_reason="") for number in (4, 5)]
    edit = expiries.conclude(revised(entry, best, *revoked), expiry, {1, 2, 3}, "retention")
    assert list(edit.entry.versions) == [1, 3, 4, 5]


def test_new_rule_calls_off_the_old_rules_notice():
    expiry = Expiry(frozenset({1}), NOW)
    entry = deletions.set_retention(run(retention=Retention(1), expiry=expiry), None).entry
    assert expiries.conclude(entry, expiry, {1}, "retention").entry is entry
    assert expiries.give_notice(entry, expiry, Retention(1)).entry is entry


def test_recent_use_a_lease_and_an_unsure_worker_each_keep_a_version():
    uses = {1: used(9 * MINUTE), 2: used(11 * MINUTE), 3: used(MINUTE / 6, leased=True)}
    found = decide(run(retention=Retention(1)), uses, {4: ["gpu-0"]})
    assert (found.deletable, found.held_back) == ((2, 5), {4: ["gpu-0"]})
    assert decide(run(retention=Retention(1, 0, "", 0 * DAY)), uses).deletable == (1, 2, 4, 5)


@pytest.mark.parametrize(
    ("fields", "unused_for"),
    [({}, 30 * DAY), ({"retention": Retention(keep_used_within=30 * DAY)}, None)],
)
def test_having_no_record_is_not_being_unused(fields, unused_for):
    entry = run(**fields)
    entry = revised(entry, replace(entry.versions[5], create_time=NOW - DAY))
    uses = {1: used(29 * DAY), 2: used(31 * DAY)}
    assert decide(entry, uses, unused_for=unused_for).deletable == (2, 3, 4)
    just_upgraded = decide(run(**fields), unused_for=unused_for, start=NOW - DAY)
    assert (just_upgraded.deletable, just_upgraded.is_wholly_unused) == ((), False)


def test_prune_keeps_what_the_rule_keeps_and_finds_wholly_unused_adapters():
    entry = run(retention=Retention(3))
    found = decide(entry, unused_for=DAY)
    assert (found.deletable, found.is_wholly_unused) == ((1, 2, 3), True)
    assert not decide(entry, {6: used(MINUTE)}, unused_for=DAY).is_wholly_unused
    assert not decide(entry, unsure={6: ["gpu-0"]}, unused_for=DAY).is_wholly_unused
