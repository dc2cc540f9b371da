"""`azureml` offline: what it refuses and warns of, and what it makes of a job's status and its board."""

import importlib.util
import re
import time
from dataclasses import replace
from types import SimpleNamespace

import pytest
import yaml

from mayfly.agent.protocol import RankHeartbeat, RankStatus
from mayfly.errors import BadInputError, UnreachableError
from mayfly.planning import access
from mayfly.planning.validation import load_job
from mayfly.targets.azureml.job_state import JobState
from mayfly.targets.azureml.node.spare_copy import SpareCopy
from mayfly.targets.azureml.status import SECONDS_WITH_A_WITNESS, SECONDS_WITHOUT_A_WITNESS, SilenceDetector, status_of
from mayfly.targets.azureml.watch import JobWatch
from mayfly.targets.registry import plan_of
from tests.support import make_lease, spec_of

pytestmark = pytest.mark.unit

TRAINING = RankStatus(started_at=1)
SAVED = RankStatus(started_at=1, ended_at=2, exit_code=0, saved=True)
CRASHED = RankStatus(started_at=1, ended_at=2, exit_code=3, saved=True)
TERMINATED = RankStatus(started_at=1, ended_at=2, exit_code=143, stopped=True, preempted=True, saved=True)
UNSAVED = RankStatus(started_at=1, ended_at=2, exit_code=0, save_error="403")
PREEMPTED = "PreemptionError: Nodes of this job got pre-empted"


@pytest.fixture
def load(tmp_path):
    def load(options, **keys):
        usual = {"run": "x", "storage": "az://acme/models", "placements": [{"target": "azureml"} | options]}
        (tmp_path / "job.yaml").write_text(yaml.safe_dump(usual | keys))
        return load_job(tmp_path / "job.yaml")

    return load


@pytest.mark.parametrize(
    ("options", "keys", "said"),
    [
        ({}, {"storage": "gs://models"}, "storage: .* can mount only Azure storage"),
        ({}, {"storage": "results"}, "storage: .* can mount only Azure storage"),
        ({}, {"accelerators": "L4"}, "azureml has no L4"),
        ({}, {"accelerators": "tpu:4"}, "has no TPU"),
        ({"max_nodes": 1}, {"num_nodes": 2}, "max_nodes: the job needs 2 nodes"),
        ({"min_nodes": 3, "max_nodes": 2}, {}, "min_nodes: it is above"),
        ({"idle_scale_down": 120}, {}, "idle_scale_down: .*Give it a unit"),
        ({"workspace": "ml/research"}, {}, "workspace: give the workspace's name alone"),
        ({"subnet": "gpus"}, {}, "subnet: give RESOURCE_GROUP/NETWORK/SUBNET"),
        ({"pod_config": {"metadata": {"labels": {"a": "b"}}}}, {}, "runs no pods"),
        ({}, {"file_mounts": {"/mnt": "az://acme/data"}}, "needs /mnt/azureml"),
        ({}, {"labels": {"a/b": "c"}}, "a tag's name on Azure"),
        ({}, {"image": "azureml:AzureML-pytorch@latest"}, "image: name the environment's image"),
        ({"instance_type": "Standard_D4ps_v5"}, {}, "an Arm machine"),
        ({}, {"max_duration": "20m"}, "needs at least 28m to start"),
    ],
)
def test_what_cannot_run_there_is_refused_from_the_file_alone(load, options, keys, said):
    with pytest.raises(BadInputError, match=said):
        load(options, **keys)


def test_a_missing_extra_is_named(load, monkeypatch):
    job, find = load({}), importlib.util.find_spec
    monkeypatch.setattr(importlib.util, "find_spec", lambda name: None if name == "azure.ai" else find(name))

    with pytest.raises(BadInputError, match=r"azure.ai.ml is missing.*\[azureml\]"):
        access.check_offline(job)


