"""Airflow's own scheduler, with its methods called one by one. `protocol.Scheduler` says what each is for."""

import math
from collections.abc import Iterable, Iterator, Mapping
from contextlib import ExitStack
from datetime import datetime
from typing import Any

from airflow.configuration import conf as settings
from airflow.jobs.job import Job
from airflow.jobs.scheduler_job_runner import SchedulerJobRunner
from airflow.utils.session import create_session

from dagtest.adapter.database import MetadataDatabase, stored_time
from dagtest.adapter.effects import note_effects
from dagtest.adapter.queries import QUERIES
from dagtest.adapter.readiness import Readiness
from dagtest.adapter.repeats import REPEATS
from dagtest.adapter.rows import hold_dag_models, load_dag_run, read_dag_run
from dagtest.adapter.run_making import RunMaking
from dagtest.adapter.tracked import FINISHED, Limit, TrackedRun, TrackedTask
from dagtest.fixtures.values import Pool
from dagtest.patching import PatchGroup, Target, mends, skips, speeds_up
from dagtest.results import Interval, Run
from dagtest.versions import since

_NO_EXECUTOR = PatchGroup()

for _name, _none in {"get_default_executor": None, "init_executors": [None]}.items():
    _target = f"airflow.executors.executor_loader:ExecutorLoader.{_name}"
    _NO_EXECUTOR.append(skips(_target, "The project's executor may need a broker or a cluster.", _none))
_BAG: Target = {
    (2,): "airflow.models.dagbag:DagBag.get_dag",
    (3,): "airflow.jobs.scheduler_job_runner:SchedulerDagBag.get_dag",
    (3, 1): "airflow.models.dagbag:DBDagBag.get_dag_for_run",
}


class BaseScheduler(RunMaking, Readiness):
    QUEUED_AS: str  # The state in which its worker expects a task.

    def __init__(self, database: MetadataDatabase, pools: Mapping[str, Pool], led_to: Mapping[int, list[int]]) -> None:
        with _NO_EXECUTOR.apply():
            self.job = SchedulerJobRunner(Job())
        RunMaking.__init__(self, database, led_to)
        Readiness.__init__(self)
        note_effects(database)
        self._database = database
        stored = self._ask("SELECT pool, slots, include_deferred FROM slot_pool")
        self._pools = {name: Pool(*size) for name, *size in stored} | dict(pools)
        self._other_pools = Pool(0 if pools else -1)  # A project with no list of pools has said nothing of them.
        self._parallelism = settings.getint("core", "parallelism") or math.inf
        self._give_own_dag.apply(self, to=self.job.scheduler_dag_bag if since(3) else self.job.dagbag)
        self._give_loaded_dag.apply(self, to=self.job)

    def shortcuts(self) -> ExitStack:
        with REPEATS.apply({}) as undo:
            undo.enter_context(QUERIES.apply(self._database))
            return undo.pop_all()

    @mends(_BAG)
    def _give_own_dag(self, get: Any, *args: Any, **options: Any) -> Any:
        """The scheduler must judge a run by the DAG on which the test's stubs are marked."""
        wanted = options.get("dag_run") or (args[0] if args else options["dag_id"])
        return self._serialized.get(getattr(wanted, "dag_id", wanted)) or get(*args, **options)

    @speeds_up({(3, 1, 7): "airflow.jobs.scheduler_job_runner:SchedulerJobRunner._get_current_dag"})
    def _give_loaded_dag(self, load: Any, dag_id: str, session: Any) -> Any:
        """It would deserialize the DAG again for each run."""
        return self._serialized.get(dag_id) or load(dag_id=dag_id, session=session)

    def track(self, run_id: int, dag: Any, parent: TrackedRun | None) -> TrackedRun:
        serialized = self.serialized(dag.dag_id)
        with create_session() as session:
            row = read_dag_run(run_id, session)
        due = max(filter(None, (row.logical_date, row.run_after if since(3) else None)))
        interval = row.data_interval_start and Interval(row.data_interval_start, row.data_interval_end)
        kind = getattr(row.run_type, "value", row.run_type)
        result = Run(dag.dag_id, kind, "new", row.logical_date, interval, due, run_id=row.run_id, conf=row.conf)
        timeout = None if kind == "backfill" and not since(3) else dag.dagrun_timeout
        run = TrackedRun(run_id, result, row.run_id, due, parent, timeout, dag, serialized)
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

    def changed_runs(self) -> Iterator[TrackedRun]:
        for run in super().changed_runs():
            self._consider_run(run)
            yield run

    def changed_tasks(self) -> Iterator[tuple[TrackedTask, str | None]]:
        for task, before in super().changed_tasks():
            if task.state in FINISHED:
                self._consider_below(task)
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
        if run.dag_id in self._paused:
            limits.append(Limit("its paused DAG", None, 0))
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

    def time_out_wait(self, task: TrackedTask) -> None:
        (self.job.check_trigger_timeouts if task.state == "deferred" else self.job.check_awaiting_input_timeouts)()

    def update_run(self, run: TrackedRun) -> Any:
        if run.dag_id in self._switched_on and run.dag_id not in self._paused:
            return self.full_pass(run)
        with create_session() as session:
            dag_run = load_dag_run(run, session)
            ready, request = dag_run.update_state(session=session, execute_callbacks=False)
            dag_run.schedule_tis([] if run.dag_id in self._paused else ready, session=session)
        return request

    def full_pass(self, run: TrackedRun) -> Any:
        with create_session() as session:
            _held = hold_dag_models([run.dag_id], session)
            request = self.job._schedule_dag_run(load_dag_run(run, session), session=session)
        if self._has("dag WHERE dag_id = ? AND is_paused", run.dag_id):
            self._paused.add(run.dag_id)
        return request
