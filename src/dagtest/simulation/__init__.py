"""Runs on the virtual clock. It asks the adapter for each decision, and imports no Airflow."""