def test_plan_prices_the_nodes_alone_and_warns_of_a_minimum_above_zero(load):
    def ask(question, options, **keys):
        job = load(options, accelerators="T4", num_nodes=2, **keys)
        return getattr(plan_of(job, job.placements[0]), question)()

    assert [ask("price_per_hour", each) for each in ({}, {"min_nodes": 3}, {"use_spot": True})] == [
        1.052,
        1.578,
        0.2984,
    ]
    assert "Warning" not in " ".join(ask("notes", {}))
    assert "with `min_nodes: 3` the compute bills $1.58 an hour when idle" in " ".join(ask("notes", {"min_nodes": 3}))
    assert "idle for 30m, which can be past" in " ".join(ask("notes", {"idle_scale_down": "30m"}))
    assert "`disk_size` does not apply" in " ".join(ask("notes", {}, disk_size="1TB"))


def status(job, *reports, error="", beats=None, **entries):
    status_store = dict(entries)
    for rank, report in enumerate(reports):
        if report:
            status_store |= report.to_entries(rank) | RankHeartbeat(
                at=beats[rank] if beats else time.time()
            ).to_entries(rank)
    return status_of(len(reports), status_store, JobState("job", job, error))


@pytest.mark.parametrize(
    ("found", "cause", "blame"),
    [
        (status("Running", TRAINING, SAVED), None, None),
        (status("NotResponding", TRAINING, TRAINING), None, None),
        (status("Queued", TRAINING, TRAINING, beats=[time.time() + 3600] * 2), None, None),
        (status("Queued", TRAINING, TRAINING, beats=[1, 1]), "queued the job again", "preemption"),
        (status("Running", TRAINING, TRAINING, requeued=""), "queued the job again", "preemption"),
        (status("Failed", TRAINING, TRAINING, error=PREEMPTED), "got pre-empted", "preemption"),
        (status("Failed", None, None, error=PREEMPTED), "got pre-empted", "preemption"),
        (status("Canceled", TRAINING, TRAINING, error=PREEMPTED), "got pre-empted", "preemption"),
        (status("Running", TERMINATED, TRAINING), "was stopped|told it to end", "preemption"),
        (status("CancelRequested", TERMINATED, TRAINING), "cancelled in Azure ML", None),
        (status("Failed", SAVED, CRASHED, error="exit 1"), "^rank 1 failed: `run` exited with code 3.$", "error"),
        (status("Completed", SAVED, TRAINING), "rank 1 was lost: its job is Completed", "preemption"),
        (status("Completed", SAVED, UNSAVED), "rank 1 could not store its files: 403", "error"),
    ],
)
def test_only_the_ranks_prove_success_and_the_job_says_why_one_is_gone(found, cause, blame):
    assert (found.succeeded, found.blame(), found.cause() is None) == (False, blame, cause is None)
    assert cause is None or re.search(cause, found.cause())


@pytest.mark.parametrize("job", ["Running", "Completed", "Failed", "Canceled"])
def test_ranks_that_have_all_saved_have_succeeded_whatever_befalls_their_job(job):
    found = status(job, SAVED, SAVED)

    assert (found.succeeded, found.cause()) == (True, None)


def silent_after(beats_at):
    """The second at which a rank is first taken for dead, and which."""
    clock = SimpleNamespace(now=0)
    silence = SilenceDetector(lambda: clock.now)
    for clock.now in range(0, 1200, 5):
        ranks = silence.judge(status("Running", TRAINING, TRAINING, beats=beats_at(clock.now))).ranks
        if silent := [rank.number for rank in ranks if rank.is_silent]:
            return clock.now, silent
    return None


def test_a_silent_node_is_given_up_soon_only_while_another_is_heard():
    assert silent_after(lambda now: [now, min(now, 100)]) == (100 + SECONDS_WITH_A_WITNESS + 5, [1])
    assert silent_after(lambda now: [min(now, 100)] * 2) == (100 + SECONDS_WITHOUT_A_WITNESS + 5, [0, 1])


def test_nodes_that_find_the_storage_again_one_after_the_other_are_not_given_up():
    assert silent_after(lambda now: [100 if 100 < now < back else now for back in (600, 660)]) is None


