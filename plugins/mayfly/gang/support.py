"""What a target adds to the gang's pods."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass


@dataclass(frozen=True)
class HostMount:
    on_node: str
    in_pod: str
    writable: bool = False


@dataclass(frozen=True)
class PodSupport:
    namespace: str
    train_image: str
    train_env: Mapping[str, str]  # the job's own variables win over these
    train_mounts: Sequence[HostMount]
    sidecar_image: str
    sidecar_python: str
    sidecar_mounts: Sequence[HostMount]
    shell_on_node: str  # a static busybox
    rclone_on_node: str
    start_timeout_seconds: int

    def sidecar_command(self, module: str) -> list[str]:
        """Runs a module of `mayfly.gang.pod` in the sidecar's container."""
        return [self.sidecar_python, "-X", "utf8", "-S", "-B", "-m", f"mayfly.gang.pod.{module}"]
