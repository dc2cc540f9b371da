"""The page and the trigger form in Chromium."""

import re

import httpx
import pytest
from playwright.sync_api import expect

from mayfly.state.leases import LeaseStore
from mayfly.ui.app import app
from tests.support import wait_for
from tests.support.history import add_nights, live_run
from tests.support.project import SAVES_WHEN_STOPPED
from tests.support.screenshots import picture

pytestmark = [pytest.mark.e2e, pytest.mark.slow, pytest.mark.team]

ODD = "<img src=x onerror=document.title=1>{{ 7 * 7 }}"
USES_ITS_NOTE_EVERYWHERE = """
echo "rank $NODE_RANK: $NOTE"
echo x > "$MAYFLY_OUTPUT_DIR/$NOTE"
for n in $(seq 30); do printf '{"step": %s, "%s": %s}\\n' $n "$NOTE" $((900 / n))
done > $MAYFLY_OUTPUT_DIR/metrics.jsonl
"""


def frame_of(tab):
    return tab.frame_locator("iframe")


def background_of(tab):
    colour = frame_of(tab).locator("body").evaluate("body => getComputedStyle(body).backgroundColor")
    return "light" if int(re.search(r"\d+", colour)[0]) > 127 else "dark"


@pytest.fixture(scope="module")
def nights(service):
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("MAYFLY_HOME", str(service.home))
        add_nights("vision", 90, num_nodes=2, accelerators="A100:8", usd_per_hour=23.6, max_cost=80)
        add_nights("ranker", 45, accelerators="L4:1", usd_per_hour=0.42)
    for job in ("vision", "ranker"):
        service.write_job(job, run="true", schedule="0 2 29 2 *")
    for job in ("vision", "ranker"):
        service.wait_for_dag(job)
        service.api.set_paused(job, False)


def test_no_route_answers_without_a_login(service):
    asked = [(method, re.sub("{.*?}", "page.css", route.path)) for route in app.routes for method in route.methods]
    assert len(asked) >= 9

    for cookies in ({}, {"_token": "forged"}):
        with httpx.Client(base_url=f"{service.url}/mayfly", cookies=cookies, trust_env=False) as stranger:
            answers = {each: stranger.request(*each, json={"run": "x"}, headers={"X-Mayfly": "1"}) for each in asked}
            assert [each for each, answer in answers.items() if answer.status_code not in {401, 403}] == []


def test_the_morning_view_tells_how_the_night_went_in_light_and_dark(nights, in_the_service, log_in):
    tab = log_in(color_scheme="light")
    page = frame_of(tab)

    with live_run("vision", 1.5, num_nodes=2, accelerators="A100:8", usd_per_hour=23.6, max_cost=80):
        tab.get_by_role("link", name="Mayfly", exact=True).click()
        alive = re.compile(
            r"gke, 2 x A100:8.*us-central1-a, spot.*training.*1 h 3\d min.*\$3[56]\.\d\d\s*of \$80", re.S
        )
        expect(page.locator("#alive")).to_contain_text(alive)
        expect(page.locator(".tiles")).to_contain_text("$23.60 an hour")
        expect(page.locator("#job-vision .spark, #job-ranker .spark")).to_have_count(2)
        assert background_of(tab) == "light"
        picture(tab, "overview-light")

    vision = page.locator("#jobs tr", has_text="vision")
    expect(vision).to_contain_text(re.compile(r"succeeded.*accuracy 0\.97\d+.*(better|worse).*\$\d\d\.\d\d", re.S))
    expect(page.locator("#alive")).to_contain_text("Nothing is alive.")
    tab.emulate_media(color_scheme="dark")
    wait_for(lambda: background_of(tab) == "dark", "the page to follow Airflow's theme")
    picture(tab, "overview-dark")

    vision.get_by_role("link", name="vision").click()
    expect(page.locator("#trend circle")).to_have_count(90)
    expect(page.locator("#trend circle.failed")).to_have_count(5)
    expect(page.locator("#runs")).to_contain_text("below the gate's min of 0.95.")
    assert page.locator("#spend rect").count() in {3, 4}
    picture(tab, "job-dark")
    page.locator("#runs tr", has_text="2 attempts").first.get_by_role("link").click()
    expect(page.locator("#timeline")).to_contain_text("Preempted: rank 1 was lost.")
    picture(tab, "past-run-dark")


