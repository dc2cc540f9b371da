"""The monthly budgets, as a third cap."""

import json
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from datetime import timedelta

import pytest

from mayfly.alerts import messages
from mayfly.cli.budget import set_budget
from mayfly.costs.budget import add_within_the_budgets, take_due_alerts
from mayfly.costs.ledger import Ledger, still_possible
from mayfly.errors import BadInputError
from mayfly.planning.limits import limits_of
from mayfly.records import now
from mayfly.state import store
from mayfly.state.leases import LeaseStore
from tests.support import make_lease
from tests.support.history import past_run

pytestmark = pytest.mark.unit


def spent(usd, job="old", started=None, **keys):
    """A closed run of one second."""
    return past_run(job, started or now(), hours=1 / 3600, usd_per_hour=usd * 3600, **keys)


def start(name="one", price=10, **keys):
    lease = make_lease(name, **{"max_duration": "10h"} | keys)
    lease.clusters[0].usd_per_hour = price
    add_within_the_budgets(lease)
    return LeaseStore().get(lease.run)


def close(lease, usd):
    closed = spent(usd).model_copy(update={"run": lease.run})
    store.current().write(f"leases/closed/{lease.run}.json", closed.to_json())
    store.current().delete(f"leases/open/{lease.run}.json")


def test_a_run_gets_what_is_left_of_this_month_and_its_deadline_follows():
    LeaseStore().add(spent(70))
    LeaseStore().add(spent(500, started=now() - timedelta(days=40)))
    set_budget("100", None)

    lease = start()

    limits = limits_of(lease, lease.clusters[0])
    assert lease.budget == pytest.approx(30, abs=0.02)
    assert (limits.deadline - now()) / timedelta(hours=1) == pytest.approx(3, abs=0.01)
    assert "budget" in limits.cap


def test_ten_runs_at_once_get_no_more_than_is_left():
    set_budget("100", None)

    def try_one(number):
        with suppress(BadInputError):
            return start(str(number), max_cost=30)

    with ThreadPoolExecutor(10) as pool:
        started = list(filter(None, pool.map(try_one, range(10))))

    assert sorted(map(still_possible, started)) == pytest.approx([10, 30, 30, 30], abs=0.02)


def test_what_a_run_has_not_spent_is_free_again_and_counts_once():
    set_budget("100", None)
    first = start()
    with pytest.raises(BadInputError, match=r"live runs may spend \$100"):
        start("two")

    close(first, 25)

    assert start("three", max_cost=1).budget is None
    assert start("four").budget == pytest.approx(74, abs=0.02)


def test_a_labels_budget_binds_only_its_jobs_and_the_tightest_counts():
    LeaseStore().add(spent(5, labels={"team": "vision"}))
    LeaseStore().add(spent(50, "other"))
    set_budget("1000", None)
    set_budget("25", "team=vision")

    assert start(labels={"team": "vision"}).budget == pytest.approx(20, abs=0.02)
    assert start("two", labels={"team": "speech"}).budget is None


def test_a_placement_without_a_price_is_refused_only_under_a_budget():
    start(price=None)
    set_budget("100", None)

    with pytest.raises(BadInputError, match="has no price"):
        start("two", price=None)
    assert len(LeaseStore().open()) == 1


def test_an_existing_cluster_must_say_that_it_is_free_and_this_machine_need_not(tmp_path):
    clusters = [{"name": "ours", "cluster": {"server": "https://127.0.0.1:1"}}]
    contexts = [{"name": "ours", "context": {"cluster": "ours"}}]
    (kubeconfig := tmp_path / "kubeconfig").write_text(json.dumps({"clusters": clusters, "contexts": contexts}))
    existing = {"target": "kubernetes", "kubeconfig": str(kubeconfig), "context": "ours"}
    set_budget("100", None)

    with pytest.raises(BadInputError, match=r"on kubernetes has no price.*`usd_per_hour`, which may be 0"):
        start(price=0, placements=[existing])

    assert start("two", price=0, placements=[existing | {"usd_per_hour": 0}]).budget is None
    assert start("three", price=0, placements=[{"target": "local"}]).budget is None


def test_a_lease_that_cannot_be_read_holds_up_only_runs_that_cost_money():
    set_budget("100", None)
    store.current().write(f"leases/open/{start(max_cost=5).run}.json", "{")

    assert (start("free", price=0).budget, take_due_alerts()) == (None, [])
    with pytest.raises(BadInputError, match="cannot be read"):
        start("two")
    set_budget("100", None)
    assert start("three", max_cost=5)


def test_each_alert_is_due_once():
    set_budget("100", None)
    due = []
    for number, usd in enumerate([79, 2, 2, 18, 0]):
        if usd:
            close(start(str(number), max_cost=5), usd)
        due.append([percent for _, percent in take_due_alerts()])

    assert due == [[], [80], [], [100], []]


def test_the_check_reads_no_past_run():
    LeaseStore().add(spent(70))
    set_budget("100", None)
    store.current().delete(f"leases/closed/{LeaseStore().all()[0].run}.json")

    assert Ledger.read().catch_up()[0].spent == pytest.approx(70)


def test_the_commands(mayfly):
    mayfly("budget", "set", "5000", "--label", "team=vision")

    assert [(x["label"], x["left_usd"]) for x in json.loads(mayfly("budget", "--json"))] == [("team=vision", 5000)]
    assert "for one label" in mayfly("budget", "set", "5", "--label", "a=b", "--label", "c=d", code=2)
    assert "no budget for all jobs" in mayfly("budget", "unset", code=2)
    assert "Removed" in mayfly("budget", "unset", "--label", "team=vision")


@pytest.mark.parametrize(("amount", "label"), [("lots", None), ("0", None), ("nan", None), ("5", "vision")])
def test_a_bad_budget_is_refused(amount, label):
    with pytest.raises(BadInputError):
        set_budget(amount, label)
    assert Ledger.read().budgets == []


def test_a_budget_that_refuses_runs_before_it_is_spent_says_what_is_left():
    LeaseStore().add(spent(85))
    set_budget("100", None)
    with pytest.raises(BadInputError):
        start(price=10_000)

    [alert] = [messages.budget(*each) for each in take_due_alerts()]

    assert alert.title == "The budget of $100.00 a month is 85% spent, and has refused or stopped a run"
    assert "needs more than $15.00" in alert.cause


def test_plan_shows_the_budgets_of_the_job(plan, tmp_path):
    (tmp_path / "job.yaml").write_text("run: 'true'\nlabels: {team: vision}\n")
    set_budget("100", "team=vision")
    set_budget("7", "team=speech")

    said = plan("job.yaml")

    assert "$100.00 is left of the budget of $100.00 a month for team=vision" in said
    assert "speech" not in said


def test_a_run_whose_labels_are_overridden_out_of_a_budget_says_so(caplog):
    set_budget("100", "team=vision")
    lease = make_lease("one")
    lease.origin.overrides = {"labels": ""}

    add_within_the_budgets(lease)

    assert "does not count under the budget of $100.00 a month for team=vision" in caplog.text
