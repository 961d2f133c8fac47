"""The only code that imports Airflow."""
