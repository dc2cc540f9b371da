"""Helpers for the targets whose cluster is not on this machine."""

import time
from collections.abc import Callable, Mapping
from typing import Any

from mayfly import connections
from mayfly.connections import Connection
from mayfly.errors import LeakError
from mayfly.gang.support import image_of
from mayfly.job import Job
from mayfly.lease import Cluster

_SECONDS_TO_DELETE = 3600


def connection_of(found: Mapping[str, str]) -> Connection:
    return connections.get(found["conn_id"]) if found["conn_id"] else Connection("none")


def image_notes(job: Job) -> list[str]:
    return [] if job.image else [f"The job names no `image`, so it runs in {image_of(job)}."]


def kubeconfig_for(cluster: Cluster, server: Mapping[str, Any], user: Mapping[str, Any]) -> dict[str, Any]:
    name = cluster.name
    return {
        "apiVersion": "v1",
        "kind": "Config",
        "current-context": name,
        "clusters": [{"name": name, "cluster": dict(server)}],
        "users": [{"name": name, "user": dict(user)}],
        "contexts": [{"name": name, "context": {"cluster": name, "user": name}}],
    }


def wait_until_gone(what: str, is_gone: Callable[[], bool]) -> None:
    deadline, pause = time.monotonic() + _SECONDS_TO_DELETE, 0.5
    while not is_gone():
        if time.monotonic() > deadline:
            raise LeakError(f"{what} is still there an hour after its delete. Look at what holds it.")
        time.sleep(pause := min(pause * 1.3, 10))
