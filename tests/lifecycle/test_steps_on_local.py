"""Named steps and sweeps on a real local cluster, without Airflow."""

import json
from pathlib import Path

import pytest

from mayfly.errors import BadInputError, MayflyError
from mayfly.lifecycle.pipeline import rerun
from mayfly.lifecycle.step.lookup import current_gang
from mayfly.targets.local.cluster import host
from tests.support import needs_local_clusters
from tests.support.bare_steps import THREE_STEPS, BareSteps, reports

pytestmark = [pytest.mark.integration, pytest.mark.slow, pytest.mark.recovery]


@pytest.fixture(autouse=True)
def local_clusters():
    needs_local_clusters()


def files_below(folder):
    return sorted(str(path.relative_to(folder)) for path in Path(folder).rglob("*") if path.is_file())


def test_each_step_reads_the_one_before_and_the_run_has_the_last_ones_results(tmp_path, mayfly):
    with BareSteps(tmp_path, steps=THREE_STEPS, accelerators="T4:2") as run:
        run.wait_for_the_steps()
        api = current_gang(run.step("evaluate")).api
        kinds = ("configmaps", "secrets")
        left = [each["metadata"]["name"] for kind in kinds for each in api.items(f"/api/v1/namespaces/default/{kind}")]
        record = run.finish()

    assert (record["outcome"], record["metrics"], left) == ("success", {"accuracy": 0.95}, ["kube-root-ca.crt"])
    assert run.stored("artifacts/report") == "data 0.25 2 2\n"
    assert run.stored("manifest.json") == run.stored("steps/evaluate/manifest.json")
    assert [(each["variables"], each["metrics"], each["rank"]) for each in record["steps"][1]["trials"]] == [
        ({"LOSS": str(loss)}, {"loss": loss}, rank) for loss, rank in ((0.5, 2), (0.25, 1), (0.75, 3))
    ]
    stored = files_below(record["location"])
    assert {"steps/prepare/artifacts/rows", "steps/train/2/logs/attempt-1/rank-0.log"} <= set(stored)
    assert [path for path in stored if ".mayfly" in path] == []

    mayfly("download", "job", "own")
    mayfly("download", run.name, "best", "--step", "train")
    mayfly("download", run.name, "worst", "--trial", "2")
    assert files_below(tmp_path / "own") == ["metrics.jsonl", "report"]
    assert [(tmp_path / each / "model").read_text().split()[1] for each in ("best", "worst")] == ["0.25", "0.75"]
    table = [line.split()[:4] for line in mayfly("metrics", run.name).splitlines()]
    assert table[table.index(["RANK", "TRIAL", "LOSS", "loss"]) + 1] == ["1", "1", "0.25", "0.25"]
    assert "Give a number from 0 to 2" in mayfly("logs", run.name, "--trial", "3", code=2)
    assert "Did you mean `prepare`" in mayfly("logs", run.name, "--step", "prepar", code=2)
    assert json.loads(mayfly("history", "--json"))[0]["steps"] == record["steps"]


def test_a_trial_that_loses_its_node_goes_on_from_its_checkpoint_and_the_other_trains_on(tmp_path, home, mayfly):
    script = (
        "[ $MAYFLY_ATTEMPT != 1 ] || { echo saved $MAYFLY_TRIAL > $MAYFLY_CHECKPOINT_DIR/last\n"
        "  echo waiting in $MAYFLY_STEP $MAYFLY_TRIAL; until [ -e gate ]; do sleep 0.1; done; }\n"
        "cp $MAYFLY_CHECKPOINT_DIR/last $MAYFLY_OUTPUT_DIR/"
    )
    with BareSteps(tmp_path, run=script, matrix=[{"A": "x"}, {"A": "y"}], max_parallel=2) as run:
        index = Path(run.lease.job.storage, "job", run.name, "steps/train")
        run.wait_for(lambda: len({x.parts[-3] for x in index.glob("*/checkpoint-index/snap*")}) == 2, "checkpoints")
        lost, other = (current_gang(run.step("train", each)).status().ranks[0].node for each in (0, 1))
        assert lost != other
        assert "waiting in train 1" in mayfly("logs", run.name, "--trial", "1")

        host.kill_node(home / "clusters" / run.lease.ready_cluster.name, lost)
        run.wait_for(lambda: run.step("train", 0).outcome, "the restarted trial's end")
        mayfly("exec", run.name, "--trial", "1", "--", "touch", "gate")
        record = run.finish()

    assert (record["outcome"], [each["attempts"] for each in record["steps"][0]["trials"]]) == ("success", [2, 1])
    assert [run.stored(f"steps/train/{each}/artifacts/last") for each in (0, 1)] == ["saved 0\n", "saved 1\n"]
    assert "only its trials have artifacts" in mayfly("download", run.name, code=2)


