"""Asks Airflow which tasks are ready, but only about those whose answer can have changed."""

import functools
import inspect
from collections import defaultdict
from collections.abc import Iterable
from typing import Any

from dagtest.engine.board import FINISHED, Instance, LiveRun

_WAITING = (None, "up_for_retry", "up_for_reschedule")
# One success alone never settles these: they wait until everything upstream has finished.
_PATIENT_RULES = ("all_success", "all_done", "none_failed", "none_failed_min_one_success", "none_skipped")


class Readiness:
    def __init__(self) -> None:
        self.candidates: defaultdict[LiveRun, dict[Instance, None]] = defaultdict(dict)
        self._affected: defaultdict[LiveRun, dict[str, bool]] = defaultdict(dict)

    def __bool__(self) -> bool:
        return bool(self.candidates or self._affected)

    def consider(self, instance: Instance) -> None:
        self.candidates[instance.run][instance] = None

    def started(self, run: LiveRun) -> None:
        self._affected[run] |= {task.task_id: False for task in run.scheduler_dag.tasks}

    def finished(self, instance: Instance, runs: Iterable[LiveRun]) -> None:
        task, affected = instance.task, self._affected[instance.run]
        for task_id in task.get_flat_relative_ids(upstream=False) if task.is_setup else task.downstream_task_ids:
            affected[task_id] = affected.get(task_id, False) or instance.state != "success"
            for group in instance.run.scheduler_dag.task_dict[task_id].iter_mapped_task_groups():
                affected |= {member.task_id: True for member in group.iter_tasks()}
        for run in runs:
            if run is not instance.run and run.dag_id == instance.run.dag_id and run.state == "running":
                self._affected[run] |= {each.task_id: True for each in run.scheduler_dag.tasks if each.depends_on_past}

    def decide(self, session: Any) -> list[tuple[Instance, Any]]:
        """Schedule what is ready. Gives the instances that wait for a retry, each with the time of it."""
        for run, affected in self._affected.items():
            for task_id, urgent in affected.items():
                if urgent or not _must_wait(run, run.scheduler_dag.task_dict[task_id]):
                    self.candidates[run] |= dict.fromkeys(run.instances[task_id].values())
        candidates, self.candidates, self._affected = self.candidates, defaultdict(dict), defaultdict(dict)
        retries = []
        for run, instances in candidates.items():
            if run.state == "running" and (waiting := [each for each in instances if _is_due(each)]):
                waiting.sort(key=lambda each: (each.task_id, each.result.map_index))
                retries += _decide_for(run, waiting, session)
        return retries


def load_tis(instances: Iterable[Instance], session: Any) -> dict[Instance, Any]:
    by_row = {instance.row: instance for instance in instances}
    rows = session.execute(_select_by_row(), {"rows": list(by_row)}).unique() if by_row else []
    tis = {by_row[row]: ti for ti, row in rows}
    for instance, ti in tis.items():
        ti.task = instance.task
    return tis


def load_dag_run(run: LiveRun, session: Any) -> Any:
    from airflow.models.dagrun import DagRun

    dag_run = session.get(DagRun, run.id)
    dag_run.dag = run.scheduler_dag
    return dag_run


def spare_graph_walks(run: LiveRun) -> None:
    """For each task, Airflow looks for setups among all that lie above it. Most DAGs have none."""
    for task in run.scheduler_dag.tasks if not run.setups else []:
        if not hasattr(task, "partial_kwargs"):
            object.__setattr__(task, "get_upstreams_only_setups", tuple)


@functools.cache
def can_ask_about_a_few() -> bool:
    """If Airflow moves this method, every decision is a whole pass of `update_state`: slower, and as right."""
    from airflow.models.dagrun import DagRun

    method = getattr(DagRun, "_get_ready_tis", None)
    return method is not None and list(inspect.signature(method).parameters)[1:3] == ["schedulable_tis", "finished_tis"]


def _is_due(instance: Instance) -> bool:
    return instance.state in _WAITING and not (instance.fiber and not instance.fiber.ended)


def _must_wait(run: LiveRun, task: Any) -> bool:
    return task.trigger_rule in _PATIENT_RULES and any(run.unfinished[task_id] for task_id in task.upstream_task_ids)


def _decide_for(run: LiveRun, waiting: list[Instance], session: Any) -> list[tuple[Instance, Any]]:
    if not can_ask_about_a_few():
        dag_run, tis = load_dag_run(run, session), load_tis(waiting, session)
        ready = dag_run.task_instance_scheduling_decisions(session=session).schedulable_tis
    else:
        relevant = {
            task_id for each in {each.task_id: each.task for each in waiting}.values() for task_id in _judges_of(each)
        }
        finished = [
            each
            for task_id in relevant | run.setups
            for each in run.instances[task_id].values()
            if each.state in FINISHED
        ]
        tis = load_tis([*waiting, *(each for each in finished if each.finished_ti is None)], session)
        for each in finished:
            each.finished_ti = each.finished_ti or tis[each]
        dag_run = load_dag_run(run, session)
        asked = [tis[each] for each in waiting]
        ready = dag_run._get_ready_tis(asked, [each.finished_ti for each in finished], session=session)[0]
    late = [each for each in waiting if each.state == tis[each].state == "up_for_retry" and tis[each] not in ready]
    dag_run.schedule_tis(ready, session=session)
    return [(each, tis[each].next_retry_datetime()) for each in late]


def _judges_of(task: Any) -> set[str]:
    """The tasks whose states Airflow's dependency rules read when they judge `task`."""
    judges = set(task.upstream_task_ids)
    for group in task.iter_mapped_task_groups():
        judges |= {each.task_id for each in (*group.iter_tasks(), *group.iter_mapped_dependencies())}
    return judges


@functools.cache
def _select_by_row() -> Any:
    from airflow.models.taskinstance import TaskInstance
    from sqlalchemy import bindparam, literal_column, select

    row: Any = literal_column("task_instance.rowid")
    return select(TaskInstance, row).where(row.in_(bindparam("rows", expanding=True)))
