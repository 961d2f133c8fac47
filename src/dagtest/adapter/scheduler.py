"""Airflow's own scheduler, with its methods called one by one. `protocol.Scheduler` says what each is for."""

import math
from abc import ABC, abstractmethod
from collections.abc import Iterable, Iterator, Mapping
from datetime import datetime
from typing import Any

from airflow.configuration import conf as settings
from airflow.jobs.job import Job
from airflow.jobs.scheduler_job_runner import SchedulerJobRunner
from airflow.models.dagrun import DagRun
from airflow.utils.session import create_session

from dagtest.adapter.database import MetadataDatabase, read_time, stored_time
from dagtest.adapter.effects import note_effects
from dagtest.adapter.names import is_a
from dagtest.adapter.readiness import Readiness
from dagtest.adapter.rows import Rows, load_dag_run, load_tis
from dagtest.adapter.structure import arguments
from dagtest.adapter.tracked import FINISHED, UNDER_WAY, Limit, TrackedRun, TrackedTask
from dagtest.errors import DagtestError
from dagtest.fixtures.values import Pool
from dagtest.patching import PatchGroup, skips
from dagtest.results import Interval, Run, RunPlan
from dagtest.versions import since

_NO_EXECUTOR = PatchGroup()


for _name, _none in {"get_default_executor": None, "init_executors": [None]}.items():
    _target = f"airflow.executors.executor_loader:ExecutorLoader.{_name}"
    _NO_EXECUTOR.append(skips(_target, "The project's executor may need a broker or a cluster.", _none))
_NO_TIMED_RUNS = skips(
    "airflow.jobs.scheduler_job_runner:SchedulerJobRunner._create_dag_runs", "The test says which runs are made."
)


