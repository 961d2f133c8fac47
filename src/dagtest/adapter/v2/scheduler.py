"""What is particular to Airflow 2's scheduler."""

from datetime import UTC, datetime
from typing import Any

from airflow.configuration import conf as settings
from airflow.models.dataset import DatasetEvent
from airflow.utils.types import DagRunType

from dagtest.adapter.scheduler import BaseScheduler
from dagtest.adapter.tracked import TrackedRun, TrackedTask
from dagtest.errors import DagtestError
from dagtest.results import FAILED_STATES, RunPlan

CHECK_SLAS = object()


class Scheduler2(BaseScheduler):
    ASSET, EVENT, QUEUED_AS = "dataset", DatasetEvent, "running"
    RESCHEDULES_OF_TASK = "USING (dag_id, run_id, task_id, map_index)"
    _backfill: tuple[Any, list[Any], Any] | None = None  # The DAG, the dates that are still to run, and the conf.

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

    def _start_backfill(self, dag: Any, infos: list[Any], conf: Any) -> None:
        for task in (each for each in dag.tasks if each.end_date and each.end_date < infos[-1].logical_date):
            raise DagtestError(
                f"Airflow 2 never finishes this backfill of DAG {dag.dag_id!r}: it schedules task {task.task_id!r} "
                f"after its end_date, {task.end_date}, and then does not run it."
            )
        self._backfill = dag, infos, conf
        self.start_runs(datetime.now(UTC))

    def start_runs(self, now: datetime) -> datetime | None:
        """The backfill command runs max_active_runs dates at a time, and stops after a batch in which a task failed."""
        runs = [run for run in self.runs.values() if run.result.run_type == "backfill"] if self._backfill else []
        if self._backfill and not any(run.is_open for run in runs):
            dag, infos, conf = self._backfill
            if any(task.state in FAILED_STATES for run in runs[-dag.max_active_runs :] for task in run.all_tasks()):
                infos.clear()
            for info in infos[: dag.max_active_runs]:
                self.create_run(
                    dag.dag_id, RunPlan("backfill", info.run_after, info.logical_date, info.data_interval), conf
                )
            del infos[: dag.max_active_runs]
        return super().start_runs(now)

    def _clear(self, run: TrackedRun, task_ids: list[str] | None) -> None:
        date = run.result.logical_date
        # The scheduler never starts a backfill's run. Its command, run again, would.
        state = "running" if run.result.run_type == "backfill" else "queued"
        run.scheduler_dag.clear(task_ids, date, date, include_subdags=False, dag_run_state=state)

    def alert_times(self, run: TrackedRun) -> list[datetime]:
        """The DAG processor looks for missed SLAs for as long as the scheduler has a run of the DAG in hand."""
        slas = {task.sla for task in run.dag.tasks if task.sla}
        is_looked_at = run.dag.timetable.periodic and run.result.run_type != "backfill" and run.result.data_interval
        if not (slas and is_looked_at and settings.getboolean("core", "check_slas")):
            return []
        return [datetime.now(UTC), *(is_looked_at.end + sla for sla in slas if run.state == "running")]

    def due_alerts(self, run: TrackedRun) -> list[Any]:
        return [CHECK_SLAS]

    def has_alerts(self, run: TrackedRun, moment: datetime) -> bool:
        return run.state == "running" or (not run.is_open and moment <= datetime.now(UTC))
