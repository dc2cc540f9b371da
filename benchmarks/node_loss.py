"""From the silent loss of a node to the demo's next training step, beside the last release."""

import json
import random
import re
import shutil
import statistics
import sys
import tempfile
import time
from collections.abc import Iterator
from contextlib import contextmanager
from datetime import datetime
from pathlib import Path

from tests.support import wait_for
from tests.support.project import Command, Project
from tests.support.recovery import kill_node_of
from tests.support.releases import RELEASES, environment_of

STAGES = ("given up", "next gang launched", "its script begins", "first step")
# The example as it is. Each attempt says when its first step is over.
TIMED = """
import os, runpy, time
from torch.optim.optimizer import register_optimizer_step_post_hook
def say_when(*_):
    if not said:
        said.append(print(f"attempt {os.environ['MAYFLY_ATTEMPT']}: first step at {time.time()};", flush=True))
said = []
register_optimizer_step_post_hook(say_when)
runpy.run_path("train.py", run_name="__main__")
"""
RUN = 'echo "attempt $MAYFLY_ATTEMPT: begins at $(date +%s.%N);"\ntorchrun timed.py --epochs 9999'


@contextmanager
def training(release: str | None) -> Iterator[tuple[Project, Command]]:
    with tempfile.TemporaryDirectory() as scratch, tempfile.TemporaryDirectory() as source:
        project = Project(Path(scratch), **(environment_of(release, Path(source)) if release else {}))
        try:
            code = shutil.copytree(project.folder / "include/training/digits", project.folder / "code")
            (code / "timed.py").write_text(TIMED)
            project.write_job("lost", workdir="../../code", num_nodes=2, run=RUN)
            project.serve()
            yield project, project.start("run", "lost")
        finally:
            project.end_what_we_started()


def moment_of(command: Command, attempt: int, what: str) -> float:
    return float(wait_for(lambda: re.findall(rf"attempt {attempt}: {what} at ([\d.]+);", command.output), what)[0])


def lose_a_node(project: Project, command: Command, attempt: int) -> list[float]:
    """Returns the seconds until each of the STAGES."""
    moment_of(command, attempt, "first step")
    wait_for(lambda: "Stored the checkpoint" in command.output.rpartition("first step at")[2], "a checkpoint")
    time.sleep(2 * random.random())  # so that the loss keeps step with nobody's polling
    lost_at = time.time()
    kill_node_of(project, command, rank=1)
    in_the_pod = [moment_of(command, attempt + 1, what) for what in ("begins", "first step")]
    [lease] = project.home.glob("leases/open/*.json")
    attempts = json.loads(lease.read_text())["attempts"]
    noted = attempts[str(attempt)]["ended"], attempts[str(attempt + 1)]["started"]
    return [each - lost_at for each in (*(datetime.fromisoformat(each).timestamp() for each in noted), *in_the_pod)]


def median_seconds(release: str | None, losses: int) -> float:
    with training(release) as (project, command):
        runs = [lose_a_node(project, command, attempt) for attempt in range(1, losses + 1)]
    medians = [statistics.median(each) for each in zip(*runs, strict=True)]
    stages = ", ".join(f"{stage} {seconds:.1f}" for stage, seconds in zip(STAGES, medians, strict=True))
    print(f"{release or 'today':<8}{stages} s (each: {', '.join(f'{each[-1]:.1f}' for each in runs)})", flush=True)
    return float(medians[-1])


if __name__ == "__main__":
    count = int(sys.argv[1]) if sys.argv[1:] else 5
    released, today = (median_seconds(each, count) for each in (RELEASES[-1], None))
    print(f"silent loss to the next training step: {today / released:.2f}x the release's")
