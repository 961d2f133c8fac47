"""Runs tasks and callbacks as Airflow 2's worker and DAG processor do."""

import copy
import json
from contextlib import ExitStack, nullcontext
from types import SimpleNamespace
from typing import Any

from airflow.models.dag import DAG
from airflow.models.dagrun import DagRunNote
from airflow.models.taskinstance import TaskInstanceNote
from airflow.models.trigger import Trigger
from airflow.models.xcom import XCom
from airflow.utils import task_instance_session
from airflow.utils.session import create_session
from sqlalchemy import Column, Integer, MetaData, Table

from dagtest.adapter.rows import load_tis
from dagtest.adapter.structure import is_mapped_operator
from dagtest.adapter.tracked import TrackedRun
from dagtest.adapter.v2.scheduler import CHECK_SLAS
from dagtest.adapter.v2.shortcuts import SHORTCUTS, Shortcuts
from dagtest.adapter.worker import Worker, Workers
from dagtest.patching import Patch, PatchGroup, mends, swapped

_MODULE = "airflow.models.taskinstance"
_CALLBACK_FOR = {"success": "success", "skipped": "skipped", "up_for_retry": "retry"}
_DURING_A_RUN = PatchGroup()
_USERS_TABLE = Patch("sqlalchemy:ForeignKey.column", "Notes refer to a table that only the slow web server defines.")

if _USERS_TABLE.is_open:
    _users = Table("ab_user", MetaData(), Column("id", Integer))
    for _key in (key for note in (TaskInstanceNote, DagRunNote) for key in note.__table__.c.user_id.foreign_keys):
        vars(_key).setdefault("column", _users.c.id)


@mends(f"{_MODULE}:_execute_task", _DURING_A_RUN)
def _execute(workers: Workers, execute: Any, ti: Any, context: Any, task_orig: Any) -> Any:
    """A task's own code starts here, so this is where it is stubbed or watched."""
    if worker := workers.current:
        return worker.execute(ti.task, context, lambda: execute(ti, context, task_orig))
    return execute(ti, context, task_orig)


@mends(f"{_MODULE}:_run_finished_callback", _DURING_A_RUN)
def _finished_callbacks(workers: Workers, call: Any, *, callbacks: Any, context: Any) -> None:
    """Airflow logs an error in a callback and goes on."""
    worker, kind = workers.current, f"on_{_CALLBACK_FOR.get(context['ti'].state, 'failure')}_callback"
    call(callbacks=worker.watched(callbacks, kind) if worker else callbacks, context=context)


@mends(f"{_MODULE}:TaskInstance._run_execute_callback", _DURING_A_RUN)
def _execute_callbacks(workers: Workers, call: Any, ti: Any, context: Any, task: Any) -> None:
    """Airflow logs an error in a callback and goes on."""
    if worker := workers.current:
        task = SimpleNamespace(on_execute_callback=worker.watched(task.on_execute_callback, "on_execute_callback"))
    call(ti, context, task)


@mends("airflow.models.dag:DagModel.get_current", _DURING_A_RUN)
def _get_dag(workers: Workers, get: Any, cls: Any, dag_id: str, *args: Any, **options: Any) -> Any:
    """A DAG is stored only once a task asks for it."""
    if workers.current:
        workers.need_dag(dag_id)
    return get(cls, dag_id, *args, **options)


@mends(f"{_MODULE}:set_current_task_instance_session", _DURING_A_RUN)
def _share_the_session(workers: Workers, _: Any, session: Any) -> Any:
    """Airflow refuses a second task in a process."""
    setattr(task_instance_session, "__current_task_instance_session", session)
    return nullcontext()


@mends(f"{_MODULE}:_update_rtif", _DURING_A_RUN)
def _refuse_nan(workers: Workers, store: Any, ti: Any, rendered_fields: Any) -> None:
    """PostgreSQL refuses NaN in the rendered fields, and the task fails."""
    json.dumps(rendered_fields, allow_nan=False, default=str, skipkeys=True)
    store(ti=ti, rendered_fields=rendered_fields)


@mends({(2,): "airflow.dag_processing.processor:DagFileProcessor._get_dagbag"})
def _only_this_dag(dag: Any, *_: Any) -> Any:
    """It would parse the file again, and no mock would reach that."""
    return SimpleNamespace(get_dag=lambda _: dag)


class Worker2(Worker):
    @staticmethod
    def patches(workers: Workers, scheduler: Any) -> ExitStack:
        with SHORTCUTS.apply(Shortcuts(workers)) as undo:
            undo.enter_context(_DURING_A_RUN.apply(workers))
            return undo.pop_all()

    def run_task(self, operator: Any) -> BaseException | None:
        assert self.task
        with create_session() as session:
            self.ti = load_tis([self.task], session)[self.task]
        self.ti.task = copy.copy(operator) if is_mapped_operator(operator) else operator  # Airflow copies the others.
        try:
            self.ti._run_raw_task()
        except BaseException as error:
            return error
        return None

    def _check_slas(self) -> None:
        from airflow.dag_processing.processor import DagFileProcessor

        dag = self.run.dag
        callbacks = self.watched(dag.sla_miss_callback, "sla_miss_callback")
        with _only_this_dag.apply(dag), swapped(dag, sla_miss_callback=callbacks):
            DagFileProcessor.manage_slas(dag.fileloc, dag.dag_id)

    def run_callbacks(self, request: Any) -> None:
        if request is CHECK_SLAS:
            self._check_slas()
            return
        with create_session() as session:
            if self.task:
                ti = load_tis([self.task], session)[self.task]
                ti.refresh_from_task(self.task.operator)
                ti.handle_failure(request, session=session)
                return
            dag, success = self.run.dag, not request.is_failure_callback
            if found := DAG.fetch_callback(dag, request.run_id, success=success, reason=request.msg, session=session):
                kind = "on_success_callback" if success else "on_failure_callback"
                DAG.execute_callback(self.watched(found[0], kind), found[1], dag.dag_id)

    def _build_trigger(self, kind: Any, kwargs: dict[str, Any], ti: Any) -> Any:
        trigger = kind(**kwargs)
        trigger.task_instance = ti
        return trigger

    def _submit_event(self, trigger_id: int, event: Any) -> None:
        """The callbacks that a task-ending event asks for are stored, and no part of Airflow 2 runs them."""
        Trigger.submit_event(trigger_id, event)

    @staticmethod
    def read_xcoms(run: TrackedRun) -> None:
        results = {(each.task_id, each.result.map_index): each.result for each in run.all_tasks()}
        for result in results.values():
            result.xcoms = {}
        with create_session() as session:
            columns = session.query(XCom.task_id, XCom.map_index, XCom.key, XCom.value)
            for row in columns.filter(XCom.dag_run_id == run.id):
                try:
                    value = XCom.deserialize_value(row)
                except ImportError:  # Its class is not allowed. A task that pulls it fails, and says so.
                    value = row.value
                results[row.task_id, row.map_index].xcoms[row.key] = value
