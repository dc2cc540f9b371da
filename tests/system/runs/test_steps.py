"""Named steps and sweeps on a real Airflow."""

import json
import shutil
from pathlib import Path

import pytest

from tests.support import CHECKOUT, wait_for
from tests.support.bare_steps import reports
from tests.support.project import WAIT_FOR_GATE

pytestmark = [pytest.mark.e2e, pytest.mark.slow]


def tasks_of(project, dag_id, run_id):
    found = project.api.get("dags", dag_id, "dagRuns", run_id, "taskInstances", limit=100)["task_instances"]
    return {each["task_id"] + f"[{each['map_index']}]" * (each["map_index"] >= 0): each for each in found}


def states_of(project, dag_id, run_id):
    return {name: each["state"] for name, each in tasks_of(project, dag_id, run_id).items()}


def test_the_example_makes_one_cluster_and_shows_its_trials_ranked(project):
    shutil.copytree(CHECKOUT / "include/training/tuning", project.folder / "include/training/tuning")
    shutil.copy(CHECKOUT / "include/jobs/sweep.yaml", project.folder / "include/jobs")

    output = project.start("run", "sweep").finish(0, 600)

    record = project.record("sweep")
    sweep = record["steps"][1]
    losses = [each["metrics"]["eval_loss"] for each in sweep["trials"]]
    assert (len(set(losses)), losses[sweep["best_trial"]]) == (4, min(losses))
    assert record["metrics"]["accuracy"] > 0.9
    run, best = Path(record["location"]), Path(sweep["trials"][sweep["best_trial"]]["location"])
    assert (run / "artifacts/model.pt").read_bytes() == (best / "artifacts/model.pt").read_bytes()
    assert [output.count(f"{verb} mayfly:local:Cluster") for verb in ("create", "delete")] == [
        2,
        2,
    ]  # started, and done
    assert "The trials of train, by the lowest eval_loss" in output
    assert "train[3]  | epoch  30" in output
    [event] = project.api.get("assets", "events", source_dag_id="sweep")["asset_events"]
    assert (event["extra"]["metrics"], event["extra"]["uri"]) == (record["metrics"], f"{run}/artifacts")
    project.assert_nothing_is_left()

    def page(path):
        return project.api._http.get(f"/mayfly/runs/{record['run']}{path}")

    assert page("").text.index(f">trial {sweep['best_trial']}<") == page("").text.index(">trial ")
    assert page("/trials?step=train").text.count('<path class="curve"') == 4
    assert "epoch  30" in page("/log?step=train&trial=2").text
    assert (
        page("/artifacts?step=prepare&path=test.npz").content == (run / "steps/prepare/artifacts/test.npz").read_bytes()
    )
    assert [page(each).status_code for each in ("?step=train&trial=1", "?step=train&trial=4", "?step=x")] == [
        200,
        404,
        404,
    ]


def test_a_run_raises_max_parallel_no_trial_holds_a_worker_and_a_failed_one_fails_nothing_else(project):
    script = f'{WAIT_FOR_GATE}; [ "$LOSS" != 1 ]; {reports(loss="$LOSS")}'
    project.write_job("tune", run=script, matrix={"LOSS": [9]}, best={"min": "loss"})
    project.wait_for_dag("tune")

    project.api.trigger("tune", "one", {"matrix.LOSS": "3, 1, 2", "max_parallel": 2})

    def all_wait():
        states = states_of(project, "tune", "one")
        return len(project.gates()) == 2 and [states.get(f"train[{each}]") for each in range(3)] == ["deferred"] * 3

    def has_ended():
        for gate in project.gates():
            gate.parent.is_dir() and gate.touch()
        return project.api.get("dags", "tune", "dagRuns", "one")["state"] in ("success", "failed")

    wait_for(all_wait, "two trials to train and one to wait")
    assert "0 of 3 trials done" in project.start("ls").finish(0)
    following = project.start("logs", "tune", "-f")
    wait_for(has_ended, "the run's end", 300, 0.5)

    tasks = tasks_of(project, "tune", "one")
    assert project.wait_for_run("tune", "one") == "success"
    assert [name for name, each in tasks.items() if each["state"] != "success"] == ["train[1]"]
    assert tasks["train[2]"]["rendered_map_index"] == "2: LOSS=2"
    assert (project.record("tune")["metrics"], following.finish(0).count("has ended")) == ({"loss": 2}, 4)
    project.assert_nothing_is_left()


def test_clearing_a_step_or_a_trial_runs_it_again_and_keeps_what_was_not_cleared(project):
    signs = "echo $MAYFLY_RUN_ID >> $MAYFLY_OUTPUT_DIR/by"
    sweep = {"matrix": {"N": [1, 2, 3]}, "max_parallel": 3, "best": {"min": "loss"}}
    steps = [
        {"name": "prepare", "run": signs},
        {"name": "train", "run": f"{signs}; {reports(loss='$N')}; [ $N != 3 ]", **sweep},
        {
            "name": "check",
            "run": f"cat /in/by > $MAYFLY_OUTPUT_DIR/by; {signs}",
            "file_mounts": {"/in": "step://train"},
        },
    ]
    project.write_job("again", steps=steps)
    project.wait_for_dag("again")
    project.api.trigger("again", "one", {})
    assert project.wait_for_run("again", "one") == "success"
    first = project.record("again")["run"]

    def clear(task, *, downstream):
        body = {"dry_run": False, "only_failed": False, "dag_run_id": "one", "include_downstream": downstream}
        project.api.call("POST", "dags", "again", "clearTaskInstances", body=body | {"task_ids": [task]})
        return project.wait_for_run("again", "one")

    def signed():
        places = ["steps/prepare", "steps/train/0", "steps/train/1", "."]
        texts = [(project.run_folder("again") / each / "artifacts/by").read_text() for each in places]
        return [text.replace(first, "first").split() for text in texts]

    assert clear(["train", 1], downstream=False) == "failed"
    assert [each["run"] for each in project.json("history", "again")] == [first]

    assert clear(["train", 1], downstream=True) == "success"
    assert signed() == [["first"], ["first"], ["first-r2"], ["first", "first-r2"]]

    assert clear("check", downstream=True) == "success"
    assert signed() == [["first"], ["first"], ["first-r2"], ["first", "first-r3"]]
    prepare, train, _ = project.record("again")["steps"]
    assert (prepare["kept_from"], train["best_trial"], train["outcome"]) == (first, 0, "success")
    assert "exited with code 1" in train["trials"][2]["cause"]
    project.assert_nothing_is_left()


def test_a_failed_step_skips_the_rest_and_a_resumed_run_does_not_repeat_the_first(project):
    steps = [
        {"name": "prepare", "run": "echo $MAYFLY_RUN_ID > $MAYFLY_OUTPUT_DIR/by"},
        {"name": "check", "run": '[ "$BROKEN" = no ]'},
        {"name": "train", "run": "cp /in/by $MAYFLY_OUTPUT_DIR", "file_mounts": {"/in": "step://prepare"}}
        | {"matrix": {"A": [1]}},
    ]
    project.write_job("stepped", steps=steps, envs={"BROKEN": "yes"})

    first = project.assert_red(project.start("run", "stepped"), "stepped", "check: rank 0 failed")

    assert [each["outcome"] for each in first["steps"]] == ["success", "failed", "skipped"]
    project.start("run", "--resume", first["run"], "--set", "envs.BROKEN=no").finish(0)
    folder = project.run_folder("stepped")
    assert (folder / "steps/train/0/artifacts/by").read_text() == f"{first['run']}\n"
    assert json.loads((folder / "manifest.json").read_text())["files"] == []
