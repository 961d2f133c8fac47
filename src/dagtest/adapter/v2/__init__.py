"""Airflow 2."""

import atexit
from collections.abc import Mapping
from typing import Any

from dagtest.adapter.base import BaseAdapter
from dagtest.adapter.protocol import Scheduler
from dagtest.adapter.timetable import FIXED_DAY
from dagtest.fixtures.values import Pool
from dagtest.patching import Patch, after_import

_TO_DICT = "airflow.serialization.serialized_objects:SerializedDAG.to_dict"
_SERIALIZED = Patch(_TO_DICT, "That has just been done.", lambda done, _: lambda _: done, is_shortcut=True)


class Airflow2(BaseAdapter):
    DATE_OPTION = "execution_date"

    def __init__(self, *args: Any) -> None:
        super().__init__(*args)
        after_import("airflow", _keep_connections_open)

    def sample_context(self, kind_of_run: str) -> dict[str, Any]:
        from airflow.models import DAG, BaseOperator, DagRun, TaskInstance
        from sqlalchemy.orm.attributes import set_committed_value

        task = BaseOperator(task_id="probe", dag=DAG("probe", schedule="@daily", start_date=FIXED_DAY))
        run_type = kind_of_run.replace("asset-", "dataset_")
        run = DagRun("probe", "probe", execution_date=FIXED_DAY, run_type=run_type, data_interval=(FIXED_DAY,) * 2)
        instance = TaskInstance(task, run_id="probe")
        set_committed_value(instance, "dag_run", run)
        return dict(instance.get_template_context().items())

    def _write(self, dag: Any, serialized: dict[str, Any]) -> None:
        from airflow.models.dag import DAG
        from airflow.models.serialized_dag import SerializedDagModel
        from airflow.utils.session import create_session

        with create_session() as session, _SERIALIZED.apply(serialized):
            SerializedDagModel.write_dag(dag, session=session)
            DAG.bulk_write_to_db([dag], session=session)

    def start_scheduler(self, pools: Mapping[str, Pool], led_to: Mapping[int, list[int]]) -> tuple[Scheduler, Any]:
        from dagtest.adapter.v2.scheduler import Scheduler2
        from dagtest.adapter.v2.worker import Worker2

        return Scheduler2(self._database, pools, led_to), Worker2


def _keep_connections_open(airflow: Any) -> None:
    """It would connect anew for each session, and SQLite would read the schema each time."""
    from sqlalchemy.pool import QueuePool

    airflow.settings.configure_orm(pool_class=QueuePool)
    atexit.unregister(airflow.settings.dispose_orm)  # It imports the web server, only to close its sessions.
