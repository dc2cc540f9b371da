"""One Airflow DAG for each file in include/jobs."""

from pathlib import Path

# Airflow imports this once for all parses, instead of once a parse, because it stands here.
import airflow.providers.cncf.kubernetes.operators.pod  # noqa: F401

from mayfly.airflow.dags import job_dags

for dag_id, dag in job_dags(Path(__file__).parents[1] / "include" / "jobs").items():
    globals()[f"job {dag_id}"] = dag
