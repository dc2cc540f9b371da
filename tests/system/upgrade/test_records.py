"""The release's own code reads what today's writes. No cluster is needed."""

import json
import os
import subprocess
import sys
from datetime import UTC, datetime

import pytest

from mayfly.lease import Lease
from mayfly.lifecycle.record import RunRecord
from mayfly.lifecycle.run.start import new_lease
from mayfly.names import RunKey
from mayfly.state.leases import LeaseStore
from tests.support import CHECKOUT, make_lease, releases, stored_fields

pytestmark = [pytest.mark.integration, pytest.mark.slow, pytest.mark.upgrade]

REWRITE = """
import sys
from mayfly.lease import Lease
from mayfly.lifecycle.run_record import RunRecord
print(globals()[sys.argv[1]].parse(sys.stdin.read(), "today's record").to_json(), end="")
"""
# What run.json says of how a run was started. The release passes over it, as it does over the lease's origin.version.
OF_EVERY_NEW_RUN = {"cancelled", "published", "job_file", "envs", "overrides", "gate_waived"}
OF_EVERY_NEW_RUN |= {"image_digests", "inputs", "mayfly_version"}


def python(release, *arguments, text=None):
    return subprocess.check_output([sys.executable, "-P", *arguments], env=os.environ | release, input=text, text=True)


def test_the_fields_that_the_unit_tests_take_for_released_are_those_of_the_oldest_release(tmp_path):
    oldest = releases.environment_of(releases.RELEASES[0], tmp_path)

    listed = json.loads((CHECKOUT / "tests/formats/released-fields.json").read_text())

    assert json.loads(python(oldest, stored_fields.__file__)) == listed


@pytest.mark.parametrize("record_of", [lambda lease: lease, RunRecord.of], ids=["lease", "run.json"])
def test_a_record_that_uses_nothing_new_is_what_the_release_would_have_written(release, record_of):
    record = record_of(make_lease(accelerators="A100:8", gate={"metric": "loss", "max": 1}, envs={"NAME": "Zoë"}))

    rewritten = python(release, "-c", REWRITE, type(record).__name__, text=record.to_json())

    ours = json.loads(record.to_json())
    if isinstance(record, Lease):
        del ours["origin"]["version"]
    else:
        ours = {key: value for key, value in ours.items() if key not in OF_EVERY_NEW_RUN}
    assert json.loads(rewritten) == ours


def test_the_released_reaper_ends_a_lease_of_todays(release, mayfly):
    lease = make_lease().model_copy(update={"taken_over": "interrupted.", "ending": True})
    LeaseStore().add(lease)

    assert "Ended: 1." in mayfly("reap", **release)

    assert LeaseStore().get(lease.run).closed
    assert LeaseStore().get(lease.run).job == lease.job


def test_the_released_reaper_ends_a_groups_run_and_loses_neither_its_group_nor_its_date(release, mayfly):
    key, due = RunKey("weekly", "one", "train", 2), datetime(2026, 1, 2, tzinfo=UTC)
    job = make_lease(schedule={"assets": ["s3://lake/raw"]}).job
    lease = new_lease(job, key.run_name(due), key, due=due)
    LeaseStore().add(lease.model_copy(update={"taken_over": "interrupted.", "ending": True}))

    assert "Ended: 1." in mayfly("reap", **release)

    ended = LeaseStore().get(lease.run)
    assert (ended.closed, ended.owner.key, ended.date, ended.job) == (True, key, due.date(), job)


def test_the_released_reaper_does_not_call_a_run_in_the_users_namespace_gone(release, mayfly):
    lease = Lease.parse((CHECKOUT / "tests/formats/lease-v7.json").read_bytes(), "the sample")
    LeaseStore().add(lease)

    assert "from a newer Mayfly" in " ".join(mayfly("reap", code=1, **release).split())

    assert LeaseStore().get(lease.run).to_json() == lease.to_json()


def test_a_shallow_clone_is_told_how_to_get_the_release(tmp_path, monkeypatch):
    subprocess.run(["git", "clone", "--quiet", "--depth=1", "--no-checkout", CHECKOUT.as_uri(), tmp_path], check=True)
    monkeypatch.setattr(releases, "CHECKOUT", tmp_path)

    with pytest.raises(pytest.fail.Exception, match="git fetch --unshallow"):
        releases.environment_of(releases.RELEASES[0], tmp_path)