class Gang:
    """It shows what `status_at` says for the seconds since the watch began."""

    page, submission = "page", SimpleNamespace(pool="cluster")
    workspace = SimpleNamespace(why_no_nodes=lambda _: "No quota.")

    def __init__(self, status_at):
        self.spec, self.status_at, self.seconds, self.looks, self.stops = spec_of(make_lease()), status_at, 0, 0, []
        self.request_stop, self.take_up_renewed_keys = self.stops.append, lambda: None

    def status(self):
        self.looks += 1
        return self.status_at(self)

    def job(self):
        return JobState("job", "Running")

    def is_starting(self, found):
        return self.seconds < 100 and not found.job.has_no_processes

    def watch_to_the_end(self):
        began = time.time()
        watch = JobWatch(self, lambda: began + self.seconds)
        watch._follow = lambda _: None
        while not (ending := watch.poll()):
            self.seconds += 1
        return ending


def test_a_finished_job_is_noticed_within_30_seconds_by_few_looks():
    gang = Gang(lambda it: status("Completed", SAVED) if it.seconds > 600 else status("Running", TRAINING))

    assert (gang.watch_to_the_end().cause, gang.seconds, gang.looks) == (None, 605, 122)


def test_a_job_that_fails_before_its_ranks_start_turns_the_gang_away_once_its_error_is_known():
    gang = Gang(
        lambda it: status("Failed", None, error="No image.") if it.seconds > 200 else status("Finalizing", None)
    )

    ending = gang.watch_to_the_end()

    assert (ending.turned_away, ending.may_pass, "No image." in ending.cause) == (True, False, True)


def test_a_gang_is_turned_away_from_a_queue_only_if_its_scripts_can_never_start():
    stuck = Gang(lambda _: status("Queued", None)).watch_to_the_end()
    just_in_time = Gang(lambda it: status("Running", TRAINING) if it.stops else status("Queued", None))

    late = just_in_time.watch_to_the_end()

    assert (stuck.turned_away, stuck.may_pass, "No quota." in stuck.cause) == (True, True, True)
    assert (late.turned_away, late.blame) == (False, "preemption")


def test_a_job_that_dies_while_it_starts_is_restarted_if_this_compute_is_known_to_work():
    fetching = Gang(lambda _: status_of(1, RankHeartbeat(at=1).to_entries(0), JobState("job", "Failed")))
    restarting = Gang(lambda _: status("Failed", None))
    restarting.spec = replace(restarting.spec, has_started_here=True)

    for ending in (fetching.watch_to_the_end(), restarting.watch_to_the_end()):
        assert (ending.turned_away, ending.blame, ending.had_started) == (False, "preemption", False)


def test_hours_without_the_storage_end_no_job_that_is_running(caplog):
    def status_at(gang):
        if gang.seconds < 7200:
            raise UnreachableError("503")
        return status("Completed", SAVED)

    assert Gang(status_at).watch_to_the_end().cause is None
    assert caplog.text.count("training goes on unseen") == 1


def test_a_ranks_files_lie_among_the_outputs_from_a_sigterm_or_its_scripts_end_until_they_are_stored(tmp_path):
    for folder in ("results/artifacts", "results/checkpoints", "control"):
        (tmp_path / folder).mkdir(parents=True)
    spare = SpareCopy(tmp_path / "results", tmp_path / "control", tmp_path / "outputs/rank-0")

    def kept_after(*files, is_ending=False):
        for file in files:
            (tmp_path / file).touch()
        spare.keep_up(is_ending=is_ending)
        return sorted(path.name for path in spare.folder.rglob("*") if path.is_file())

    assert kept_after("control/go", "results/checkpoints/1") == []
    assert kept_after(is_ending=True) == ["1"]
    assert kept_after("results/artifacts/model", "results/output.log", "control/linked") == ["1", "model", "output.log"]
    assert kept_after("control/saved") == []
