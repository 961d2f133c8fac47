"""What `dagtest check` needs to learn from Airflow about a DAG, without running it."""

import inspect
import signal
from collections.abc import Iterator
from contextlib import contextmanager
from datetime import UTC, datetime
from functools import cache
from pathlib import Path
from typing import Any
from unittest.mock import patch
from uuid import uuid4

from dagtest.engine.catalog import serializer
from dagtest.engine.loader import Loader
from dagtest.engine.versions import is_airflow_3, moved

# Names that only some tasks have in their context.
_OCCASIONAL = ("loop", "asset_state_store")
_DAY = datetime(2025, 1, 15, tzinfo=UTC)


def dag_files(loader: Loader) -> list[Path]:
    """The files that Airflow would import."""
    from airflow.configuration import conf
    from airflow.utils.file import might_contain_dag

    options = {"safe_mode": conf.getboolean("core", "dag_discovery_safe_mode")}
    if "conf" in inspect.signature(might_contain_dag).parameters:
        options["conf"] = conf
    files = filter(Path.is_file, loader.files())  # An editor's lock is a link to nothing.
    return [path for path in files if path.suffix == ".zip" or might_contain_dag(str(path), **options)]


def check_schemas_once() -> None:
    """Mends: each look at a param checks its schema anew, which can be most of the time that a DAG takes."""
    from jsonschema import Draft202012Validator as Validator

    real, sound = Validator.check_schema, set()

    def check_schema(schema: Any, *args: Any, **options: Any) -> None:
        if (key := repr(schema)) not in sound:
            real(schema, *args, **options)
            sound.add(key)

    Validator.check_schema = staticmethod(check_schema)


@contextmanager
def importing() -> Iterator[dict[int, Any]]:
    """Gives each DAG that is made meanwhile. Airflow 3 drops one that has the id and the task ids of another.

    Mends: Airflow 3 handles SIGSEGV in Python, so a file that crashes would spin until it timed out.
    """
    made, real = {}, signal.signal

    class Registry(set[Any]):
        def add(self, entry: Any) -> None:
            made[id(entry[0])] = entry[0]
            super().add(entry)

    with (
        patch.object(moved("DagContext"), "autoregistered_dags", Registry()),
        patch.object(signal, "signal", lambda number, handler: number == signal.SIGSEGV or real(number, handler)),
    ):
        yield made


def import_timeout(path: str) -> float:
    """The seconds that Airflow gives a file, or 0 or less for no limit."""
    from airflow import settings

    return settings.get_dagbag_import_timeout(path)


def serialize(dag: Any, *, validate: bool) -> dict[str, Any]:
    """The DAG as the scheduler would get it. Raises what the DAG processor would."""
    return serializer().to_dict(dag)["dag"] if validate else serializer().serialize_dag(dag)


def arguments(task: Any) -> dict[str, Any]:
    return getattr(task, "partial_kwargs", None) or vars(task)


def params(owner: Any) -> dict[str, Any]:
    """The default of each param of a DAG or a task, without the cost of validating it."""
    declared = {name: owner.params.get_param(name) for name in owner.params}
    return {name: param.value if param.has_value else None for name, param in declared.items()}


def templates(task: Any) -> Iterator[tuple[str, str]]:
    """Each field's name with each text in it that Airflow would render."""
    mapped = hasattr(task, "partial_kwargs")
    if not (task.operator_class if mapped else task).render_template_fields.__module__.startswith("airflow."):
        return  # The operator renders in its own way, perhaps with more names.
    expansions = [getattr(task, "expand_input", None), getattr(task, "op_kwargs_expand_input", None)]
    classic, decorated = (getattr(each, "value", []) for each in expansions)
    rows = [arguments(task), {"op_kwargs": decorated}, *(classic if isinstance(classic, list) else [classic])]
    for field in task.template_fields:
        value = [row.get(field) for row in rows if isinstance(row, dict)] if mapped else getattr(task, field, None)
        yield from ((field, text) for text in _texts(value, set()))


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


@cache
def context(kind: str) -> dict[str, Any]:
    """The context that this Airflow gives a task in that kind of run, taken from a DAG made for the purpose."""
    return _context_3(kind) if is_airflow_3() else _context_2(kind)


def _context_2(kind: str) -> dict[str, Any]:
    from airflow.models import DAG, BaseOperator, DagRun, TaskInstance
    from sqlalchemy.orm.attributes import set_committed_value

    task = BaseOperator(task_id="probe", dag=DAG("probe", schedule="@daily", start_date=_DAY))
    run_type = kind.replace("asset-", "dataset_")
    run = DagRun("probe", "probe", execution_date=_DAY, run_type=run_type, data_interval=(_DAY, _DAY))
    instance = TaskInstance(task, run_id="probe")
    set_committed_value(instance, "dag_run", run)
    return dict(instance.get_template_context().items())


def _context_3(kind: str) -> dict[str, Any]:
    from airflow.sdk import DAG, BaseOperator, Context
    from airflow.sdk.api.datamodels._generated import DagRun, TIRunContext
    from airflow.sdk.execution_time.task_runner import RuntimeTaskInstance

    def build(model: Any, **values: Any) -> Any:
        return model.model_construct(**{**dict.fromkeys(model.model_fields), "dag_id": "probe", **values})

    dates = dict.fromkeys(["logical_date", "data_interval_start", "data_interval_end"], _DAY)
    run_type = {"partitioned": "scheduled", "asset-triggered": "asset_triggered"}.get(kind, kind)
    run = build(DagRun, run_type=run_type, consumed_asset_events=[], **(dates if run_type == kind else {}))
    task = BaseOperator(task_id="probe", dag=DAG("probe", schedule=None))
    instance = build(RuntimeTaskInstance, id=uuid4(), task=task, map_index=-1)
    instance._ti_context_from_server = build(TIRunContext, dag_run=run)
    occasional = dict.fromkeys(name for name in _OCCASIONAL if name in Context.__annotations__)
    return occasional | dict(instance.get_template_context())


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
