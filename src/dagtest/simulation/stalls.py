"""When a simulation counts as one that will never end, and what to say then."""

from collections import Counter
from datetime import timedelta

from dagtest.adapter.protocol import Scheduler
from dagtest.adapter.tracked import FINISHED, TrackedRun, TrackedTask
from dagtest.errors import DagtestError, Unsound
from dagtest.sandbox.time.fibers import Fiber
from dagtest.simulation.concurrency import TaskQueue

OPEN_ENDED_WAITS = 2_500  # For a sensor or a trigger that nobody gave a timeout.
BOUNDED_WAITS = 100_000
RESTART_COST = 5  # A reschedule, a retry or a deferral counts as this many waits.
DEEPEST_TRIGGER = 20
MOST_TRIGGERED_RUNS = 200
MOST_RUNS_IN_A_SPAN = 10_000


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


def check_span_size(count: int) -> None:
    if count > MOST_RUNS_IN_A_SPAN:
        raise DagtestError(
            f"That makes {count:,} runs or more, and the limit is {MOST_RUNS_IN_A_SPAN:,}. Give fewer days. "
            "With catchup, a span also has all the runs since the DAG's start_date."
        )


def check_run_count(run: TrackedRun, led_to: Counter[TrackedRun], total: int, starter: TrackedTask | None) -> None:
    """`led_to` counts, for the first run of each chain, the runs that it has led to."""
    if not run.parent:
        check_span_size(total - led_to.total())
    elif len(run.ancestors) > DEEPEST_TRIGGER or led_to[run.ancestors[-1]] > MOST_TRIGGERED_RUNS:
        chain = " -> ".join(each.dag_id for each in reversed([run, *run.ancestors[:4]]))
        raise Unsound(
            f"Runs keep triggering runs: ... -> {chain}{f', the last by {starter.name}' if starter else ''}. "
            f"The limits are {DEEPEST_TRIGGER} runs in a chain and {MOST_TRIGGERED_RUNS} in all."
        )


def reasons(open_runs: list[TrackedRun], scheduler: Scheduler, queue: TaskQueue) -> dict[TrackedRun, list[str]]:
    found: dict[TrackedRun, list[str]] = {run: [] for run in open_runs}
    running = [run for run in open_runs if run.state == "running"]
    for run, lines in found.items():
        if run.state == "queued":
            holders = ", ".join([each.result.when for each in running if each.dag_id == run.dag_id][:3])
            why = f": its places under max_active_runs are held by the runs for {holders}" * bool(holders)
            lines.append(f"a run of DAG {run.dag_id!r} is queued, and cannot start{why}")
        for task in run.all_tasks() if run.state == "running" else []:
            if task.state == "scheduled":
                lines.append(f"{task.name} waits for a free slot under {queue.blocker(task)}")
            elif task.state not in FINISHED and (reason := scheduler.why_waiting(task)):
                most = limit_passed(task, scheduler)
                lines.append(f"{task.name} {reason}{f', past the limit of {most:,} waits' if most else ''}")
    return found


def stuck(why: dict[TrackedRun, list[str]], elapsed: float) -> Unsound:
    lines = [f"  {line}" for lines in why.values() for line in lines]
    heading = f"The run cannot move, after {timedelta(seconds=round(elapsed))} of virtual time:"
    return Unsound("\n".join([heading, *lines[:10], "Supply what it waits for, stub the task, or give it a timeout."]))
