"""The charts and totals of requests, and who sees which."""

import re
from dataclasses import replace
from datetime import UTC, datetime

import pytest
from playwright.sync_api import expect

from benchmarks.registries import entry
from lorafleet.fleet import Use
from lorafleet.fleet.cache_history import CacheCounts, History, MissEstimate
from lorafleet.registry.dashboard import charts
from tests.support import scenes
from tests.support.scenes import adapter, check_in

DAY = 86400
#: A worker, an age in seconds, a name and a version, with their counts.
COUNTED = [
    ("w", 0, "other/busy", 1, CacheCounts(7770, 7700, 7690, 10, 70.0, 17.0)),
    ("w", 120, "team/sql", 1, CacheCounts(90, 9, 2, 2, 0.1, 0.08)),
    ("calm", 120, "team/sql", 2, CacheCounts(10, 1)),
    ("calm", 3 * DAY, "team/evicted", 1, CacheCounts(540, 1, 1, 1, 0.2, 0.2)),
]


def reporting(name, *uses, estimate=None):
    made = check_in(name)
    return replace(made, report=replace(made.report, answered=0, uses=uses, estimate=estimate))


@pytest.fixture
def site(start_site, registry_database):
    entries = [entry("team/sql", 2), *map(adapter, ["other/busy", "team/evicted", "team/unused"])]
    uses = [Use(name, version, age, False) for _, age, name, version, _ in COUNTED]
    estimate = MissEstimate(5000, 0.995, 0.98, 0.413, 0.027)
    fleet = [reporting("w", *uses, estimate=estimate), reporting("calm"), check_in("released")]
    site = start_site(entries, fleet, auth=True)
    scenes.count(registry_database, COUNTED)
    scenes.serve(registry_database, "team/", "team/sql", 1, [0.2] * 89, errors=1)
    scenes.serve(registry_database, "team/", "team/sql", 2, [2.0] * 8, errors=2)
    scenes.serve(registry_database, "", "team/sql", 1, [0.2] * 7700)
    with site.client() as client:
        client.set_split("team/sql", "latest", {1: 3, 2: 1}, now=True)
    return site


def look_as(token, site, page, path):
    page.set_extra_http_headers({"Authorization": f"Bearer {site.secrets[token]}"})
    page.goto(site.url + path)


def test_operator_sees_a_thrashing_worker_and_what_memory_would_buy(site, page):
    look_as("reader", site, page, "/")
    totals = page.locator("#activity strong")
    expect(totals).to_have_text(["7,870", "98%", "7,692", "5.84 s"])
    expect(page.locator("#activity")).to_contain_text("leaves out 1 worker")
    page.get_by_role("link", name="Week").click()
    expect(totals.first).to_have_text("8,410")
    expect(page.locator("#thrashing li")).to_contain_text(["7,709 of 7,860 requests missed"])

    page.locator("#thrashing").get_by_role("link").click()
    expect(page.get_by_role("img", name="Miss rate over the last hour: 98.1%")).to_be_visible()
    estimates = ["half 2.0 GiB 99.5%", "now 4.0 GiB 98%", "twice 8.0 GiB 41.3%"]
    rows = page.locator("#estimate tbody tr")
    expect(rows).to_have_text([*estimates, "four times 16.0 GiB 2.7%"])

    page.set_viewport_size({"width": 360, "height": 700})
    colours = set()
    for scheme in ("light", "dark"):
        page.emulate_media(color_scheme=scheme)
        fills = "bars => bars.map(bar => getComputedStyle(bar).fill)"
        colours.update(page.locator("figure").first.locator("path").evaluate_all(fills)[1:])
    assert len(colours) == 4
    served, missed = (page.locator(f"path.{s}").first.bounding_box() for s in ("served", "missed"))
    assert missed["height"] / served["height"] == pytest.approx(7700 / 7770, abs=0.01)
    page.get_by_role("link", name="Show as a table").click()
    expect(page.locator("#activity tbody tr").last).to_contain_text("90 9 10% 2 2 50 ms 80 ms")
    for path in ("/workers/w", "/adapters", "/adapters/team/sql"):
        page.goto(site.url + path)
        assert page.evaluate("document.documentElement.scrollWidth") <= 360, path


def test_evicted_adapter_is_told_from_one_that_was_never_used(site, page):
    look_as("team", site, page, "/adapters?sort=used")
    expect(page.locator("tbody tr")).to_contain_text(["100 2 min ago", "540 3 d ago", "0 never"])
    for words, names in {
        "Used in the last day": ["team/sql"],
        "Never used": ["team/unused"],
        "Used in the last week": ["team/sql", "team/evicted"],
    }.items():
        page.get_by_label("Last use").select_option(label=words)
        expect(page.locator("tbody .name")).to_have_text(names)
    page.get_by_role("link", name="team/evicted").click()
    page.get_by_role("link", name="The last week has some.").click()
    expect(page.locator("#activity strong").first).to_have_text("540")

    page.goto(f"{site.url}/adapters/team/sql")
    sides = ["Weight 75% 25%", "Requests 90 (90%) 10 (10%)", "Errors 1 (1.1%) 2 (20%)"]
    rows = page.locator("#split-latest tbody tr")
    expect(rows).to_contain_text([*sides, "Median latency 206 ms 1.96 s", "Miss rate 10% 10%"])


def test_no_chart_or_total_shows_a_tenant_anothers_requests(site):
    others = re.compile(
        r"other/|\b7,[6-8]\d\d\b|\b8,410\b|\b17 s\b|41\.3%|9[89](\.\d)?%<|>thrashing<"
    )
    paths = ["/", "/?span=week&view=table", "/adapters?sort=hits", "/adapters/team/sql"]
    for path in [*paths, "/workers?sort=misses", "/workers/w", "/workers/w?span=day"]:
        assert others.search(site.text(path, "reader")), path
        assert not others.search(site.text(path, "team")), path
    assert "Requests over the last hour: 90, 9 missed" in site.text("/workers/w", "team")


def test_chart_has_a_gap_where_there_were_no_requests():
    points = [CacheCounts(10, 1), CacheCounts(10, 4), CacheCounts(), CacheCounts(5, 0)]
    chart = charts.miss_rate(History(datetime(2026, 1, 1, tzinfo=UTC), 60, tuple(points)))
    assert (chart.total, chart.top) == ("20%", "40%")
    assert chart.shapes[0].path == "M0.1 75.0h.4L1.5 0.0h.4M3.1 100.0h.4h.4"
    assert chart.tips[1:3] == ["Thu 00:01 UTC: 40% of 10 requests", ""]
