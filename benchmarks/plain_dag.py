"""
The baseline: the Airflow DAG that one would write by hand. It has the same Pulumi program as Mayfly, and the defaults
of the Automation API and of KubernetesPodOperator. Its ranks write to a shared folder, as to a mounted bucket.
"""

import json
import runpy
import shutil
import subprocess
from datetime import timedelta
from functools import partial
from pathlib import Path
from typing import Any

from airflow.providers.cncf.kubernetes.operators.pod import KubernetesPodOperator
from airflow.sdk import DAG, task
from kubernetes import client, config

RANKS = 2


def stack_of(settings: dict[str, Any]) -> Any:
    from pulumi import automation

    program = partial(runpy.run_path(settings["program"])["program"], **settings["inputs"])
    options = automation.LocalWorkspaceOptions(env_vars=settings["pulumi_env"])
    return automation.create_or_select_stack("run", "plain", program, opts=options)


def rank_task(rank: int, settings: dict[str, Any]) -> KubernetesPodOperator:
    folders = {f"folder-{number}": path for number, path in enumerate(settings["folders"])}
    rendezvous = {"NNODES": RANKS, "NODE_RANK": rank, "MASTER_ADDR": "rank-0.gang.default.svc", "MASTER_PORT": 29500}
    return KubernetesPodOperator(
        task_id=f"rank_{rank}",
        kubernetes_conn_id=None,
        config_file=f"{settings['inputs']['folder']}/kubeconfig",
        namespace="default",
        name=f"rank-{rank}",
        hostname=f"rank-{rank}",
        subdomain="gang",
        labels={"app": "gang"},
        image=settings["image"],
        cmds=["sh", "-c", "cd {{ dag_run.conf.workdir }} && {{ dag_run.conf.run }}"],
        env_vars=settings["env"] | {f"PET_{name}": str(value) for name, value in rendezvous.items()},
        container_resources=client.V1ResourceRequirements(limits={"nvidia.com/gpu": "1"}),
        tolerations=[client.V1Toleration(key="nvidia.com/gpu", operator="Exists")],
        volumes=[client.V1Volume(name=name, host_path={"path": path}) for name, path in folders.items()],
        volume_mounts=[client.V1VolumeMount(name=name, mount_path=path) for name, path in folders.items()],
        retries=20,
        retry_delay=timedelta(seconds=1),
    )


def plain_dag(dag_id: str, settings: dict[str, Any]) -> DAG:
    @task
    def create() -> None:
        kubeconfig = stack_of(settings).up().outputs["kubeconfig_path"].value
        spec = client.V1ServiceSpec(cluster_ip="None", selector={"app": "gang"}, publish_not_ready_addresses=True)
        api = client.CoreV1Api(config.new_client_from_config(kubeconfig))
        api.create_namespaced_service("default", client.V1Service(metadata=client.V1ObjectMeta(name="gang"), spec=spec))

    @task
    def copy() -> None:
        output, storage = settings["env"]["MAYFLY_OUTPUT_DIR"], settings["storage"]
        if "rclone" in settings:
            subprocess.run(
                [settings["rclone"], "--config=", "copy", output, storage], env=settings["rclone_env"], check=True
            )
        else:
            shutil.copytree(output, storage, dirs_exist_ok=True)

    @task
    def destroy() -> None:
        stack = stack_of(settings)
        stack.destroy()
        stack.workspace.remove_stack(stack.name)

    with DAG(dag_id, schedule=None, is_paused_upon_creation=False, auto_register=False) as dag:
        ranks = [rank_task(rank, settings) for rank in range(RANKS)]
        (created := create().as_setup()) >> ranks >> copy() >> (destroyed := destroy().as_teardown())
        created >> destroyed
    return dag


if (settings_file := Path(__file__).with_suffix(".json")).exists():
    dag = plain_dag("plain", json.loads(settings_file.read_text()))
