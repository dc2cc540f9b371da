"""What a team meets on the page and in the form over a month, in Chromium."""

import json
import re
import shutil
from itertools import pairwise

import pytest
from playwright.sync_api import expect

from mayfly.cli.budget import set_budget, unset_budget
from tests.support import wait_for
from tests.support.history import add_nights, live_run
from tests.support.project import SAVES_WHEN_STOPPED
from tests.support.screenshots import picture

pytestmark = [pytest.mark.e2e, pytest.mark.slow, pytest.mark.team]

TRAINS = """
printf %s "$NOTE" > $MAYFLY_OUTPUT_DIR/note
for n in 1 2 3; do echo "{\\"step\\": $n, \\"accuracy\\": 0.$((n * $GAIN))}"; done > $MAYFLY_OUTPUT_DIR/metrics.jsonl
[ $GAIN = 1 ] || exit 0
"""
NOTE = "first line\nsecond line"


def open_the_form(tab, job):
    tab.goto(f"/dags/{job}")
    tab.get_by_role("button", name="Trigger").first.click()
    return tab.get_by_role("dialog")


def newest_run(service, job):
    return max(service.api.get("dags", job, "dagRuns")["dag_runs"], key=lambda each: each["run_after"])["dag_run_id"]


def events_of(service, job):
    events = service.api.get("assets", "events")["asset_events"]
    return [each["extra"] for each in sorted(events, key=lambda each: each["id"]) if each["extra"].get("job") == job]


def cancel(tab, row):
    row.get_by_role("button", name="Cancel").click()
    tab.get_by_role("button", name="Cancel the run").click()


@pytest.fixture(scope="module")
def night(service):
    """The record of a job's first run, which is green."""
    envs, gate = {"GAIN": "3", "NOTE": NOTE}, {"metric": "accuracy", "min": 0.8}
    service.serve_job("model", run=TRAINS + SAVES_WHEN_STOPPED, envs=envs, gate=gate)
    service.api.trigger("model", "night", {})
    assert service.wait_for_run("model", "night") == "success"
    return service.record("model")


def test_a_paused_job_shows_its_schedule_and_a_broken_one_its_line(service, log_in):
    service.serve_job("nightly", run="true", schedule="0 2 29 2 *")
    service.api.set_paused("nightly", True)
    tab = log_in()
    tab.goto("/mayfly/")
    expect(tab.locator("#job-nightly")).to_contain_text(re.compile(r"paused.*0 2 29 2 \*"))

    (path := service.folder / "include/jobs/nightly.yaml").write_text("run: 'true'\nshedule: 0 2 * * *\n")
    service.api.parse_jobs_soon()

    expect(tab.locator(".broken")).to_contain_text(re.compile(r"nightly will not run.*nightly\.yaml:2.*shedule", re.S))
    picture(tab, "broken-job")
    path.unlink()


def test_the_form_refuses_a_bad_duration_and_a_refused_run_hides_no_model(service, night, log_in):
    tab = log_in()
    form = open_the_form(tab, "model")
    form.get_by_role("button", name="Caps").click()
    form.locator("[name=element_max_duration]").fill("two hours")
    form.get_by_role("button", name="Trigger").click()
    expect(tab.get_by_text(re.compile("two hours.*does not match")).first).to_be_visible()
    picture(tab, "bad-duration")
    assert newest_run(service, "model") == "night"

    service.api.trigger("model", "too-short", {"max_duration": "1s"})
    assert service.wait_for_run("model", "too-short") == "failed"
    tab.goto("/mayfly/")
    expect(tab.locator("#job-model")).to_contain_text(re.compile(r"refused.*accuracy 0\.9", re.S))


def test_an_experiment_from_the_form_is_warned_compared_and_ships_only_when_promoted(service, night, log_in):
    tab = log_in()
    form = open_the_form(tab, "model")
    form.get_by_role("button", name="Variables").click()
    form.locator("[name='element_envs.GAIN']").fill("29")
    form.locator("[name='element_envs.NOTE']").fill(f"{NOTE}!")
    form.get_by_role("button", name="Experiment").click()
    form.locator("[name=element_publish]").locator("..").click()
    picture(tab, "experiment-form")
    form.get_by_role("button", name="Trigger").click()
    run_id = wait_for(lambda: (each := newest_run(service, "model")).startswith("manual") and each, "the run")
    assert service.wait_for_run("model", run_id) == "success"

    record, latest = service.record("model"), service.run_folder("model").parent / "latest.json"
    assert (service.run_folder("model") / "artifacts/note").read_text() == f"{NOTE}!"
    assert (sorted(record["overrides"]), record["started_by"]) == (["envs.GAIN", "envs.NOTE", "publish"], "admin")
    assert [json.loads(latest.read_text())["run"], *(x["run"] for x in events_of(service, "model"))] == [
        night["run"]
    ] * 2

    tab.goto("/mayfly/jobs/model")
    for each in (night, record):
        tab.get_by_label(f"Compare {each['run']}").check()
    tab.get_by_role("button", name="Compare the ticked runs").click()
    expect(tab.locator("#settings tr", has_text="envs.GAIN")).to_contain_text(re.compile(r"3\s*29"))
    expect(tab.locator("#curves path.curve")).to_have_count(2)
    picture(tab, "comparison")

    tab.goto(f"/mayfly/runs/{record['run']}")
    tab.get_by_role("button", name="Promote", exact=True).click()
    tab.get_by_role("button", name="Promote the run").click()
    expect(tab.locator("#news")).to_contain_text("has got an event")
    event = events_of(service, "model")[-1]
    assert (json.loads(latest.read_text())["run"], event["run"]) == (record["run"], record["run"])
    assert (event["promoted_by"], event["overrides"]["envs.GAIN"]) == ("admin", "29")


