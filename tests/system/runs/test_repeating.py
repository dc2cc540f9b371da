"""`run --like` and `promote`, through the real command and Airflow."""

import json
import shutil

import pytest

pytestmark = [pytest.mark.e2e, pytest.mark.slow]


def test_a_run_is_repeated_after_its_file_and_its_code_are_gone_and_then_promoted(project):
    (code := project.folder / "code").mkdir()
    (code / "train.sh").write_text('echo "old $LR $EPOCHS" > $MAYFLY_OUTPUT_DIR/model')
    keys = {"envs": {"LR": "1", "EPOCHS": "5"}, "gate": {"metric": "accuracy", "min": 1}}
    path = project.write_job("tuesday", workdir=str(code), run="sh train.sh", **keys)
    project.start("run", "tuesday", "--set", "envs.EPOCHS=7", "--set", "gate=").finish(0)
    first, latest = project.record("tuesday"), project.run_folder("tuesday").parent / "latest.json"
    shutil.rmtree(code)
    path.unlink()

    project.start("run", "--like", first["run"], "--set", "envs.LR=2").finish(0)

    second = project.record("tuesday")
    assert (project.run_folder("tuesday") / "artifacts/model").read_text() == "old 2 7\n"
    assert (second["like"], second["published"]) == (first["run"], False)
    assert (first["gate_waived"], second["gate_waived"]) == (True, True)
    assert json.loads(latest.read_text())["run"] == first["run"]
    assert project.json("diff", first["run"], second["run"])["settings"]["envs.LR"] == ["1", "2"]

    project.write_job("tuesday", run="true")
    project.wait_for_dag("tuesday")
    assert "has got an event" in project.start("promote", second["run"]).finish(0)
    events = [each["extra"] for each in project.api.get("assets", "events")["asset_events"]]
    assert sorted(each["run"] for each in events if each.get("job") == "tuesday") == [first["run"], second["run"]]
