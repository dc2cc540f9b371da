"""The first process of a local node. It sets up the network, and starts containerd and the kubelet."""

import json
import os
import shlex
import socket
import subprocess
import sys
from collections.abc import Iterator
from pathlib import Path

from pyroute2 import IPRoute

from mayfly.agent.default_signals import restore_default_signals
from mayfly.targets.local.cluster import mounts
from mayfly.targets.local.cluster import spec as net
from mayfly.targets.local.cluster.init import Init, wait_for_the_go_ahead
from mayfly.targets.local.cluster.spec import LocalCluster

_SOCKET = Path("/run/containerd/containerd.sock")


def main(spec: LocalCluster, index: int) -> None:
    restore_default_signals()  # or a `nohup mayfly` would reach the scripts
    name = net.node_name(index)
    home = spec.path(name)
    home.mkdir()
    socket.sethostname(name)
    mounts.arrange(spec, home)
    init = Init(spec, home)
    os.environ["PATH"] = f"{Path(spec.programs['containerd-shim-runc-v2']).parent}:{os.environ['PATH']}"
    init.start("containerd", "--config", str(_containerd_config(spec, home, index)))
    init.wait_until(lambda: _SOCKET.exists() and _import_image(spec))
    wait_for_the_go_ahead()
    _join_network(index)
    init.start(
        "kubelet",
        f"--config={_kubelet_config(spec, home, name)}",
        f"--kubeconfig={spec.path('pki', f'{name}.kubeconfig')}",
        f"--node-ip={net.node_address(index)}",
    )
    init.supervise()


def _join_network(index: int) -> None:
    with IPRoute() as ip:
        link = ip.link_lookup(ifname="eth0")[0]
        ip.link("set", index=1, state="up")
        ip.addr("add", index=link, address=net.node_address(index), prefixlen=24)
        ip.link("set", index=link, state="up")
        ip.route("add", dst="default", gateway=net.CONTROL_PLANE)
    Path("/proc/sys/net/ipv4/ip_forward").write_text("1")


def _import_image(spec: LocalCluster) -> bool:
    command = [spec.programs["ctr"], "-n", "k8s.io", "images", "import", "--snapshotter", "native"]
    return subprocess.run([*command, spec.path("image.tar")], stdin=subprocess.DEVNULL).returncode == 0


def _containerd_config(spec: LocalCluster, home: Path, index: int) -> Path:
    ipam = {"type": "host-local", "subnet": net.pod_network(index)}
    bridge = {"type": "bridge", "bridge": "pods", "isDefaultGateway": True, "ipam": ipam}
    (home / "cni").mkdir()
    (home / "cni/10-pods.conflist").write_text(json.dumps({"cniVersion": "0.4.0", "name": "pods", "plugins": [bridge]}))

    # With a single mapped user, runc cannot give /dev/pts to group 5.
    runc = home / "runc"
    (edits := home / "runc.sed").write_text("\n".join(['s/,"gid=5"//', *_edits_for_gpus(spec, home.name)]))
    runc.write_text(f"""#!/bin/sh
for word; do
  [ "$previous" = --bundle ] && sed -i -f {shlex.quote(str(edits))} "$word/config.json"
  previous=$word
done
exec {shlex.quote(spec.programs["runc"])} "$@"
""")
    runc.chmod(0o755)

    def quoted(path: Path) -> str:
        return json.dumps(str(path), ensure_ascii=False)

    config = home / "containerd.toml"
    config.write_text(f"""version = 2
root = "/var/lib/containerd"
[plugins."io.containerd.internal.v1.opt"]
path = "/var/lib/opt"
[plugins."io.containerd.grpc.v1.cri"]
sandbox_image = "{net.IMAGE}"
restrict_oom_score_adj = true
disable_apparmor = true
disable_cgroup = true
cni = {{ bin_dir = {quoted(Path(spec.programs["bridge"]).parent)}, conf_dir = {quoted(home / "cni")} }}
[plugins."io.containerd.grpc.v1.cri".containerd]
snapshotter = "native"
[plugins."io.containerd.grpc.v1.cri".containerd.runtimes.runc]
runtime_type = "io.containerd.runc.v2"
options = {{ BinaryName = {quoted(runc)} }}
""")
    return config


def _edits_for_gpus(spec: LocalCluster, name: str) -> Iterator[str]:
    """Yields the sed commands that give a container the node's own GPUs, in place of a device plugin."""
    first = int(spec.path(f"{name}.place").read_text()) * spec.gpus_per_node
    uuids = list(spec.gpu_devices)[first : first + spec.gpus_per_node]
    for count in range(1, len(uuids) + 1):
        devices = [*(spec.gpu_devices[each] for each in uuids[:count]), *spec.shared_devices]
        mounts = "".join(
            json.dumps({"destination": each, "type": "bind", "source": each, "options": ["bind", "rw"]}) + ","
            for each in devices
            if Path(each).exists()
        )
        request, answer = (f'"NVIDIA_VISIBLE_DEVICES={x}"' for x in (net.gpu_request(count), ",".join(uuids[:count])))
        yield f'/{request}/s|{{"destination":"/dev/pts"|{mounts}&|'  # after /dev itself is mounted
        yield f"s|{request}|{answer}|"


def _kubelet_config(spec: LocalCluster, home: Path, name: str) -> Path:
    gpu_taint = {"key": "nvidia.com/gpu", "value": "present", "effect": "NoSchedule"}
    config = {
        "apiVersion": "kubelet.config.k8s.io/v1beta1",
        "kind": "KubeletConfiguration",
        "featureGates": {"KubeletInUserNamespace": True},
        "tlsCertFile": str(spec.path("pki", f"{name}.crt")),
        "tlsPrivateKeyFile": str(spec.path("pki", f"{name}.key")),
        "authentication": {"anonymous": {"enabled": False}, "x509": {"clientCAFile": str(spec.path("pki", "ca.crt"))}},
        "authorization": {"mode": "Webhook"},
        "containerRuntimeEndpoint": f"unix://{_SOCKET}",
        "registerWithTaints": [gpu_taint] if spec.gpus_per_node else [],
        "cgroupsPerQOS": False,
        "enforceNodeAllocatable": [],
        "failSwapOn": False,
        "localStorageCapacityIsolation": False,
        "evictionHard": {"memory.available": "10Mi"},
        "imageGCHighThresholdPercent": 100,
        "makeIPTablesUtilChains": False,
        "volumePluginDir": "/var/lib/flex",
        "clusterDNS": [net.CONTROL_PLANE],
        "clusterDomain": "cluster.local",
        "resolvConf": "",
    }
    (home / "kubelet.json").write_text(json.dumps(config, ensure_ascii=False))
    return home / "kubelet.json"


if __name__ == "__main__":
    main(LocalCluster.load(sys.argv[1]), int(sys.argv[2]))
