"""Starts a local cluster's nodes, and replaces any that dies. Kubernetes is left to notice that by itself."""

import itertools
import subprocess
import sys
import threading
import time
from contextlib import suppress
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path

from pyroute2 import IPRoute, NetlinkError
from pyroute2.netlink.rtnl.ndmsg import NUD_PERMANENT

from mayfly.targets.local.cluster import spec as net
from mayfly.targets.local.cluster.api import AdminApi
from mayfly.targets.local.cluster.init import Init, give_the_go_ahead, has_entered_its_namespaces
from mayfly.targets.local.cluster.spec import LocalCluster
from mayfly.util import files

_LONGEST_PAUSE_SECONDS = 60


@dataclass
class _Node:
    process: subprocess.Popen[bytes]
    pause: float  # the wait before its replacement starts, which is 0 once it has joined
    place: int  # among the cluster's nodes, which decides its GPUs. Its replacement inherits it.
    plugged_in: bool = False
    since: float = field(default_factory=time.monotonic)


class NodePool:
    """Keeps the cluster at its number of nodes, and backs off while replacements fail to join."""

    def __init__(self, spec: LocalCluster, init: Init, ip: IPRoute, api: AdminApi) -> None:
        self._spec, self._init, self._ip, self._api = spec, init, ip, api
        self._indexes = itertools.count(spec.nodes)
        self._nodes: dict[int, _Node] = {}
        self._pending_replacements: list[tuple[float, float]] = []  # since when, and for how long
        for index in range(spec.nodes):
            self._start(index, pause=0, place=index)  # `host.start` waits for these to join

    def tend(self) -> None:
        """Starts replacements that are due, connects new nodes, and kills those that join too late. It never waits."""
        for since, pause in list(self._pending_replacements):
            if time.monotonic() >= since + pause:
                self._pending_replacements.remove((since, pause))
                self._replace(pause=min(2 * pause or 2, _LONGEST_PAUSE_SECONDS))
        for index, node in self._nodes.items():
            name = net.node_name(index)
            if not node.plugged_in:
                self._plug_in(index, node)
            elif node.pause and name in self._api.ready_nodes() and self._api.advertise_gpus(name):
                node.pause = 0
            if node.pause and time.monotonic() > node.since + net.START_TIMEOUT_SECONDS:
                node.process.kill()

    def _replace(self, pause: float) -> None:
        from mayfly.targets.local.cluster.credentials import write_node_credentials  # most clusters never need it

        taken = set(map(net.node_address, self._nodes))
        index = next(index for index in self._indexes if net.node_address(index) not in taken)
        write_node_credentials(self._spec, index)
        self._start(index, pause, min(set(range(self._spec.nodes)) - {each.place for each in self._nodes.values()}))

    def _start(self, index: int, pause: float, place: int) -> None:
        self._spec.path(f"{net.node_name(index)}.place").write_text(str(place))
        command = [*net.UNSHARE_NODE, sys.executable, "-P", "-m", net.NODE_MODULE, self._spec.folder, str(index)]
        process = self._init.start(net.node_name(index), command=command, on_end=partial(self._on_node_exit, index))
        self._nodes[index] = _Node(process, pause, place)

    def _plug_in(self, index: int, node: _Node) -> None:
        if not has_entered_its_namespaces(node.process):
            return
        ip, name, address = self._ip, net.node_name(index), net.node_address(index)
        bridge, hardware = ip.link_lookup(ifname="nodes")[0], net.hardware_address(address)
        try:
            peer = {"ifname": "eth0", "address": hardware, "net_ns_pid": node.process.pid}
            ip.link("add", ifname=name, kind="veth", peer=peer)
            ip.link("set", ifname=name, master=bridge, state="up")
            # Permanent, so that packets for a dead node vanish, and are not answered with "no route to host".
            ip.neigh("replace", dst=address, lladdr=hardware, ifindex=bridge, state=NUD_PERMANENT)
            ip.route("replace", dst=net.pod_network(index), gateway=address)
            give_the_go_ahead(node.process)
        except (NetlinkError, BrokenPipeError) as error:
            print(f"{name} could not be plugged in: {error}", file=sys.stderr)
            node.process.kill()
        node.plugged_in = True

    def _on_node_exit(self, index: int, how_it_ended: str) -> None:
        if not self._spec.path(net.STARTED).exists():
            sys.exit(how_it_ended)
        pause = self._nodes.pop(index).pause
        print(f"{how_it_ended}\nAnother node starts in {pause:.0f} s.", file=sys.stderr)
        self._pending_replacements.append((time.monotonic(), pause))
        threading.Thread(target=_remove_disk, args=[self._spec.path(net.node_name(index))], daemon=True).start()


def _remove_disk(disk: Path) -> None:
    """
    Deletes a dead node's folder, with retries, since its last processes may still be writing.

    What cannot be deleted now goes with the cluster's folder.
    """
    for _ in range(10):
        with suppress(OSError):
            return files.remove_tree(disk)
        time.sleep(1)
    return None
