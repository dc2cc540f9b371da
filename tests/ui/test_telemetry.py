"""The charts of a run's GPUs."""

from datetime import timedelta

import pytest

from mayfly.records import now
from mayfly.ui.telemetry import Charts
from tests.standins.gpu import digest_of
from tests.support.history import past_run

pytestmark = pytest.mark.unit

STARTED = now() - timedelta(days=1)
UP = STARTED.timestamp() + 600


def drawn(ranks, rank=None):
    digests = [digest_of(states, 5, rank=number, up=UP) for number, states in enumerate(ranks)]
    return Charts(past_run("job", STARTED), digests, rank).charts


@pytest.mark.parametrize(
    ("ranks", "rank", "labels"),
    [
        ([["busy"] * 2] * 2, None, ["rank 0, GPU 0", "rank 0, GPU 1", "rank 1, GPU 0", "rank 1, GPU 1"]),
        ([["busy"] * 8] * 2, None, ["rank 0", "rank 1"]),
        ([["busy"] * 16] * 2, 1, [f"rank 1, GPU {each}" for each in range(16)]),
        ([["busy"] * 2] * 11 + [["idle"] * 2], None, [f"rank {each}" for each in (*range(9), 11)]),
    ],
)
def test_there_is_a_line_for_each_gpu_or_else_for_each_of_the_least_used_ranks(ranks, rank, labels):
    assert list(drawn(ranks, rank)[0].lines) == labels


def test_a_job_without_gpus_has_only_its_nodes_charts():
    assert [each.title for each in drawn([[]])] == ["Node CPU, %", "Node memory, %", "Node disk, %"]


def test_a_restart_breaks_the_line_and_is_marked_with_the_work_that_was_redone():
    lease = past_run("job", STARTED, preempted=True)
    lease.step.attempts[2].resume_from = []
    digests = [digest_of(["busy"], 200, up=UP, setup=60), digest_of(["busy"], 300, attempt=2, up=UP + 2700, setup=60)]

    charts = Charts(lease, digests, None)

    assert charts.charts[0].lines["rank 0, GPU 0"].path.count("M") == 2
    assert [each.part for each in charts.bands] == ["setup", "redone", "setup", "training"]
    assert (charts.unit, charts.restarts) == ("minutes", {2: pytest.approx(39.6, abs=0.1)})


def test_spinning_gets_a_chart_of_the_use_and_memory_is_drawn_against_the_cards_size():
    use, utilization, memory, *_ = drawn([["spinning"]])

    assert [{dot.y for dot in each.lines["rank 0, GPU 0"].dots} for each in (use, utilization)] == [{100}, {0}]
    assert ("spinning" in use.title, memory.whole.y.ticks[-1].value >= 140) == (True, True)
    assert "spinning" not in drawn([["busy"]])[0].title
