"""A run's steps, free of Airflow, so that the DAG and the command line share them."""
