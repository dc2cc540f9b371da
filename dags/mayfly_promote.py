"""
An example Airflow DAG that runs after each successful run of the jobs below.

It records the run's model in the Variable `model_JOB`. Unpause it to try it. Then name your own jobs, and put your
deployment or evaluation in `promote`.
"""

import functools
import operator
from datetime import datetime
from typing import Any

from airflow.sdk import Asset, Variable, dag, get_current_context, task

JOBS = ["demo", "first-run"]


def published(model: dict[str, Any]) -> datetime:
    """Returns when a run became its job's latest. For one that was promoted, that is later than its end."""
    return datetime.fromisoformat(model.get("published") or model["ended"])


@dag(
    schedule=functools.reduce(operator.or_, [Asset(f"mayfly://{job}") for job in JOBS]),
    description="Records the model of each successful run in a Variable.",
    max_active_runs=1,
    tags=["mayfly-example"],
)
def mayfly_promote() -> None:
    @task
    def promote() -> None:
        events = [event for each in get_current_context()["triggering_asset_events"].values() for event in each]
        for model in (event.extra for event in events if "uri" in event.extra):  # a manual event has no extra
            if model.get("gate_waived") and not model.get("promoted_by"):
                print(f"Skipping {model['run']}, whose gate was waived with {model['overrides']}")
                continue
            name = f"model_{model['job']}"
            noted = Variable.get(name, default=None, deserialize_json=True)
            # Clearing the last task of an old run emits its event again, so compare the times.
            if noted is None or published(noted) < published(model):
                Variable.set(name, model, serialize_json=True)
                print(f"{name} is now {model['uri']}, with {model['metrics']}")

    promote()


mayfly_promote()
