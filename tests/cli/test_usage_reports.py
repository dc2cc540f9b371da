"""A run's usage in `cost-report` and `top`, and the key that stops idle GPUs."""

import json
import time
from datetime import UTC, datetime
from types import SimpleNamespace

import pytest

from mayfly.cli import terminal, top
from mayfly.cli.steps import Selection
from mayfly.state import store
from mayfly.state.leases import LeaseStore
from mayfly.storage.run_storage import RunStorage
from mayfly.usage import PARTS, GpuUsage, Usage
from tests.standins.gpu import digest_of
from tests.support.history import past_run

pytestmark = pytest.mark.unit

STARTED = datetime(2025, 12, 31, 23, tzinfo=UTC)


def test_the_parts_of_a_report_add_up_also_across_months_and_with_older_runs(mayfly):
    older, newer = past_run("job", STARTED.replace(day=1), 1), past_run("job", STARTED, 4)
    usd = dict.fromkeys(PARTS, 0.0) | {"waiting": 8, "training": 32}
    gpus = GpuUsage(mean_use_percent=12, peak_memory_mib=2048, memory_mib=81920, hours=8)
    newer.step.usage = Usage(seconds=usd, usd=usd, gpus=gpus, findings=["The GPUs mostly waited."])
    for lease in (older, newer):
        LeaseStore().add(lease)

    rows, table = json.loads(mayfly("cost-report", "--by", "month", "--json")), mayfly("cost-report")

    names = ("estimated_cost_usd", "waiting_usd", "training_usd", "not_split_usd", "gpu_mean_use_percent")
    assert [[row[name] for name in names] for row in rows] == [[20, 2, 8, 10, 12], [30, 6, 24, 0, 12]]
    assert "$50.00 $8.00 $32.00 $10.00 mean use 12%, peak memory 2.0 of 80 GB" in " ".join(table.split())
    assert f"{newer.run}: The GPUs mostly waited." in table


def test_top_follows_a_live_run_on_a_screen_of_its_own_until_it_ends(tmp_path, monkeypatch):
    lease = past_run("job", STARTED, storage=str(tmp_path))
    lease.outcome, lease.closed, lease.phases["train"].ended = None, False, None
    LeaseStore().add(lease)
    (tmp_path / "job" / lease.run).mkdir(parents=True)
    storage, states = RunStorage(lease), ["busy", "spinning"]

    def go_on(_):
        if states:
            digest = digest_of([states.pop(0)], up=STARTED.timestamp() + 600)
            storage.rclone.write(storage.layout.telemetry(1, 0), digest.to_json())
        else:
            store.current().write(
                f"leases/open/{lease.run}.json", past_run("job", STARTED, storage=str(tmp_path)).to_json()
            )

    monkeypatch.setattr(top, "time", SimpleNamespace(sleep=go_on, time=time.time))
    monkeypatch.setattr(top, "on_interrupt", lambda: None)
    monkeypatch.setattr(terminal.out, "_force_terminal", True)
    monkeypatch.setenv("TERM", "xterm")
    monkeypatch.setattr(terminal.out, "_width", 80)

    with terminal.out.capture() as capture:
        top.show_top("job", Selection(), once=False, as_json=False)

    followed, left = capture.get().split("\x1b[?1049l")
    _, empty, busy, spinning = followed.split("\x1b[2J")
    assert ("no samples yet" in empty, "the latest samples" in busy) == (True, True)
    assert ["spinning" in each for each in (busy, spinning, left)] == [False, True, True]
    assert "its last samples" in left
    [row] = [line for line in spinning.splitlines() if "spinning" in line]
    assert (len(row) <= 80, row.endswith("▁" * 12), "NVIDIA H200" in spinning) == (True, True, True)


def test_top_shows_a_past_run_and_passes_over_a_damaged_file(mayfly, tmp_path):
    LeaseStore().add(lease := past_run("job", STARTED, storage=str(tmp_path)))
    (tmp_path / "job" / lease.run).mkdir(parents=True)
    storage = RunStorage(lease)
    digest = digest_of(["busy", "spinning"], up=STARTED.timestamp() + 600)
    storage.rclone.write(storage.layout.telemetry(1, 0), digest.to_json())
    storage.rclone.write(storage.layout.telemetry(1, 1), digest.to_json()[:100])

    said = " ".join(mayfly("top", "job").split())

    assert f"0 1 NVIDIA H200 100%, spinning 0.5 of 140 GB 120 of 700 W 0% {'▁' * 24}" in said
    assert "training 10 min 0 s $1.67" in said
    assert "attempt-1-rank-1.json is damaged" in said
