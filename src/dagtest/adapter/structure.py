"""A DAG's tasks, edges and schedule, as plain data."""

import functools
import sys
from pathlib import Path
from typing import Any

from dagtest.adapter.names import is_a, moved
from dagtest.adapter.timetable import core_timetable, is_on_assets
from dagtest.project import Project
from dagtest.results import DagShape, TaskShape
from dagtest.versions import since

BRANCHES = ("BranchMixIn", "BaseBranchOperator", "BranchSQLOperator")
SHORT_CIRCUITS = ("ShortCircuitOperator",)


def edges(dag: Any) -> dict[str, list[str]]:
    """Each task's id, with the sorted ids of the tasks directly downstream of it."""
    return {task.task_id: sorted(task.downstream_task_ids) for task in dag.tasks}


def shape(dag: Any, project: Project) -> DagShape:
    path = Path(dag.fileloc)
    tasks, below = {}, edges(dag)
    for task in dag.tasks:
        rule = getattr(task.trigger_rule, "value", task.trigger_rule)
        mapped = is_mapped_operator(task) or task.get_closest_mapped_task_group() is not None
        groups = _group_ids(task.task_group)
        tasks[task.task_id] = TaskShape(task.operator_name, below[task.task_id], rule, mapped, ways_out(task), groups)
    file = project.relative(path) if path.is_relative_to(project.dags) else None
    return DagShape(dag.dag_id, file, _schedule_text(dag), tasks)


def _group_ids(group: Any) -> list[str]:
    return [] if group is None or group.is_root else [*_group_ids(group.parent_group), group.group_id]


def _schedule_text(dag: Any) -> str:
    """With what the summary leaves out: the same cron text means other runs under another timetable or zone."""
    timetable = core_timetable(dag)
    if is_on_assets(dag):
        condition = timetable.asset_condition if since(3) else timetable.dataset_condition
        times = [timetable.timetable.summary] if hasattr(timetable, "timetable") else []
        return " or ".join([*times, f"assets {_condition_text(condition)}"])
    if not timetable.can_be_scheduled:
        return str(timetable.summary)
    details = [type(timetable).__name__, getattr(getattr(timetable, "_timezone", None), "name", None)]
    return f"{timetable.summary} ({', '.join(filter(None, details))})"


def _condition_text(condition: Any) -> str:
    if not hasattr(condition, "objects"):
        return getattr(condition, "uri", None) or condition.name
    parts = [_condition_text(each) for each in condition.objects]
    joined = (" | " if type(condition).__name__.endswith("Any") else " & ").join(parts)
    return f"({joined})" if parts[1:] else joined


def is_mapped_operator(task: Any) -> bool:
    """Whether it was made with `.expand()`."""
    return hasattr(task, "partial_kwargs")


def file_of(dag: Any) -> Path:
    return _real_path(dag.fileloc)


def defining_file(code: Any) -> Path:
    """Of a function or a class. The root folder, if its module has no file."""
    return _real_path(getattr(sys.modules.get(code.__module__), "__file__", None) or "/")


@functools.lru_cache(maxsize=1024)
def _real_path(path: str) -> Path:
    return Path(path).resolve()


def arguments(task: Any) -> dict[str, Any]:
    return task.partial_kwargs if is_mapped_operator(task) else vars(task)


def ways_out(task: Any) -> list[str]:
    if not task.downstream_task_ids:
        return []
    if is_a(task, *SHORT_CIRCUITS):
        return ["continue", "skip"]
    below = task.downstream_list if is_a(task, *BRANCHES) else []
    return sorted(each.task_id for each in below if not each.is_teardown)


def argument_sources(task: Any) -> set[str]:
    values = [arguments(task).get(name) for name in task.template_fields]
    return {source.task_id for source, _ in moved("XComArg").iter_xcom_references(values)}


def expansion_sources(task: Any) -> list[Any]:
    mapped = [task] if is_mapped_operator(task) else []
    return [source for each in (*mapped, *task.iter_mapped_task_groups()) for source in each.iter_mapped_dependencies()]
