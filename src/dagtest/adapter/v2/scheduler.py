"""What is particular to Airflow 2's scheduler."""

from typing import Any

from airflow.models.dataset import DatasetEvent
from airflow.utils.types import DagRunType

from dagtest.adapter.scheduler import BaseScheduler
from dagtest.adapter.tracked import TrackedTask
from dagtest.results import RunPlan


class Scheduler2(BaseScheduler):
    ASSET, EVENT, QUEUED_AS = "dataset", DatasetEvent, "running"
    RESCHEDULES_OF_TASK = "USING (dag_id, run_id, task_id, map_index)"

    def _load_serialized(self, dag_id: str, session: Any) -> Any:
        return self.job.dagbag.get_dag(dag_id, session=session)

    def _run_options(self, dag: Any, plan: RunPlan) -> dict[str, Any]:
        run_type, date = DagRunType("dataset_triggered" if plan.kind == "asset" else plan.kind), plan.logical_date
        run_id = dag.timetable.generate_run_id(run_type=run_type, logical_date=date, data_interval=plan.data_interval)
        by_hand = plan.kind == "manual"
        return {"execution_date": date, "run_id": run_id, "run_type": run_type, "external_trigger": by_hand}

    def fail_for_dead_worker(self, task: TrackedTask) -> list[Any]:
        """The DAG processor does it all, with the real operator."""
        return [str(task.result.error)]
