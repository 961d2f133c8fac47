"""A DAG's structure as plain data, in words that are the same on every Airflow version."""

from datetime import timedelta
from typing import Any

from dagtest.adapter.names import is_a
from dagtest.adapter.structure import arguments, is_mapped_operator
from dagtest.adapter.timetable import core_timetable, is_on_assets
from dagtest.versions import since

_USUAL = {"max_active_runs": 16, "trigger_rule": "all_success", "pool": "default_pool"}


def snapshot(dag: Any) -> dict[str, Any]:
    """Whatever is unset, or as Airflow has it by default, is left out."""
    head = {"schedule": _schedule(dag), "catchup": bool(dag.catchup)}
    tasks = {task_id: _task(task) for task_id, task in sorted(dag.task_dict.items())}
    return head | _unusual(max_active_runs=dag.max_active_runs, dagrun_timeout=dag.dagrun_timeout, tasks=tasks)


def _task(task: Any) -> dict[str, Any]:
    timeout = arguments(task).get("timeout") if is_a(task, "BaseSensorOperator") else None
    return _unusual(
        operator=task.operator_name,
        mapped=is_mapped_operator(task),
        trigger_rule=getattr(task.trigger_rule, "value", task.trigger_rule),
        **{name: getattr(task, name) for name in ("depends_on_past", "pool", "retries", "execution_timeout")},
        retry_delay=task.retries and task.retry_delay,
        timeout=timedelta(seconds=timeout) if isinstance(timeout, int | float) else timeout,
        inlets=sorted(map(_asset, task.inlets or ())),
        outlets=sorted(map(_asset, task.outlets or ())),
        downstream=sorted(task.downstream_task_ids),
    )


def _unusual(**values: Any) -> dict[str, Any]:
    kept = {name: value for name, value in values.items() if value and value != _USUAL.get(name)}
    return {name: value if type(value) in (bool, int, list, dict) else str(value) for name, value in kept.items()}


def _schedule(dag: Any) -> str:
    from airflow.configuration import conf

    timetable, parts = core_timetable(dag), []
    if is_on_assets(dag):
        parts = [f"assets {_asset(timetable.asset_condition if since(3) else timetable.dataset_condition)}"]
        if not (timetable := getattr(timetable, "timetable", None)):
            return parts[0]
    # The timetable that a plain cron line or timedelta gets depends on the version, so only another one is named.
    plain = {"NullTimetable", "OnceTimetable", "ContinuousTimetable"}
    for kind in ("Cron", "Delta"):
        has_intervals = conf.getboolean("scheduler", f"create_{kind.lower()}_data_intervals", fallback=True)
        plain.add(f"{kind}{'DataInterval' if has_intervals else 'Trigger'}Timetable")
    details = {getattr(getattr(timetable, "_timezone", None), "name", "UTC"), type(timetable).__name__}
    return " or ".join([", ".join([str(timetable.summary), *sorted(details - plain - {"UTC"})]), *parts])


def _asset(thing: Any) -> str:
    if hasattr(thing, "objects") and not is_a(thing, "DatasetAlias", "AssetAlias", "_DatasetAliasCondition"):
        parts = sorted(map(_asset, thing.objects))
        joined = (" | " if type(thing).__name__.endswith("Any") else " & ").join(parts)
        return f"({joined})" if parts[1:] else joined
    labels = (str(label).rstrip("/") for name in ("name", "uri") if (label := getattr(thing, name, None)))
    return " at ".join(dict.fromkeys(labels)) or type(thing).__name__
