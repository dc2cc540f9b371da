import itertools
from datetime import UTC, datetime, timedelta

import pendulum
import pytest
from airflow.models.dag import DagModel
from airflow.timetables.base import DataInterval, TimeRestriction

from mayfly.airflow.timetable import PunctualCron
from mayfly.errors import MayflyError
from mayfly.job.diagnostics.cron import cron_warnings
from mayfly.job.schedule import next_runs

pytestmark = pytest.mark.unit

NO_CATCHUP = TimeRestriction(None, None, catchup=False)


@pytest.mark.parametrize("cron", ["30 2 * * *", "30 1 * * *", "15 * * * *", "@weekly", "0 */6 * * 1-5"])
@pytest.mark.parametrize("zone", ["America/New_York", "Europe/Berlin"])
@pytest.mark.parametrize("day", [(3, 7), (3, 28), (10, 24), (10, 31)])
def test_plan_agrees_with_airflow_when_the_clocks_change(cron, zone, day):
    start = datetime(2026, *day, 22, tzinfo=UTC)
    timetable, tick, expected = PunctualCron(cron, timezone=zone), pendulum.instance(start), []
    for _ in range(12):
        tick = timetable._get_next(tick)
        expected.append(tick.timestamp())

    assert [run.timestamp() for run in next_runs(cron, zone, start, 12)] == expected


@pytest.mark.parametrize(
    ("late", "has_run_before", "fires"),
    [(2, False, False), (2, True, True), (10, True, False), (600, True, False)],
)
def test_a_missed_tick_is_skipped(late, has_run_before, fires):
    tick = pendulum.now("UTC").start_of("minute") - timedelta(minutes=late)
    last = DataInterval.exact(tick - timedelta(days=3)) if has_run_before else None
    timetable = PunctualCron(f"{tick.minute} {tick.hour} * * *", timezone="UTC")

    info = timetable.next_dagrun_info(last_automated_data_interval=last, restriction=NO_CATCHUP)

    assert info.run_after == (tick if fires else tick + timedelta(days=1))


def test_a_tick_stored_before_an_outage_is_not_run_after_it():
    timetable = PunctualCron("0 2 * * *", timezone="UTC")

    def stored(minutes_ago):
        tick = pendulum.now("UTC") - timedelta(minutes=minutes_ago)
        interval = {"next_dagrun_data_interval_start": tick, "next_dagrun_data_interval_end": tick}
        return DagModel(dag_id="nightly", next_dagrun=tick, next_dagrun_create_after=tick, **interval)

    assert timetable.next_run_info_from_dag_model(dag_model=stored(1)) is not None
    with pytest.raises(MayflyError, match="which was missed"):
        timetable.next_run_info_from_dag_model(dag_model=stored(7 * 60))


@pytest.mark.parametrize(
    ("cron", "said"),
    [
        ("0 */48 * * *", "`*/48` does not mean every 48 hours. A step starts anew each day, so it fires once each day"),
        ("*/90 * * * *", "once each hour, at minute 0."),
        ("*/45 * * * *", "at the minutes 0, 45."),
        ("0-59/45 * * * *", "at the minutes 0, 45."),
        ("30/15 * * * *", "at the minutes 30, 45."),
        ("0 */5 * * *", "at the hours 0, 5, 10, 15, 20."),
        ("0 9-17/12 * * *", "at hour 9."),
        ("0 0 */2 * *", "at the days 1, 3, 5, ..., 31."),
        ("0 0 */14 * *", "at the days 1, 15, 29."),
        ("0 0 */45 * *", "once each month, at day 1."),
        ("0 0 1 */5 *", "at the months 1, 6, 11."),
        ("0 0 * * */2", "at the weekdays 0, 2, 4, 6."),
        ("0 0 * * 1/2", "at the weekdays 1, 3, 5."),
        ("* */6 * * *", "it fires every minute of each hour that `*/6` picks"),
        ("0 0 * */3 *", "it fires every day of each month that `*/3` picks"),
        ("0 0 1-7 * mon", "on the days `1-7` and also on the weekdays `mon`"),
    ],
)
def test_a_cron_that_does_not_fire_as_it_reads_is_warned_of(cron, said):
    [doubt] = cron_warnings(cron)

    assert said in doubt


@pytest.mark.parametrize(
    "cron",
    [
        *("@daily", "* * * * *", "*/1 * * * *", "5/15 * * * *", "5-55/10 * * * *", "0,45 * * * *", "0 9-17/3 * * 1-5"),
        *("0 1-23/2 * * *", "*/10 */2 * * *", "0 0 */1 * *", "0 0 1 */3 *", "0 0 * * mon-fri/2", "0 0 L * *"),
        *("0 0 * * 1#2", "0 0 ? * 1", "0 0 * */3 1"),
    ],
)
def test_a_cron_that_fires_as_it_reads_is_not(cron):
    assert cron_warnings(cron) == []


@pytest.mark.parametrize(("form", "unit", "steps"), [("*/{} * * * *", 60, 130), ("0 */{} * * *", 3600, 80)])
def test_a_step_is_warned_of_just_if_its_runs_are_not_that_far_apart(form, unit, steps):
    for step in range(1, steps):
        runs = next_runs(form.format(step), "UTC", datetime(2026, 1, 1, tzinfo=UTC), 60 // step + 3)
        gaps = {(later - earlier).total_seconds() for earlier, later in itertools.pairwise(runs)}

        assert bool(cron_warnings(form.format(step))) == (gaps != {step * unit}), step


def test_plan_warns_of_a_step_and_does_not_refuse(tmp_path, plan):
    (tmp_path / "job.yaml").write_text('schedule: "0 */48 * * *"\nrun: echo hello')

    assert "warning    schedule: `*/48` does not mean every 48 hours" in plan("job.yaml")
