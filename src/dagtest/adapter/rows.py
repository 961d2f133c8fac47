"""Keeps the tracked runs and tasks current row by row, so that no step reads every task again."""

from collections.abc import Iterable, Iterator
from typing import Any

from airflow.models.dag import DagModel
from airflow.models.dagrun import DagRun
from airflow.models.taskinstance import TaskInstance

from dagtest.adapter.database import MetadataDatabase
from dagtest.adapter.loading import load
from dagtest.adapter.tracked import FINISHED, NewRun, TrackedRun, TrackedTask
from dagtest.results import TaskRun
from dagtest.versions import since


class Rows:
    def __init__(self, database: MetadataDatabase) -> None:
        self.runs: dict[int, TrackedRun] = {}
        self._by_name: dict[tuple[str, str], TrackedRun] = {}
        self._tasks: dict[int, TrackedTask] = {}
        self._touched, self._ask, self._has = database.touched, database.own.execute, database.has
        # From Airflow 3.4 a task's instances lie in regions, and each try has its own row.
        columns = ("region_index", "region_id", "working_set") if since(3, 4) else ("map_index", "0", "1")
        index, region, current = columns
        self._select = f"SELECT dag_id, run_id, task_id, {region}, {index}, state, try_number, priority_weight, "
        self._select += f"rendered_map_index, pool, pool_slots FROM task_instance WHERE rowid = ? AND {current}"
        database.watch("task_instance", "state", "try_number", *filter(str.isidentifier, columns))
        database.watch("dag_run", "state")
        self._touched.clear()

    def _add(self, run: TrackedRun) -> None:
        self.runs[run.id] = self._by_name[run.dag_id, run.run_id] = run
        rows = self._ask("SELECT rowid FROM task_instance WHERE dag_id = ? AND run_id = ?", [run.dag_id, run.run_id])
        self._touched["task_instance"] |= {row: None for [row] in rows}
        self._touched["dag_run"][run.id] = None
        self._tasks |= {task.row: task for task in run.all_tasks()}  # A run that is cleared has some.

    def has_changes(self) -> bool:
        return any(self._touched.values())

    def untracked_runs(self) -> list[NewRun]:
        is_open = "SELECT id, dag_id, run_type FROM dag_run WHERE id = ? AND state IN ('queued', 'running')"
        rows = (row for row in self._touched["dag_run"] if row not in self.runs)
        return [NewRun(*found) for row in rows for found in self._ask(is_open, [row])]

    def changed_runs(self) -> Iterator[TrackedRun]:
        for run in filter(None, map(self.runs.get, self._touched.pop("dag_run", {}))):
            for [state] in self._ask("SELECT state FROM dag_run WHERE id = ? AND state != ?", [run.id, run.state]):
                run.state = state
                yield run

    def changed_tasks(self) -> Iterable[tuple[TrackedTask, str | None]]:
        rows = {row: self._ask(self._select, [row]).fetchone() for row in self._touched.pop("task_instance", {})}
        # A task can move to another row, so all those that were touched are taken out first.
        known = {}
        for task in filter(None, [self._tasks.pop(row, None) for row in rows]):
            known[task.run, task.task_id, task.place] = task.run.tasks[task.task_id].pop(task.place)
            task.run.unfinished[task.task_id] -= task.state not in FINISHED
        changed = []
        for row, found in rows.items():
            if found and (run := self._by_name.get(found[:2])):
                task_id, region, index, state, tries, priority, map_name, *pool = found[2:]
                place = (region, index)
                task = known.get((run, task_id, place)) or TrackedTask(run, TaskRun(task_id, index), place, priority)
                if (state, tries) != (task.state, task.result.tries):
                    task.finished_ti = None
                    changed.append((task, task.state))
                task.pool, task.pool_slots = pool  # A cluster policy may have changed them.
                task.row, task.state, task.result.tries, task.result.map_name = row, state, tries, map_name
                self._tasks[row] = run.tasks[task_id][place] = task
                run.unfinished[task_id] += state not in FINISHED
        # SQLite's order can follow the hash seed.
        return sorted(changed, key=lambda each: (each[0].run.id, each[0].task_id, each[0].result.map_index))


def load_tis(tasks: Iterable[TrackedTask], session: Any) -> dict[TrackedTask, Any]:
    """Airflow's TaskInstance for each."""
    by_row = "SELECT * FROM task_instance WHERE rowid = :row"
    tis = {task: ti for task in tasks for ti in load(TaskInstance, session, by_row, row=task.row)}
    for task, ti in tis.items():
        ti.task = task.serialized
    return tis


def read_dag_run(run_id: int, session: Any) -> Any:
    return load(DagRun, session, "SELECT * FROM dag_run WHERE id = :id", id=run_id)[0]


def load_dag_run(run: TrackedRun, session: Any) -> Any:
    dag_run = read_dag_run(run.id, session)
    dag_run.dag = run.scheduler_dag
    return dag_run


def hold_dag_models(dag_ids: Iterable[str], session: Any) -> list[Any]:
    """For as long as the caller keeps these, the session finds them with no query."""
    return [load(DagModel, session, "SELECT * FROM dag WHERE dag_id = :id", id=dag_id) for dag_id in dag_ids]
