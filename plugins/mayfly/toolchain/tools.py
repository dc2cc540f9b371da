"""Every program that Mayfly runs, with its pinned version and its sources."""

import platform
import subprocess
from pathlib import Path

from mayfly.toolchain import node_bundle
from mayfly.toolchain.conda import CondaForge
from mayfly.toolchain.debian import Debian
from mayfly.toolchain.pulumi_build import PULUMI_VERSION, build_pulumi
from mayfly.toolchain.release import Release
from mayfly.toolchain.tool import Tool, VersionCheck

OLDEST_PULUMI = (3, 272, 0)
_PULUMI_PLATFORM = f"{platform.system().lower()}-{'x64' if platform.machine() == 'x86_64' else 'arm64'}"
_CONTAINERD_PROGRAMS = ("containerd", "containerd-shim-runc-v2", "ctr")
_CONTAINERD_ARCHIVE = "containerd-static-1.7.27-linux-amd64.tar.gz"


def _from_conda(
    name: str, version: str, version_check: VersionCheck | None, *programs: str, subfolder: str = "bin"
) -> Tool:
    return Tool(name, version, programs or (name,), (CondaForge(f"{name}={version}"),), version_check, subfolder)


def _is_static_with_pipefail(busybox: Path) -> bool:
    with busybox.open("rb") as file:
        needs_a_loader = b"/ld-" in file.read(4096)
    probe = subprocess.run([busybox, "sh", "-c", "set -o pipefail"], stdin=subprocess.DEVNULL, capture_output=True)
    return not needs_a_loader and probe.returncode == 0


PULUMI = Tool(
    "pulumi",
    PULUMI_VERSION,
    ("pulumi",),
    (
        Release(
            f"https://github.com/pulumi/pulumi/releases/download/v{PULUMI_VERSION}",
            f"pulumi-v{PULUMI_VERSION}-{_PULUMI_PLATFORM}.tar.gz",
            f"pulumi-{PULUMI_VERSION}-checksums.txt",
        ),
        build_pulumi,
    ),
    VersionCheck(("version",), OLDEST_PULUMI, (4,)),
)

RCLONE = _from_conda("rclone", "1.73.3", VersionCheck(("version",), (1, 73)))

NODE_BUNDLE = Tool(
    "node-kit",
    RCLONE.version,
    node_bundle.FILES,
    (node_bundle.NodeBundle("python=3.13", f"rclone={RCLONE.version}"),),
    subfolder="kit",
)

KUBECTL = Tool(
    "kubectl",
    "1.34.3",
    ("kubectl",),
    (CondaForge("kubernetes-client=1.34.3"),),
    VersionCheck(("version", "--client"), (1, 30)),
)

BUSYBOX = Tool("busybox", "1", ("busybox",), (Debian("busybox-static", ("busybox",)),), _is_static_with_pipefail)

TRAINING_PYTHON = Tool(
    "pytorch-cpu",
    "2.13",
    ("python",),
    (CondaForge("python=3.12", "pip", "pytorch-cpu=2.13", "scikit-learn=1.9", "matplotlib-base=3.11"),),
)

# Ranges, so that the solver can take the newest PyTorch that has a build for this machine's driver.
CUDA_PYTHON = Tool(
    "pytorch-cuda",
    "1",
    ("python",),
    (CondaForge("python>=3.12,<3.14", "pip", "pytorch >=2.10,<2.14 cuda*", "scikit-learn", "matplotlib-base"),),
)

# Kubernetes 1.35 drops cgroup v1, and containerd 2 drops the setting that lets it run without cgroups.
_KUBERNETES = VersionCheck(("--version",), (1, 34), (1, 35))
CLUSTER_TOOLS = (
    _from_conda(
        "kubernetes-server", "1.34.3", _KUBERNETES, "kube-apiserver", "kube-controller-manager", "kube-scheduler"
    ),
    _from_conda("kubernetes-node", "1.34.3", _KUBERNETES, "kubelet"),
    _from_conda("etcd", "3.4.16", VersionCheck(("--version",), (3, 4), (4,))),
    _from_conda("coredns", "1.8.4", VersionCheck(("-version",), (1, 8))),
    _from_conda("cni-plugins", "1.3.0", None, "bridge", "host-local", "loopback", subfolder="lib/cni"),
    _from_conda("runc", "1.4.1", VersionCheck(("--version",), (1, 4))),
    _from_conda("slirp4netns", "1.1.8", VersionCheck(("--version",), (1, 1))),
    Tool(
        "containerd",
        "1",
        _CONTAINERD_PROGRAMS,
        (
            Debian("containerd", _CONTAINERD_PROGRAMS, r"1\.[67]\."),
            Release(
                "https://github.com/containerd/containerd/releases/download/v1.7.27",
                _CONTAINERD_ARCHIVE,
                f"{_CONTAINERD_ARCHIVE}.sha256sum",
            ),
        ),
        VersionCheck(("--version",), (1, 6), (2,)),
    ),
    BUSYBOX,
)
