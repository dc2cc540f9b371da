"""The whole DAG on `azureml`: the real SDK submits to the stand-in, which really runs the command on each node."""

import hashlib
import json
import re

import pytest
import yaml

from tests.support import wait_for
from tests.support.clouds import AKS, AZUREML, world_with_a_workspace
from tests.support.project import SAVES_WHEN_STOPPED, WAIT_FOR_GATE

pytestmark = [pytest.mark.e2e, pytest.mark.slow, pytest.mark.targets]

SAVE = 'echo "rank $NODE_RANK" > "$MAYFLY_OUTPUT_DIR/rank-$NODE_RANK.txt"'
GOES_ON = f"""
if [ -e "$MAYFLY_CHECKPOINT_DIR/step-1" ]; then
  echo "attempt $MAYFLY_ATTEMPT from $(cat "$MAYFLY_CHECKPOINT_DIR/step-1")" > "$MAYFLY_OUTPUT_DIR/rank-$NODE_RANK.txt"
else
  [ $NODE_RANK != 0 ] || echo weights > "$MAYFLY_CHECKPOINT_DIR/step-1"
  {WAIT_FOR_GATE}
fi
"""


@pytest.fixture(scope="module")
def shared(tmp_path_factory):
    with world_with_a_workspace(tmp_path_factory.mktemp("azureml")) as clouds:
        yield clouds


@pytest.fixture
def clouds(shared):
    azure = shared.azure
    for seen in (azure.ml.jobs, azure.ml.submissions, azure.operations):
        seen.clear()
    yield shared
    azure.heal()
    azure.failing_blobs = None
    for lease in shared.project.json("ls"):
        shared.project.start("down", lease["run"]).process.wait()
    assert azure.ml.computes_deleted_under_a_job == []


def start(clouds, name, *arguments, env=None, **keys):
    clouds.project.write_job(name, **{"storage": clouds.stores["az"].url, "placements": [AZUREML]} | keys)
    return clouds.project.start("run", name, *arguments, **env or {})


def gates_of(clouds, count):
    return wait_for(lambda: len(gates := clouds.gates_on_azureml()) == count and gates, "the scripts")


def assert_red(clouds, command, name, *causes):
    output, record = command.finish(1), clouds.record("az", name)
    for cause in causes:
        assert cause in output
        assert cause in record["cause"]
    assert clouds.stores["az"].read(f"{name}/latest.json") is None
    clouds.assert_nothing_is_left()
    return record


def test_the_demo_trains_on_two_nodes_that_have_only_their_identity(clouds):
    project, azure = clouds.project, clouds.azure
    demo = yaml.safe_load((project.folder / "include/jobs/demo.yaml").read_text())

    output = start(clouds, "nightly", **demo | {"placements": [AZUREML]}).finish(0)

    [job] = azure.ml.jobs
    assert (job.status, job.properties["resources"]["instanceCount"]) == ("Completed", 2)
    assert [(each.verb, each.kind) for each in azure.operations] == [("create", "cluster"), ("delete", "cluster")]
    assert re.search(r"epoch  30 .* accuracy 0\.9", output)
    assert "rank 1 of 2" in (job.folder / "node-1.log").read_text()  # which the studio shows
    manifest = json.loads(clouds.stored("az", "nightly", "manifest.json"))["files"]
    assert [entry["path"] for entry in manifest] == ["loss.png", "metrics.jsonl", "model.pt"]
    for entry in manifest:
        assert (
            hashlib.sha256(clouds.stored("az", "nightly", f"artifacts/{entry['path']}")).hexdigest() == entry["sha256"]
        )
    assert clouds.stored("az", "nightly", "checkpoints/epoch-30.pt")
    assert b"rank 1 of 2" in clouds.stored("az", "nightly", "logs/attempt-1/rank-1.log")
    assert json.loads(clouds.stored("az", "nightly", "logs/metrics/attempt-1-rank-0.json"))["is_final"]
    assert clouds.record("az", "nightly")["metrics"]["epoch"] == 30
    record = clouds.record("az", "nightly")
    assert (record["outcome"], record["placement"]["instance_type"]) == ("success", "Standard_NC4as_T4_v3")
    assert not [path for path in clouds.stores["az"].paths() if ".mayfly" in path.replace(".mayfly-workdirs", "")]
    links = project.task("nightly", record["dag_run_id"], "train", "links")["extra_links"]
    assert set(links) == {"Mayfly", "Job in the cloud"}
    link = links["Job in the cloud"]
    assert link.startswith(f"https://ml.azure.com/runs/{job.name}?wsid=/subscriptions/")
    assert link in output
    assert not [path for path in job.outputs.rglob("*") if path.is_file()]
    assert not [path for _, path in azure.requests if path.startswith("/secrets")]
    assert project.files_holding(*azure.tokens) == []
    clouds.assert_nothing_is_left()


