"""Queries that Airflow 2 makes for each task, and whose answer is known here. Each falls back when it is not."""

from typing import Any

from airflow.utils.session import create_session

from dagtest.adapter.worker import Workers
from dagtest.patching import PatchGroup, skips, speeds_up

_MODULE = "airflow.models.taskinstance"
SHORTCUTS = PatchGroup([skips(f"{_MODULE}:_update_rtif", "Only the web pages read them.", is_shortcut=True)])


class Shortcuts:
    def __init__(self, workers: Workers) -> None:
        self._workers, self._ask = workers, workers.database.own.execute

    def _exists(self, query: str, *values: Any) -> bool:
        return self._ask(f"SELECT 1 FROM {query}", values).fetchone() is not None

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

    @speeds_up(f"{_MODULE}:_get_previous_dagrun", SHORTCUTS)
    def _previous_run(self, find: Any, *, task_instance: Any, **options: Any) -> Any:
        """Most tests make one run."""
        others = self._exists("dag_run WHERE dag_id = ? AND run_id != ?", task_instance.dag_id, task_instance.run_id)
        return find(task_instance=task_instance, **options) if others else None

    @speeds_up("airflow.ti_deps.deps.not_previously_skipped_dep:NotPreviouslySkippedDep._get_dep_statuses", SHORTCUTS)
    def _skip_statuses(self, statuses: Any, *args: Any) -> Any:
        """In most runs no branch has skipped anything."""
        return statuses(*args) if self._exists("xcom WHERE key = 'skipmixin_key'") else iter(())
