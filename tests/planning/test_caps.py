import json
from datetime import timedelta

import pytest

from mayfly.agent.protocol import RankStatus
from mayfly.cluster import Cluster
from mayfly.errors import BadInputError, ProvisionError
from mayfly.gang.kubernetes.manifests import GangManifests
from mayfly.gang.kubernetes.options import PodOptions
from mayfly.gang.kubernetes.status import status_of
from mayfly.job import Placement
from mayfly.lease import Phase
from mayfly.lifecycle.step.lookup import gang_spec
from mayfly.planning.limits import limits_of
from mayfly.planning.validation import load_job
from mayfly.records import now
from tests.support import make_lease

pytestmark = pytest.mark.unit

CLOUD = "run: x\nstorage: gs://models\nplacements: [{target: gke, zone: us-central1-a, instance_type: n2-custom}]\n"


@pytest.fixture
def job_file(tmp_path, home):
    """With these prices the cluster costs $10 an hour."""
    (home / "catalog").mkdir()
    (home / "catalog/gke.csv").write_text("instance_type,usd_per_hour\nn2-custom,9\ne2-standard-4,0.9\n")

    def write(text):
        (tmp_path / "job.yaml").write_text(text)
        return tmp_path / "job.yaml"

    return write


@pytest.mark.parametrize("typed", ["1200", "$1200", "1,200", "1200.00 USD", "US$1_200", "'1200'", "1200$"])
def test_an_amount_is_taken_as_people_type_it(job_file, typed):
    assert load_job(job_file(f"run: x\nmax_cost: {typed}")).max_cost == 1200


@pytest.mark.parametrize("typed", ["0", "-5", "12,50", "400 EUR", "1e3", "inf", "nan", "lots"])
def test_what_is_no_amount_is_refused_rather_than_misread(job_file, typed):
    with pytest.raises(BadInputError, match=r"job.yaml:2: max_cost: .* is not an amount"):
        load_job(job_file(f"run: x\nmax_cost: {typed}"))


@pytest.mark.parametrize(
    ("text", "said"),
    [
        (CLOUD + "max_cost: 3", r":4: max_cost: \$3.00 buys 18m at \$10.00 an hour, .* 23m .* above \$3.84"),
        (CLOUD + "max_duration: 20m", ":4: max_duration: 20m is too short"),
        (CLOUD.replace("n2-custom", "n9-unknown") + "max_cost: 300", ":4: max_cost: the catalog has no price"),
        (CLOUD + "max_duration: 30m\nstop_grace: 10m", ":4: max_duration: 30m .* 32m30s .* a stop_grace of 10m"),
        ("run: x\nstop_grace: 90", ":2: stop_grace: .* Give it a unit"),
        ("run: x\nname: mayfly_reaper", ":2: name: .* is the reaper's DAG"),
    ],
)
def test_a_cap_that_cannot_be_kept_is_refused(job_file, text, said):
    with pytest.raises(BadInputError, match=said):
        load_job(job_file(text))


def test_a_local_run_is_free_and_may_be_as_short_as_two_minutes(job_file):
    assert load_job(job_file("run: x\nmax_duration: 2m\nmax_cost: 0.01")).max_duration == timedelta(minutes=2)


@pytest.mark.parametrize(
    ("keys", "limited_by", "hours", "shown"),
    [
        ("max_cost: 50", "max_cost", 5, "Training is stopped 4h44m after the start, which leaves 16m"),
        ("max_cost: 50\nmax_duration: 1h", "max_duration", 1, "max_duration (1h) comes first."),
    ],
)
def test_plan_shows_the_hours_that_the_cap_buys(job_file, plan, keys, limited_by, hours, shown):
    path = job_file(CLOUD + keys)

    [placement], text = json.loads(plan(path, "--json"))["placements"], plan(path)

    assert (placement["limited_by"], placement["hours_within_the_cap"]) == (limited_by, hours)
    assert "max_cost ($50.00) buys 5.00 hours here." in text
    assert shown in text


