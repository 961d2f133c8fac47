"""Test Apache Airflow DAGs offline, with a real scheduler's verdict."""

import sys
from typing import Any, NoReturn

from dagtest.adapter.choices import after_work
from dagtest.adapter.structure import edges
from dagtest.adapter.timetable import schedule
from dagtest.errors import DagtestError, RunFailed
from dagtest.results import Attempt, Effect, Email, Request, Run, ScheduledRun, TaskRun

__all__ = ["Attempt", "DagtestError", "Effect", "Email", "Request", "Run", "RunFailed", "ScheduledRun", "TaskRun"]
__all__ += ["after_work", "debug", "edges", "schedule"]


def debug(file: str, **options: Any) -> NoReturn:
    """Run the DAG in `file` in the sandbox, print each task's state and log, and exit with 0 or 1.

    Call it from a `__main__` block that stands above the file's Airflow imports. It takes the options of `run_dag`,
    `dag_id` for a file of several DAGs, and `live=True` for the shell's connections and the real network.
    """
    from dagtest.cli import exit_code
    from dagtest.cli.run import run_and_show

    sys.exit(exit_code(lambda: run_and_show(str(file), **options)))
