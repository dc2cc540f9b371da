"""Shows bad job files as an import error in Airflow. It is a file apart, so that the error disturbs no DAG."""

from pathlib import Path

from mayfly.airflow.dags import raise_for_bad_job_files

raise_for_bad_job_files(Path(__file__).parents[1] / "include" / "jobs")
