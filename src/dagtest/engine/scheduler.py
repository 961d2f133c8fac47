"""The scheduler's loop on the virtual clock. Each decision in it is made by Airflow's own scheduler code."""

import math
from collections.abc import Callable, Mapping
from datetime import datetime
from functools import partial
from typing import Any

from airflow.models.dagrun import DagRun
from airflow.utils.session import create_session

from dagtest.engine import limits
from dagtest.engine.board import FINISHED, Board, Instance, LiveRun
from dagtest.engine.catalog import Catalog
from dagtest.engine.readiness import Readiness, load_dag_run, load_tis, spare_graph_walks
from dagtest.engine.scheduler_job import new_scheduler_job, scheduler_dag
from dagtest.engine.script import Script
from dagtest.engine.slots import Slots
from dagtest.engine.timers import Timers
from dagtest.engine.versions import is_airflow_3
from dagtest.engine.workers import Workers
from dagtest.errors import Unsound
from dagtest.results import Span
from dagtest.sandbox.clock import TICK
from dagtest.sandbox.database import read_time, stored_time


class Scheduler:
    """Lives for one run, and the runs that it starts."""

    def __init__(
        self,
        catalog: Catalog,
        workers: Workers,
        scripts: Mapping[str, Script],
        pools: Mapping[str, int],
        on_triggered: Callable[[str], None],
    ) -> None:
        database = catalog.database
        self.airflow = new_scheduler_job()
        self.board = Board(database)
        self._database, self._catalog, self._workers, self._scripts = database, catalog, workers, scripts
        self._on_triggered = on_triggered
        self._hub, self._clock = workers.hub, workers.hub.clock
        self._slots = Slots(dict(database.own.execute("SELECT pool, slots FROM slot_pool")) | dict(pools))
        self._readiness = Readiness()
        self._timers = Timers(self._clock)
        self._to_trigger: dict[Instance, None] = {}
        self._active: dict[Instance, None] = {}
        self._unjudged: dict[LiveRun, None] = {}
        self._last: Instance | None = None
        self._runs_changed = False
        self._finishes = 0
        self._asset_queue = "asset_dag_run_queue" if is_airflow_3() else "dataset_dag_run_queue"
        database.watch("dag_run", "state")
        database.watch(self._asset_queue, "created_at")

    def play(self, dag_run: Any, seen_as: Any) -> None:
        """Go on until `dag_run` and all that it started have ended."""
        self.root = self._adopt(dag_run, seen_as, None)
        try:
            while self._step():
                self._take_in_changes()
        finally:
            # A run that is left open would be taken up by the test's next run.
            self._database.own.execute("UPDATE dag_run SET state = 'failed' WHERE state IN ('queued', 'running')")

    def _step(self) -> bool:
        """Do the most pressing thing that there is. False if there is nothing more to do."""
        now = self._clock.seconds
        if any(self._database.touched.values()):
            pass
        elif self._timers.next_due <= now:
            self._timers.fire_next()
        elif self._to_trigger:
            self._to_trigger.pop(instance := next(iter(self._to_trigger)))
            if instance.state == "deferred":
                self._run(instance, self._workers.start_trigger)
        elif admitted := self._slots.next():
            self._launch(admitted)
        elif self._hub.next_wake <= now:
            self._wake_fiber()
        elif self._readiness:
            with create_session() as session:
                for instance, moment in self._readiness.decide(session):
                    self._look_again(instance, moment)
        elif self._runs_changed:
            self._start_runs()
        elif idle := self._idle_run():
            self._judge(idle)
        elif (wake := min(self._timers.next_due, self._hub.next_wake)) < math.inf:
            self._check_for_progress()
            self._clock.advance_to(wake)
        elif any(run.state in ("queued", "running") for run in self.board.runs.values()):
            raise self._stuck()
        else:
            return False
        return True

    # Following the database.

    def _take_in_changes(self) -> None:
        if self._database.touched.pop(self._asset_queue, None):
            self._runs_changed = True
        for row in self._database.touched.pop("dag_run", {}):
            self._follow_run(row)
        for instance, before in self.board.changes():
            self._follow(instance, before)

    def _follow_run(self, row: int) -> None:
        found = self._database.own.execute("SELECT dag_id, run_id, state FROM dag_run WHERE id = ?", [row]).fetchone()
        if not found or (self.root.script.only and row != self.root.id):
            return
        run, state = self.board.runs.get(found[:2]), found[2]
        if run is None and state in ("queued", "running"):
            run = self._adopt_triggered(row, found[0])
        if run is None or state == run.state:
            return
        run.state = state
        self._runs_changed |= state == "queued" or (len(self.board.runs) > 1 and state != "running")
        if state == "running":
            run.started, self._unjudged[run] = self._clock.now(), None
            self._readiness.started(run)
            if timeout := run.dag.dagrun_timeout:
                self._timers.after(run.started + timeout, partial(self._time_out, run), lambda: run.state == "running")
        elif state != "queued":
            run.ended = self._clock.now()

    def _adopt_triggered(self, row: int, dag_id: str) -> LiveRun:
        self._catalog.need(dag_id)
        self._catalog.started_by[self.root.id].append(row)
        self._on_triggered(dag_id)
        with create_session() as session:
            dag_run = session.get(DagRun, row)
            run = self._adopt(
                dag_run, scheduler_dag(self.airflow, dag_id, session), self._last.run if self._last else self.root
            )
        limits.check_triggering(run, len(self.board.runs) - 1, self._last)
        due = max(filter(None, (dag_run.logical_date, getattr(dag_run, "run_after", None))))
        self._timers.after(due, self._start_runs, lambda: run.state == "queued")
        return run

    def _adopt(self, dag_run: Any, seen_as: Any, parent: LiveRun | None) -> LiveRun:
        script = self._scripts.get(dag_run.dag_id if parent else "") or Script()
        run = LiveRun(dag_run.id, dag_run.run_id, self._catalog.dags[dag_run.dag_id], seen_as, script, parent)
        script.prepare(seen_as)
        spare_graph_walks(run)
        self.board.add(run)
        self._workers.take_on(run.dag)
        return run

    def _follow(self, instance: Instance, before: str | None) -> None:
        run, state, now = instance.run, instance.state, self._clock.now()
        self._slots.follow(instance, before)
        self._unjudged[run] = None
        if instance.since and before in (*limits.WAITING_STATES, "awaiting_input"):
            instance.result.spans.append(Span(before, instance.span_try, instance.since, now))  # type: ignore[arg-type]
        instance.since, instance.span_try = now, instance.result.tries
        self._active.pop(instance, None)
        if state in limits.WAITING_STATES:
            self._active[instance] = None
        fiber = instance.fiber
        if fiber and not fiber.ended and instance is not self._last:  # Something else has set its state.
            self._hub.kill(fiber)
        if state in FINISHED:
            self._finishes += 1
            if state == "success" and not run.script.is_stand_in(instance.task_id):
                run.order.setdefault(instance.task_id)
                instance.result.ran |= fiber is None  # The scheduler passes an empty task by itself.
            self._readiness.finished(instance, self.board.runs.values())
        elif state is None and (before != "new" or (run.started and run.started < now)):
            self._readiness.consider(instance)
        elif not fiber or fiber.ended:
            self._await(instance)

    def _await(self, instance: Instance) -> None:
        """Arrange for what a task needs that has let go of its worker."""
        state, ask = instance.state, self._database.own.execute
        if state == "up_for_retry":
            self._readiness.consider(instance)
        elif state == "up_for_reschedule":
            [moment] = ask("SELECT reschedule_date FROM task_reschedule ORDER BY id DESC LIMIT 1").fetchone()
            self._look_again(instance, read_time(moment))
        elif state in ("deferred", "awaiting_input"):
            instance.run.order.setdefault(instance.task_id)
            instance.result.ran |= instance.fiber is None
            if state == "deferred":
                self._to_trigger[instance] = None
            [moment] = ask("SELECT trigger_timeout FROM task_instance WHERE rowid = ?", [instance.row]).fetchone()
            instance.waits_have_an_end = moment is not None
            if moment:
                sweep = "check_trigger_timeouts" if state == "deferred" else "check_awaiting_input_timeouts"
                self._timers.after(read_time(moment), partial(self._sweep, sweep), _while_unchanged(instance))

    # Running tasks.

    def _launch(self, instance: Instance) -> None:
        state, now = self._workers.airflow.STARTS_AS, stored_time(self._clock.now())
        self._database.own.execute(
            "UPDATE task_instance SET state = :state, queued_dttm = :now, end_date = NULL, start_date = "
            "CASE WHEN next_method IS NULL AND :state = 'running' THEN :now ELSE start_date END WHERE rowid = :row",
            {"state": state, "now": now, "row": instance.row},
        )
        self._take_in_changes()
        instance.state = "running"
        instance.run.order.setdefault(instance.task_id)
        instance.launches += 1
        instance.waits += limits.RESTART_COST
        self._active[instance] = None
        self._run(instance, self._workers.start_task)

    def _wake_fiber(self) -> None:
        limits.check_sleeps(self._hub.next_fiber)
        if instance := self._hub.next_fiber.owner.instance:
            instance.waits += 1
            self._run(instance, lambda _: self._hub.wake_next())
        else:
            self._hub.wake_next()

    def _run(self, instance: Instance, give_turn: Callable[[Instance], object]) -> None:
        self._last, before = instance, (instance.state, instance.since)
        give_turn(instance)
        self._take_in_changes()
        if instance.fiber and instance.fiber.ended:
            if instance.state in ("queued", "running"):
                self._worker_died(instance)
            elif before == (instance.state, instance.since):  # Its state was set a turn ago, before a slow callback.
                self._await(instance)

    def _worker_died(self, instance: Instance) -> None:
        with create_session() as session:
            ti = load_tis([instance], session)[instance]
            ti.handle_failure(str(instance.result.error), session=session)

    def _look_again(self, instance: Instance, moment: datetime) -> None:
        if self._clock.seconds_at(moment) > self._clock.seconds - 50 * TICK:  # Else it waits for something but time.
            self._timers.after(moment, partial(self._readiness.consider, instance), _while_unchanged(instance))
        elif instance.state == "up_for_reschedule":
            self._readiness.consider(instance)

    def _sweep(self, name: str) -> None:
        self._last = None
        getattr(self.airflow, name)()

    # Whole runs.

    def _idle_run(self) -> LiveRun | None:
        busy = {instance.run for instance in self._active} if self._unjudged else set()
        return next((run for run in self._unjudged if run not in busy), None)

    def _judge(self, run: LiveRun) -> None:
        """Airflow's whole pass over a run. It ends the run, or finds what the quick passes have not."""
        del self._unjudged[run]
        if run.state == "running":
            with create_session() as session:
                dag_run = load_dag_run(run, session)
                ready, request = dag_run.update_state(session=session, execute_callbacks=False)
                dag_run.schedule_tis(ready, session=session)
            self._call_back(run, request)

    def _time_out(self, run: LiveRun) -> None:
        self._last, run.reason = None, f"It did not end within its dagrun_timeout of {run.dag.dagrun_timeout}."
        with create_session() as session:
            request = self.airflow._schedule_dag_run(load_dag_run(run, session), session=session)
        self._call_back(run, request)

    def _call_back(self, run: LiveRun, request: Any) -> None:
        self._take_in_changes()
        if request and not run.script.only:
            self._workers.start_callbacks(run, request)

    def _start_runs(self) -> None:
        self._runs_changed = False
        if not self.root.script.only:
            with create_session() as session:
                if self._database.own.execute(f"SELECT 1 FROM {self._asset_queue}").fetchone():
                    self.airflow._create_dagruns_for_dags(session, session)
                self.airflow._start_queued_dagruns(session)
            self._database.touched.pop(self._asset_queue, None)

    def _check_for_progress(self) -> None:
        if self._finishes:
            self._finishes = 0
            for instance in self._active:
                instance.waits = 0
        elif self._active and all(map(limits.is_exhausted, self._active)):
            raise self._stuck()

    def _stuck(self) -> Unsound:
        with create_session() as session:
            return limits.stuck(self.board.runs.values(), self._slots, self._clock.seconds, session)


def _while_unchanged(instance: Instance) -> Callable[[], bool]:
    since = instance.since
    return lambda: instance.since is since and instance.run.state == "running"
