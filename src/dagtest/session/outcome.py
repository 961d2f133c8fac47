"""Turns what the simulation saw into results."""

import traceback
from collections.abc import Callable

from dagtest.adapter.lookups import advice_for
from dagtest.adapter.overrides import Overrides
from dagtest.adapter.structure import shape
from dagtest.adapter.tracked import TrackedRun, TrackedTask
from dagtest.project import Project
from dagtest.results import TaskRun
from dagtest.tracebacks import own_traceback


def complete_result(run: TrackedRun, overrides: Overrides, project: Project, scrub: Callable[[str], str]) -> None:
    run.result.shape, tasks = shape(run.dag, project), run.result.tasks
    for task_id, task in run.result.shape.tasks.items():
        if (places := run.tasks.get(task_id)) and not overrides.only_feeds(task_id):
            in_order = sorted(places.values(), key=lambda each: (each.result.map_index, each.row))
            each = [_task(instance, project, scrub) for instance in in_order]
            tasks[task_id] = each[0] if each[0].map_index < 0 and len(each) == 1 else _summed_up(each)
            if task.mapped and not tasks[task_id].instances:
                tasks[task_id].output = []
    run.result.state, run.result.order = run.state, [task_id for task_id in run.order if task_id in tasks]
    for ancestor in run.ancestors:
        others = [each for each in ancestor.result.triggered if (each.dag_id, each.run_id) != (run.dag_id, run.run_id)]
        ancestor.result.triggered = [*others, run.result]


def _task(instance: TrackedTask, project: Project, scrub: Callable[[str], str]) -> TaskRun:
    result = instance.result
    logs = [scrub("".join(log)) for log in instance.logs]
    result.state, result.log = instance.state, "".join(logs)
    for attempt, log in zip(result.attempts, logs, strict=False):
        attempt.log, attempt.state = log, attempt.state if attempt.ended_at else instance.state
    for last in result.attempts[-1:]:
        last.error = (result.error or last.error) if last.state == "failed" else None
    result.output = result.xcoms.get("return_value")
    if result.state != "failed":
        result.error, result.traceback = None, ""
    elif error := result.error:
        advice = advice_for("".join(traceback.format_exception_only(error)), instance.lookups, project)
        for line in (line for line in advice if line not in getattr(error, "__notes__", ())):
            error.add_note(line)
        cause = [f"Its trigger raised:\n{own_traceback(instance.trigger_error)}"] if instance.trigger_error else []
        result.traceback = scrub("\n".join([own_traceback(error), *cause]))
    return result


def _summed_up(instances: list[TaskRun]) -> TaskRun:
    """A mapped task, with the state that Airflow's grid shows for it."""
    states = {instance.state for instance in instances}
    order = ("failed", "upstream_failed", "up_for_retry", "up_for_reschedule", "running", "deferred", None, "success")
    failed = next((instance for instance in instances if instance.error), instances[0])
    whole = TaskRun(failed.task_id, error=failed.error, traceback=failed.traceback, instances=instances)
    whole.state = next((state for state in (*order, "skipped") if state in states), instances[0].state)
    whole.output = [instance.output for instance in instances if "return_value" in instance.xcoms]
    whole.ways_taken = sorted({way for instance in instances for way in instance.ways_taken})
    whole.log = "".join(instance.log for instance in instances)
    for name in ("tries", "ran", "stubbed"):
        setattr(whole, name, max(getattr(instance, name) for instance in instances))
    for name in ("attempts", "requests", "effects", "callbacks", "emails"):
        setattr(whole, name, [each for instance in instances for each in getattr(instance, name)])
    return whole
