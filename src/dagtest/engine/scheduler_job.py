"""Airflow's own scheduler, as an object whose methods can be called one by one."""

from typing import Any
from unittest.mock import patch

from airflow.executors.executor_loader import ExecutorLoader
from airflow.jobs import scheduler_job_runner
from airflow.jobs.job import Job


def new_scheduler_job() -> Any:
    """It has no executor, and starts no run on a time schedule: the test does that."""
    with patch.multiple(ExecutorLoader, init_executors=lambda: [None], get_default_executor=lambda *_: None):
        runner = scheduler_job_runner.SchedulerJobRunner(Job())
    runner._create_dag_runs = lambda *_: None
    return runner


def scheduler_dag(runner: Any, dag_id: str, session: Any) -> Any:
    """The DAG as the scheduler sees it: rebuilt from its serialized form."""
    if hasattr(runner, "dagbag"):
        return runner.dagbag.get_dag(dag_id, session=session)
    owner = runner if hasattr(runner, "_get_current_dag") else scheduler_job_runner
    return owner._get_current_dag(dag_id=dag_id, session=session)
