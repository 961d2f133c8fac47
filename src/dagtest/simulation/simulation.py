"""The loop that a scheduler and its executor make, over any number of runs, on the virtual clock."""

import heapq
import itertools
import math
from collections import Counter
from collections.abc import Callable
from datetime import datetime
from functools import partial
from typing import Any

from dagtest.adapter.protocol import Executor, Scheduler
from dagtest.adapter.tracked import FINISHED, UNDER_WAY, TrackedRun, TrackedTask
from dagtest.results import Span
from dagtest.sandbox.time.clock import TICK
from dagtest.sandbox.time.fibers import Fibers
from dagtest.simulation import stalls
from dagtest.simulation.concurrency import TaskQueue

Follow = Callable[[int, str, TrackedRun], TrackedRun]
"""Is given the id of a new DagRun, its DAG's id and the run that started it. Gives it back tracked."""


class Simulation:
    """With no `follow`, the runs that the submitted ones start are left alone."""

    def __init__(self, scheduler: Scheduler, executor: Executor, fibers: Fibers, follow: Follow | None = None) -> None:
        self.runs: list[TrackedRun] = []
        self._scheduler, self._executor, self._follow_run = scheduler, executor, follow
        self._fibers, self._clock = fibers, fibers.clock
        self._queue = TaskQueue(scheduler.limits_on)
        self._timers: list[tuple[float, int, Callable[[], object], Callable[[], bool]]] = []
        self._timer_numbers = itertools.count()
        # Dicts stand for sets that keep their order.
        self._deferred: dict[TrackedTask, None] = {}
        self._under_way: dict[TrackedTask, None] = {}
        self._to_update: dict[TrackedRun, None] = {}
        self._triggered: Counter[TrackedRun] = Counter()
        self._last: TrackedTask | None = None  # The task whose turn it was last, and which so made the latest changes.
        self._last_interjection = -math.inf
        self._runs_may_start = self._a_task_has_finished = False

    def submit(self, run: TrackedRun) -> None:
        self.runs.append(run)
        self.at(run.due, self._start_runs, lambda: run.state == "queued")

    def at(self, moment: datetime, call: Callable[[], object], still_wanted: Callable[[], bool] = lambda: True) -> None:
        """Call it just after `moment`, since Airflow takes a time as reached only once it is past."""
        due = max(self._clock.seconds_at(moment), self._clock.seconds) + TICK
        heapq.heappush(self._timers, (due, next(self._timer_numbers), call, still_wanted))

    def interject(self, moment: datetime, call: Callable[[], object]) -> None:
        """Call a test's function at `moment`, before any task. Until then, no wait counts as hopeless."""
        self._last_interjection = max(self._last_interjection, due := self._clock.seconds_at(moment))
        heapq.heappush(self._timers, (due, next(self._timer_numbers), call, lambda: True))

    def run_until(self, done: Callable[[], bool] = lambda: False) -> None:
        """Go on until `done`, or until all runs have ended. Raises Unsound if they never can."""
        self._take_in_changes()
        while not done() and self._step():
            self._take_in_changes()

    def _step(self) -> bool:
        """Do the most pressing thing that there is. False if there is nothing more to do."""
        now = self._clock.seconds
        if self._scheduler.has_changes():
            pass
        elif self._next_timer <= now:
            heapq.heappop(self._timers)[2]()
        elif self._deferred:
            self._deferred.pop(task := next(iter(self._deferred)))
            if task.state == "deferred":
                self._give_turn(task, self._executor.start_trigger)
        elif admitted := self._queue.next():
            self._launch(admitted)
        elif self._fibers.next_wake <= now:
            self._wake_fiber()
        elif self._scheduler.has_tasks_to_consider():
            for task, moment in self._scheduler.schedule_ready_tasks():
                self._consider_at(moment, task)
        elif self._runs_may_start:
            self._start_runs()
        elif idle := self._idle_run():
            del self._to_update[idle]
            if idle.state == "running":  # Airflow's whole pass ends the run, or finds what the quick ones have not.
                self._call_back(idle, self._scheduler.update_run(idle))
        elif (wake := min(self._next_timer, self._fibers.next_wake)) < math.inf:
            self._check_for_progress()
            self._clock.advance_to(wake)
        elif any(run.is_open for run in self.runs):
            raise stalls.stuck(self.runs, self._scheduler, self._queue, now)
        else:
            return False
        return True

    @property
    def _next_timer(self) -> float:
        while self._timers and not self._timers[0][3]():
            heapq.heappop(self._timers)
        return self._timers[0][0] if self._timers else math.inf

    def _take_in_changes(self) -> None:
        self._runs_may_start |= self._scheduler.has_asset_events()
        for run_id, dag_id in self._scheduler.untracked_runs():
            if self._follow_run:
                self.submit(run := self._follow_run(run_id, dag_id, self._last.run if self._last else self.runs[0]))
                self._triggered[run.ancestors[-1]] += 1
                stalls.check_triggering(run, self._triggered[run.ancestors[-1]], self._last)
        for run in self._scheduler.changed_runs():
            self._on_run_state(run)
        for task, before in self._scheduler.changed_tasks():
            self._on_task_state(task, before)

    def _on_run_state(self, run: TrackedRun) -> None:
        self._runs_may_start |= run.state == "queued" or (len(self.runs) > 1 and run.state != "running")
        if run.state == "running":
            run.started, self._to_update[run] = self._clock.now(), None
            if run.timeout:
                self.at(run.started + run.timeout, partial(self._time_out, run), lambda: run.state == "running")
        elif not run.is_open:
            run.result.started = run.started or self._clock.now()
            run.result.elapsed = self._clock.now() - run.result.started

    def _on_task_state(self, task: TrackedTask, before: str | None) -> None:
        run, now = task.run, self._clock.now()
        self._queue.follow(task, before)
        self._to_update[run] = None
        if task.since and (before in UNDER_WAY or before == "awaiting_input"):
            task.result.spans.append(Span(before, task.try_since, task.since, now))  # type: ignore[arg-type]
        task.since, task.try_since = now, task.result.tries
        self._under_way.pop(task, None)
        if task.state in UNDER_WAY:
            self._under_way[task] = None
        if task.fiber and task.has_worker and task is not self._last:  # Something else has set its state.
            self._fibers.kill(task.fiber)
        if task.state in FINISHED:
            self._a_task_has_finished = True
            if task.state == "success":
                _note_start(task)
        elif task.state is None and (before != "new" or (run.started and run.started < now)):
            self._scheduler.consider(task)
        elif not task.has_worker:
            self._await(task)

    def _await(self, task: TrackedTask) -> None:
        """Arrange for what a task needs that has let go of its worker."""
        if task.state == "up_for_retry":
            self._scheduler.consider(task)
        elif task.state == "up_for_reschedule":
            self._consider_at(self._scheduler.end_of_wait(task) or self._clock.now(), task)
        elif task.state in ("deferred", "awaiting_input"):
            _note_start(task)
            if task.state == "deferred":
                self._deferred[task] = None
            if moment := self._scheduler.end_of_wait(task):
                self.at(moment, partial(self._time_out_wait, task), _while_unchanged(task))

    def _consider_at(self, moment: datetime, task: TrackedTask) -> None:
        if self._clock.seconds_at(moment) > self._clock.seconds - 50 * TICK:  # Else it waits for something but time.
            self.at(moment, partial(self._scheduler.consider, task), _while_unchanged(task))
        elif task.state == "up_for_reschedule":
            self._scheduler.consider(task)

    def _launch(self, task: TrackedTask) -> None:
        self._scheduler.queue(task, self._clock.now())
        self._take_in_changes()
        task.state, self._under_way[task] = "running", None
        task.run.order.setdefault(task.task_id)
        task.launches += 1
        task.waits += stalls.RESTART_COST
        self._give_turn(task, self._executor.start_task)

    def _wake_fiber(self) -> None:
        stalls.check_sleeps(self._fibers.next_fiber)
        if (task := self._fibers.next_fiber.owner.task) and task.fiber is self._fibers.next_fiber:
            task.waits += 1
            self._give_turn(task, lambda _: self._fibers.wake_next())
        else:
            self._fibers.wake_next()

    def _give_turn(self, task: TrackedTask, turn: Callable[[TrackedTask], object]) -> None:
        self._last, before = task, (task.state, task.since)
        turn(task)
        self._take_in_changes()
        if not task.has_worker:
            if task.state in ("queued", "running"):
                for request in self._scheduler.fail_for_dead_worker(task):
                    self._executor.start_callbacks(task.run, request, task)
            elif before == (task.state, task.since):  # Its state was set a turn ago, before a slow callback.
                self._await(task)

    def _time_out_wait(self, task: TrackedTask) -> None:
        self._last = None
        self._scheduler.time_out_wait(task)

    def _idle_run(self) -> TrackedRun | None:
        busy = {task.run for task in self._under_way} if self._to_update else set()
        return next((run for run in self._to_update if run not in busy), None)

    def _time_out(self, run: TrackedRun) -> None:
        self._last, run.result.reason = None, f"It did not end within its dagrun_timeout of {run.timeout}."
        self._call_back(run, self._scheduler.time_out_run(run))

    def _call_back(self, run: TrackedRun, request: Any) -> None:
        self._take_in_changes()
        if request:
            self._executor.start_callbacks(run, request)

    def _start_runs(self) -> None:
        self._runs_may_start = False
        if self._follow_run or any(run.state == "queued" for run in self.runs):
            self._scheduler.start_queued_runs()

    def _check_for_progress(self) -> None:
        if self._a_task_has_finished or self._clock.seconds <= self._last_interjection:
            self._a_task_has_finished = False
            for task in self._under_way:
                task.waits = 0
        elif self._under_way and all(stalls.limit_passed(task, self._scheduler) for task in self._under_way):
            raise stalls.stuck(self.runs, self._scheduler, self._queue, self._clock.seconds)


def _note_start(task: TrackedTask) -> None:
    """The scheduler passes an empty task by itself, and defers one that starts from its trigger."""
    task.run.order.setdefault(task.task_id)
    task.result.ran |= task.fiber is None


def _while_unchanged(task: TrackedTask) -> Callable[[], bool]:
    since = task.since
    return lambda: task.since is since and task.run.state == "running"
