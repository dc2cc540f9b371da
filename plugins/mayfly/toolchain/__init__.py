"""The external programs that Mayfly runs. Each comes from PATH if its version is suitable, or else from the cache."""

from mayfly.toolchain.tool import Tool
from mayfly.toolchain.tools import (
    BUSYBOX,
    CLUSTER_TOOLS,
    CUDA_PYTHON,
    KUBECTL,
    NODE_BUNDLE,
    PULUMI,
    RCLONE,
    TRAINING_PYTHON,
)

__all__ = [
    "BUSYBOX",
    "CLUSTER_TOOLS",
    "CUDA_PYTHON",
    "KUBECTL",
    "NODE_BUNDLE",
    "PULUMI",
    "RCLONE",
    "TRAINING_PYTHON",
    "Tool",
]