def test_a_resumed_run_keeps_what_has_succeeded_unless_its_input_has_changed(tmp_path):
    train = (
        "cd $MAYFLY_CHECKPOINT_DIR; { cat runs || true; echo $MAYFLY_RUN_ID; } > runs.tmp; mv runs.tmp runs\n"
        '[ "$LOSS" != "$FAILS" ]\n'
        f"cp $MAYFLY_CHECKPOINT_DIR/runs $MAYFLY_OUTPUT_DIR/model; {reports(loss='$LOSS')}"
    )
    steps = [
        THREE_STEPS[0],
        THREE_STEPS[1] | {"run": train, "matrix": {"LOSS": [0.5, 0.25]}},
        {"name": "copy", "run": "cp /in/model $MAYFLY_OUTPUT_DIR", "file_mounts": {"/in": "step://train"}},
    ]
    with BareSteps(tmp_path, steps=steps, envs={"FAILS": 0.25}) as first:
        assert first.finish()["steps"][1]["best_trial"] == 0

    reordered = {"envs.FAILS": "", "steps.train.matrix.LOSS": "0.25, 0.5"}
    with BareSteps(tmp_path, resumes=first.name, overrides=reordered, steps=steps, envs={"FAILS": 0.25}) as second:
        prepare, sweep, last = second.finish()["steps"]

    assert [each["kept_from"] for each in (prepare, *sweep["trials"], last)] == [first.name, None, first.name, None]
    assert (sweep["best_trial"], sweep["trials"][1]["metrics"]) == (0, {"loss": 0.5})
    assert second.stored("artifacts/model").split() == [first.name, second.name]
    assert second.stored("steps/train/1/checkpoints/runs") == f"{first.name}\n"
    with pytest.raises(BadInputError, match="nothing carries over"):
        BareSteps(tmp_path, resumes=first.name, run="true")

    # Nor is a step that was not cleared kept beside a new result of the step that it reads.
    cleared = BareSteps(tmp_path, overrides=reordered, steps=steps, envs={"FAILS": 0.25})
    tasks = {"prepare": [None], "train": [0, 1], "copy": [None]}
    kept = [rerun.KeptStep(name, dict.fromkeys(trials, True), is_whole=True) for name, trials in tasks.items()]
    sources = [second.step("prepare"), second.step("train", 0), second.step("train", 1), first.step("copy")]
    with pytest.raises(MayflyError, match="step:// inputs of `copy` are not those"):
        rerun.keep(cleared.name, kept, sources)


def test_a_resumed_trial_with_no_training_left_is_judged_by_what_it_had_logged(tmp_path):
    script = (
        'cd $MAYFLY_CHECKPOINT_DIR; [ -e model.pt ] || { echo "{\\"loss\\": $LOSS}" > metrics.jsonl\n'
        "echo $LOSS > model.tmp; mv model.tmp model.pt; }\n"
        '[ "$LOSS" != 0.125 ] || { date +%N > model.tmp; mv model.tmp model.pt; }\n'
        'case " $EXPORT_FAILS " in *" $LOSS "*) false; esac'
    )
    keys = {"run": script, "matrix": {"LOSS": ["0.5", "0.25", "NaN", "0.125"]}, "best": {"min": "loss"}}
    with BareSteps(tmp_path, envs={"EXPORT_FAILS": "0.25 0.125"}, **keys) as first:
        assert first.finish()["steps"][0]["best_trial"] == 0

    with BareSteps(tmp_path, resumes=first.name, envs={"EXPORT_FAILS": "no"}, **keys) as second:
        [sweep] = second.finish()["steps"]

    assert (sweep["best_trial"], [x["outcome"] for x in sweep["trials"]]) == (
        1,
        ["success", "success", "failed", "success"],
    )
    assert sweep["trials"][3]["metrics"] == {}  # it has trained on, so its old loss says nothing