def test_secrets_text_and_data_reach_the_script_and_not_the_jobs_definition(clouds):
    project, azure, store = clouds.project, clouds.azure, clouds.stores["az"]
    text, token = "${{inputs.kit}} $HOME \"é\" 'x'\n`id`", "hf_" + "".join(f"{n * 7919:x}" for n in range(9000))
    store.write("data/v1/a.txt", b"mounted\n")
    store.write("data/v2/deep/b.txt", b"copied\n")
    (project.folder / "include/jobs/one.txt").write_text("a file\n")
    script = """
    printf %s "$TEXT" > "$MAYFLY_OUTPUT_DIR/text"; printf %s "$TOKEN" | sha256sum > "$MAYFLY_OUTPUT_DIR/token"
    echo "the token is $TOKEN"; env | grep -v '^TOKEN=' > "$MAYFLY_OUTPUT_DIR/env"
    cat /data/a.txt /mnt/copy/deep/b.txt /one.txt set-up > "$MAYFLY_OUTPUT_DIR/data"; test -z "$(ls /none/)"
    (setsid sh -c 'while :; do date +%N >> "$MAYFLY_OUTPUT_DIR/orphan"; done' &)
    pkill python || true
    """
    mounts = {
        "/data": {"source": f"{store.url}/data/v1", "mode": "mount"},
        "/mnt/copy": f"{store.url}/data/v2",
        "/one.txt": "one.txt",
        "/none": {"source": "run://other/latest", "optional": True},
    }
    keys = {"run": script, "setup": "echo ready > set-up", "envs": {"TEXT": text}, "secrets": ["TOKEN"]}
    azure.fail("lost-reply", 1)

    output = start(clouds, "größe", env={"TOKEN": token}, file_mounts=mounts, **keys, **clouds.storage("az")).finish(0)

    def artifact(name):
        return clouds.stored("az", "größe", f"artifacts/{name}").decode()

    [job] = azure.ml.jobs
    assert artifact("text") == text
    assert artifact("token").split()[0] == hashlib.sha256(token.encode()).hexdigest()
    assert artifact("data") == "mounted\ncopied\na file\nready\n"
    env = dict(line.split("=", 1) for line in artifact("env").splitlines() if "=" in line)
    expected = {"NODE_RANK": "0", "PET_NODE_RANK": "0", "NNODES": "1", "MASTER_ADDR": "127.0.0.1", "RANK": None}
    assert {name: env.get(name) for name in expected} == expected
    assert "the token is ***" in output
    visible = json.dumps(job.properties) + (job.folder / "node-0.log").read_text()
    assert not [each for each in (token[:40], store.connection["password"], "set-up", "`id`") if each in visible]
    assert project.files_holding(token[:40]) == []
    assert azure.secrets.deleted == {}
    clouds.assert_nothing_is_left()


@pytest.mark.parametrize("how", ["fails", "is queued again", "notices nothing"])
def test_a_preempted_gang_goes_on_from_its_checkpoint_when_its_job(clouds, how):
    name, azure = how.replace(" ", "-"), clouds.azure
    run = start(clouds, name, run=GOES_ON, num_nodes=2, placements=[AZUREML | {"use_spot": True}])
    run.wait_to_print("Stored the checkpoint step-1")
    [first] = azure.ml.jobs

    first.lose(1) if how == "notices nothing" else first.preempt(1, requeue=how == "is queued again")

    run.finish(0, 600)
    for rank in (0, 1):
        assert clouds.stored("az", name, f"artifacts/rank-{rank}.txt") == b"attempt 2 from weights\n"
    assert [each["reason"] for each in clouds.record("az", name)["restarts"]] == ["preemption"]
    assert (len(azure.ml.jobs), len(azure.operations)) == (2, 2)
    clouds.assert_nothing_is_left()