def test_a_queued_run_and_one_of_a_paused_dag_are_cancelled_and_compared_with_nothing(service, night, log_in):
    service.api.trigger("model", "slow", {"envs.GAIN": "1"})
    wait_for(service.gates, "the script")
    service.api.trigger("model", "waits", {})
    tab = log_in()
    tab.goto("/mayfly/")
    expect(tab.locator("#queued")).to_contain_text("model")
    login = {"MAYFLY_AIRFLOW_USER": "admin", "MAYFLY_AIRFLOW_PASSWORD": service.secret("admin")}
    assert "queued" in service.start("ls", MAYFLY_AIRFLOW_URL=service.url, **login).finish(0).lower()
    picture(tab, "queued")
    cancel(tab, tab.locator("#queued"))
    expect(tab.locator("#queued")).to_have_count(0)
    assert service.wait_for_run("model", "waits") == "failed"

    service.api.set_paused("model", True)
    cancel(tab, tab.locator("#alive"))
    expect(tab.locator("#news")).to_contain_text("Training stops now.")
    expect(tab.locator("#alive")).to_contain_text("Nothing is alive.")
    service.api.set_paused("model", False)

    expect(tab.locator("#news")).to_be_hidden()
    assert (service.record("model")["outcome"], service.record("model")["cancelled"]) == ("failed", True)
    assert (service.run_folder("model") / "checkpoints/last-0").read_text() == "saved\n"
    expect(tab.locator("#job-model .pill")).to_have_text("cancelled")
    expect(tab.locator("#job-model")).not_to_contain_text("accuracy 0.3")


def test_a_cleared_run_waits_under_its_new_name_and_is_cancelled_by_that(service):
    service.serve_job("again", run="true")
    service.api.trigger("again", "one", {})
    assert service.wait_for_run("again", "one") == "success"
    record = service.record("again")
    login = {"MAYFLY_AIRFLOW_USER": "admin", "MAYFLY_AIRFLOW_PASSWORD": service.secret("admin")}

    service.api.set_paused("again", True)
    service.api.call("POST", "dags", "again", "dagRuns", "one", "clear", body={"dry_run": False})

    assert [each["run"] for each in service.api.queued_runs()] == [f"{record['run']}-r2"]
    said = service.start("cancel", f"{record['run']}-r2", MAYFLY_AIRFLOW_URL=service.url, **login).finish(0)
    assert "had created nothing" in said
    assert (service.wait_for_run("again", "one"), service.record("again")) == ("failed", record)


def test_an_unknown_accelerator_is_warned_of_with_the_nearest_name(service, log_in):
    service.write_job("misspelt", run="true", placements=[{"target": "local"}])
    service.wait_for_dag("misspelt")
    service.api.trigger("misspelt", "one", {"accelerators": "A1000:8"})
    wait_for(lambda: service.task("misspelt", "one", "lease")["state"] == "success", "its lease")
    tab = log_in()

    tab.goto("/mayfly/jobs/misspelt/runs/one")

    expect(tab.locator(".banner")).to_contain_text("Mayfly knows no A1000. Did you mean `A100`?")
    service.wait_for_run("misspelt", "one")


def test_files_that_were_moved_away_cannot_be_read(service, night, log_in, tmp_path):
    tab = log_in()
    shutil.move(night["location"], tmp_path / "moved")
    try:
        tab.goto(f"/mayfly/runs/{night['run']}")

        for part in ("#artifacts", "#curves", "#log"):
            expect(tab.locator(part)).to_contain_text("cannot be read")
    finally:
        shutil.move(tmp_path / "moved", night["location"])


def test_a_phone_shows_all_and_a_refresh_keeps_the_focus_and_the_scrolling(service, in_the_service, log_in):
    add_nights("speech", 60, accelerators="A100:8", usd_per_hour=23.6)
    set_budget("90000", None)
    tab = log_in()
    tab.set_viewport_size({"width": 390, "height": 700})
    too_wide = "[...document.querySelectorAll('main *')].filter(x => x.getBoundingClientRect().right > 391).length"
    try:
        with live_run("speech", 1.5, accelerators="A100:8", usd_per_hour=23.6, max_cost=80):
            for page in ("", "jobs/speech"):
                tab.goto(f"/mayfly/{page}")
                button = tab.locator("#alive").get_by_role("button", name="Cancel")
                button.focus()
                expect(button).to_be_in_viewport()
                picture(tab, f"narrow-{page[:3]}")
                assert tab.evaluate(too_wide) == 0
                if not page:
                    expect(tab.locator(".budget")).to_contain_text(re.compile(r"of \$90,000.*forecast", re.S))
            dates = [each.bounding_box() for each in tab.locator("#trend text[data-day]:visible").all()]
            assert len(dates) > 1
            assert all(one["x"] + one["width"] < other["x"] for one, other in pairwise(dates))

            tick = tab.locator("#runs input").nth(20)
            tick.check()
            position = tab.evaluate("scrollY")
            tab.evaluate("refresh()")
            expect(tick).to_be_focused()
            expect(tick).to_be_checked()
            assert tab.evaluate("scrollY") == position > 0
    finally:
        unset_budget(None)
