"""People read "succeeded", "failed" or "cancelled". JSON keeps the stored values."""

import json
import re
from datetime import timedelta
from types import SimpleNamespace

import pytest

from mayfly.causes import Cause
from mayfly.cli.listing import show_history
from mayfly.cli.summary import show_summary
from mayfly.errors import Reason
from mayfly.lifecycle.record import RunRecord
from mayfly.records import now
from mayfly.state.leases import LeaseStore
from mayfly.ui import dag_runs, history
from mayfly.ui.jobs import LiveRun, Overview
from mayfly.ui.rendering import render
from mayfly.ui.timeline import timeline
from tests.support import wait_for
from tests.support.history import past_run

pytestmark = pytest.mark.unit

ADMIN = SimpleNamespace(may_see=lambda _: True, may_change=lambda _: True, may_read_logs=lambda _: True)
each_ending = pytest.mark.parametrize(
    ("reason", "word"),
    [(None, "succeeded"), (Reason.SCRIPT_FAILED, "failed"), (Reason.REAPED, "failed"), (Reason.CANCELLED, "cancelled")],
)


def add_run(reason, job="job"):
    lease = past_run(job, now() - timedelta(hours=3))
    lease.conclude([Cause(reason=reason, text="the cause.")] if reason else [], lease.ended)
    LeaseStore().add(lease)
    return lease


def pills_of(template, **values):
    return re.findall(r'class="pill [^>]*>(\w+)<', render(template, viewer=ADMIN, **values).body.decode())


@pytest.fixture
def overview(monkeypatch):
    monkeypatch.setattr(dag_runs, "schedules", dict)
    monkeypatch.setattr(dag_runs, "queued", lambda _: [])
    monkeypatch.setattr(dag_runs, "refusals", lambda _: [])
    return lambda: wait_for(lambda: history.past().is_current, "the history") and Overview(ADMIN)


@each_ending
def test_history_shows_the_word_and_its_json_the_stored_value(capsys, reason, word):
    add_run(reason)

    show_history(None, 1, as_json=False)
    assert word in capsys.readouterr().out.replace(",", "").split()
    show_history(None, 1, as_json=True)
    assert json.loads(capsys.readouterr().out)[0]["outcome"] == ("failed" if reason else "success")


@each_ending
def test_the_summary_shows_the_word(capsys, reason, word):
    lease = add_run(reason)

    show_summary(RunRecord.of(lease), "", files_are_here=False)

    assert f"{lease.run} {word} after" in capsys.readouterr().out


@each_ending
def test_each_page_shows_the_word(overview, reason, word):
    lease = add_run(reason)
    shown = overview()

    assert pills_of("overview", overview=shown) == [word]
    assert pills_of("job", overview=shown, job=shown.jobs[0], bar=None, page=1) == [word]
    assert pills_of("run", lease=lease, alive=LiveRun.of(lease), spans=timeline(lease), first_rank=0) == [word]


def test_the_overview_counts_cancelled_runs_apart_from_failed_ones(overview):
    for number, reason in enumerate([None, None, Reason.GATE, Reason.CANCELLED]):
        add_run(reason, f"job-{number}")

    page = render("overview", viewer=ADMIN, overview=overview()).body.decode()

    assert "2 succeeded, 1 failed, 1 cancelled" in re.sub("<.*?>", "", page)
