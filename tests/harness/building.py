"""Building blocks for DAGs that tests build, on every Airflow version."""

from datetime import UTC, datetime, timedelta

from airflow import __version__
from airflow.providers.common.compat.sdk import DAG, BaseHook, BaseOperator, Param, Variable, get_current_context, task

AIRFLOW_3 = __version__.startswith("3")
if AIRFLOW_3:
    from airflow.providers.standard.operators.bash import BashOperator
    from airflow.providers.standard.operators.empty import EmptyOperator
    from airflow.providers.standard.operators.latest_only import LatestOnlyOperator
    from airflow.providers.standard.operators.trigger_dagrun import TriggerDagRunOperator
    from airflow.providers.standard.sensors.external_task import ExternalTaskSensor
    from airflow.sdk import Asset
else:
    from airflow.datasets import Dataset as Asset
    from airflow.operators.bash import BashOperator
    from airflow.operators.empty import EmptyOperator
    from airflow.operators.latest_only import LatestOnlyOperator
    from airflow.operators.trigger_dagrun import TriggerDagRunOperator
    from airflow.sensors.external_task import ExternalTaskSensor

__all__ = [
    "Asset",
    "BaseHook",
    "BaseOperator",
    "BashOperator",
    "EmptyOperator",
    "ExternalTaskSensor",
    "LatestOnlyOperator",
    "Param",
    "TriggerDagRunOperator",
    "Variable",
    "get_current_context",
    "task",
]

START = datetime(2025, 1, 1, tzinfo=UTC)
HOUR = timedelta(hours=1)


def new_dag(dag_id="sample", schedule=None, **options):
    return DAG(dag_id, schedule=schedule, **{"start_date": START, "catchup": False} | options)


def dag_of(function, dag_options=None, **task_options):
    """A DAG whose one task, `it`, calls `function`."""
    with new_dag(**dag_options or {}) as dag:
        task(task_id="it", **task_options)(function)()
    return dag


def nothing():
    pass


def done(task_id="done", **options):
    return task(task_id=task_id, **options)(lambda *_: task_id)


def boom(task_id="boom", **options):
    def explode():
        raise RuntimeError("kaboom")

    return task(task_id=task_id, **options)(explode)


def never(**options):
    return task.sensor(task_id="never", **options)(lambda: False)()
