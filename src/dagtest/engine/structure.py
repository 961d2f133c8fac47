"""A DAG's tasks, edges and schedule, as plain data."""

from pathlib import Path
from typing import Any

from dagtest.engine.timetable import core_timetable
from dagtest.engine.versions import is_a
from dagtest.project import Project
from dagtest.results import DagShape, TaskShape

BRANCHES = ("BranchMixIn", "BaseBranchOperator", "BranchSQLOperator")
SHORT_CIRCUITS = ("ShortCircuitOperator",)


def edges(dag: Any) -> dict[str, list[str]]:
    """Each task's id, with the sorted ids of the tasks directly downstream of it."""
    return {task.task_id: sorted(task.downstream_task_ids) for task in dag.tasks}


def shape(dag: Any, project: Project) -> DagShape:
    path = Path(dag.fileloc)
    tasks = {
        task.task_id: TaskShape(
            operator=task.operator_name,
            downstream=sorted(task.downstream_task_ids),
            trigger_rule=getattr(task.trigger_rule, "value", task.trigger_rule),
            mapped=is_mapped(task),
            ways=ways_out(task),
        )
        for task in dag.tasks
    }
    file = project.relative(path) if path.is_relative_to(project.dags) else None
    return DagShape(dag.dag_id, file, str(core_timetable(dag).summary), tasks)


def is_mapped(task: Any) -> bool:
    return hasattr(task, "partial_kwargs") or task.get_closest_mapped_task_group() is not None


def ways_out(task: Any) -> list[str]:
    if not task.downstream_task_ids:
        return []
    if is_a(task, *SHORT_CIRCUITS):
        return ["continue", "skip"]
    return (
        sorted(each.task_id for each in task.downstream_list if not each.is_teardown) if is_a(task, *BRANCHES) else []
    )
