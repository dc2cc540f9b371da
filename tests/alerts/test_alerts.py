"""Which event gives which alert, to whom and how often. Sending is in test_alerts_arrive.py."""

from contextlib import nullcontext
from datetime import timedelta

import pytest

from mayfly import connections
from mayfly.airflow.task_context import alert_on_refused_login
from mayfly.alerts import channels, outbox, rules
from mayfly.cli.budget import set_budget
from mayfly.cluster import Limits
from mayfly.errors import UnreachableError
from mayfly.names import RunKey
from mayfly.reaper.report import Finding
from mayfly.records import now
from mayfly.state.leases import LeaseStore
from tests.support.history import past_run

pytestmark = pytest.mark.unit

TEAM, OWN = "mail to team@example.com", "Slack by own"


@pytest.fixture
def sent(monkeypatch):
    found = []
    monkeypatch.setenv("MAYFLY_ALERT_EMAIL", "team@example.com")
    monkeypatch.setattr(channels, "send", lambda alert, channel: found.append((str(channel), alert)))
    return found


@pytest.fixture
def later(monkeypatch):
    return lambda **span: monkeypatch.setattr(outbox, "now", lambda: now() + timedelta(**span))


def ended(**keys):
    return past_run("nightly", now() - timedelta(hours=2), max_cost=50, **keys)


def leaking(**keys):
    lease = ended(cause="destroy: 403", **keys)
    lease.clusters[0].state, lease.clusters[0].until, lease.closed = "ready", None, False
    LeaseStore().add(lease)
    return lease


def no_connections(_):
    return nullcontext()


def test_the_reaper_tells_the_team_once_of_a_budget_that_is_nearly_spent(sent):
    LeaseStore().add(past_run("nightly", now(), hours=1 / 3600, usd_per_hour=85 * 3600, labels={"team": "vision"}))
    set_budget("100", "team=vision")

    rules.process_outbox(no_connections)
    rules.process_outbox(no_connections)

    [(to, alert)] = sent
    assert (to, alert.title) == (TEAM, "The budget of $100.00 a month for team=vision is 85% spent")
    assert "mayfly budget set USD --label team=vision" in alert.next_step


def reached(cap):
    return "train: " + Limits(cap=cap, stop=now(), destroy=now(), deadline=now()).reached


@pytest.mark.parametrize(
    ("keys", "title", "step"),
    [
        ({"cause": "train: rank 1 exited with 3"}, "nightly failed", "mayfly logs nightly-"),
        ({"cause": "train: rank 1 exited with 3"}, "nightly failed", " --rank 1`, and fix"),
        ({"cause": reached("max_cost ($50.00)")}, "nightly reached its max_cost", "Raise max_cost"),
        ({"cause": reached("max_duration (2h)")}, "nightly reached its max_duration", "run nightly --resume nightly-"),
        ({"gate": {"metric": "a", "min": 1}, "metrics": {"a": 0}}, "nightly missed its gate", "mayfly download"),
    ],
)
def test_a_red_run_is_told_once_with_its_cause_cost_and_next_step(sent, keys, title, step):
    lease = ended(**keys)

    rules.notify_run_ended(lease)
    rules.notify_run_ended(lease)

    [(to, alert)] = sent
    assert (to, alert.title, alert.cost) == (TEAM, title, "About $20.00, of a cap of $50.00.")
    assert alert.cause in lease.cause
    assert step in alert.next_step


def test_a_green_run_and_a_persons_cancel_are_not_told_but_the_reapers_is(sent):
    rules.notify_run_ended(ended())
    for why in ("cancelled by somebody.", "ended by the reaper: its heartbeat stopped."):
        lease = ended(cause=why)
        lease.cancelled = why
        rules.notify_run_ended(lease)

    assert [alert.cause for _, alert in sent] == [why]


def test_a_jobs_own_alerts_replace_the_teams(sent):
    rules.notify_run_ended(ended(cause="train: 1", alerts={"slack": "own"}))

    assert [to for to, _ in sent] == [OWN]


def test_empty_alerts_silence_a_job_but_not_its_leak(sent):
    rules.notify_run_ended(ended(cause="train: 1", alerts={}))
    assert sent == []

    rules.notify_destroy_failed(leaking(alerts={}).run, "403 Forbidden")
    assert [to for to, _ in sent] == [TEAM]


