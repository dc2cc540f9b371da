"""Mayfly in Airflow. Public: `mayfly.airflow.operators`, `.hooks` and `.dags`. Empty, to keep discovery fast."""
