"""The loop that a scheduler and its executor make, over any number of runs, on the virtual clock."""

import heapq
import itertools
import math
from collections import Counter
from collections.abc import Callable
from datetime import datetime, timedelta
from functools import partial
from typing import Any

from dagtest.adapter.protocol import Executor, Scheduler
from dagtest.adapter.tracked import FINISHED, UNDER_WAY, NewRun, TrackedRun, TrackedTask
from dagtest.patching import swapped
from dagtest.results import Span
from dagtest.sandbox.time.clock import TICK
from dagtest.sandbox.time.fibers import Fibers
from dagtest.simulation import stalls
from dagtest.simulation.concurrency import TaskQueue
from dagtest.simulation.disturbance import Disturbance
from dagtest.simulation.watchers import Watchers

Adopt = Callable[[NewRun, TrackedTask | None], TrackedRun | None]
"""Is given a run that Airflow has made, and the task that led to it. Gives it back tracked, if it is to be run."""


class Simulation:
    """With `is_span`, runs that can never end are left as they are, with the reason. Else that is an error."""

    def __init__(
        self,
        scheduler: Scheduler,
        executor: Executor,
        fibers: Fibers,
        adopt: Adopt,
        is_span: bool = False,
        disturbance: Disturbance | None = None,
    ) -> None:
        self.runs: list[TrackedRun] = []
        self.on_run_end: Callable[[TrackedRun], object] = lambda _: None
        self._scheduler, self._executor, self._adopt, self._is_span = scheduler, executor, adopt, is_span
        self._fibers, self._clock = fibers, fibers.clock
        self._disturbance = disturbance or Disturbance()
        self._queue = TaskQueue(scheduler.limits_on, self._disturbance.order)
        self._timers: list[tuple[float, int, Callable[[], object], Callable[[], bool]]] = []
        self._timer_numbers = itertools.count()
        # Dicts stand for sets that keep their order.
        self._deferred: dict[TrackedTask, None] = {}
        self._under_way: dict[TrackedTask, None] = {}
        self._to_update: dict[TrackedRun, None] = {}
        self._watchers = Watchers(self._clock)
        self._triggered: Counter[TrackedRun] = Counter()
        self._last: TrackedTask | None = None  # The task whose turn it was last, and which so made the latest changes.
        self._asset_writer: TrackedTask | None = None
        self._next_run_due: datetime | None = None
        self._held_for = 0.0
        self._hope_until = -math.inf  # Until then, something is still to come that may end a wait.
        self._runs_may_start, self._a_task_has_finished = is_span, False

    def submit(self, run: TrackedRun) -> None:
        self.runs.append(run)
        if run.due > self._clock.now():
            self._start_runs_at(run.due, lambda: run.state == "queued")

    def at(self, moment: datetime, call: Callable[[], object], still_wanted: Callable[[], bool] = lambda: True) -> None:
        """Call it just after `moment`, since Airflow takes a time as reached only once it is past."""
        due = max(self._clock.seconds_at(moment), self._clock.seconds) + TICK
        heapq.heappush(self._timers, (due, next(self._timer_numbers), call, still_wanted))

    def interject(self, moment: datetime, call: Callable[[], object]) -> None:
        """Call a test's function at `moment`, before any task. Until then, no wait counts as hopeless."""
        self._hope_until = max(self._hope_until, due := self._clock.seconds_at(moment))
        for each in (call, self._watchers.release):
            heapq.heappush(self._timers, (due, next(self._timer_numbers), each, lambda: True))

    def hold_tasks(self, seconds: float) -> None:
        """Start the first task so much later."""
        self._held_for = seconds

    def run_until(self, done: Callable[[], bool] = lambda: False) -> None:
        """Go on until `done`, or until all runs have ended. Raises Unsound if they never can, but not in a span."""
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
        elif (
            self._disturbance.order and self._scheduler.has_tasks_to_consider()
        ):  # A task may overtake those that wait.
            self._schedule_tasks()
        elif admitted := self._queue.next():
            self._launch(admitted)
        elif self._fibers.next_wake <= now:
            self._wake_fiber()
        elif self._scheduler.has_tasks_to_consider():
            self._schedule_tasks()
        elif idle := self._idle_run():
            del self._to_update[idle]
            if idle.state == "running":  # Airflow's whole pass ends the run, or finds what the quick ones have not.
                self._call_back(idle, self._scheduler.update_run(idle))
        elif self._runs_may_start:
            self._start_runs()
        elif (wake := min(self._next_timer, self._fibers.next_wake)) < math.inf and not self._is_hopeless():
            self._clock.advance_to(wake)
            if wake < self._next_timer:
                with swapped(self._fibers, is_alone_until=self._is_alone_until):
                    self._wake_fiber()
        else:
            self._explain_open_runs()
            return False
        return True

    def _schedule_tasks(self) -> None:
        for task, moment in self._scheduler.schedule_ready_tasks():
            self._consider_at(moment, task)

    @property
    def _next_timer(self) -> float:
        while self._timers and not self._timers[0][3]():
            heapq.heappop(self._timers)
        return self._timers[0][0] if self._timers else math.inf

    def _take_in_changes(self) -> None:
        if self._scheduler.has_asset_events():
            self._runs_may_start, self._asset_writer = True, self._last
        for new in self._scheduler.untracked_runs():
            cause = self._asset_writer if new.is_by_assets else self._last
            if run := self._adopt(new, None if new.run_type in ("scheduled", "backfill") else cause):
                self.submit(run)
                self._triggered.update(run.ancestors[-1:])
                stalls.check_run_count(run, self._triggered, len(self.runs), cause)
        for run in self._scheduler.changed_runs():
            self._on_run_state(run)
        for task, before in self._scheduler.changed_tasks():
            self._on_task_state(task, before)

    def _on_run_state(self, run: TrackedRun) -> None:
        self._runs_may_start |= run.state == "queued" or self._is_span or len(self.runs) > 1
        self._watchers.release(run.dag_id)
        for moment in self._scheduler.alert_times(run):
            self.at(moment, partial(self._alert, run), partial(self._scheduler.has_alerts, run, moment))
        if run.state == "running":
            run.started = run.result.started = self._clock.now()
            self._to_update[run] = None
            if run.timeout:
                self.at(run.started + run.timeout, partial(self._time_out, run), lambda: run.state == "running")
        elif not run.is_open:
            run.result.started = run.started or self._clock.now()
            run.result.elapsed = self._clock.now() - run.result.started
            for task in run.all_tasks():
                task.finished_ti = None
            self.on_run_end(run)

    def _alert(self, run: TrackedRun) -> None:
        for request in self._scheduler.due_alerts(run):
            self._call_back(run, request)

    def _on_task_state(self, task: TrackedTask, before: str | None) -> None:
        run, now = task.run, self._clock.now()
        self._queue.follow(task, before)
        self._to_update[run] = None
        if task.since and (before in UNDER_WAY or before == "awaiting_input"):
            task.result.spans.append(Span(before, task.try_since, task.since, now))  # type: ignore[arg-type]
        task.since, task.try_since = now, task.result.tries
        self._under_way.pop(task, None)
        self._watchers.forget(task)
        if task.state in FINISHED or not task.awaited_dates:  # Two sensors must not keep waking each other.
            self._watchers.release(run.dag_id)
        if task.state in UNDER_WAY:
            self._under_way[task] = None
        if task.fiber and task.has_worker and task is not self._last:  # Something else has set its state.
            self._fibers.kill(task.fiber)
        if task.state == "up_for_retry":
            task.end_attempt(now)
        if task.state in FINISHED:
            self._a_task_has_finished = True
            if task.state == "success":
                _note_start(task, now)
            elif task.state == "failed" and (awaited := self._scheduler.runs_awaited(task)):
                run.result.reason = f"{run.result.reason} Task {task.result.name!r} {awaited}.".lstrip()
            task.end_attempt(now)
        elif task.state is None and (before != "new" or (run.started and run.started < now)):
            self._scheduler.consider(task)
        elif not task.has_worker:
            self._await(task)

    def _await(self, task: TrackedTask) -> None:
        """Arrange for what a task needs that has let go of its worker."""
        if task.state == "up_for_retry":
            self._scheduler.consider(task)
        elif task.state == "up_for_reschedule":
            due = self._scheduler.end_of_wait(task) or self._clock.now()
            if not self._park(
                task, self._clock.seconds_at(due), lambda at: self._consider_at(self._clock.moment_at(at), task)
            ):
                self._consider_at(due, task)
        elif task.state in ("deferred", "awaiting_input"):
            _note_start(task, self._clock.now())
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
        self._clock.advance_to(self._clock.seconds + self._held_for)
        self._held_for = 0
        self._scheduler.queue(task, self._clock.now())
        self._take_in_changes()
        task.state, self._under_way[task] = "running", None
        task.run.order.setdefault(task.task_id)
        task.begin_attempt(self._clock.now())
        task.launches += 1
        task.waits += stalls.RESTART_COST
        self._disturbance.before_task(task)
        self._give_turn(task, self._executor.start_task)

    def _wake_fiber(self) -> None:
        stalls.check_sleeps(self._fibers.next_fiber)
        if (task := self._fibers.next_fiber.owner.task) and task.fiber is self._fibers.next_fiber:
            task.waits += 1
            self._give_turn(task, lambda _: self._fibers.wake_next())
        else:
            self._fibers.wake_next()

    def _is_alone_until(self, until: float) -> bool:
        """All was quiet when it woke. Each hundredth sleep gives way all the same, so that the limits are seen."""
        task = self._fibers.current and self._fibers.current.owner.task
        if not task or self._fibers.fatal or self._next_timer <= until or self._scheduler.has_changes():
            return False
        task.waits += (goes_on := task.waits % 100 != 0 and not self._scheduler.watch_of(task))  # That one is parked.
        return goes_on

    def _give_turn(self, task: TrackedTask, turn: Callable[[TrackedTask], object]) -> None:
        self._last, before = task, (task.state, task.since)
        turn(task)
        self._disturbance.after_turn(task, not self._fibers.are_asleep)
        self._take_in_changes()
        if not task.has_worker:
            if task.state in ("queued", "running"):
                for request in self._scheduler.fail_for_dead_worker(task):
                    self._executor.start_callbacks(task.run, request, task)
            elif before == (task.state, task.since):  # Its state was set a turn ago, before a slow callback.
                self._await(task)
        elif task.fiber:
            move_wake = partial(self._fibers.move_wake, task.fiber)
            if self._scheduler.watch_of(task) and self._park(task, self._fibers.wake_of(task.fiber), move_wake):
                move_wake(math.inf)

    def _park(self, task: TrackedTask, due: float, poll_at: Callable[[float], object]) -> bool:
        watch = None if self._clock.real else self._scheduler.watch_of(task)
        # Airflow counts a sensor's timeout from its first try or from this one, by mode and version.
        ends = [each.started_at + watch.timeout for each in task.result.attempts] if watch and watch.timeout else []
        to_come = [end for end in ends if end > self._clock.now()]
        if not watch or (ends and not to_come) or not self._watchers.park(task, watch, due, poll_at):
            return False
        for end in to_come[:1]:
            self.at(end, partial(self._watchers.release, only=task), lambda: task in self._watchers)
        return True

    def _time_out_wait(self, task: TrackedTask) -> None:
        self._last = None
        self._scheduler.time_out_wait(task)

    def _idle_run(self) -> TrackedRun | None:
        busy = {task.run for task in self._under_way} if self._to_update else set()
        return next((run for run in self._to_update if run not in busy), None)

    def _time_out(self, run: TrackedRun) -> None:
        self._last, run.result.reason = None, f"It did not end within its dagrun_timeout of {run.timeout}."
        self._call_back(run, self._scheduler.full_pass(run))

    def _call_back(self, run: TrackedRun, request: Any) -> None:
        self._take_in_changes()
        if request:
            self._executor.start_callbacks(run, request)

    def _start_runs(self) -> None:
        self._runs_may_start = False
        if self._is_span:  # `@continuous` would give two runs the same moment.
            self._clock.advance_to(self._clock.seconds + 2e-6)
        # Each turn moves the clock a little, which must not count against the end of a span.
        due = self._scheduler.start_runs(self._clock.now() - timedelta(seconds=2 * TICK * (self._fibers.turn + 1)))
        if due and due != self._next_run_due:
            self._start_runs_at(due, lambda: self._next_run_due == due)
        self._next_run_due = due

    def _start_runs_at(self, moment: datetime, still_wanted: Callable[[], bool]) -> None:
        self._hope_until = max(self._hope_until, self._clock.seconds_at(moment))
        self.at(moment, self._start_runs, still_wanted)

    def _is_hopeless(self) -> bool:
        if self._a_task_has_finished or self._clock.seconds <= self._hope_until:
            self._a_task_has_finished = False
            for task in self._under_way:
                task.waits = 0
        return (
            bool(self._under_way)
            and self._clock.seconds > self._hope_until
            and all(map(self._is_in_vain, self._under_way))
        )

    def _is_in_vain(self, task: TrackedTask) -> bool:
        if task in self._watchers:  # In a span, even the default timeout of a week is played to its end.
            return not (self._is_span or self._scheduler.has_a_deadline(task))
        return stalls.limit_passed(task, self._scheduler) is not None

    def _explain_open_runs(self) -> None:
        open_runs = [run for run in self.runs if run.is_open]
        reasons = stalls.reasons(open_runs, self._scheduler, self._queue)
        if open_runs and not self._is_span:
            raise stalls.stuck(reasons, self._clock.seconds)
        for run, lines in reasons.items():
            run.result.reason = "; ".join(lines[:3])


def _note_start(task: TrackedTask, now: datetime) -> None:
    """The scheduler passes an empty task by itself, and defers one that starts from its trigger."""
    task.run.order.setdefault(task.task_id)
    if task.fiber is None and task.result.tries:
        task.begin_attempt(now)
    task.result.ran |= task.fiber is None


def _while_unchanged(task: TrackedTask) -> Callable[[], bool]:
    since = task.since
    return lambda: task.since is since and task.run.state == "running"
