"""Airflow 3."""

from collections.abc import Mapping
from typing import Any
from uuid import uuid4

from dagtest.adapter.base import BaseAdapter
from dagtest.adapter.names import moved
from dagtest.adapter.protocol import Scheduler
from dagtest.adapter.timetable import FIXED_DAY, is_on_assets
from dagtest.adapter.v3.channel import BUNDLE, CHANNEL_PATCHES
from dagtest.fixtures.values import Pool

_IN_SOME_CONTEXTS = ("loop", "asset_state_store")


class Airflow3(BaseAdapter):
    DATE_OPTION = "logical_date"

    def __init__(self, *args: Any) -> None:
        super().__init__(*args)
        CHANNEL_PATCHES.apply(on_import=True)

    def sample_context(self, kind_of_run: str) -> dict[str, Any]:
        from airflow.sdk import DAG, BaseOperator, Context
        from airflow.sdk.api.datamodels._generated import DagRun, TIRunContext
        from airflow.sdk.execution_time.task_runner import RuntimeTaskInstance

        def build(model: Any, **values: Any) -> Any:
            return model.model_construct(**{**dict.fromkeys(model.model_fields), "dag_id": "probe", **values})

        dates = dict.fromkeys(["logical_date", "data_interval_start", "data_interval_end"], FIXED_DAY)
        run_type = {"partitioned": "scheduled", "asset-triggered": "asset_triggered"}.get(kind_of_run, kind_of_run)
        run = build(DagRun, run_type=run_type, consumed_asset_events=[], **(dates if run_type == kind_of_run else {}))
        task = BaseOperator(task_id="probe", dag=DAG("probe", schedule=None))
        instance = build(RuntimeTaskInstance, id=uuid4(), task=task, map_index=-1)
        instance._ti_context_from_server = build(TIRunContext, dag_run=run)
        occasional = dict.fromkeys(name for name in _IN_SOME_CONTEXTS if name in Context.__annotations__)
        return occasional | dict(instance.get_template_context())

    def store_dag(self, dag: Any, *, with_next_run: bool) -> None:
        dag.relative_fileloc = dag.relative_fileloc or dag.fileloc  # A DAG built in a test has none.
        super().store_dag(dag, with_next_run=with_next_run)

    def _write(self, dag: Any, serialized: dict[str, Any]) -> None:
        from airflow.models.dagbundle import DagBundleModel
        from airflow.models.serialized_dag import SerializedDagModel
        from airflow.serialization.serialized_objects import LazyDeserializedDAG
        from airflow.utils.session import create_session

        lazy = LazyDeserializedDAG(data=serialized)
        with create_session() as session:
            if not session.get(DagBundleModel, BUNDLE):
                session.add(DagBundleModel(name=BUNDLE))
                session.flush()
            moved("SerializedDAG").bulk_write_to_db(BUNDLE, None, [lazy], session=session)
            SerializedDagModel.write_dag(lazy, bundle_name=BUNDLE, session=session)
        if is_on_assets(dag):  # It takes only events that came after it, in real time.
            for table in ("dag_schedule_asset_reference", "dag_schedule_asset_alias_reference"):
                self._database.own.execute(f"UPDATE {table} SET created_at = '1970-01-01 00:00:00.000000'")

    def start_scheduler(self, pools: Mapping[str, Pool], led_to: Mapping[int, list[int]]) -> tuple[Scheduler, Any]:
        from dagtest.adapter.v3.scheduler import Scheduler3
        from dagtest.adapter.v3.worker import Worker3

        return Scheduler3(self._database, pools, led_to), Worker3
