"""What is particular to Airflow 3's scheduler."""

from typing import Any

from airflow.jobs import scheduler_job_runner
from airflow.models.asset import AssetEvent
from airflow.utils.types import DagRunTriggeredByType, DagRunType

from dagtest.adapter.scheduler import BaseScheduler
from dagtest.results import RunPlan
from dagtest.versions import since


class Scheduler3(BaseScheduler):
    ASSET, EVENT, QUEUED_AS = "asset", AssetEvent, "queued"
    RESCHEDULES_OF_TASK = "ON r.ti_id = t.id"

    def _load_serialized(self, dag_id: str, session: Any) -> Any:
        return (self.job if since(3, 1, 7) else scheduler_job_runner)._get_current_dag(dag_id=dag_id, session=session)

    def _run_options(self, dag: Any, plan: RunPlan) -> dict[str, Any]:
        run_type = DagRunType("asset_triggered" if plan.kind == "asset" else plan.kind)
        if plan.logical_date is None:  # Airflow adds a random ending, which would differ from one test run to the next.
            run_id = run_type.generate_run_id(suffix=plan.run_after.isoformat())
        else:
            date = plan.run_after if since(3, 2) else plan.logical_date
            run_id = dag.timetable.generate_run_id(run_type=run_type, run_after=date, data_interval=plan.data_interval)
        cause = DagRunTriggeredByType({"scheduled": "timetable", "manual": "ui", "asset": "asset"}[plan.kind])
        options = {"logical_date": plan.logical_date, "run_id": run_id, "run_type": run_type, "triggered_by": cause}
        return options | {"run_after": plan.run_after, **(plan.partition or {})}
