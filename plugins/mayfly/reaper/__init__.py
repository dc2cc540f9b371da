"""Ends what is abandoned or overdue. It needs neither Airflow nor a job file."""
