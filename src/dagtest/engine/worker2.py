"""Runs tasks and callbacks as Airflow 2's worker and DAG processor do."""

import copy
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from types import SimpleNamespace
from typing import Any
from unittest.mock import patch

from airflow.models import taskinstance
from airflow.models.dag import DAG, DagModel
from airflow.models.dagrun import DagRunNote
from airflow.models.trigger import Trigger
from airflow.models.xcom import XCom
from airflow.utils import task_instance_session
from airflow.utils.session import create_session
from sqlalchemy import Column, Integer, MetaData, Table

from dagtest.engine.board import Instance, LiveRun
from dagtest.engine.job import Job
from dagtest.engine.readiness import load_tis
from dagtest.engine.shortcuts2 import shortcuts
from dagtest.sandbox.database import MemoryDatabase

STARTS_AS = "running"
_CALLBACK_FOR = {"success": "success", "skipped": "skipped", "up_for_retry": "retry"}


def _point_notes_at_a_users_table() -> None:
    """Mends: notes refer to a table that only the web server's models define, and those are slow to import."""
    users = Table("ab_user", MetaData(), Column("id", Integer))
    for note in (taskinstance.TaskInstanceNote, DagRunNote):
        for key in note.__table__.c.user_id.foreign_keys:
            vars(key).setdefault("column", users.c.id)


_point_notes_at_a_users_table()


@contextmanager
def seams(
    current: Callable[[], Job | None], need_dag: Callable[[str], None], scheduler: Any, database: MemoryDatabase
) -> Iterator[None]:
    execute, finish = taskinstance._execute_task, taskinstance._run_finished_callback
    announce, get_dag_model = taskinstance.TaskInstance._run_execute_callback, DagModel.get_current

    def execute_task(ti: Any, context: Any, task_orig: Any) -> Any:
        job = current()
        return (
            job.execute(ti.task, context, lambda: execute(ti, context, task_orig))
            if job
            else execute(ti, context, task_orig)
        )

    def run_finished_callback(*, callbacks: Any, context: Any) -> None:
        job, kind = current(), f"on_{_CALLBACK_FOR.get(context['ti'].state, 'failure')}_callback"
        finish(callbacks=job.watched(callbacks, kind) if job else callbacks, context=context)

    def run_execute_callback(ti: Any, context: Any, task: Any) -> None:
        if job := current():
            task = SimpleNamespace(on_execute_callback=job.watched(task.on_execute_callback, "on_execute_callback"))
        announce(ti, context, task)

    def get_current(dag_id: str, *args: Any, **kwargs: Any) -> Any:
        if current():
            need_dag(dag_id)
        return get_dag_model(dag_id, *args, **kwargs)

    with ExitStack() as stack:
        stack.enter_context(
            patch.multiple(taskinstance, _execute_task=execute_task, _run_finished_callback=run_finished_callback)
        )
        stack.enter_context(patch.object(taskinstance.TaskInstance, "_run_execute_callback", run_execute_callback))
        stack.enter_context(patch.object(DagModel, "get_current", get_current))
        # Airflow refuses a second task in a process. All share one session here, so nothing needs setting.
        stack.enter_context(patch.object(taskinstance, "set_current_task_instance_session", _shared_session))
        stack.enter_context(shortcuts(current, database))
        yield


@contextmanager
def _shared_session(session: Any) -> Iterator[None]:
    setattr(task_instance_session, "__current_task_instance_session", session)
    yield


def scope(job: Job) -> list[Any]:
    return []


def run_task(job: Job, task: Any) -> BaseException | None:
    assert job.instance
    with create_session() as session:
        job.ti = ti = load_tis([job.instance], session)[job.instance]
    ti.task = copy.copy(task) if hasattr(task, "partial_kwargs") else task  # Airflow copies only plain tasks.
    try:
        ti._run_raw_task()
    except BaseException as error:
        return error
    return None


def run_callbacks(job: Job, request: Any) -> None:
    dag = job.run.dag
    with create_session() as session:
        success = not request.is_failure_callback
        if found := DAG.fetch_callback(dag, request.run_id, success=success, reason=request.msg, session=session):
            kind = "on_success_callback" if success else "on_failure_callback"
            DAG.execute_callback(job.watched(found[0], kind), found[1], dag.dag_id)


def submit_event(job: Job, trigger_id: int, event: Any) -> None:
    """The callbacks that a task-ending event asks for are stored, and no part of Airflow 2 runs them."""
    Trigger.submit_event(trigger_id, event)


def read_xcoms(run: LiveRun, session: Any) -> None:
    by_place: dict[tuple[str, int], Instance] = {
        (each.task_id, each.result.map_index): each for each in run.all_instances()
    }
    columns = session.query(XCom.task_id, XCom.map_index, XCom.key, XCom.value)
    for row in columns.filter(XCom.dag_run_id == run.id):
        try:
            value = XCom.deserialize_value(row)
        except ImportError:  # Its class is not allowed. A task that pulls it fails, and says so.
            value = row.value
        by_place[row.task_id, row.map_index].result.xcoms[row.key] = value
