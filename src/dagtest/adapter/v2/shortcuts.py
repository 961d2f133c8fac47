"""Queries that Airflow 2 makes for each task, and whose answer is known here. Each falls back when it is not."""

import sqlite3
from contextlib import suppress
from datetime import UTC, datetime
from types import SimpleNamespace
from typing import Any

from airflow.models.xcom import BaseXCom, XCom
from airflow.utils.session import create_session

from dagtest.adapter.database import stored_time
from dagtest.adapter.names import is_a
from dagtest.adapter.worker import Workers
from dagtest.patching import PatchGroup, skips, speeds_up

_MODULE = "airflow.models.taskinstance"
SHORTCUTS = PatchGroup(
    skips(f"{_MODULE}:{name}", "Only the web pages read what it stores.", is_shortcut=True)
    for name in ("_update_rtif", "_add_log")
)
_PUSH = (
    "REPLACE INTO xcom (dag_run_id, dag_id, run_id, task_id, map_index, key, value, timestamp) SELECT id, dag_id, "
    "run_id, :task_id, :map_index, :key, :value, :now FROM dag_run WHERE dag_id = :dag_id AND run_id = :run_id"
)
_PULL = "SELECT value FROM xcom WHERE dag_id = ? AND run_id = ? AND task_id = ? AND key = ? AND map_index = -1"


class Shortcuts:
    def __init__(self, workers: Workers) -> None:
        self._workers, self._exists, self._ask = workers, workers.database.has, workers.database.own.execute

    def _is_as_loaded(self, ti: Any) -> bool:
        """Whether `ti` is the worker's own, and nothing else has set its state."""
        worker = self._workers.current
        if not (worker and worker.task and worker.ti is ti and ti.state in ("running", "success")):
            return False
        return self._exists("task_instance WHERE rowid = ? AND state = 'running'", worker.task.row)

    @speeds_up(f"{_MODULE}:TaskInstance.refresh_from_db", SHORTCUTS)
    def _refresh(self, refresh: Any, ti: Any, *args: Any, **options: Any) -> None:
        """The worker has only just loaded the row."""
        if not self._is_as_loaded(ti):
            refresh(ti, *args, **options)

    @speeds_up(f"{_MODULE}:TaskInstance.save_to_db", SHORTCUTS)
    def _save(self, save: Any, ti: Any, *args: Any, **options: Any) -> None:
        """It reads the row again to merge with it. Before the end, there is only a host name and a pid to save."""
        if not self._is_as_loaded(ti):
            save(ti, *args, **options)
        elif ti.state == "success":
            with create_session() as session:
                session.flush()
                session.expunge_all()
                session.add(ti)

    @speeds_up(f"{_MODULE}:TaskInstance.clear_xcom_data", SHORTCUTS)
    def _clear_xcoms(self, clear: Any, ti: Any, *args: Any, **options: Any) -> None:
        """A first try has none."""
        where = "dag_id = ? AND task_id = ? AND run_id = ? AND map_index = ?"
        if self._exists(f"xcom WHERE {where}", ti.dag_id, ti.task_id, ti.run_id, ti.map_index):
            clear(ti, *args, **options)

    @speeds_up("airflow.models.xcom:BaseXCom.set", SHORTCUTS)
    def _push(self, push: Any, backend: Any, *args: Any, **given: Any) -> None:
        """It takes three statements. Whatever is amiss is left for it to refuse."""
        is_plain = not (args or given.get("execution_date") or is_a(given.get("value"), "LazySelectSequence"))
        if is_plain and backend is BaseXCom:
            with suppress(sqlite3.Error):
                row = {"map_index": -1, **given, "now": stored_time(datetime.now(UTC))}
                if self._ask(_PUSH, row | {"value": BaseXCom.serialize_value(value=given["value"])}).rowcount:
                    return
        push(backend, *args, **given)

    @speeds_up(f"{_MODULE}:_xcom_pull", SHORTCUTS)
    def _pull(self, pull: Any, *, ti: Any, **given: Any) -> Any:
        """Most pulls are of one value, which an unmapped task of the same run has pushed."""
        task_id, key = given.get("task_ids"), given.get("key")
        is_plain = given.get("map_indexes") is None and not (given.get("dag_id") or given.get("include_prior_dates"))
        if is_plain and XCom is BaseXCom and isinstance(task_id, str) and isinstance(key, str):
            for [value] in self._ask(_PULL, [ti.dag_id, ti.run_id, task_id, key]).fetchall():
                return XCom.deserialize_value(SimpleNamespace(value=value))
        return pull(ti=ti, **given)

    @speeds_up("airflow.ti_deps.deps.not_previously_skipped_dep:NotPreviouslySkippedDep._get_dep_statuses", SHORTCUTS)
    def _skip_statuses(self, statuses: Any, *args: Any) -> Any:
        """In most runs no branch has skipped anything."""
        return statuses(*args) if self._exists("xcom WHERE key = 'skipmixin_key'") else iter(())
