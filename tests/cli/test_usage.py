"""The commands `usage` and `caches`."""

import csv
import re
from datetime import timedelta

from lorafleet.fleet import Report
from lorafleet.fleet.cache_history import MissEstimate
from tests.support.usage import HOUR, batch, served

LATER = HOUR + timedelta(hours=1)


def cells(result):
    return [re.split(r"\s{2,}", line) for line in result.stdout.splitlines()]


def test_usage_is_a_table_json_or_csv_in_which_no_text_is_a_formula(run, client):
    assert "no gateway has served" in run("usage").stdout
    rows = [served(token="k"), served(token="k", hour=LATER), served("=1+1", 0, token="k")]
    client.record_usage("gateway", 1, [*rows, served("", 0, token="k", seconds=(), errors=4)])

    assert cells(run("usage"))[1:] == [
        ["k", "(none)", "4", "4", "0", "0", "-", "-"],
        ["k", "=1+1", "1", "0", "10", "2", "103 ms", "103 ms"],
        ["k", "sql:1", "2", "0", "20", "4", "103 ms", "103 ms"],
    ]
    [total] = run("usage", "--by", "key", "--json")
    assert (total["token"], total["requests"], total["mean_seconds"]) == ("k", 7, 0.1)
    assert total["version"] is None
    assert [row["hour"] for row in run("usage", "sql:1", "--since", LATER, "--json")] == [
        LATER.isoformat()
    ]
    exported = csv.DictReader(run("usage", "--csv").stdout.splitlines())
    assert [row["name"] for row in exported] == ["", "'=1+1", "sql", "sql"]
    assert "is not a time" in run("usage", "--since", "March", status=1).stderr
    assert "--by takes" in run("usage", "--by", "day", status=2).stderr


def test_splits_versions_are_compared_over_the_hours_that_they_shared(run, client, publish):
    for _ in range(3):
        publish("sql")
    client.set_alias("sql", "prod", 2)
    assert "has no split" in run("usage", "sql:prod", status=1).stderr
    client.set_split("sql", "prod", {2: 90, 3: 10}, now=True)
    rows = [served("sql", 1, hour=LATER), served("sql", 2, seconds=[5.0] * 50)]
    rows += [served("sql", 2, hour=LATER, seconds=[0.1] * 16)]
    rows += [served("sql", 3, hour=LATER, seconds=[2.0] * 3, errors=1)]
    client.record_usage("gateway", 1, rows)

    table = {label: values for label, *values in cells(run("usage", "sql:prod"))}

    assert table["VERSION"] == ["sql:2", "sql:3"]
    assert table["weight"] == ["90%", "10%"]
    assert table["share of requests"] == ["80%", "20%"]
    assert table["error rate"] == ["0%", "25%"]
    assert table["p95"] == ["103 ms", "1.96 s"]
    assert [row["requests"] for row in run("usage", "sql", "--compare", "--json")] == [1, 66, 4]


def test_caches_shows_what_memory_would_buy_and_a_released_agent_as_unknown(run, connect):
    estimate = MissEstimate(100, 0.5, 0.25, 0.1, 0.05)
    report = Report(0, 0, answered=0, batches=(batch(1, {"sql:1": 4}),), estimate=estimate)
    connect("gpu-0").send(report)
    connect("released").sync()

    assert cells(run("caches"))[1:] == [
        ["gpu-0", "1.0 GiB", "4", "25%", "1", "1", "400 ms", "50%", "25%", "10%", "5%"],
        ["released", "1.0 GiB", *["unknown"] * 5, *["-"] * 4],
    ]
    assert [each["counts"] for each in run("caches", "--worker", "released", "--json")] == [None]
    assert "a minute to a week" in run("caches", "--within", "30d", status=1).stderr
