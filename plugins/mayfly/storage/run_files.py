"""One run's place in storage, seen from outside the cluster."""

from mayfly.lease import Lease
from mayfly.storage.layout import RunLayout
from mayfly.storage.rclone import Rclone
from mayfly.toolchain import RCLONE


def layout_of(lease: Lease) -> RunLayout:
    return RunLayout(f"{lease.job.storage.rstrip('/')}/{lease.job.name}/{lease.run}")


class RunFiles:
    def __init__(self, lease: Lease) -> None:
        self.rclone = Rclone(RCLONE.path())
        self.layout = layout_of(lease)
