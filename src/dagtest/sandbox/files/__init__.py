"""Keeps DAG code and Airflow away from the user's files."""
