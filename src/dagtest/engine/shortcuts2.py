"""Queries that Airflow 2 makes for each task, and whose answer is known here. Each falls back when it is not."""

import json
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from typing import Any
from unittest.mock import patch

from airflow.models import taskinstance
from airflow.models.taskinstance import TaskInstance
from airflow.ti_deps.deps.not_previously_skipped_dep import NotPreviouslySkippedDep
from airflow.utils.session import create_session

from dagtest.engine.job import Job
from dagtest.sandbox.database import MemoryDatabase


@contextmanager
def shortcuts(current: Callable[[], Job | None], database: MemoryDatabase) -> Iterator[None]:
    refresh, save, clear = TaskInstance.refresh_from_db, TaskInstance.save_to_db, TaskInstance.clear_xcom_data
    previous_run, skip_statuses = taskinstance._get_previous_dagrun, NotPreviouslySkippedDep._get_dep_statuses

    def exists(query: str, *values: Any) -> bool:
        return database.own.execute(f"SELECT 1 FROM {query}", values).fetchone() is not None

    def is_as_loaded(ti: Any) -> bool:
        """Whether `ti` is the worker's own, and nothing else has set its state."""
        job = current()
        if not (job and job.instance and job.ti is ti and ti.state in ("running", "success")):
            return False
        return exists("task_instance WHERE rowid = ? AND state = 'running'", job.instance.row)

    def refresh_from_db(ti: Any, *args: Any, **options: Any) -> None:
        if not is_as_loaded(ti):
            refresh(ti, *args, **options)

    def save_to_db(ti: Any, *args: Any, **options: Any) -> None:
        if not is_as_loaded(ti):
            save(ti, *args, **options)
        elif ti.state == "success":  # Before that, there is only a host name and a process id to save.
            with create_session() as session:
                session.flush()
                session.expunge_all()
                session.add(ti)

    def clear_xcom_data(ti: Any, *args: Any, **options: Any) -> None:
        where = "dag_id = ? AND task_id = ? AND run_id = ? AND map_index = ?"
        if exists(f"xcom WHERE {where}", ti.dag_id, ti.task_id, ti.run_id, ti.map_index):
            clear(ti, *args, **options)

    def get_previous_dagrun(*, task_instance: Any, **options: Any) -> Any:
        others = exists("dag_run WHERE dag_id = ? AND run_id != ?", task_instance.dag_id, task_instance.run_id)
        return previous_run(task_instance=task_instance, **options) if others else None

    def get_skip_statuses(*args: Any) -> Any:
        return skip_statuses(*args) if exists("xcom WHERE key = 'skipmixin_key'") else iter(())

    own_row: dict[str, Any] = {"refresh_from_db": refresh_from_db, "save_to_db": staticmethod(save_to_db)}
    with ExitStack() as stack:
        stack.enter_context(patch.multiple(TaskInstance, clear_xcom_data=clear_xcom_data, **own_row))
        stack.enter_context(patch.object(taskinstance, "_get_previous_dagrun", get_previous_dagrun))
        stack.enter_context(patch.object(NotPreviouslySkippedDep, "_get_dep_statuses", get_skip_statuses))
        stack.enter_context(patch.object(taskinstance, "_update_rtif", _check_rendered_fields))
        yield


def _check_rendered_fields(ti: Any, rendered_fields: Any) -> None:
    """They are stored only for the web pages, but PostgreSQL refuses NaN there, and the task fails."""
    json.dumps(rendered_fields, allow_nan=False, default=str, skipkeys=True)
