"""Schedules on Assets, and the run's date."""

import json
from datetime import UTC, datetime

import pytest
from airflow.sdk import Asset
from airflow.serialization.serialized_objects import DagSerialization

from mayfly.airflow.dags import job_dags
from mayfly.errors import BadInputError
from mayfly.gang.environment import job_variables
from mayfly.lease import Lease, Origin
from mayfly.lifecycle.run.start import new_lease
from mayfly.names import RunKey
from mayfly.planning.validation import load_job
from mayfly.state.leases import LeaseStore
from tests.support import spec_of

pytestmark = pytest.mark.unit

DATED = """
run: x
timezone: Asia/Tokyo
envs:
  DAY: dt=${MAYFLY_DATE}
file_mounts:
  /data: ${MAYFLY_DATE}/part
"""
EVENING_IN_UTC = datetime(2026, 3, 1, 17, tzinfo=UTC)


@pytest.fixture
def load(tmp_path):
    def load(text):
        (tmp_path / "job.yaml").write_text(text)
        return load_job(tmp_path / "job.yaml")

    return load


def test_a_job_follows_any_of_its_assets_and_declares_nobody_elses(load, tmp_path, plan):
    job = load("run: x\nschedule: {assets: [S3://lake/raw/, mayfly://größe/]}")

    [dag] = job_dags(tmp_path).values()

    condition = DagSerialization.to_dict(dag)["dag"]["timetable"]["__var"]["asset_condition"]
    assert condition["__type"] == "asset_any"
    assert [(each["__type"], each["uri"]) for each in condition["objects"]] == [
        ("asset_ref", Asset("s3://lake/raw/").uri),
        ("asset", Asset("mayfly://gr%C3%B6%C3%9Fe").uri),
    ]
    assert "whenever S3://lake/raw/ or" in plan("job.yaml")
    stored = new_lease(job, "run", RunKey("job", "one")).to_json()
    assert (json.loads(stored)["job"]["schedule"], Lease.parse(stored, "the store").job) == (None, job)


@pytest.mark.parametrize(
    ("first_follows", "warning"),
    [
        ("s3://lake/raw", None),
        ("mayfly://third", "start each other until one fails: third -> first -> second -> third."),
        ("mayfly://frist", "nothing in this project may update mayfly://frist."),
    ],
)
def test_plan_warns_of_a_circle_of_jobs_and_of_a_missing_one(tmp_path, plan, first_follows, warning):
    (jobs := tmp_path / "include/jobs").mkdir(parents=True)
    for name, uri in {"first": first_follows, "second": "mayfly://first", "third": "mayfly://second"}.items():
        (jobs / f"{name}.yaml").write_text(f"run: x\nschedule: {{assets: [{uri}]}}")

    warnings = json.loads(plan("--json", "first" if "frist" in first_follows else "third"))["warnings"]

    assert [warning in each for each in warnings] == ([True] if warning else [])


@pytest.mark.parametrize(
    ("schedule", "said"),
    [
        ("{assets: []}", "write it as in"),
        ("{asset: [s3://a/b]}", "write it as in"),
        ("[s3://a/b]", "write it as in"),
        ("s3://a/b", r"schedule: \{assets: "),
        ("{assets: [run://base/latest]}", "The Asset of that job is mayfly://base"),
        ("{assets: [mayfly://base/latest]}", "Write mayfly://JOB"),
        ("{assets: [airflow://reserved]}", "is not an Asset's URI"),
        ("{assets: [mayfly://job]}", "each run would start the next"),
    ],
)
def test_a_bad_schedule_is_refused_with_its_line(load, schedule, said):
    with pytest.raises(BadInputError, match=rf"job.yaml:2: schedule: .*{said}"):
        load(f"run: x\nschedule: {schedule}")


def test_the_date_is_that_of_the_jobs_time_zone_and_a_resume_keeps_it(load, tmp_path):
    job = load(DATED)
    (tmp_path / "2026-03-02/part").mkdir(parents=True)
    (tmp_path / "2026-03-02/part/rows").write_text("1")

    LeaseStore().add(new_lease(job, "first", RunKey("job", "one"), due=EVENING_IN_UTC))
    LeaseStore().add(new_lease(job, "second", RunKey("job", "two"), origin=Origin(resumes="first")))

    for lease in map(LeaseStore().get, ("first", "second")):
        assert job_variables(spec_of(lease)).items() >= {"DAY": "dt=2026-03-02", "MAYFLY_DATE": "2026-03-02"}.items()
        assert lease.inputs["/data"].location == str(tmp_path / "2026-03-02/part")


def test_a_day_without_data_fails_its_run_and_not_the_job(load, tmp_path, plan):
    job = load(DATED)

    assert "${MAYFLY_DATE}/part" in "".join(plan("job.yaml").split())
    with pytest.raises(BadInputError, match=r"there is no folder or file \S+/2026-03-02/part"):
        new_lease(job, "run", RunKey("job", "one"), due=EVENING_IN_UTC)


def test_a_bucket_takes_the_date_in_its_path(load):
    job = load("run: x\nfile_mounts:\n  /data: gs://lake/dt=${MAYFLY_DATE}/")

    assert str(job.on(EVENING_IN_UTC.date()).file_mounts["/data"].bucket) == "gs://lake/dt=2026-03-01"
