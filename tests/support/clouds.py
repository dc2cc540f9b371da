"""Projects and leases that use the stand-in clouds."""

import json
import os
import re
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass

import yaml

from mayfly import names
from mayfly.lifecycle.cluster.destroy import destroy
from mayfly.lifecycle.cluster.provision import provision
from mayfly.lifecycle.run.start import new_lease
from mayfly.lifecycle.runtime import Runtime
from mayfly.names import RunKey
from mayfly.planning.validation import load_job
from mayfly.records import now
from mayfly.state.leases import LeaseStore
from mayfly.state.stacks import new_engine
from tests.standins.azure import Azure
from tests.standins.emulators import emulator
from tests.standins.google import Google
from tests.support import needs_local_clusters
from tests.support.project import Project

GKE = {"target": "gke", "zone": "us-central1-a"}
AKS = {"target": "aks", "region": "eastus"}
AZUREML = {"target": "azureml", "resource_group": "ml", "workspace": "research"}


@dataclass
class World:
    project: Project
    google: Google
    azure: Azure
    stores: dict
    lasting: tuple = ()

    def storage(self, scheme):
        """The keys of a job that stores in this emulator."""
        return {"storage": self.stores[scheme].url, "storage_conn_id": f"{scheme}_emulator"}

    def stored(self, scheme, job, path):
        run = self.project.json("history", job)[0]["run"]
        return self.stores[scheme].read(f"{job}/{run}/{path}")

    def record(self, scheme, job):
        return json.loads(self.stored(scheme, job, "run.json"))

    def gates_on_azureml(self):
        nodes = [node for job in self.azure.ml.unfinished for node in job.nodes]
        with suppress(FileNotFoundError):
            return [
                file.with_name("gate") for node in nodes for file in node.working_folder.glob("*/workdir/waiting-*")
            ]
        return []

    def assert_nothing_is_left(self, *lasting):
        self.assert_the_clouds_are_clean(*lasting)
        self.project.assert_nothing_is_left()

    def assert_the_clouds_are_clean(self, *lasting):
        assert self.google.inventory() + self.azure.inventory() == sorted([*lasting, *self.lasting])
        assert (self.azure.ml.unfinished, self.azure.secrets.live) == ([], {})


@contextmanager
def world(folder, schemes, **env):
    """Both clouds, these stores, and an Airflow that has their connections in its database."""
    needs_local_clusters()
    with ExitStack() as stack:
        google = stack.enter_context(Google(folder / "google", kubernetes=True))
        azure = stack.enter_context(Azure(folder / "azure", kubernetes=True))
        stores = {scheme: stack.enter_context(emulator(scheme, folder / scheme)) for scheme in schemes}
        path = f"{folder / 'bin'}:{google.bin}:{azure.bin}:{os.environ['PATH']}"
        project = Project(folder, PATH=path, **google.env, **azure.env, **env)
        stack.callback(project.end_what_we_started)
        project.serve()
        project.add_connection("google_cloud_default", google.connection)
        project.add_connection("azure_default", azure.connection)
        for scheme, store in stores.items():
            project.add_connection(f"{scheme}_emulator", store.connection)
        yield World(project, google, azure, stores)


def add_workspace(azure):
    """That of AZUREML, with the nodes' identity. Returns all that lasts."""
    azure.add_workspace("ml", "research")
    azure.add_identity("ml", "mayfly-research-nodes")
    return azure.inventory()


@contextmanager
def world_with_a_workspace(folder, *schemes, **env):
    """A job with `storage` alone reaches the emulator by its nodes' identity, and Airflow by `wasb_default`."""
    authority = folder / "azure/azure-native-ca.pem"
    with world(folder, ["az", *schemes], SSL_CERT_FILE=str(authority), **env) as clouds:
        clouds.lasting = add_workspace(clouds.azure)
        with clouds.azure.blob_service(clouds.stores["az"]) as connection:
            clouds.project.add_connection("wasb_default", connection)
            yield clouds


def use(cloud, conn_id, monkeypatch):
    """Points this process, and the commands that it starts, at the cloud."""
    variables = cloud.env | {f"AIRFLOW_CONN_{conn_id.upper()}": json.dumps(cloud.connection)}
    for name, value in (variables | {"PATH": f"{cloud.bin}:{os.environ['PATH']}"}).items():
        monkeypatch.setenv(name, value)
    return cloud


class Run:
    """A job's cluster, through the real engine, without Airflow and without waiting for nodes."""

    def __init__(self, folder, run_id="one", **keys):
        path = folder / "my job.yaml"
        path.write_text(yaml.safe_dump({"run": "train"} | keys))
        job = load_job(path)
        self.name = names.run_name(job.name, run_id, now())
        LeaseStore().add(new_lease(job, self.name, RunKey(job.name, run_id)))

    @property
    def lease(self):
        return LeaseStore().get(self.name)

    @property
    def states(self):
        return [cluster.state for cluster in self.lease.clusters]

    def provision(self):
        provision(self.name, Runtime(), with_nodes=False)
        return self.lease.ready_cluster

    def destroy(self):
        destroy(self.name, new_engine())


def printed_keys(output):
    """Those of a job, from `bootstrap`."""
    return yaml.safe_load(re.search(r"(?m)^  storage:.*(\n  .*)+", output)[0])


def created(cloud, kind):
    """The properties of each resource of this type that the cloud was ever asked for."""
    return [properties for token, properties in cloud.created if token.endswith(f":{kind}")]
