"""
An example of training inside your own Airflow DAG: it prepares, trains the job `demo`, and deploys the model.

Unpause it and trigger it to try it. It trains on this machine.
"""

from typing import Any

from airflow.sdk import DAG, Param, task

from mayfly.airflow.task_group import MayflyTaskGroup


@task
def choose_the_learning_rate() -> float:
    return 3e-3


@task
def deploy(model: Any) -> None:
    print(f"Deploying {model['uri']}, with {model['metrics']}")


with DAG("mayfly_pipeline", params={"nodes": Param(2, type="integer", minimum=1)}, tags=["mayfly-example"]) as dag:
    train = MayflyTaskGroup(
        group_id="digits",
        job="demo",
        overrides={"envs.LR": choose_the_learning_rate(), "num_nodes": "{{ params.nodes }}"},
    )
    deploy(train.output)

if __name__ == "__main__":
    dag.test()
