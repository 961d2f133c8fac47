"""A small DAG whose run imports and compiles what most runs need."""

import importlib
from datetime import UTC, datetime
from typing import Any

from dagtest.engine.versions import is_airflow_3, moved


def small_dag() -> Any:
    task = importlib.import_module("airflow.sdk" if is_airflow_3() else "airflow.decorators").task
    with moved("DAG")("dagtest_warm_up", start_date=datetime(2025, 1, 1, tzinfo=UTC), schedule="@daily") as dag:
        step = task(_step)
        step(step(1))
    return dag


def _step(number: int) -> int:
    return number + 1
