"""Mayfly's page in the Airflow UI."""
