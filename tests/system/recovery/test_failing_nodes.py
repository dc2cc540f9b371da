"""A node whose disk takes no more writes, a sidecar that keeps dying, and a node that only seemed dead."""

import json
import signal
import subprocess
from contextlib import suppress

import psutil
import pytest

from mayfly.agent.protocol import RESULTS
from mayfly.util import processes
from tests.standins.emulators import emulator
from tests.support import needs_local_clusters, wait_for
from tests.support.bare_run import BareRun
from tests.support.project import WAIT_FOR_GATE
from tests.support.recovery import freeze_node_of, one_disk, thaw

pytestmark = [pytest.mark.e2e, pytest.mark.slow, pytest.mark.recovery]

MODEL = 'echo model > "$MAYFLY_OUTPUT_DIR/model"'
FILL = "head -c 100M /dev/zero > /mayfly/workdir/filler"
PINNED = "lib/kubelet/pods/*/volumes/kubernetes.io~empty-dir/mayfly-results/.pinned/[0-9]*"
FULL = "rank 0 cannot write to its node's disk, which is full"


@pytest.fixture(autouse=True)
def local_clusters():
    needs_local_clusters()


def process_in_a_pod(home, word):
    family = processes.recorded(next(home.glob("clusters/*/cluster.pid"))).children(recursive=True)
    for each in family:
        with suppress(psutil.Error):
            if any(part.endswith(word) for part in each.cmdline()):
                return each
    return None


def in_the_container_of(process, script):
    inside = ["nsenter", f"--target={process.pid}", "--user", "--mount", "--preserve-credentials"]
    subprocess.run([*inside, "/bin/busybox", "sh", "-ec", script], check=True)


@pytest.mark.parametrize(
    ("then", "folders"),
    [
        ("echo its last words", ("results", "workdir")),
        ("echo its last words; sleep 1000", ("results", "workdir")),
        (
            f"echo its last words; while true; do {FILL}-2 2>/dev/null || sleep 0.1; done",
            ("control", "results", "workdir"),
        ),
    ],
    ids=["the script ends well", "it hangs", "it takes all room that comes free"],
)
def test_a_full_disk_is_named_and_all_that_was_whole_is_stored(tmp_path, home, then, folders):
    script = f"{MODEL}; echo weights > $MAYFLY_CHECKPOINT_DIR/step-1; {WAIT_FOR_GATE}; {FILL} || true; seq 3000; {then}"

    with BareRun(tmp_path, run=script, pod_config=one_disk(*folders)) as run:
        run.launch()
        run.watch_until(run.checkpoints, "the checkpoint")
        in_the_container_of(process_in_a_pod(home, "agent.sidecar"), "touch /mayfly/workdir/gate")

        assert FULL in run.finish()

        assert (run.stored("artifacts/model"), run.checkpoints()) == ("model\n", ["step-1"])
        assert "\n3000\nits last words\n" in run.log()


def test_a_disk_that_was_full_for_a_moment_costs_neither_the_run_nor_a_line(tmp_path):
    script = f"{FILL} 2>/dev/null || true; seq 3000; rm filler; {MODEL}; echo done"

    with BareRun(tmp_path, run=script, pod_config=one_disk("results", "workdir")) as run:
        assert run.finish() is None

        assert run.log().split() == [*map(str, range(1, 3001)), "done"]


@pytest.mark.parametrize("count", [2, 20])
def test_a_disk_without_room_for_the_last_notes_gives_everything_to_a_bucket(tmp_path, monkeypatch, count):
    script = f"""
{MODEL}; echo '{{"accuracy": 0.9}}' > $MAYFLY_OUTPUT_DIR/metrics.jsonl; echo trained
cd $MAYFLY_CHECKPOINT_DIR; echo line >> train.log; mkdir step-1; for n in $(seq {count}); do echo $n > step-1/$n; done
"""
    with emulator("s3", tmp_path / "s3") as store:
        monkeypatch.setenv("AIRFLOW_CONN_BUCKET", json.dumps(store.connection))
        keys = {"storage": store.url, "storage_conn_id": "bucket", "pod_config": one_disk("results")}
        with BareRun(tmp_path, run=script, **keys) as run:
            assert run.finish() is None

            assert (run.stored("artifacts/model"), run.log()) == ("model\n", "trained\n")
            assert set(run.checkpoints()) == {"train.log", *(f"step-1/{n + 1}" for n in range(count))}
            assert any(b"accuracy" in store.read(path) for path in store.paths() if "logs/metrics/" in path)


def test_a_disk_that_is_too_small_for_the_workdir_is_named_at_once(tmp_path):
    (tmp_path / "code").mkdir()
    (tmp_path / "code/zeros").write_bytes(bytes(5 << 20))
    config = one_disk("results", "workdir", size="2Mi")

    with BareRun(tmp_path, run="true", workdir="code", pod_config=config) as run:
        assert FULL in run.finish()


