"""Where each Airflow version keeps the things that have moved."""

import functools
import importlib
import re
import sys
from importlib.metadata import PackageNotFoundError, version
from typing import Any

from dagtest.errors import DagtestError

OLDEST, NEWEST = (2, 10), (3, 4)

# Newest home first.
_HOMES = {
    "DAG": ["airflow.sdk.definitions.dag", "airflow.models.dag"],
    "DagContext": ["airflow.sdk.definitions._internal.contextmanager", "airflow.models.dag"],
    "_CURRENT_CONTEXT": ["airflow.sdk.definitions._internal.contextmanager", "airflow.models.taskinstance"],
    "XComArg": ["airflow.sdk.definitions.xcom_arg", "airflow.models.xcom_arg"],
    "DagBag": ["airflow.dag_processing.dagbag", "airflow.models.dagbag"],
    "SerializedDAG": ["airflow.serialization.definitions.dag", "airflow.serialization.serialized_objects"],
    "find_path_from_directory": ["airflow._shared.module_loading.file_discovery", "airflow.utils.file"],
    "smart_decode_trigger_kwargs": ["airflow.serialization.decoders", "airflow.serialization.serialized_objects"],
    "coerce_to_core_timetable": ["airflow.serialization.encoders"],
    "DagSerialization": ["airflow.serialization.serialized_objects"],
    "_register_deserialization_allowed_classes": ["airflow.sdk.execution_time.task_runner"],
}


@functools.cache
def installed() -> tuple[int, ...]:
    """Airflow's major and minor version, found without importing it."""
    for distribution in ("apache-airflow-core", "apache-airflow"):
        try:
            found = version(distribution)
        except PackageNotFoundError:
            continue
        if (numbers := tuple(map(int, re.findall(r"\d+", found)[:2]))) < OLDEST:
            raise DagtestError(f"dagtest needs Airflow {OLDEST[0]}.{OLDEST[1]} or later, and this is Airflow {found}.")
        return numbers
    raise DagtestError(f"dagtest needs Airflow, and {sys.executable} has none. Install the version that you deploy.")


def is_airflow_3() -> bool:
    return installed() >= (3,)


@functools.cache
def moved(name: str) -> Any:
    """Airflow's `name`, wherever this version keeps it, or None if it has none."""
    for home in _HOMES[name]:
        try:
            found = getattr(importlib.import_module(home), name, None)
        except ModuleNotFoundError as error:
            if not home.startswith(error.name or "?"):
                raise
        else:
            if found is not None:
                return found
    return None


def is_a(thing: Any, *class_names: str) -> bool:
    """`isinstance` for classes that move between packages. A mapped task counts as its operator."""
    kind = getattr(thing, "operator_class", None)
    return any(base.__name__ in class_names for base in (kind if isinstance(kind, type) else type(thing)).__mro__)
