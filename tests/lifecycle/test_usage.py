"""Where a run's money went, and what stands out."""

from datetime import UTC, datetime

import pytest

from mayfly.cluster import Cluster
from mayfly.job import Placement
from mayfly.lease import Phase
from mayfly.lifecycle.step.findings import findings_in
from mayfly.lifecycle.usage import usage_of
from mayfly.planning.access import planned_cluster
from mayfly.step import Attempt
from tests.standins.gpu import digest_of
from tests.support import make_lease

pytestmark = pytest.mark.unit

START = 1_700_000_000


def at(seconds):
    return datetime.fromtimestamp(START + seconds, UTC)


def lease_with(*attempts, **keys):
    """A run of 3,000 s at a dollar for each 100 s. Its training is seen to end at 2,510 s."""
    lease = make_lease(**keys)
    phases = {"train": (590, 2510), "collect": (2520, 2600), "destroy": (2610, 3010)}
    lease.phases = {name: Phase(started=at(start), ended=at(end)) for name, (start, end) in phases.items()}
    times = {"since": at(0), "until": at(3000)}
    lease.clusters = [Cluster(name="it", placement=Placement(target="local"), state="gone", usd_per_hour=36, **times)]
    lease.step.attempts = dict(enumerate(attempts, 1))
    return lease


def preempted(kept_until, resume_from=("snapshot",)):
    first = Attempt(started=at(595), ended=at(1310), ended_by="preemption", resume_from=[])
    return lease_with(first, Attempt(started=at(1400), resume_from=list(resume_from), resumes_work_until=kept_until))


DIGESTS = [
    digest_of(["busy"], 60, up=START + 600, setup=100, has_ended=False),
    digest_of(["starved"], 90, attempt=2, up=START + 1500, setup=100),
]


def test_the_parts_of_a_preempted_run_add_up_to_its_cost():
    usage = usage_of(preempted(at(1100)), DIGESTS)

    assert usage.usd == {"waiting": 8, "setup": 2, "training": 13, "redone": 2, "saving": 1, "deleting": 4}
    assert usage.seconds == {part: 100 * usd for part, usd in usage.usd.items()}
    assert usage.gpus.mean_use_percent == pytest.approx((60 * 98.5 + 90 * 12.5) / 150, abs=0.1)
    assert str(usage.gpus) == "mean use 47%, peak memory 0.9 of 140 GB"


@pytest.mark.parametrize(("kept_until", "redone"), [(None, 600), (at(1305), 0), (at(-5000), 600)])
def test_all_after_the_checkpoint_that_was_resumed_is_redone(kept_until, redone):
    assert usage_of(preempted(kept_until, ["snapshot"] if kept_until else []), DIGESTS).seconds["redone"] == redone


def test_without_telemetry_an_attempt_is_training_and_nothing_is_said_of_gpus():
    usage = usage_of(lease_with(Attempt(started=at(610))), [])

    assert (usage.seconds["training"], usage.seconds["waiting"], usage.gpus, usage.findings) == (1900, 610, None, [])


def test_a_run_without_a_price_has_only_times():
    lease = preempted(None)
    lease.clusters[0].usd_per_hour = None

    assert (usage_of(lease, DIGESTS).usd, usage_of(lease, DIGESTS).seconds["setup"]) == (None, 200)


@pytest.mark.parametrize(
    ("ranks", "samples", "finding"),
    [
        ([["busy", "busy"]] * 2, 60, None),
        ([["busy busy starved"]] * 3, 60, None),
        ([["idle", "idle"]] * 2, 6, "The 4 GPUs were never used"),
        ([["idle"]], 3, None),
        ([["busy", "idle", "idle"]], 6, "2 of the 3 GPUs were never used"),
        ([["idle idle idle idle idle busy"]], 6, None),
        ([["starved"]], 60, "The GPUs mostly waited: their mean use was 12%"),
        ([["starved"]], 20, None),
        ([["spinning"]] * 2, 60, "The GPUs mostly waited for each other"),
        (
            [["busy spinning"], ["busy"], ["busy spinning"]],
            60,
            "Rank 1 was far behind: the others' GPUs only spun for 50%",
        ),
        ([["busy"], ["busy"], ["starved"]], 60, "Rank 2 was far behind: its GPUs were busy for 12%"),
        ([["busy"], ["starved"], ["busy starved"]], 60, None),
        ([[]], 60, None),
    ],
)
def test_what_stands_out_is_said_and_nothing_else(ranks, samples, finding):
    digests = [digest_of(states, samples, rank=rank) for rank, states in enumerate(ranks)]

    assert [each[: len(finding or "")] for each in findings_in(digests, lease_with())] == [finding] * bool(finding)


@pytest.mark.parametrize(
    ("digest", "is_said"),
    [
        (digest_of([], 6), True),
        (digest_of(["busy"], 6, utilization=None), True),
        (digest_of([], 2), False),
        (digest_of(["busy"], 6), False),
    ],
)
def test_gpus_that_never_answered_are_said_to_be_unknown(digest, is_said):
    digest.expected_gpus = 1

    assert ["could not be read" in each for each in findings_in([digest], lease_with())] == [True] * is_said


def test_a_script_that_is_still_starting_is_not_said_to_run_on_the_cpu():
    lease = lease_with()
    lease.phases["train"].ended = None

    assert [len(findings_in([digest_of(["idle"], samples)], lease)) for samples in (6, 60)] == [0, 1]


@pytest.mark.parametrize(
    ("own", "peak_gb", "advice"),
    [
        ("H100:8", 15, "L4:8 at $8.00 an hour for each node"),
        ("H100:8", 30, "A100:8"),
        ("H100:8", 120, None),
        ("T4:1", 1, None),
    ],
)
def test_a_cheaper_machine_is_named_if_the_peak_fits_with_room_to_spare(monkeypatch, own, peak_gb, advice):
    monkeypatch.setattr("mayfly.targets.gke.plan.GkePlan.resolve_account", lambda _: {})
    placement = {"target": "gke", "zone": "us-central1-a"}
    lease = lease_with(accelerators=own, storage="gs://models", placements=[placement])
    lease.clusters = [planned_cluster("it", lease.job, lease.job.placements[0]).model_copy(update={"state": "gone"})]

    found = findings_in([digest_of(["busy"], memory_mib=peak_gb * 1024)], lease)

    assert [str(advice) in each for each in found] == [True] * bool(advice)
