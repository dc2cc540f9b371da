"""Ranks without a cluster or a sidecar: the real entrypoint, once for each, on this machine's loopback."""

import ctypes
import os
import subprocess
from contextlib import contextmanager

from mayfly.agent.default_signals import restore_default_signals
from mayfly.agent.protocol import location_variables
from mayfly.gang.environment import job_variables
from mayfly.gang.payload import PACKAGE, scripts_of
from mayfly.toolchain import BUSYBOX
from mayfly.util import processes
from tests.support import make_lease, spec_of, wait_for

_PR_SET_CHILD_SUBREAPER = 36


class LoopbackRank:
    def __init__(self, root, lease, rank, port, env):
        self.home, self.control, self.results = root / "home", root / "control", root / "results"
        folders = ("control/pipes", "control/probes", "results/artifacts", "results/checkpoints")
        for name in (*folders, "home", "scripts", "tools", "code"):
            (root / name).mkdir(parents=True, exist_ok=True)
        (root / "code/mayfly").symlink_to(PACKAGE)
        (root / "tools/busybox").symlink_to(BUSYBOX.install()["busybox"])
        for step, text in scripts_of(lease.job).items():
            (root / "scripts" / step).write_text(text)
        os.mkfifo(self.control / "pipes/ask")
        (self.control / "node-ips").write_text("".join(f"127.0.0.{n + 1}\n" for n in range(lease.job.num_nodes)))
        for name in ("pipes/output", "go", "release", "probes/stacks"):
            (self.control / name).touch()
        own = {"PATH": os.defpath, "HOME": str(self.home), "MAYFLY_RANK_ROOT": str(root), "MAYFLY_RANK": str(rank)}
        prctl = ctypes.CDLL(None).prctl
        self.process = subprocess.Popen(
            [root / "tools/busybox", "sh", PACKAGE / "agent/entrypoint.sh"],
            env=own | env | location_variables(self.results, "127.0.0.1", port) | job_variables(spec_of(lease)),
            cwd=lease.job.workdir or root,
            stdin=subprocess.DEVNULL,
            start_new_session=True,
            preexec_fn=lambda: (prctl(_PR_SET_CHILD_SUBREAPER, 1, 0, 0, 0), restore_default_signals()),
        )

    @property
    def output(self):
        return (self.control / "pipes/output").read_text()

    def wait_to_print(self, text):
        wait_for(lambda: self.process.poll() is not None or text in self.output, repr(text))
        assert text in self.output

    def stop(self, grace_seconds):
        (self.control / "draft").write_text(str(grace_seconds))
        (self.control / "draft").replace(self.control / "stop")

    def finish(self, code=0):
        assert self.process.wait(300) == code, self.output
        return self.output


@contextmanager
def loopback_gang(folder, image_env=None, **keys):
    lease, port = make_lease(**keys), str(processes.free_port())
    ranks = [LoopbackRank(folder / f"rank-{n}", lease, n, port, image_env or {}) for n in range(lease.job.num_nodes)]
    try:
        yield ranks
    finally:
        for rank in ranks:
            rank.stop(0)
        for rank in ranks:
            rank.process.wait()
