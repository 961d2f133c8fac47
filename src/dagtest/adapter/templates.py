"""The templates and params of a DAG, read without running it."""

import inspect
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path
from typing import Any

from dagtest.adapter.names import is_a
from dagtest.adapter.structure import arguments, is_mapped_operator


def params(owner: Any) -> dict[str, Any]:
    """The default of each param of a DAG or a task, without the cost of validating it."""
    declared = {name: owner.params.get_param(name) for name in owner.params}
    return {name: param.value if param.has_value else None for name, param in declared.items()}


def templates(task: Any) -> Iterator[tuple[str, str]]:
    """Each field's name with each text in it that Airflow would render."""
    mapped = is_mapped_operator(task)
    if not (task.operator_class if mapped else task).render_template_fields.__module__.startswith("airflow."):
        return  # The operator renders in its own way, perhaps with more names.
    expansions = [getattr(task, "expand_input", None), getattr(task, "op_kwargs_expand_input", None)]
    classic, decorated = (getattr(each, "value", []) for each in expansions)
    rows = [arguments(task), {"op_kwargs": decorated}, *(classic if isinstance(classic, list) else [classic])]
    for field in task.template_fields:
        value = [row.get(field) for row in rows if isinstance(row, dict)] if mapped else getattr(task, field, None)
        yield from ((field, text) for text in _texts(value, set()))


def notifiers(owner: Any) -> Iterator[tuple[str, str, Any, list[str]]]:
    """For a task or a DAG: each field and text that a notifier renders, the notifier, and the names that it adds."""
    for event in ("execute", "success", "failure", "retry", "skipped"):
        given: Any = getattr(owner, f"on_{event}_callback", None)
        added = ["reason"] if is_a(owner, "DAG") else ["exception"] * (event not in ("execute", "success"))
        for each in given if isinstance(given, list | tuple) else [given]:
            steps = (getattr(each, name) for name in ("__call__", "_update_context", "render_template_fields"))
            if is_a(each, "BaseNotifier") and all(step.__module__.startswith("airflow.") for step in steps):
                for field in each.template_fields:
                    for text in _texts(getattr(each, field, None), set()):
                        yield f"{field} of its on_{event}_callback", text, each, [*added, *each.template_fields]


def work_as_text(task: Any) -> str:
    """A task's templated arguments, its function's source, and the text and functions that this names."""
    given = arguments(task)
    parts = [f"{field} {text}" for field in task.template_fields for text in _texts(given.get(field), set())]
    if inspect.isfunction(function := getattr(task, "python_callable", given.get("python_callable"))):
        with suppress(OSError, ValueError):
            names = inspect.getclosurevars(function)
            used = [function, *names.globals.values(), *names.nonlocals.values()]
            parts += [str(each) for each in used if isinstance(each, str | Path)]
            parts += map(inspect.getsource, filter(inspect.isfunction, used))
    return "\n".join(parts)


def run_kinds(dag: Any) -> list[str]:
    """The kinds of run that the DAG gets. Any DAG can be triggered by hand."""
    names = " ".join(base.__name__ for base in type(dag.timetable).__mro__)
    if not dag.timetable.can_be_scheduled:
        return ["manual"]
    if "Partition" in names:
        return ["partitioned", "manual"]
    if "AssetTriggered" in names or "DatasetTriggered" in names:
        return ["asset-triggered", *(["scheduled"] if "OrTime" in names else []), "manual"]
    return ["scheduled", "manual"]


def _texts(value: Any, seen: set[int]) -> Iterator[str]:
    """As Airflow walks a field. What has `resolve` is a result of a task, a param or a literal."""
    if isinstance(value, str):
        yield value
    elif id(value) not in seen and not hasattr(type(value), "resolve"):
        seen = seen | {id(value)}
        if not isinstance(value, dict | list | tuple | set):
            value = [getattr(value, field, None) for field in getattr(type(value), "template_fields", ())]
        for each in value.values() if isinstance(value, dict) else value:
            yield from _texts(each, seen)