def test_a_run_is_started_by_the_form_watched_and_cancelled(service, nights, log_in):
    service.serve_job("watched", run=USES_ITS_NOTE_EVERYWHERE + SAVES_WHEN_STOPPED, envs={"NOTE": "plain"})
    tab = log_in()
    tab.goto("/dags/watched")
    tab.get_by_role("button", name="Trigger").first.click()
    form = tab.get_by_role("dialog")
    form.get_by_role("button", name="Size").click()
    form.locator("[name=element_num_nodes]").fill("2")
    picture(tab, "form")
    form.get_by_role("button", name="Variables").click()
    form.locator("[name='element_envs.NOTE']").fill(ODD)
    form.get_by_role("button", name="Trigger").click()
    wait_for(lambda: len(service.gates()) == 2, "both ranks")

    [dag_run] = service.api.get("dags", "watched", "dagRuns")["dag_runs"]
    tab.goto(service.task("watched", dag_run["dag_run_id"], "train", "links")["extra_links"]["Mayfly"])
    page = frame_of(tab)
    expect(page.locator("#log")).to_contain_text(f"rank 0: {ODD}")
    page.locator("[data-into=log]", has_text="rank 1").click()
    expect(page.locator("#log")).to_contain_text(f"rank 1: {ODD}")
    expect(page.locator("#usage figcaption").first).to_contain_text("Node CPU")
    tab.get_by_role("link", name="Mayfly", exact=True).first.click()
    alive = page.locator("#alive tr", has_text="watched")
    expect(alive).to_contain_text(re.compile("kubernetes, 2 .*training", re.S))
    picture(tab, "overview-alive")
    alive.get_by_role("button", name="Cancel").click()
    page.get_by_role("button", name="Cancel the run").click()

    expect(page.locator("#alive")).to_contain_text("Nothing is alive.")
    assert service.wait_for_run("watched", dag_run["dag_run_id"]) == "failed"
    assert service.record("watched")["cause"] == "cancelled in Airflow by admin."
    assert (service.run_folder("watched") / "checkpoints/last-1").read_text() == "saved\n"
    assert service.namespaces() == []
    page.locator("#jobs tr", has_text="watched").get_by_role("link", name="cancelled").click()
    expect(page.locator("#curves figcaption")).to_contain_text(ODD)
    expect(page.locator("#settings")).to_contain_text(ODD)
    with tab.expect_download() as download:
        page.locator("#artifacts").get_by_role("link", name=ODD).click()
    assert download.value.path().read_text() == "x\n"
    assert page.locator("img").count() == 0
    tab.set_viewport_size({"width": 1280, "height": 1500})
    picture(tab, "run")
    page.get_by_role("link", name="its tasks").click()
    expect(tab).to_have_url(re.compile("/dags/watched/runs/[^/]+$"))
    expect(tab.get_by_role("link", name="provision").first).to_be_visible()


def test_a_cluster_that_cannot_be_destroyed_is_shown_and_told_until_it_is_gone(service, received, log_in):
    service.serve_job("stuck", run="true")
    tab = log_in()

    with service.namespaces_that_cannot_be_deleted("kept by the platform team"):
        service.api.trigger("stuck", "one", {})
        [mail] = wait_for(lambda: received.about("stuck: a cluster could not be destroyed"), "the alert", 300)
        [namespace] = service.namespaces()
        tab.goto("/mayfly/")
        expect(tab.locator("#alive")).to_contain_text(re.compile(f"{namespace}.*could not be destroyed", re.S))
        picture(tab, "overview-leak")

    assert "kept by the platform team" in mail
    assert f"or delete {namespace} on kubernetes" in mail
    assert service.wait_for_run("stuck", "one") == "success"
    assert len(received.about("stuck: the cluster is gone now")) == 1
    assert service.namespaces() == []


def test_a_role_sees_and_cancels_only_its_own_dags(service, nights, in_the_service, log_in):
    may_read = [("can_read", each) for each in ("Website", "Plugins", "DAG:ranker", "DAG Runs")]
    actions = [{"action": {"name": action}, "resource": {"name": resource}} for action, resource in may_read]
    admin = log_in().request
    assert admin.post("/auth/fab/v1/roles", data={"name": "ranking", "actions": actions}).ok
    person = ["--username=reader", "--password=reads-only", "--role=ranking", "-f=A", "-l=Reader", "-e=r@example.com"]
    assert service.exec("api-server", "airflow", "users", "create", *person).returncode == 0
    runs = {lease.job.name: lease.run for lease in LeaseStore().all()}

    tab = log_in("reader", "reads-only")
    tab.goto("/mayfly/")

    expect(tab.locator("#jobs a.strong")).to_have_text(["ranker"])
    assert "vision" not in tab.content()
    for path, status in {
        "jobs/ranker": 200,
        f"runs/{runs['ranker']}": 200,
        f"runs/{runs['ranker']}/log": 403,
        f"runs/{runs['ranker']}/artifacts?path=model": 403,
        "jobs/vision": 403,
        "jobs/vision/runs/any": 403,
        **{f"runs/{runs['vision']}{part}": 404 for part in ("", "/curves", "/log", "/artifacts")},
    }.items():
        assert (path, tab.request.get(f"/mayfly/{path}").status) == (path, status)
    cancel = {"url": "/mayfly/cancel", "data": {"run": runs["ranker"]}}
    assert tab.request.post(**cancel, headers={"X-Mayfly": "1"}).status == 403
    assert (admin.post(**cancel).status, admin.post(**cancel, headers={"X-Mayfly": "1"}).status) == (403, 200)
