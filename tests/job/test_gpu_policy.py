"""The key `min_gpu_utilization`."""

import pytest

from mayfly.errors import BadInputError
from mayfly.lease import Lease
from mayfly.planning.validation import load_job
from tests.support import make_lease

pytestmark = pytest.mark.unit


@pytest.fixture
def load(tmp_path):
    def load(value, **overrides):
        (tmp_path / "job.yaml").write_text(f"run: train\naccelerators: T4\nmin_gpu_utilization: {value}\n")
        return load_job(tmp_path / "job.yaml", overrides).min_gpu_utilization

    return load


@pytest.mark.parametrize(
    ("value", "meaning"),
    [("{percent: 10, for: 1h}", "below 10% for 1h"), ("{percent: 7.5%}", "below 7.5% for 30m"), ("off", "None")],
)
def test_what_people_write_is_understood(load, value, meaning):
    assert str(load(value)) == str(load("{percent: 99}", min_gpu_utilization=value)) == meaning


@pytest.mark.parametrize(
    ("value", "words"),
    [
        ("{percent: 0.1}", "not a percentage from 1 to 100"),
        ("{percent: nan}", "not a percentage"),
        ("{percent: 10, for: 30}", "not a duration"),
        ("{for: 5m}", "`percent` is missing. Add it, as in `min_gpu_utilization: {percent: 10"),
        ("{percent: 10, four: 5m}", "Did you mean `for`"),
        ("10", "as in {percent: 10, for: 30m}"),
    ],
)
def test_a_mistake_is_named(load, value, words):
    with pytest.raises(BadInputError) as error:
        load(value)

    assert words in str(error.value)


def test_a_lease_keeps_it_in_the_released_format():
    lease = make_lease(min_gpu_utilization={"percent": 10, "for": "5m"})

    assert '"version": 6' in lease.to_json()
    assert Lease.parse(lease.to_json(), "it").job == lease.job


def test_gpus_at_the_top_level_points_to_the_placement(tmp_path):
    (tmp_path / "job.yaml").write_text("run: train\ngpus: true\n")

    with pytest.raises(BadInputError, match=r"placements: \[\{target: local, gpus: true"):
        load_job(tmp_path / "job.yaml")
