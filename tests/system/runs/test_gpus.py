"""Whole runs on `local` with a stand-in `nvidia-smi`, on a real Airflow."""

import re

import pytest

from tests.standins import gpu
from tests.support import wait_for
from tests.support.gpu_runs import on_gpus
from tests.support.project import WAIT_FOR_GATE

pytestmark = [pytest.mark.e2e, pytest.mark.slow]


@pytest.fixture
def gpus(project):
    gpu.install(project.bin, 2)
    yield {"accelerators": "H200:1", "placements": [on_gpus() | {"usd_per_hour": 360}]}
    (project.bin / "nvidia-smi").unlink()


def test_a_run_that_met_a_fault_and_never_used_its_gpus_says_so_everywhere(project, gpus):
    script = f"[ $MAYFLY_ATTEMPT = 2 ] || {{ sleep 3; echo 'GPU has fallen off the bus'; exit 1; }}; {WAIT_FOR_GATE}"
    project.write_job("unused", setup="sleep 2", run=script, **gpus)
    command = project.start("run", "unused")
    wait_for(project.gates, "the second attempt", 300)
    name = project.json("history", "unused")[0]["run"]

    wait_for(lambda: re.search("(?s)attempt 2:.*▁{4}", project.start("top", "unused").finish(0)), "samples", pause=2)
    project.wait_for_dag("unused")  # which logs in
    page = project.api._http.get(f"/mayfly/runs/{name}/usage").raise_for_status().text
    assert (page.count("<figure>"), "attempt 2" in page, 'class="band redone"' in page) == (6, True, True)
    project.open_gate(0)

    output, record = command.finish(0), project.record("unused")
    usage, [restart] = record["usage"], record["restarts"]
    assert "to a hardware fault" in restart["cause"]
    assert all(usage["usd"].values())
    assert sum(usage["usd"].values()) == pytest.approx(record["estimated_cost_usd"], abs=0.02)
    assert (usage["seconds"]["redone"] >= 3, usage["seconds"]["setup"] >= 4) == (True, True)
    assert "The GPU was never used" in usage["findings"][0]
    assert usage["findings"][0] in output
    assert usage["findings"][0] in project.start("cost-report").finish(0)
    project.assert_nothing_is_left()


def test_starved_gpus_end_the_run_with_its_checkpoint_stored(project, gpus):
    script = (
        "trap 'echo 7 > $MAYFLY_CHECKPOINT_DIR/last; exit 0' TERM; echo starved > gpu-state\n"
        "while true; do echo step; sleep 1; done"
    )
    project.write_job("starved", run=script, min_gpu_utilization={"percent": 20, "for": "5s"}, **gpus)

    record = project.assert_red(project.start("run", "starved"), "starved", "mean use was below 20% for 5s")

    assert (record["reason"], (project.run_folder("starved") / "checkpoints/last").read_text()) == ("idle_gpus", "7\n")
