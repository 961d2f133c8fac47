"""Where each Airflow version keeps the things that have moved."""

import functools
import importlib
from typing import Any

from dagtest.versions import Version, by_version

_SERIALIZED, _CONTEXT = "serialization.serialized_objects", "sdk.definitions._internal.contextmanager"
_HOMES: dict[str, dict[Version, str]] = {
    "DAG": {(2,): "models.dag", (3,): "sdk.definitions.dag"},
    "task": {(2,): "decorators", (3,): "sdk"},
    "DagContext": {(2,): "models.dag", (3,): _CONTEXT},
    "_CURRENT_CONTEXT": {(2,): "models.taskinstance", (3,): _CONTEXT},
    "XComArg": {(2,): "models.xcom_arg", (3,): "sdk.definitions.xcom_arg"},
    "BaseOperator": {(2,): "models.baseoperator", (3,): "sdk.bases.operator"},
    "SkipMixin": {(2,): "models.skipmixin", (3,): "providers.standard.utils.skipmixin"},
    "ShortCircuitOperator": {(2,): "operators.python", (3,): "providers.standard.operators.python"},
    "ExternalTaskSensor": {(2,): "sensors.external_task", (3,): "providers.standard.sensors.external_task"},
    "DagBag": {(2,): "models.dagbag", (3, 2): "dag_processing.dagbag"},
    "SerializedDAG": {(2,): _SERIALIZED, (3, 2): "serialization.definitions.dag"},
    "SerializedBaseOperator": {(2,): _SERIALIZED, (3, 2): "serialization.definitions.baseoperator"},
    "find_path_from_directory": {(2,): "utils.file", (3, 2): "_shared.module_loading.file_discovery"},
    "smart_decode_trigger_kwargs": {(3,): _SERIALIZED, (3, 2): "serialization.decoders"},
}


@functools.cache
def moved(name: str) -> Any:
    """Airflow's `name`, wherever the installed version keeps it."""
    return getattr(importlib.import_module(f"airflow.{by_version(_HOMES[name])}"), name)


def moved_target(path: str) -> dict[Version, str | None]:
    """A patch's target, for a `Class.method` whose class has moved."""
    return {first: f"airflow.{home}:{path}" for first, home in _HOMES[path.partition(".")[0]].items()}


def is_a(thing: Any, *class_names: str) -> bool:
    """`isinstance` for classes that move between packages. A mapped task counts as its operator."""
    kind = getattr(thing, "operator_class", None)
    return any(base.__name__ in class_names for base in (kind if isinstance(kind, type) else type(thing)).__mro__)