def test_a_disk_that_is_read_only_from_the_start_is_named(tmp_path):
    mounts = [{"name": "mayfly-results", "mountPath": str(RESULTS), "readOnly": True}]

    with BareRun(
        tmp_path, run="true", pod_config={"spec": {"initContainers": [{"name": "mayfly", "volumeMounts": mounts}]}}
    ) as run:
        assert "rank 0 cannot write to its node's disk, which is read-only" in run.finish()


def test_a_disk_that_turns_read_only_still_gives_up_its_newest_checkpoint(tmp_path, home):
    script = f"{MODEL}; echo weights > $MAYFLY_CHECKPOINT_DIR/step-1; sleep 1000"
    script = f"echo ready; {WAIT_FOR_GATE}; {script}"

    with BareRun(tmp_path, run=script) as run:
        run.launch()
        run.wait_to_print("ready")
        sidecar = process_in_a_pod(home, "agent.sidecar")
        in_the_container_of(sidecar, "mount -t tmpfs -o ro down /mayfly/storage")  # so that nothing is stored before
        in_the_container_of(sidecar, "touch /mayfly/workdir/gate")
        run.watch_until(lambda: list(home.glob(f"clusters/*/node0/{PINNED}")), "the checkpoint to be seen")
        in_the_container_of(
            sidecar, f"for d in {RESULTS} /tmp; do mount --bind $d $d; mount -o remount,bind,ro $d; done"
        )
        in_the_container_of(sidecar, "umount /mayfly/storage")

        assert "rank 0 cannot write to its node's disk, which is read-only" in run.finish()

        assert (run.stored("artifacts/model"), run.checkpoints()) == ("model\n", ["step-1"])


def test_a_sidecar_that_is_killed_again_and_again_stops_the_script_and_stores_its_files(tmp_path, home):
    with BareRun(tmp_path, run=f"{MODEL}; echo training; sleep 1000") as run:
        run.launch()
        run.wait_to_print("training")
        for _ in range(2):
            sidecar = run.watch_until(lambda: process_in_a_pod(home, "agent.sidecar"), "a sidecar")
            heard = run.gang.status().ranks[0].heartbeat.at
            run.watch_until(lambda: run.gang.status().ranks[0].heartbeat.at > heard, "its pulse")  # noqa: B023
            sidecar.kill()
            wait_for(lambda: not processes.is_alive(sidecar), "its end")  # noqa: B023

        assert "had its sidecar killed again and again" in run.finish()

        assert run.stored("artifacts/model") == "model\n"


def test_a_sidecar_that_cannot_start_any_more_is_named_with_its_error(tmp_path, home):
    with BareRun(tmp_path, run="echo training; sleep 1000") as run:
        run.launch()
        run.wait_to_print("training")
        sidecar = process_in_a_pod(home, "agent.sidecar")
        in_the_container_of(sidecar, "cd /mayfly/control/pipes; mv output moved; mkdir output")
        sidecar.kill()

        ending = run.ending()

    assert ending.blame == "error"
    assert "its sidecar keeps crashing (Error, code 1) IsADirectoryError" in ending.cause


def test_a_script_ignores_no_signal_though_mayfly_runs_under_nohup(tmp_path):
    before = {each: signal.signal(each, signal.SIG_IGN) for each in (signal.SIGHUP, signal.SIGINT, signal.SIGUSR1)}
    try:
        with BareRun(tmp_path, run="grep SigIgn /proc/self/status") as run:
            assert run.finish() is None
            ignored = int(run.log().removeprefix("SigIgn:"), 16)
    finally:
        for each, handler in before.items():
            signal.signal(each, handler)

    # These leave out the two that glibc reserves, which are ignored in whatever `make` starts.
    assert [each for each in signal.valid_signals() if ignored & 1 << (each - 1)] == []


def test_a_whole_run_that_fills_its_disk_is_red_and_keeps_its_output(project):
    script = f'{MODEL}; head -c 100M /dev/zero > "$MAYFLY_CHECKPOINT_DIR/step-2"'
    project.write_job("full", run=script, pod_config=one_disk("control", "results"))

    project.assert_red(project.start("run", "full"), "full", FULL, "`disk_size`")

    assert (project.run_folder("full") / "artifacts/model").read_text() == "model\n"
    assert "No space left on device" in project.log("full", 0)


def test_a_node_that_was_given_up_and_comes_back_is_used_again(project):
    project.write_job("naps", num_nodes=2, run=f"[ $MAYFLY_ATTEMPT = 2 ] || {{ {WAIT_FOR_GATE}; }}")
    command = project.start("run", "naps")
    command.wait_to_print("The gang is up")
    frozen = freeze_node_of(project, command, rank=1)
    command.wait_to_print("Waiting for the node")
    thaw(frozen)

    assert " is back." in command.finish(0)

    assert [each["reason"] for each in project.record("naps")["restarts"]] == ["preemption"]
