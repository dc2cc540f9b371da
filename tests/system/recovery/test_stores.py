import json
from contextlib import contextmanager

import pytest

from tests.standins.emulators import SCHEMES, emulator
from tests.standins.emulators.front import front_of
from tests.support import wait_for
from tests.support.project import WAIT_FOR_GATE
from tests.support.recovery import COUNTS, checkpoint_is_stored, kill_node_of

pytestmark = [pytest.mark.e2e, pytest.mark.slow, pytest.mark.recovery]


def start(project, job, store, connection, **keys):
    project.write_job(job, storage=store.url, storage_conn_id="store", **keys)
    return project.start("run", job, AIRFLOW_CONN_STORE=json.dumps(connection))


def files_of(project, job, store):
    run = f"{job}/{project.json('history', job)[0]['run']}/"
    return {path.removeprefix(run): store.read(path) for path in store.paths() if path.startswith(run)}


@pytest.mark.parametrize("scheme", SCHEMES)
def test_recovery_and_resume_on_each_store(project, tmp_path, scheme):
    job = f"on-{scheme}"
    with emulator(scheme, tmp_path) as store:
        command = start(project, job, store, store.connection, num_nodes=2, run=COUNTS, keep_checkpoints=2)
        checkpoint_is_stored(command, "step-3")
        kill_node_of(project, command, rank=0)
        command.finish(0)
        files = files_of(project, job, store)
        project.start("run", "--resume", job, AIRFLOW_CONN_STORE=json.dumps(store.connection)).finish(0)
        resumed = files_of(project, job, store)

    assert files["logs/attempt-2/rank-1.log"] == b"found: step-3/0 step-3/1\n"
    assert resumed["logs/attempt-1/rank-1.log"] == b"found: step-6/0 step-6/1\n"
    for stored in (files, resumed):
        assert {path: content for path, content in stored.items() if path.startswith("checkpoints/")} == {
            f"checkpoints/step-{step}/{rank}": b"%d\n" % step for step in (5, 6) for rank in (0, 1)
        }


class Outage:
    def __init__(self):
        self.hits = lambda method, url: False
        self.refused = 0

    def __call__(self, method, url):
        self.refused += (hit := self.hits(method, url))
        return 503 if hit else None


@contextmanager
def failing_store(tmp_path):
    with emulator("gs", tmp_path) as store, front_of(store, outage := Outage()) as connection:
        yield store, connection, outage


def test_uploads_go_on_after_an_outage_in_training_and_one_at_its_end(project, tmp_path):
    script = f"""
{WAIT_FOR_GATE}; rm gate waiting-0
echo one > $MAYFLY_CHECKPOINT_DIR/step-1
{WAIT_FOR_GATE}
echo weights > $MAYFLY_OUTPUT_DIR/model
"""
    with failing_store(tmp_path) as (store, connection, outage):
        command = start(project, "outage", store, connection, run=script)
        for complaint, recovered in (
            ("A checkpoint could not be", "Stored the checkpoint"),
            ("last upload failed", ""),
        ):
            wait_for(project.gates, "the script")
            outage.hits = lambda *_: True
            project.open_gate(0)
            command.wait_to_print(complaint)
            outage.hits = lambda *_: False
            command.wait_to_print(recovered)
        assert "Fetching" not in command.finish(0)
        files = files_of(project, "outage", store)

    assert (files["artifacts/model"], files["checkpoints/step-1"]) == (b"weights\n", b"one\n")


@pytest.mark.parametrize("comes_back", [True, False], ids=["comes-back", "stays-down"])
def test_what_the_pod_cannot_store_is_fetched_before_the_destroy(project, tmp_path, comes_back):
    job = f"rescued-{comes_back}"
    script = "echo weights > $MAYFLY_OUTPUT_DIR/model; echo one > $MAYFLY_CHECKPOINT_DIR/step-1"
    with failing_store(tmp_path) as (store, connection, outage):
        command = start(project, job, store, connection, run=f"{WAIT_FOR_GATE}; {script}", max_duration="3m")
        wait_for(project.gates, "the script")
        outage.hits = lambda *_: True
        project.open_gate(0)
        if comes_back:
            command.wait_to_print("Fetching them from its pod")
            outage.hits = lambda *_: False
        output = command.finish(0 if comes_back else 1, seconds=600)  # past the cap, a reaper may try the store too
        files = files_of(project, job, store)

    rescue = project.home / "rescue" / project.json("history", job)[0]["run"] / "rank-0"
    if comes_back:
        assert (files["artifacts/model"], files["checkpoints/step-1"]) == (b"weights\n", b"one\n")
        assert not rescue.exists()
    else:
        assert f"safe in {rescue}" in output
        assert [(rescue / path).read_text() for path in ("artifacts/model", "checkpoints/step-1")] == [
            "weights\n",
            "one\n",
        ]
    project.assert_nothing_is_left()
