"""One call of `run_dag`: puts the clock, the scheduler and the executor together, and submits the run."""

from collections.abc import Mapping
from contextlib import nullcontext
from dataclasses import dataclass
from datetime import timedelta
from typing import Any

from dagtest.adapter.overrides import Overrides, split_by_dag
from dagtest.adapter.startup import settle_collector
from dagtest.adapter.timetable import FIXED_DAY, as_moment, plan_run
from dagtest.adapter.tracked import TrackedRun
from dagtest.errors import DagtestError
from dagtest.fixtures.values import fixture_pools
from dagtest.patching import swapped
from dagtest.results import Run, RunPlan
from dagtest.sandbox.guard import Caller
from dagtest.sandbox.own_work import unguarded
from dagtest.sandbox.time.clock import Clock
from dagtest.sandbox.time.fibers import Fibers
from dagtest.sandbox.time.waits import Waits
from dagtest.services.http.playback import Playback
from dagtest.session.executor import FiberExecutor
from dagtest.session.options import Options
from dagtest.session.outcome import complete_result
from dagtest.session.workspace import Workspace
from dagtest.simulation.simulation import Simulation


@dataclass
class Runner:
    workspace: Workspace
    playback: Playback
    options: Options
    outside_tasks: Caller
    executor: FiberExecutor | None = None
    dag_run: Any = None  # What `dag.test()` gave back.

    def __post_init__(self) -> None:
        self.project, self.sandbox, self.modules, self.parser, self.store = self.workspace

    def caller(self) -> Caller:
        return worker.caller if (worker := self.executor and self.executor.current) else self.outside_tasks

    def run(self, dag: Any, number: int, only: str | None, dag_test_options: Mapping[str, Any] | None) -> Run:
        """`number` counts the test's runs. `dag_test_options` are those of a test's own call of `dag.test()`."""
        options, airflow = self.options, self.sandbox.airflow
        now = None if options.now is None else as_moment(options.now, "now")
        # A scheduler parses the file before the run, and a worker during it. Neither does so on the day of the test.
        parse_again = isinstance(dag, str) and not self.playback.live
        is_given = not isinstance(dag, str)
        dag = dag if is_given else self.parser.find(dag)
        self.store.begin_run()
        if parse_again:
            dag = self.parser.as_of(dag, as_moment(options.logical_date or now or FIXED_DAY, "logical_date"))
        self._overrides = self._read_overrides(dag, only)
        plan = plan_run(dag, options.logical_date, manual=options.manual, now=now)
        start = now or self.playback.recorded_at or plan.run_after
        self.store.add(dag, is_given=is_given)
        if parse_again:
            self.store.dags[dag.dag_id] = self.parser.as_of(dag, start)
        self._clock = clock = Clock(None if self.playback.live else start)
        fibers, echo = Fibers(clock), dag_test_options is not None
        self.executor = executor = FiberExecutor(self.workspace, fibers, echo)
        self._scheduler, worker_class = airflow.start_scheduler(fixture_pools(self.project))
        self._simulation = Simulation(self._scheduler, executor, fibers, None if only else self._follow)
        parse_time = swapped(self.modules, moment=start if parse_again else None)
        self.sandbox.meet_connections(self.project)
        stand_ins = nullcontext() if self.playback.live else self.sandbox.services.serving(clock.now)
        with (
            parse_time,
            stand_ins,
            clock.running(),
            Waits(fibers).diverted(),
            executor.running(self._scheduler, worker_class),
        ):
            settle_collector()
            # Two runs that trigger one DAG must not do so in the same microsecond, which would be its date.
            clock.advance_to(number * 1e-5)
            self.dag_run = airflow.through_dag_test(dag, plan, dag_test_options or {}, lambda: self._play(dag, plan))
        for run in self._simulation.runs:
            worker_class.read_xcoms(run)
            complete_result(run, self._overrides_for(run), self.project, self.playback.scrubber.text)
        return self._simulation.runs[0].result

    @property
    def a_task_failed_by_itself(self) -> bool:
        """Rather than because the guard stopped it."""
        return any(
            task.state == "failed" and not task.stopped_by for run in self._simulation.runs for task in run.all_tasks()
        )

    def _play(self, dag: Any, plan: RunPlan) -> TrackedRun:
        conf, overrides = self.options.conf_as_json(), self._overrides[""]
        run = self._track(self._scheduler.create_run(dag, plan, conf, self._clock.now(), self.store.led_to), dag.dag_id)
        self.store.led_to.pop(run.id, None)  # SQLite gives the id of a deleted row out again.
        self._simulation.submit(run)
        try:
            task_ids = self._scheduler.task_ids(run)
            if not task_ids or (overrides.only and overrides.only not in task_ids):
                why = f"{plan.logical_date} is outside its start_date and end_date" if dag.tasks else "the DAG has none"
                raise DagtestError(f"A run of DAG {dag.dag_id!r} would have no tasks, since {why}.")
            if overrides.only:
                self._scheduler.pass_over(run, task_ids - {overrides.only, *overrides.stubs})
            for moment, call in (self.options.at or {}).items():
                when = self._clock.now() + moment if isinstance(moment, timedelta) else as_moment(moment, "at")
                self._simulation.interject(when, unguarded()(call))
            self._simulation.run_until()
        finally:
            self._scheduler.fail_runs(self._simulation.runs)  # One left open would hold up the test's next run.
        return run

    def _follow(self, run_id: int, dag_id: str, parent: TrackedRun) -> TrackedRun:
        self.store.need(dag_id)
        self.store.led_to[[parent, *parent.ancestors][-1].id].append(run_id)
        self.playback.fall_back_on(dag_id)
        return self._track(run_id, dag_id, parent)

    def _track(self, run_id: int, dag_id: str, parent: TrackedRun | None = None) -> TrackedRun:
        assert self.executor
        dag = self.store.dags[dag_id]
        self.playback.scrubber.names |= {dag_id, *dag.task_dict, self.project.relative(dag.fileloc)}
        run = self._scheduler.track(run_id, dag, parent)
        self.executor.prepare(run, self._overrides_for(run))
        return run

    def _overrides_for(self, run: TrackedRun) -> Overrides:
        return self._overrides.get(run.dag_id if run.parent else "") or Overrides()

    def _read_overrides(self, dag: Any, only: str | None) -> dict[str, Overrides]:
        stubs, fail = split_by_dag(self.options.stubs), split_by_dag(self.options.fail)
        overrides = {"": Overrides.for_dag(dag, stubs.pop("", {}), fail.pop("", {}), only)}
        for dag_id in stubs.keys() | fail.keys():
            triggered = self.store.find(dag_id)
            overrides[dag_id] = Overrides.for_dag(triggered, stubs.get(dag_id, {}), fail.get(dag_id, {}))
        return overrides