def test_one_failing_rank_lets_the_other_save_before_the_service_kills_it(clouds):
    fails = f"{WAIT_FOR_GATE}; echo out of memory; exit 3"
    run = start(clouds, "crash", run=f"if [ $NODE_RANK = 1 ]; then {fails}; fi\n{SAVES_WHEN_STOPPED}", num_nodes=2)

    gates_of(clouds, 2)[1].touch()

    assert_red(clouds, run, "crash", "rank 1 failed: `run` exited with code 3", "| out of memory")
    assert clouds.stored("az", "crash", "checkpoints/last-0") == b"saved\n"
    assert [job.status for job in clouds.azure.ml.jobs] == ["Failed"]


def test_a_queue_that_never_moves_sends_the_same_attempt_to_aks(clouds):
    clouds.azure.fail("stuck-queue")
    keys = {"run": SAVE, "image": "python:3.13-slim", "provision_timeout": "60s", **clouds.storage("az")}
    run = start(clouds, "queued", placements=[AZUREML, AKS], **keys)
    run.wait_to_print("Its compute says: ClusterCoreQuotaReached")
    dag_run = clouds.project.json("history", "queued")[0]["dag_run_id"]
    assert clouds.project.task("queued", dag_run, "train")["state"] == "deferred"

    output = run.finish(0)

    assert "the job stayed Queued for too long. ClusterCoreQuotaReached" in output
    record = clouds.record("az", "queued")
    assert (record["placement"]["target"], record["attempts"], record["restarts"]) == ("aks", 1, [])
    assert [job.status for job in clouds.azure.ml.jobs] == ["Canceled"]
    clouds.assert_nothing_is_left()


def test_a_job_beyond_the_quota_goes_to_the_next_placement_and_two_stuck_queues_end_the_run(clouds):
    clouds.azure.fail("job-quota", 1)
    clouds.azure.fail("stuck-queue")
    placements = [AZUREML | {"accelerators": kind} for kind in ("H100", "T4", "none")]

    run = start(clouds, "nowhere", run=SAVE, placements=placements, provision_timeout="5s")

    assert_red(clouds, run, "nowhere", "no placement gave", "quota: Ask for more", "stayed Queued", "wait_for_capacity")
    assert [job.status for job in clouds.azure.ml.jobs] == ["Canceled", "Canceled"]


def test_an_image_that_cannot_be_pulled_is_named_and_not_tried_again(clouds):
    run = start(clouds, "no-image", run=SAVE, image="acme/missing:1", wait_for_capacity=True)

    assert_red(clouds, run, "no-image", "Failed to pull Docker image acme/missing:1")
    assert len(clouds.azure.ml.jobs) == 1


def test_a_script_has_its_stop_grace_and_knows_its_gang(clouds):
    slowly = SAVES_WHEN_STOPPED.replace("echo saved", "sleep 35; echo $MAYFLY_NODE_IPS")
    run = start(clouds, "slow", run=slowly, num_nodes=2, stop_grace="2m")
    gates_of(clouds, 2)

    clouds.project.start("cancel", "slow").finish(0)

    assert_red(clouds, run, "slow", "stopped with `mayfly cancel`")
    for rank in (0, 1):
        assert clouds.stored("az", "slow", f"checkpoints/last-{rank}") == b"127.0.0.1 127.0.0.1\n"


def test_cancel_saves_the_work(clouds):
    run = start(clouds, "cancelled", run=SAVES_WHEN_STOPPED, num_nodes=2)
    gates_of(clouds, 2)

    clouds.project.start("cancel", "cancelled").finish(0)

    assert_red(clouds, run, "cancelled", "cancel")
    assert [clouds.stored("az", "cancelled", f"checkpoints/last-{rank}") for rank in (0, 1)] == [b"saved\n"] * 2


def test_cancel_takes_a_job_out_of_the_queue(clouds):
    clouds.azure.fail("stuck-queue")
    run = start(clouds, "unqueued", run=SAVE)
    run.wait_to_print("The job is Queued")

    clouds.project.start("cancel", "unqueued").finish(0)

    assert_red(clouds, run, "unqueued", "cancel")
    assert [job.status for job in clouds.azure.ml.jobs] == ["Canceled"]


