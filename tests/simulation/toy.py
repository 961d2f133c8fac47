"""A scheduler and an executor of a few lines, so that the simulation can be tested without Airflow."""

import math
from contextlib import nullcontext
from datetime import UTC, datetime, timedelta
from types import SimpleNamespace

from dagtest.adapter.tracked import FINISHED, Limit, NewRun, TrackedRun, TrackedTask
from dagtest.results import Run, TaskRun
from dagtest.sandbox.time.clock import Clock
from dagtest.sandbox.time.fibers import Fiber, Fibers
from dagtest.simulation.simulation import Simulation

START = datetime(2025, 1, 1, tzinfo=UTC)


class Toy:
    """A DAG is a dict of task ids to (function, upstream ids). A function gives its task's next state, or None."""

    def __init__(self, parallelism=math.inf):
        self.clock = Clock(START)
        self.fibers = Fibers(self.clock)
        self.simulation = Simulation(self, self, self.fibers, self._follow)
        self.sleep, self.parallelism, self.callbacks = self.fibers.sleep, parallelism, []
        self.watches = {}
        self._changed_runs, self._changed_tasks, self._to_consider, self._untracked, self._ends = [], [], [], {}, {}

    def new_run(self, dag, *, after=0, timeout=None, parent=None):
        due, number = START + timedelta(seconds=after), len(self.simulation.runs)
        result = Run(f"dag{number}", "manual", "new", due, None, due)
        run = TrackedRun(number, result, "run", due, parent, timeout and timedelta(seconds=timeout), dag)
        for task_id in dag:
            run.tasks[task_id][0] = task = TrackedTask(run, TaskRun(task_id))
            self.set(task, None)
        self._set_run(run, "queued")
        return run

    def submit(self, dag, **options):
        self.simulation.submit(run := self.new_run(dag, **options))
        return run

    def trigger(self, dag):
        self._untracked[len(self.simulation.runs)] = dag

    def wait(self, task, state, seconds):
        self._ends[task] = self.clock.now() + timedelta(seconds=seconds)
        return state

    def set(self, task, state):
        self._changed_tasks.append((task, state))

    def _set_run(self, run, state):
        self._changed_runs.append((run, state))

    def _follow(self, new, cause):
        return self.new_run(self._untracked.pop(new.id), parent=cause.run)

    # The scheduler.

    def has_changes(self):
        return bool(self._changed_runs or self._changed_tasks or self._untracked)

    def has_asset_events(self):
        return False

    def untracked_runs(self):
        return [NewRun(run_id, "child", "manual") for run_id in self._untracked]

    def changed_runs(self):
        while self._changed_runs:
            run, state = self._changed_runs.pop(0)
            run.state = state
            self._to_consider += run.all_tasks()
            yield run

    def changed_tasks(self):
        while self._changed_tasks:
            task, state = self._changed_tasks.pop(0)
            before, task.state = task.state, state
            self._to_consider += [each for each in task.run.all_tasks() if each.state is None]
            yield task, before

    def consider(self, task):
        self._to_consider.append(task)

    def has_tasks_to_consider(self):
        return bool(self._to_consider)

    def schedule_ready_tasks(self):
        tasks, self._to_consider, later = dict.fromkeys(self._to_consider), [], []
        for task in tasks:
            is_ready = all(task.run.tasks[each][0].state == "success" for each in task.run.dag[task.task_id][1])
            if task.state == "up_for_retry" and self._ends[task] > self.clock.now():
                later.append((task, self._ends[task]))
            elif task.run.state == "running" and is_ready and task.state in (None, "up_for_retry", "up_for_reschedule"):
                self.set(task, "scheduled")
        return later

    def limits_on(self, task):
        return [Limit("parallelism", None, self.parallelism)]

    def queue(self, task, now):
        self.set(task, "running")

    def fail_for_dead_worker(self, task):
        self.set(task, "failed")
        return []

    def end_of_wait(self, task):
        return self._ends.get(task)

    time_out_wait = fail_for_dead_worker

    def has_a_deadline(self, task):
        return False

    def watch_of(self, task):
        return self.watches.get(task.task_id)

    def runs_awaited(self, task):
        return None

    def alert_times(self, run):
        return []

    def why_waiting(self, task):
        return f"is {task.state}"

    def start_runs(self, now):
        for run in self.simulation.runs:
            if run.state == "queued" and run.due <= self.clock.now():
                self._set_run(run, "running")

    def update_run(self, run):
        if (states := {task.state for task in run.all_tasks()}) <= FINISHED:
            self._set_run(run, state := "failed" if "failed" in states else "success")
            return state
        return None

    def full_pass(self, run):
        self._set_run(run, "failed")
        for task in run.all_tasks():
            self.set(task, task.state if task.state in FINISHED else "skipped")
        return "timed out"

    # The executor.

    def start_task(self, task):
        def work():
            if state := task.run.dag[task.task_id][0](task):
                self.set(task, state)

        task.fiber = Fiber(work, SimpleNamespace(task=task), nullcontext)
        self.fibers.start(task.fiber)

    def start_trigger(self, task):
        """Its trigger never fires."""
        task.fiber = Fiber(lambda: self.sleep(10**6), SimpleNamespace(task=task), nullcontext)
        self.fibers.start(task.fiber)

    def start_callbacks(self, run, request):
        self.callbacks.append((run.dag_id, request))
