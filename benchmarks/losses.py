"""The share of training time that is kept when a node is lost every two minutes, for ten."""

import itertools
import statistics
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from benchmarks.arena import MAYFLY, PLAIN, Arena, api_of, arena
from mayfly.targets.local.cluster import host
from tests.support import wait_for
from tests.support.releases import RELEASES

SECONDS, BETWEEN_LOSSES = 600, 120
SECONDS_UNTIL_THE_CLOUD_NOTICES = 30  # and deletes the Node, without which the plain DAG would never go on
STEPS_A_REPORT = 10

# A step waits, as for a GPU, so that the cores that both sides share do not set its pace.
SCRIPT = f"""
import datetime, itertools, os, pathlib, time, torch, torch.distributed as dist
from reporter import report
dist.init_process_group("gloo", timeout=datetime.timedelta(seconds=30))
folder, model = pathlib.Path(os.environ["MAYFLY_CHECKPOINT_DIR"]), torch.zeros(250_000)
saved = sorted(folder.glob("step-*.pt"))
done = torch.load(saved[-1])["step"] if saved else 0
for step in itertools.count(done + 1):
    time.sleep(0.1)
    dist.all_reduce(model[:1000])
    if dist.get_rank() == 0 and step % 50 == 0:
        torch.save(dict(step=step, model=model), folder / "draft.tmp")
        os.rename(folder / "draft.tmp", folder / f"step-{{step:06}}.pt")
    if dist.get_rank() == 0 and step % {STEPS_A_REPORT} == 0:
        report(step)
"""


def sleep_until(moment: float) -> None:
    time.sleep(max(0, moment - time.time()))


def lose_a_node(cluster: Path, turn: int) -> None:
    """The oldest and the newest in turn, which is rank 0's as often as not."""
    api = api_of(cluster)
    node = sorted(each["metadata"]["name"] for each in api.items("/api/v1/nodes"))[-(turn % 2)]
    host.kill_node(cluster, node)
    time.sleep(SECONDS_UNTIL_THE_CLOUD_NOTICES)
    api.unless_missing("DELETE", f"/api/v1/nodes/{node}")


def share_kept(bench: Arena, side: str, label: str) -> float:
    bench.start(side)
    cluster, reports = bench.ready_cluster(side), bench.reports[side]
    first = wait_for(lambda: reports, "the first steps")[0]
    for turn, second in enumerate(range(BETWEEN_LOSSES // 2, SECONDS, BETWEEN_LOSSES)):
        sleep_until(first.at + second)
        lose_a_node(cluster, turn)
    sleep_until(first.at + SECONDS)
    pairs = list(itertools.pairwise(seen := list(reports)))
    step = statistics.median(later.at - earlier.at for earlier, later in pairs) / STEPS_A_REPORT
    gaps = [
        f"{later.at - earlier.at:.0f} s and {max(0, int(earlier.what) - int(later.what) + STEPS_A_REPORT) * step:.0f} s"
        for earlier, later in pairs
        if later.at > earlier.at + 5
    ]
    print(f"{label}: each pause, and the work that was done again: {'; '.join(gaps) or 'it never went on'}", flush=True)
    return float((int(seen[-1].what) - int(first.what)) * step / SECONDS)


def main() -> None:
    with arena() as bench, arena(release=RELEASES[-1]) as earlier, ThreadPoolExecutor() as pool:
        sides = {"today": (bench, MAYFLY), "the release": (earlier, MAYFLY), "the plain DAG": (bench, PLAIN)}
        for each in (bench, earlier):
            each.serve("torchrun", SCRIPT)
        begun = {}
        for label, side in sides.items():
            begun[label] = pool.submit(share_kept, *side, label)
            time.sleep(BETWEEN_LOSSES / len(sides))  # so that no two recover at once
        kept = {label: each.result() for label, each in begun.items()}
    for label, share in kept.items():
        print(f"{label:<14} keeps {share:.1%}, and today loses {(1 - kept['today']) / (1 - share):.2f}x what it loses")


if __name__ == "__main__":
    main()
