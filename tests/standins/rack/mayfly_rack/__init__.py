"""The `rack` target."""

import json
from datetime import timedelta
from pathlib import Path

import httpx

from mayfly.targets.api import (
    INSTALLATION_LABEL,
    Cluster,
    ClusterAccess,
    ListedCluster,
    Overhead,
    Placement,
    PlacementOptions,
    PlacementPlan,
    PodOptions,
    PodTarget,
    Program,
    ScaleUpPolicy,
    Traits,
    UnreachableError,
    get_connection,
    image_of,
    kubeconfig_for,
    wait_until_gone,
)
from mayfly_rack import api

USD_PER_NODE_HOUR = 2.5


def _rack(provider_data):
    connection = get_connection("rack_default")
    return {"url": provider_data["url"], "authority": connection.setting("authority"), "token": connection.password}


def _call(provider_data, method, path="", **arguments):
    try:
        return api.call(_rack(provider_data), method, path, **arguments)
    except httpx.HTTPError as error:
        raise UnreachableError(f"The rack does not answer: {error}") from None


class RackPlan(PlacementPlan):
    def admit(self):
        return self.placement

    def resources(self):
        return [f"A slice of {self.job.num_nodes} nodes"]

    def notes(self):
        return []

    def price_per_hour(self):
        return USD_PER_NODE_HOUR * self.job.num_nodes

    def resolve_account(self):
        return {"url": get_connection("rack_default").setting("url")}


class RackProgram(Program):
    path = Path(__file__).with_name("program.py")

    def environment(self):
        return {"RACK": json.dumps(_rack(self.cluster.provider_data))}

    def inputs(self, spec):
        return {"name": self.cluster.name, "labels": spec.labels}


class RackAccess(ClusterAccess):
    def kubeconfig(self):
        rack = _rack(self.cluster.provider_data)
        server = {"server": rack["url"], "certificate-authority-data": rack["authority"]}
        return kubeconfig_for(self.cluster, server, {"token": rack["token"]})

    def namespace(self):
        return self.cluster.name

    def pod_options(self, spec):
        image = image_of(spec.job, self.cluster.placement)
        return PodOptions(namespace=self.namespace(), train_image=image, one_pod_a_node=False)

    def scale_up_policy(self, job):
        return ScaleUpPolicy()


class Rack(PodTarget):
    name = "rack"
    options = PlacementOptions
    traits = Traits(
        overhead=Overhead(start=timedelta(minutes=1), save=timedelta(minutes=1), destroy=timedelta(minutes=1)),
        account_keys=["url"],
        usual_conn_id="rack_default",
    )

    def plan(self, job, placement):
        return RackPlan(job, placement)

    def program(self, cluster):
        return RackProgram(cluster)

    def access(self, cluster):
        return RackAccess(cluster)

    def exists(self, cluster):
        return _call(cluster.provider_data, "GET", f"/{cluster.name}") is not None

    def delete(self, cluster):
        _call(cluster.provider_data, "DELETE", f"/{cluster.name}")
        wait_until_gone(cluster.name, lambda: not self.exists(cluster))

    def inventory(self, provider_data, installation):
        slices = _call(provider_data, "GET", params={"labelSelector": f"{INSTALLATION_LABEL}={installation}"})["items"]
        known = {"placement": Placement(target=self.name), "provider_data": dict(provider_data)}
        return [
            ListedCluster(Cluster(name=each["metadata"]["name"], **known), each["metadata"]["labels"])
            for each in slices
        ]


TARGET = Rack()
