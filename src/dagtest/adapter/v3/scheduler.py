"""What is particular to Airflow 3's scheduler."""

from datetime import datetime
from types import SimpleNamespace
from typing import Any

from airflow.executors import base_executor
from airflow.jobs import scheduler_job_runner
from airflow.models.asset import AssetEvent
from airflow.utils.session import create_session
from airflow.utils.types import DagRunTriggeredByType, DagRunType

from dagtest.adapter.database import read_time
from dagtest.adapter.rows import load_tis
from dagtest.adapter.scheduler import BaseScheduler
from dagtest.adapter.tracked import TrackedRun, TrackedTask
from dagtest.adapter.v3 import deadlines
from dagtest.errors import DagtestError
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

    def fail_for_dead_worker(self, task: TrackedTask) -> list[Any]:
        requests: list[Any] = []
        with create_session() as session:
            ti = load_tis([task], session)[task]
            # The supervisor fails a last try by itself, with no callback. The rest it leaves to the scheduler.
            if task.fiber and task.fiber.exit_code != 0 and not (since(3, 1) and ti.is_eligible_to_retry()):
                ti.set_state("failed", session=session)
                return []
            key = base_executor.TaskInstanceUuid(ti.id) if since(3, 4) else ti.key
            executor = base_executor.BaseExecutor()
            executor.callback_sink = SimpleNamespace(send=requests.append)
            executor.event_buffer[key] = "failed", None
            self.job._process_executor_events(executor, session)
        return requests

    def _start_backfill(self, dag: Any, infos: list[Any], conf: Any) -> None:
        from airflow.models.backfill import ReprocessBehavior, _create_backfill

        self._ask("UPDATE backfill SET completed_at = created_at")  # The test's earlier ones.
        first, last = (info.logical_date or info.partition_date for info in (infos[0], infos[-1]))
        options = {"max_active_runs": 10, "reverse": False, "reprocess_behavior": ReprocessBehavior.FAILED}
        options |= {"triggering_user_name": None} if since(3, 1) else {}
        try:
            _create_backfill(dag_id=dag.dag_id, from_date=first, to_date=last, dag_run_conf=conf or None, **options)
        except Exception as error:
            raise DagtestError(f"Airflow refuses this backfill of DAG {dag.dag_id!r}: {error}") from None

    def _clear(self, run: TrackedRun, task_ids: list[str] | None) -> None:
        run.scheduler_dag.clear(task_ids=task_ids, run_id=run.run_id)
        for task_id in (task_ids or run.dag.task_ids) if since(3, 4) else ():  # The button's API does this.
            of_task = "dag_id = ? AND run_id = ? AND task_id = ?"
            self._ask(f"DELETE FROM task_state_store WHERE {of_task}", [run.dag_id, run.run_id, task_id])

    def alert_times(self, run: TrackedRun) -> list[datetime]:
        if not getattr(run.dag, "deadline", None):
            return []
        waiting = f"SELECT deadline_time FROM deadline WHERE dagrun_id = ? AND {deadlines.NOT_MISSED}"
        return [read_time(moment) for [moment] in self._ask(waiting, [run.id])]

    def due_alerts(self, run: TrackedRun) -> list[Any]:
        return deadlines.miss(run)

    def has_alerts(self, run: TrackedRun, moment: datetime) -> bool:
        return moment in self.alert_times(run)
