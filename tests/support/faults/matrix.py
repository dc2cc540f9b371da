"""The faults that strike once, and how a case of one is run and judged. cases.py lists the cases."""

import os
import signal
from contextlib import nullcontext, suppress

import psutil

from mayfly.util import processes
from tests.support import wait_for
from tests.support.faults.stage import RUN_ID, STATES

FAULTS = {}


def fault(name):
    return lambda strike: FAULTS.setdefault(name, strike)


def run_case(stage, name, target, task, expected):
    project, strike = stage.project, FAULTS[name]
    stage.serve(
        defers=not (task in ("train", "sweep") and name.endswith("of the task"))
    )  # a deferred task has no process
    case = stage.new_case(target, task)
    try:
        # A fault of the cloud is in place before the task begins, so it starts the run itself.
        with nullcontext() if name.startswith("The cloud") else stage.held(case):
            strike(stage, case)
            if case.stalled and task in ("train", "sweep"):
                _assert_that_training_goes_on(stage, case)
        wait_for(lambda: _has_settled(stage, case), "the run to settle", 300)
        outcome, _, ended_by = expected.partition(", ")
        (stage.assert_something_is_left if ended_by else stage.assert_nothing_is_left)()

        if ended_by == "confirmed":
            stage.confirm(case)
        swept = project.start("reap").finish(0)

        assert f"Ended: {int(ended_by == 'reaper')}. Spared: {int(ended_by == 'waits')}." in swept
        if ended_by != "waits":
            stage.assert_nothing_is_left()
            assert stage.outcome(case) == outcome, stage.leases(case)[-1]["cause"]
        if case.stalled:
            stage.serve()
            project.api.set_paused(case.job, False)
            case.stalled = False
            wait_for(lambda: _has_settled(stage, case), "Airflow to end the run", 300)
            stage.assert_nothing_is_left()
        assert ended_by != "waits" or stage.outcome(case) == outcome
        assert stage.state(case) == STATES[stage.outcome(case)]
    finally:
        stage.clear_away(case)


def _has_settled(stage, case):
    stage.open_gates()
    if not case.stalled:
        return stage.state(case) in ("success", "failed")
    [lease] = stage.leases(case)
    return (
        stage.has_stored(case, lease)
        and not any(gate.parent.exists() for gate in stage.gates())
        and stage.is_silent(case)
    )


def _assert_that_training_goes_on(stage, case):
    if not stage.airflow():
        wait_for(lambda: stage.is_silent(case), "the heartbeat to expire")
    swept = stage.project.start("reap").finish(0)
    assert "Ended: 0. Spared: 1." in swept
    assert [each["unattended"] for each in stage.project.json("ls")] == [not stage.airflow()]
    assert ("heartbeat is fresh" if stage.airflow() else "Airflow is silent, but its ranks are training") in swept


def _task_process(stage, case):
    [process] = [each for each in stage.airflow() if each.pid == stage.task(case)["pid"]]
    return process


def _kill(process):
    process.kill()
    wait_for(lambda: not processes.is_alive(process), "its death")


@fault("SIGTERM of the task")
def terminate_the_task(stage, case):
    _task_process(stage, case).send_signal(signal.SIGTERM)


@fault("SIGKILL of the task")
def kill_the_task(stage, case):
    _kill(_task_process(stage, case))


@fault("SIGKILL of the triggerer")
def kill_the_triggerer(stage, case):
    def writes_its_log(process):
        with suppress(OSError):
            return os.readlink(f"/proc/{process.pid}/fd/1").endswith("/triggerer.log")  # noqa: PTH115

    [service] = filter(writes_its_log, stage.airflow()[0].children())
    for process in [service, *service.children(recursive=True)]:
        with suppress(psutil.NoSuchProcess):
            _kill(process)


@fault("SIGKILL of the Pulumi CLI")
def kill_pulumi(stage, case):
    _kill(stage.pulumi()[0])


@fault("SIGKILL of Pulumi's plugin")
def kill_the_plugin(stage, case):
    [plugin] = stage.pulumi()[0].children()
    _kill(plugin)


@fault("SIGKILL of all of Airflow")
def kill_airflow(stage, case):
    stage.kill_airflow()
    case.stalled = True


@fault("The run is cancelled on Mayfly's page")
def cancel_on_the_page(stage, case):
    assert stage.project.api.cancel(stage.leases(case)[-1]["run"]).startswith("Cancelling")


@fault("The run is marked failed")
def mark_failed(stage, case):
    stage.project.api.mark_failed(case.job, RUN_ID)


@fault("The run is marked success")
def mark_success(stage, case):
    stage.project.api.call("PATCH", "dags", case.job, "dagRuns", RUN_ID, body={"state": "success"})


@fault("The DAG is paused")
def pause(stage, case):
    stage.project.api.set_paused(case.job, True)
    case.stalled = True


@fault("The job file is broken")
def break_the_file(stage, case):
    stage.project.write_job(case.job, num_node=2)
    _wait_for_the_parse(stage, case)


@fault("The job file is deleted")
def delete_the_file(stage, case):
    (stage.project.folder / f"include/jobs/{case.job}.yaml").unlink()
    _wait_for_the_parse(stage, case)


def _wait_for_the_parse(stage, case):
    stage.project.api.parse_jobs_soon()
    wait_for(lambda: "broken or gone" in stage.project.api.get("dags", case.job)["description"], "the parse")


@fault("The task is cleared")
def clear_the_task(stage, case):
    body = {"dry_run": False, "only_failed": False, "dag_run_id": RUN_ID, "task_ids": [case.task]}
    stage.project.api.call("POST", "dags", case.job, "clearTaskInstances", body=body)


@fault("One trial is marked failed")
def mark_a_trial_failed(stage, case):
    body = {"new_state": "failed"}
    stage.project.api.call("PATCH", "dags", case.job, "dagRuns", RUN_ID, "taskInstances", "sweep", "0", body=body)
    wait_for(lambda: stage.leases(case)[-1]["steps"]["sweep"]["running"] == [1, 2], "the next trial's turn")


@fault("The whole run is cleared")
def clear_the_run(stage, case):
    stage.project.api.call("POST", "dags", case.job, "dagRuns", RUN_ID, "clear", body={"dry_run": False})


@fault("The cloud fails a create that it accepted")
def fail_the_create(stage, case):
    stage.cloud(case).fail("stockout-on-create")
    stage.trigger(case)


@fault("The cloud is down until the task has given up")
def take_the_cloud_down(stage, case):
    """Marking the task stands for the quarter of an hour that its retries take."""
    cloud, api = stage.cloud(case), stage.project.api
    stage.trigger(case)
    wait_for(lambda: stage.task(case, "train")["state"] == "deferred", "the training", 300)
    api.set_paused(case.job, True)
    wait_for(lambda: stage.task(case, "train")["state"] != "deferred", "the training's end")
    cloud.fail("outage")
    api.set_paused(case.job, False)
    wait_for(lambda: stage.task(case)["state"] == "up_for_retry", "a failed destroy", 600)
    body = {"new_state": "failed"}
    api.call("PATCH", "dags", case.job, "dagRuns", RUN_ID, "taskInstances", "destroy", body=body)
    wait_for(lambda: stage.state(case) == "failed", "the verdict")
    assert "503" in stage.project.start("reap").finish(1)
    assert [each["state"] for each in stage.project.json("ls")] == ["ready"]
    cloud.heal()