def test_a_cancel_in_the_studio_is_no_preemption(clouds):
    run = start(clouds, "studio", run=SAVES_WHEN_STOPPED, max_restarts_on_errors=2)
    gates_of(clouds, 1)

    clouds.azure.ml.jobs[0].cancel()

    assert assert_red(clouds, run, "studio", "was cancelled in Azure ML")["attempts"] == 1


def test_files_that_the_storage_refuses_stay_among_the_jobs_outputs(clouds):
    clouds.azure.failing_blobs = "artifacts/rank-0.txt", 403

    run = start(clouds, "refused", run=SAVE)

    assert_red(clouds, run, "refused", "rank 0 could not store its files", "outputs/mayfly")
    assert (clouds.azure.ml.jobs[0].outputs / "mayfly/rank-0/artifacts/rank-0.txt").read_text() == "rank 0\n"


def test_a_rank_that_is_killed_with_another_while_it_uploads_keeps_its_files_among_the_outputs(clouds):
    run = start(clouds, "killed", run=f"{WAIT_FOR_GATE}; {SAVE}", num_nodes=2)
    gates = gates_of(clouds, 2)
    [job] = clouds.azure.ml.jobs
    clouds.azure.failing_blobs = "artifacts/rank-1.txt", 503
    gates[1].touch()
    wait_for(lambda: list(job.nodes[1].working_folder.glob("outputs/mayfly/rank-1/output.log")), "the spare copy")

    job.preempt(0)

    wait_for(lambda: job.is_over, "the job's end")
    assert (job.outputs / "mayfly/rank-1/artifacts/rank-1.txt").read_text() == "rank 1\n"
    clouds.project.start("down", "killed").finish(0)
    run.finish(1)
    clouds.assert_nothing_is_left()


def test_training_outlives_an_outage_of_the_storage(clouds):
    run = start(clouds, "outage", run=f"{WAIT_FOR_GATE}; {SAVE}", num_nodes=2)
    gates = gates_of(clouds, 2)
    run.wait_to_print("The gang is up")

    clouds.azure.failing_blobs = "/", 503
    for gate in gates:
        gate.touch()
    run.wait_to_print("training goes on unseen")
    clouds.azure.failing_blobs = None

    run.finish(0)
    assert clouds.record("az", "outage")["attempts"] == 1
    clouds.assert_nothing_is_left()


def test_a_size_that_the_workspace_does_not_offer_is_refused_before_anything_is_created(clouds):
    output = start(clouds, "no-size", run=SAVE, accelerators="A10").finish(2)

    assert "Azure ML does not offer Standard_NV36ads_A10_v5 in eastus" in output
    assert clouds.azure.operations == []
    clouds.assert_nothing_is_left()


KILL_THE_SIDECAR = """
for process in /proc/[0-9]*; do
  if grep -qzx "side[c]ar" $process/cmdline 2>/dev/null; then kill -9 ${process#/proc/} || true; fi
done
"""


@pytest.mark.parametrize(
    ("trouble", "cause", "is_stored"),
    [
        (
            "for d in $MAYFLY_RANK_ROOT /tmp; do mount --bind $d $d; mount -o remount,bind,ro $d; done",
            "rank 0 cannot write to its node's disk, which is read-only",
            True,
        ),
        (
            f"cd $MAYFLY_RANK_ROOT/control/pipes; mv output moved; mkdir output; {KILL_THE_SIDECAR}",
            "rank 0 had its sidecar crash 5 times",
            False,
        ),
    ],
    ids=["a read-only disk", "a crash loop"],
)
def test_a_node_that_fails_under_its_sidecar_is_red_and_no_preemption(clouds, trouble, cause, is_stored):
    name = f"failing-{int(is_stored)}"

    record = assert_red(clouds, start(clouds, name, run=f"{SAVE}\n{trouble}\nsleep 1000"), name, cause)

    assert record["attempts"] == 1
    assert clouds.stored("az", name, "artifacts/rank-0.txt") == (b"rank 0\n" if is_stored else None)
