from datetime import UTC, datetime, timedelta

import pendulum
import pytest
from airflow.models.dag import DagModel
from airflow.timetables.base import DataInterval, TimeRestriction

from mayfly.airflow.timetable import PunctualCron
from mayfly.errors import MayflyError
from mayfly.job.schedule import next_runs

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
