"""Test Apache Airflow DAGs offline, with a real scheduler's verdict."""

from dagtest.errors import DagtestError, RunFailed
from dagtest.results import Email, Request, Run, ScheduledRun, TaskRun

__all__ = ["DagtestError", "Email", "Request", "Run", "RunFailed", "ScheduledRun", "TaskRun"]