def after_a_failed_placement(spent_usd, **keys):
    lease, on_gke = make_lease(**keys), Placement(target="gke")
    failed = {"state": "gone", "since": now() - timedelta(hours=1), "until": now(), "usd_per_hour": spent_usd}
    lease.clusters = [
        Cluster(name="a", placement=on_gke, **failed),
        Cluster(name="b", placement=on_gke, usd_per_hour=10),
    ]
    return lease, lease.clusters[1]


def test_a_placement_gets_what_the_failed_ones_have_left_and_the_clean_up_fits_within_it():
    lease, cluster = after_a_failed_placement(30, max_cost=50)

    limits = limits_of(lease, cluster)
    cluster.since, cluster.until = now(), limits.deadline

    assert 49.9 < lease.cost <= 50
    assert (limits.destroy - limits.stop, limits.deadline - limits.destroy) == (
        timedelta(minutes=3),
        timedelta(minutes=10),
    )


@pytest.mark.parametrize(("stop_grace", "to_save", "when_deleted"), [("10s", 180, 100), ("10m", 750, 690)])
def test_the_upload_keeps_its_time_after_a_long_stop_grace(stop_grace, to_save, when_deleted):
    lease, cluster = after_a_failed_placement(30, max_cost=50, stop_grace=stop_grace)
    cluster.limits, cluster.state = limits_of(lease, cluster), "ready"

    pod = GangManifests(gang_spec(lease, cluster), PodOptions("mayfly", "image")).leader()["spec"]

    assert (cluster.limits.destroy - cluster.limits.stop).total_seconds() == to_save
    assert pod["terminationGracePeriodSeconds"] == when_deleted


def test_a_placement_for_which_too_little_is_left_is_not_started():
    with pytest.raises(ProvisionError, match=r"too little is left of the run's max_cost \(\$50.00\)"):
        limits_of(*after_a_failed_placement(48, max_cost=50))


def test_the_least_cap_that_is_admitted_lets_a_run_start():
    lease = make_lease(max_duration="1m20s")
    lease.deadline, lease.clusters[0].state = now() + timedelta(seconds=78), "planned"

    assert limits_of(lease, lease.clusters[0]).stop > now()


def test_the_pods_and_the_labels_carry_the_deadline_of_the_nearer_cap():
    lease, cluster = after_a_failed_placement(30, max_cost=50, num_nodes=2)
    cluster.limits, cluster.state = limits_of(lease, cluster), "ready"

    gang = GangManifests(gang_spec(lease, cluster), PodOptions("mayfly", "image"))

    workers = gang.owned_by_leader("uid")[1]["spec"]
    for spec in (gang.leader()["spec"], workers, workers["template"]["spec"]):
        assert 0 < spec["activeDeadlineSeconds"] <= 2 * 3600
    env = {each["name"]: each.get("value") for each in gang.leader()["spec"]["initContainers"][-1]["env"]}
    assert float(env["MAYFLY_STOP_AT"]) == cluster.limits.stop.timestamp()
    assert gang.spec.labels["mayfly-deadline"] == str(int(cluster.limits.deadline.timestamp()))


def test_a_cap_is_the_cause_even_if_a_rank_died_of_its_peers_stop_first():
    echo, stopped = (
        RankStatus(ended_at=1, exit_code=1),
        RankStatus(ended_at=2, exit_code=143, stopped=True, limit="the cap"),
    )

    assert status_of(2, echo.to_entries(0) | stopped.to_entries(1), []).cause() == "the cap"


@pytest.mark.parametrize(
    ("keep_hours", "error", "cancelled", "kept"),
    [(1, "boom", None, "as asked"), (9, "boom", None, "to the cap"), (1, None, None, None), (1, "boom", "by me", None)],
)
def test_only_a_failed_run_is_kept_and_never_past_its_cap(keep_hours, error, cancelled, kept):
    lease, cluster = after_a_failed_placement(30, max_cost=50)
    cluster.limits, cluster.state = limits_of(lease, cluster), "ready"
    lease.keep, lease.cancelled = timedelta(hours=keep_hours), cancelled
    train = lease.phases["train"] = Phase(started=now(), ended=now(), error=error)

    assert lease.kept_until == {"as asked": train.ended + lease.keep, "to the cap": cluster.limits.destroy}.get(kept)