class BaseScheduler(Rows, Readiness, ABC):
    ASSET: str  # This version's word for an asset, as its tables have it.
    EVENT: Any  # Its class for an asset's event.
    QUEUED_AS: str  # The state in which its worker expects a task.
    RESCHEDULES_OF_TASK: str  # How `task_reschedule` joins `task_instance`.

    def __init__(self, database: MetadataDatabase, pools: Mapping[str, Pool]) -> None:
        with _NO_EXECUTOR.apply():
            self.job = SchedulerJobRunner(Job())
        _NO_TIMED_RUNS.apply(to=self.job)
        Rows.__init__(self, database)
        Readiness.__init__(self)
        note_effects(database)
        stored = self._ask("SELECT pool, slots, include_deferred FROM slot_pool")
        self._pools = {name: Pool(*size) for name, *size in stored} | dict(pools)
        self._other_pools = Pool(0 if pools else -1)  # A project with no list of pools has said nothing of them.
        self._parallelism = settings.getint("core", "parallelism") or math.inf
        self._asset_queues = [f"{self.ASSET}_dag_run_queue", *["partitioned_asset_key_log"] * since(3, 2)]
        self._serialized: dict[int, Any] = {}
        for table in self._asset_queues:
            database.watch(table, "created_at")

    @abstractmethod
    def _load_serialized(self, dag_id: str, session: Any) -> Any: ...

    @abstractmethod
    def _run_options(self, dag: Any, plan: RunPlan) -> dict[str, Any]:
        """For `create_dagrun`. The first is the logical date, under this version's name for it."""

    def create_run(self, dag: Any, plan: RunPlan, conf: Any, now: datetime, led_to: Mapping[int, list[int]]) -> int:
        with create_session() as session:
            serialized = self._load_serialized(dag.dag_id, session)
            options = self._run_options(serialized, plan) | {"data_interval": plan.data_interval, "state": "running"}
            same = f"SELECT id FROM dag_run WHERE dag_id = ? AND (run_id = ? OR {next(iter(options))} = ?)"
            date = plan.logical_date and stored_time(plan.logical_date)
            for [replaced] in self._ask(same, [dag.dag_id, options["run_id"], date]).fetchall():
                for each in (replaced, *led_to.get(replaced, [])):
                    self._ask("DELETE FROM dag_run WHERE id = ?", [each])
            try:
                dag_run = serialized.create_dagrun(**options, conf=conf, start_date=now, session=session)
            except Exception as error:
                if is_a(error, "ParamValidationError") or str(error).startswith("Invalid input for param"):
                    raise DagtestError(f"The conf does not fit the params of DAG {dag.dag_id!r}. {error}") from None
                raise
            if plan.kind == "asset":  # Such a run always has events: here, one for each asset of its schedule.
                session.commit()
                assets = f"SELECT {self.ASSET}_id FROM dag_schedule_{self.ASSET}_reference WHERE dag_id = ? ORDER BY 1"
                for [asset_id] in self._ask(assets, [dag.dag_id]).fetchall():
                    event = self.EVENT(**{f"{self.ASSET}_id": asset_id}, timestamp=now, extra={})
                    getattr(dag_run, f"consumed_{self.ASSET}_events").append(event)
        self._serialized[dag_run.id] = serialized
        return dag_run.id

    def track(self, run_id: int, dag: Any, parent: TrackedRun | None) -> TrackedRun:
        with create_session() as session:
            row = session.get(DagRun, run_id)
            serialized = self._serialized.pop(run_id, None) or self._load_serialized(dag.dag_id, session)
        due = max(filter(None, (row.logical_date, row.run_after if since(3) else None)))
        interval = row.data_interval_start and Interval(row.data_interval_start, row.data_interval_end)
        result = Run(dag.dag_id, getattr(row.run_type, "value", row.run_type), "new", row.logical_date, interval, due)
        run = TrackedRun(run_id, result, row.run_id, due, parent, dag.dagrun_timeout, dag, serialized)
        run.setups = frozenset(each.task_id for each in serialized.tasks if each.is_setup)
        run.has_mapped_tasks = any(each.get_needs_expansion() for each in serialized.tasks)
        self._add(run)
        return run

    def task_ids(self, run: TrackedRun) -> set[str]:
        of_run = "SELECT task_id FROM task_instance WHERE dag_id = ? AND run_id = ?"
        return {task_id for [task_id] in self._ask(of_run, [run.dag_id, run.run_id])}

    def pass_over(self, run: TrackedRun, task_ids: Iterable[str]) -> None:
        succeed = "UPDATE task_instance SET state = 'success' WHERE dag_id = ? AND run_id = ? AND task_id = ?"
        for task_id in task_ids:
            self._ask(succeed, [run.dag_id, run.run_id, task_id])

    def fail_runs(self, runs: Iterable[TrackedRun]) -> None:
        for run in runs:
            self._ask("UPDATE dag_run SET state = 'failed' WHERE id = ? AND state IN ('queued', 'running')", [run.id])

    def has_asset_events(self) -> bool:
        return any([self._touched.pop(table, None) for table in self._asset_queues])  # noqa: C419

    def changed_runs(self) -> Iterator[TrackedRun]:
        for run in super().changed_runs():
            if run.state == "running":
                self._consider_all(run)
            yield run

    def changed_tasks(self) -> Iterator[tuple[TrackedTask, str | None]]:
        for task, before in super().changed_tasks():
            if task.state in FINISHED:
                self._consider_below(task, self.runs.values())
            yield task, before

    def limits_on(self, task: TrackedTask) -> list[Limit]:
        run, operator = task.run, task.serialized
        slots, counts_deferred = self._pools.get(task.pool, self._other_pools)
        pool = f"pool {task.pool!r}" + ", which is not in the project's list of pools" * (task.pool not in self._pools)
        limits = [
            Limit("parallelism", None, self._parallelism),
            Limit(pool, None, math.inf if slots < 0 else slots, task.pool_slots, counts_deferred),
            Limit("max_active_tasks", run if since(3) else run.dag_id, run.dag.max_active_tasks),
        ]
        for name, scope in (("max_active_tis_per_dag", run.dag_id), ("max_active_tis_per_dagrun", run)):
            if (most := getattr(operator, name)) is not None:
                limits.append(Limit(name, (scope, task.task_id), most, counts_deferred=since(3, 2, 1)))
        return limits

    def queue(self, task: TrackedTask, now: datetime) -> None:
        self._ask(
            "UPDATE task_instance SET state = :state, queued_dttm = :now, end_date = NULL, start_date = "
            "CASE WHEN next_method IS NULL AND :state = 'running' THEN :now ELSE start_date END WHERE rowid = :row",
            {"state": self.QUEUED_AS, "now": stored_time(now), "row": task.row},
        )

    def end_of_wait(self, task: TrackedTask) -> datetime | None:
        ask = "SELECT trigger_timeout FROM task_instance WHERE rowid = ?"
        if task.state == "up_for_reschedule":
            ask = f"SELECT reschedule_date FROM task_instance t JOIN task_reschedule r {self.RESCHEDULES_OF_TASK}"
            ask += " WHERE t.rowid = ? ORDER BY r.id DESC LIMIT 1"
        return next((read_time(moment) for [moment] in self._ask(ask, [task.row]) if moment), None)

    def time_out_wait(self, task: TrackedTask) -> None:
        (self.job.check_trigger_timeouts if task.state == "deferred" else self.job.check_awaiting_input_timeouts)()

    def has_a_deadline(self, task: TrackedTask) -> bool:
        operator = task.operator
        if task.run.timeout or task.state == "up_for_retry" or (operator.execution_timeout and task.state == "running"):
            return True
        if is_a(operator, "BaseSensorOperator"):
            default = settings.getfloat("sensors", "default_timeout")
            return arguments(operator).get("timeout", default) != default
        if task.state == "running":
            return not is_a(operator, "TriggerDagRunOperator")
        return task.state == "deferred" and self.end_of_wait(task) is not None

    def why_waiting(self, task: TrackedTask) -> str | None:
        if task.state == "awaiting_input" or (task.state == "deferred" and is_a(task.operator, "HITLOperator")):
            return "waits for a person's input or approval"
        if task.state == "deferred":
            return f"is deferred and still waits for its trigger {task.trigger_class}"
        if task.state in UNDER_WAY:
            fields = ", ".join(f"{name}={value!r:.60}" for name, value in task.result.rendered.items() if value)
            return f"is {task.state} and still waits for its {task.operator.operator_name}({fields})"
        with create_session() as session:
            ti = load_tis([task], session)[task]
            ti.dag_run = load_dag_run(task.run, session)
            statuses = list(ti.get_failed_dep_statuses(session=session))
        failing = [each.reason for each in statuses if each.dep_name != "Trigger Rule"]
        return f"waits: {' '.join(failing)}" if failing else None

    def start_queued_runs(self) -> None:
        with create_session() as session:
            if any(self._ask(f"SELECT 1 FROM {table}").fetchone() for table in self._asset_queues):
                self.job._create_dagruns_for_dags(session, session)
            self.job._start_queued_dagruns(session)
        self.has_asset_events()  # Taking them off the queue is no news.

    def update_run(self, run: TrackedRun) -> Any:
        with create_session() as session:
            dag_run = load_dag_run(run, session)
            ready, request = dag_run.update_state(session=session, execute_callbacks=False)
            dag_run.schedule_tis(ready, session=session)
        return request

    def time_out_run(self, run: TrackedRun) -> Any:
        with create_session() as session:
            return self.job._schedule_dag_run(load_dag_run(run, session), session=session)
