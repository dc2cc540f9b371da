import csv
import json
from datetime import UTC, datetime, timedelta

import pytest

from mayfly.cli.costs import show_costs
from mayfly.cli.listing import show_live_clusters
from mayfly.errors import BadInputError
from mayfly.records import now
from mayfly.state.leases import LeaseStore
from tests.support import make_lease

pytestmark = pytest.mark.unit

FORMULA = '=HYPERLINK("x"), a\nb'


def add(run_id, since, hours, price, **keys):
    lease = make_lease(run_id, **keys)
    cluster = lease.clusters[0]
    cluster.since, cluster.usd_per_hour, cluster.state = since, price, "gone" if hours else "ready"
    cluster.until, lease.closed = since + timedelta(hours=hours) if hours else None, bool(hours)
    LeaseStore().add(lease)


@pytest.fixture
def report(capsys):
    add("one", datetime(2026, 1, 31, 22, tzinfo=UTC), 5, 10, name="nightly", labels={"team": FORMULA})
    add("two", datetime(2026, 2, 2, tzinfo=UTC), 1, None, name="nightly")
    add("three", datetime(2026, 2, 3, tzinfo=UTC), 2, 0.5, name="tune")
    LeaseStore().add(make_lease("never had a cluster", name="idle"))

    def show(*by, as_csv=False, as_json=False):
        show_costs(by, as_csv, as_json)
        return capsys.readouterr().out

    return show


def test_a_run_is_split_between_its_months_and_a_missing_price_is_not_taken_for_free(report):
    assert [list(row.values())[:6] for row in json.loads(report("job", "month", as_json=True))] == [
        ["nightly", "2026-01", 1, 2, 20, 0],
        ["nightly", "2026-02", 2, 4, 30, 1],
        ["tune", "2026-02", 1, 2, 1, 0],
    ]


def test_the_table_calls_its_figures_estimates_and_counts_a_run_once(report):
    lines = [" ".join(line.split()) for line in report("month").splitlines()]

    assert lines[0] == "MONTH RUNS CLUSTER HOURS ESTIMATED COST"
    assert lines[3] == "total 3 8.00 $51.00, and 1 without a price"


def test_a_label_stays_text_in_csv(report):
    assert [row[:5] for row in csv.reader(report("label:team", as_csv=True).splitlines(keepends=True))] == [
        ["label:team", "runs", "cluster_hours", "estimated_cost_usd", "runs_without_a_price"],
        ["", "2", "3.0", "1.0", "1"],
        [f"'{FORMULA}", "1", "5.0", "50.0", "0"],
    ]


@pytest.mark.parametrize(
    ("by", "said"), [("label:tema", "Did you mean `label:team`"), ("owner", "Use one of: job, month")]
)
def test_an_unknown_group_is_refused(report, by, said):
    with pytest.raises(BadInputError, match=said):
        report(by)


def test_ls_shows_the_cost_so_far_against_the_cap(capsys):
    add("live", now() - timedelta(hours=200), 0, 0.01, max_cost=5)

    show_live_clusters(as_json=False)

    assert "$2.00 of $5.00" in capsys.readouterr().out
