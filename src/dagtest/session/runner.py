"""One call that runs DAGs: puts the clock, the scheduler and the executor together, and gives them their work."""

from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager, nullcontext
from dataclasses import dataclass
from datetime import datetime, timedelta
from typing import Any

from dagtest.adapter import timetable
from dagtest.adapter.choices import Choices
from dagtest.adapter.overrides import Overrides
from dagtest.adapter.startup import settle_collector
from dagtest.adapter.timetable import FIXED_DAY, Moment, as_moment
from dagtest.adapter.tracked import NewRun, TrackedRun, TrackedTask
from dagtest.errors import DagtestError, did_you_mean
from dagtest.fixtures.values import fixture_pools
from dagtest.patching import swapped
from dagtest.results import Effect, RunPlan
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
from dagtest.simulation.stalls import MOST_RUNS_IN_A_SPAN, check_span_size


@dataclass
class Runner:
    """`run`, `span`, `backfill` and `clear` each give the runs that the test asked for, not those they led to."""

    workspace: Workspace
    playback: Playback
    options: Options
    outside_tasks: Caller
    number: int  # Of the test's runs before this call.
    progress: Callable[[int, int], object] = lambda done, total: None
    executor: FiberExecutor | None = None
    dag_run: Any = None  # What `dag.test()` gave back.

    def __post_init__(self) -> None:
        self.project, self.sandbox, self.modules, self.parser, self.store = self.workspace
        self._stubs, self._fail = Choices("stubs", self.options.stubs), Choices("fail", self.options.fail)
        self._overrides: dict[tuple[str, bool], Overrides] = {}
        self._own_ids: list[str] = []
        self._given_ids: set[str] = set()
        self._left_alone: list[int] = []
        self._only: str | None = None
        self._is_span = False
        self._now = None if self.options.now is None else as_moment(self.options.now, "now")
        self.store.begin_run()

    def caller(self) -> Caller:
        return worker.caller if (worker := self.executor and self.executor.current) else self.outside_tasks

    @property
    def runs(self) -> list[TrackedRun]:
        return self._simulation.runs

    def run(self, dag: Any, only: str | None, dag_test_options: Mapping[str, Any] | None) -> list[TrackedRun]:
        """`dag_test_options` are those of a test's own call of `dag.test()`."""
        options, self._only = self.options, only
        [dag] = self._load([dag], as_moment(options.logical_date or self._now or FIXED_DAY, "logical_date"))
        self._overrides_of(dag, is_own=True)
        plan = timetable.plan_run(
            dag, options.logical_date, manual=options.manual, now=self._now, events=options.events
        )
        start = self._now or self.playback.recorded_at or plan.run_after
        start += timedelta(seconds=options.disturbance.delay)
        self._store([dag], start)
        with self._simulating(start, echo=dag_test_options is not None):
            play = lambda: self._play(dag, plan)  # noqa: E731
            self.dag_run = self.sandbox.airflow.through_dag_test(dag, plan, dag_test_options or {}, play)
        return self.runs[:1]

    def span(self, dags: list[Any], start: Moment, end: Moment) -> list[TrackedRun]:
        self.options.refuse("run_span", "logical_date", "manual", "now", "events", "conf")
        first, last = _ends(start, end)
        dags = self._load(dags, first)
        count = sum(timetable.count_in_span(dag, first, last, MOST_RUNS_IN_A_SPAN) for dag in dags)
        return self._many(dags, first, count, lambda: self._scheduler.switch_on(self._own_ids, last))

    def backfill(self, dag: Any, start: Moment, end: Moment) -> list[TrackedRun]:
        self.options.refuse("run_backfill", "logical_date", "manual", "events")
        (first, last), conf = _ends(start, end), self.options.conf_as_json()
        [dag] = self._load([dag], self._now or last)
        count = timetable.count_ticks(dag, first, last, MOST_RUNS_IN_A_SPAN)
        now = self._now or timetable.after_backfill(dag, last)
        return self._many([dag], now, count, lambda: self._scheduler.start_backfill(dag.dag_id, first, last, conf))

    def clear(self, run: TrackedRun, task_ids: tuple[str, ...]) -> list[TrackedRun]:
        if self.store.latest.get(run.id) is not run:
            raise DagtestError("This run cannot be cleared: a later run has replaced it, or it is another test's.")
        for task_id in (each for each in task_ids if each not in run.dag.task_dict):
            raise DagtestError(
                f"DAG {run.dag_id!r} has no task {task_id!r}. {did_you_mean(str(task_id), run.dag.task_dict)}"
            )
        self._own_ids, self._is_span = [run.dag_id] * run.is_own, run.is_in_span
        self._given_ids = {run.dag_id} if self.store.is_given(run.dag_id) else set()
        self._store([run.dag], None)
        stuck = {
            each: each.state for each in self.store.latest.values() if each is not run and each.can_go_on_after(run)
        }
        with self._simulating(max(each.watched_until for each in (run, *stuck))):
            for each in (run, *stuck):
                each.renew_results()
                each.parent, each.state = None if each is run else run, "new"
                if each is run:
                    self._scheduler.clear(run, task_ids)
                else:
                    self._scheduler.reopen(each, stuck[each])
                self._prepare(each)
                self._simulation.submit(each)
            self._drive()
        return [run]

    def _many(self, dags: list[Any], start: datetime, count: int, begin: Callable[[], None]) -> list[TrackedRun]:
        check_span_size(count)
        if self.playback.live:
            raise DagtestError("A span needs the virtual clock, so it can be neither live nor recorded.")
        self._is_span, ended = True, set()

        def on_run_end(run: TrackedRun) -> None:
            ended.update([run] * run.is_own)
            self.progress(len(ended), max(count, len(ended)))

        with self._simulating(start):
            self._store(dags, start)  # On the virtual clock, from which Airflow works out each DAG's next run.
            begin()
            if delay := self.options.disturbance.delay:  # A later start would give other runs.
                self._simulation.hold_tasks(delay)
            self._simulation.on_run_end = on_run_end
            self._drive()
        own = [run for run in self.runs if run.is_own]
        return sorted(own, key=lambda run: (run.result.logical_date or run.due, self._own_ids.index(run.dag_id)))

    def _load(self, dags: list[Any], moment: datetime) -> list[Any]:
        """A scheduler parses a file before the run, and a worker during it. Neither does so on the day of the test."""
        self._given_ids = {dag.dag_id for dag in dags if not isinstance(dag, str)}
        dags = [self._as_of(self.parser.find(dag), moment) if isinstance(dag, str) else dag for dag in dags]
        self._own_ids = [dag.dag_id for dag in dags]
        for choices in (self._stubs, self._fail):
            choices.verify(
                dags, lambda dag_id: next((d for d in dags if d.dag_id == dag_id), None) or self.store.find(dag_id)
            )
        return dags

    def _as_of(self, dag: Any, moment: datetime | None) -> Any:
        is_parsed = dag.dag_id not in self._given_ids and not self.playback.live
        return self.parser.as_of(dag, moment) if is_parsed and moment else dag

    def _store(self, dags: list[Any], start: datetime | None) -> None:
        self.store.add(*dags, given=self._given_ids, with_next_run=self._is_span)
        for dag in dags:
            self.store.dags[dag.dag_id] = self._as_of(dag, start)

    @contextmanager
    def _simulating(self, start: datetime, *, echo: bool = False) -> Iterator[None]:
        self._clock = clock = Clock(None if self.playback.live else start)
        fibers, pools = Fibers(clock), fixture_pools(self.project)
        self.executor = executor = FiberExecutor(self.workspace, fibers, echo)
        self._scheduler, worker_class = self.sandbox.airflow.start_scheduler(pools, self.store.led_to)
        self._simulation = Simulation(
            self._scheduler, executor, fibers, self._adopt, self._is_span, self.options.disturbance
        )
        parse_time = swapped(self.modules, moment=None if self.playback.live or self._given_ids else start)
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
            clock.advance_to(0 if self._is_span else self.number * 1e-5)
            yield
        for run in self.runs:
            run.watched_until = clock.now() + timedelta(seconds=1)
            worker_class.read_xcoms(run)
            complete_result(run, self._overrides_of(run.dag, run.is_own), self.project, self.playback.scrubber.text)
        self._refuse_missing_instances()

    def _play(self, dag: Any, plan: RunPlan) -> TrackedRun:
        run_id = self._scheduler.create_run(dag.dag_id, plan, self.options.conf_as_json())
        self._simulation.submit(run := self._track(run_id, dag.dag_id, None))
        task_ids = self._scheduler.task_ids(run)
        if not task_ids or (self._only and self._only not in task_ids):
            self._scheduler.fail_runs(self.runs)
            why = f"{plan.logical_date} is outside its start_date and end_date" if dag.tasks else "the DAG has none"
            raise DagtestError(f"A run of DAG {dag.dag_id!r} would have no tasks, since {why}.")
        if self._only:
            self._scheduler.pass_over(run, task_ids - {self._only, *self._overrides_of(dag, True).stubs})
        self._drive()
        return run

    def _drive(self) -> None:
        try:
            for moment, call in (self.options.at or {}).items():
                when = self._clock.moment_at(0) + moment if isinstance(moment, timedelta) else as_moment(moment, "at")
                self._simulation.interject(when, unguarded()(call))
            self._simulation.run_until()
        finally:  # A run left open would hold up the test's next one.
            self._scheduler.fail_runs(self.runs)
            self._scheduler.remove_runs(self._left_alone)

    def _adopt(self, new: NewRun, cause: TrackedTask | None) -> TrackedRun | None:
        if new.id in self._left_alone:
            return None
        if cause:
            effect = Effect(cause.task_id, self._clock.now(), "dag", "start", new.dag_id)
            for effects in (cause.result.effects, cause.run.result.effects):
                effects.append(effect)
        if cause and (self._only or not self.options.follow) and not (self._is_span and new.dag_id in self._own_ids):
            # One that a task has triggered stays until the end, since the task may ask after it.
            self._left_alone += [new.id] * (not new.is_by_assets)
            self._scheduler.remove_runs([new.id] * new.is_by_assets)
            return None
        self.store.need(new.dag_id)
        if cause or new.dag_id not in self._own_ids[:1]:
            self.playback.fall_back_on(new.dag_id)
        by_a_callback = None if self._is_span else self.runs[0]
        return self._track(new.id, new.dag_id, cause.run if cause else by_a_callback)

    def _track(self, run_id: int, dag_id: str, parent: TrackedRun | None) -> TrackedRun:
        dag = self.store.dags[dag_id]
        if self._is_span:
            dag = self._as_of(dag, self._clock.now())
        run = self.store.latest[run_id] = self._scheduler.track(run_id, dag, parent)
        run.is_in_span, run.is_own = self._is_span, dag_id in self._own_ids and (self._is_span or not parent)
        self.store.led_to.pop(run_id, None)  # SQLite gives the id of a deleted row out again.
        for first in run.ancestors[-1:]:
            self.store.led_to[first.id].append(run_id)
        self._prepare(run)
        return run

    def _prepare(self, run: TrackedRun) -> None:
        assert self.executor
        self.playback.scrubber.names |= {run.dag_id, *run.dag.task_dict, self.project.relative(run.dag.fileloc)}
        self.executor.prepare(run, self._overrides_of(run.dag, run.is_own))

    def _overrides_of(self, dag: Any, is_own: bool) -> Overrides:
        if (key := (dag.dag_id, is_own)) not in self._overrides:
            self._overrides[key] = Overrides.for_dag(dag, self._stubs, self._fail, is_own, self._only)
            if (idle := self.options.disturbance.idle) and idle[0] == dag.dag_id:
                self._overrides[key].idle = idle[1]
        return self._overrides[key]

    def _refuse_missing_instances(self) -> None:
        """A planned failure that never came about would leave the test green, and proving nothing."""
        for entry in (each for each in self._fail.entries if each.map_index is not None):
            tasks = [task for run in self.runs for task in run.all_tasks() if entry.matches(task.operator)]
            if any(task.state == "success" for task in tasks) and all(
                t.result.map_index != entry.map_index for t in tasks
            ):
                raise DagtestError(f"fail names the instance {entry.map_index} of {entry.tasks!r}, and there was none.")


def _ends(start: Moment, end: Moment) -> tuple[datetime, datetime]:
    first, last = as_moment(start, "start"), as_moment(end, "end")
    if last < first:
        raise DagtestError(f"The end, {last}, is before the start, {first}.")
    return first, last
