"""When a simulation counts as one that will never end, and what to say then."""

from collections.abc import Iterable
from datetime import timedelta

from dagtest.adapter.protocol import Scheduler
from dagtest.adapter.tracked import FINISHED, TrackedRun, TrackedTask
from dagtest.errors import Unsound
from dagtest.sandbox.time.fibers import Fiber
from dagtest.simulation.concurrency import TaskQueue

OPEN_ENDED_WAITS = 2_500  # For a sensor or a trigger that nobody gave a timeout.
BOUNDED_WAITS = 100_000
RESTART_COST = 5  # A reschedule, a retry or a deferral counts as this many waits.
DEEPEST_TRIGGER = 20
MOST_TRIGGERED_RUNS = 200


def limit_passed(task: TrackedTask, scheduler: Scheduler) -> int | None:
    """The most waits that the task may make, if it has made that many."""
    if task.waits < OPEN_ENDED_WAITS:
        return None
    most = BOUNDED_WAITS if scheduler.has_a_deadline(task) else OPEN_ENDED_WAITS
    return most if task.waits >= most else None


def check_sleeps(fiber: Fiber) -> None:
    if fiber.sleeps > BOUNDED_WAITS:
        who = fiber.owner.caller.name
        raise Unsound(f"The run cannot move: {who} has slept {BOUNDED_WAITS:,} times, which is the limit.")


def check_triggering(run: TrackedRun, count: int, starter: TrackedTask | None) -> None:
    """`count` is the number of runs that the first in this chain has led to."""
    if len(run.ancestors) > DEEPEST_TRIGGER or count > MOST_TRIGGERED_RUNS:
        chain = " -> ".join(each.dag_id for each in reversed([run, *run.ancestors[:4]]))
        raise Unsound(
            f"Runs keep triggering runs: ... -> {chain}{f', the last by {starter.name}' if starter else ''}. "
            f"The limits are {DEEPEST_TRIGGER} runs in a chain and {MOST_TRIGGERED_RUNS} in all."
        )


def stuck(runs: Iterable[TrackedRun], scheduler: Scheduler, queue: TaskQueue, elapsed: float) -> Unsound:
    lines = []
    for run in runs:
        if run.state == "queued":
            lines.append(f"a run of DAG {run.dag_id!r} is queued, and cannot start")
        for task in run.all_tasks() if run.state == "running" else []:
            if task.state == "scheduled":
                lines.append(f"{task.name} waits for a free slot under {queue.blocker(task)}")
            elif task.state not in FINISHED and (reason := scheduler.why_waiting(task)):
                most = limit_passed(task, scheduler)
                lines.append(f"{task.name} {reason}{f', past the limit of {most:,} waits' if most else ''}")
    heading = f"The run cannot move, after {timedelta(seconds=round(elapsed))} of virtual time:"
    advice = "Supply what it waits for, stub the task, or give it a timeout."
    return Unsound("\n".join([heading, *(f"  {line}" for line in lines[:10]), advice]))