def test_a_leak_is_told_to_all_until_the_cluster_is_gone(sent, later):
    lease = leaking(alerts={"slack": "own"})

    rules.notify_destroy_failed(lease.run, "403 Forbidden")
    rules.notify_run_ended(lease)

    assert [to for to, _ in sent] == [TEAM, OWN]
    alert = sent[0][1]
    assert (alert.cause, alert.cost) == ("403 Forbidden", "About $20.00 so far, and up to $10.00 more every hour.")
    assert f"`mayfly down {lease.run}`, or delete {lease.clusters[0].name} on gke" in alert.next_step
    later(hours=7)
    rules.notify_finding(Finding("problem", lease.run, "403 again"), no_connections)
    assert [alert.cause for _, alert in sent[2:]] == ["403 again"] * 2

    with LeaseStore().edit(lease.run) as stored:
        stored.clusters[0].state, stored.closed = "gone", True
    rules.process_outbox(no_connections)
    rules.process_outbox(no_connections)

    assert [alert.title for _, alert in sent[4:]] == ["nightly failed, and its cluster is gone now"] * 2


def test_what_did_not_arrive_is_sent_by_a_later_sweep_and_only_that(sent, monkeypatch, later):
    note = channels.send

    def slack_is_down(alert, channel):
        if channel.kind == "slack":
            raise UnreachableError("down")
        note(alert, channel)

    monkeypatch.setattr(channels, "send", slack_is_down)
    rules.notify_run_ended(ended(cause="train: 1", alerts={"slack": "own", "email": "team@example.com"}))
    monkeypatch.setattr(channels, "send", note)
    rules.process_outbox(no_connections)
    rules.process_outbox(no_connections)

    assert [to for to, _ in sent] == [TEAM, OWN]
    later(days=3)
    rules.process_outbox(no_connections)
    assert outbox.postings() == []


def test_the_reapers_own_problem_is_told_when_it_is_seen_again(sent):
    counts = []
    for _ in range(3):
        rules.notify_finding(Finding("problem", "gke in my-project", "503"), no_connections)
        counts.append(len(sent))

    assert counts == [0, 1, 1]


def test_a_state_that_is_gone_is_told_without_it(sent, monkeypatch, tmp_path):
    monkeypatch.setenv("MAYFLY_STATE", str(tmp_path / "unmounted"))

    rules.notify_run_without_lease(RunKey("nightly", "one"), None, "The state is gone.", None, is_refusal=False)

    assert [alert.title for _, alert in sent] == ["nightly ended without a verdict"]


def test_a_cluster_that_waits_for_its_files_to_be_saved_is_not_called_a_leak(sent):
    lease = leaking()
    with LeaseStore().edit(lease.run) as stored:
        stored.outcome = None

    for _ in range(2):
        rules.notify_finding(Finding("problem", lease.run, "its pods may hold unsaved work"), no_connections)

    [(_, alert)] = sent
    assert (alert.title, "mayfly down" in alert.next_step) == (f"The reaper has a problem with {lease.run}", False)


def test_alerts_outlast_an_outage_of_the_state_and_a_dead_server_gets_one_try_a_sweep(sent, monkeypatch, tmp_path):
    note, tries = channels.send, []

    def hang(alert, channel):
        tries.append(alert)
        raise UnreachableError("no answer")

    monkeypatch.setenv("MAYFLY_STATE", str(tmp_path / "unmounted"))
    monkeypatch.setattr(channels, "send", hang)
    for dag_run_id in "abc":
        rules.notify_run_without_lease(
            RunKey("nightly", dag_run_id), None, "The state is gone.", None, is_refusal=False
        )
    rules.process_outbox(no_connections)
    assert len(tries) == 3 + 1

    (tmp_path / "unmounted").mkdir()
    monkeypatch.setattr(channels, "send", note)
    rules.process_outbox(no_connections)
    rules.process_outbox(no_connections)

    assert len(sent) == 3


def test_a_refused_login_is_told_once_and_only_while_a_cluster_bills(sent):
    over = ended()
    over.run += "-over"
    LeaseStore().add(over)

    for lease in (over, *[leaking()] * 2):
        with alert_on_refused_login(lease.run):
            connections.refused_login("Reauthentication is needed.")

    [(to, alert)] = sent
    assert (to, alert.cause) == (TEAM, "Reauthentication is needed.")
    assert "log in again" in alert.title
