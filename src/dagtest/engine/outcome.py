"""Turns what the scheduler saw into results."""

import traceback
from collections.abc import Callable
from typing import Any

from dagtest.engine.board import Instance, LiveRun
from dagtest.engine.lookups import advice_for
from dagtest.engine.readiness import load_dag_run
from dagtest.engine.structure import shape
from dagtest.engine.tracebacks import own_traceback
from dagtest.project import Project
from dagtest.results import Interval, Run, TaskRun


def results_of(runs: list[LiveRun], project: Project, scrub: Callable[[str], str], read_xcoms: Any) -> Run:
    """The first of `runs`, holding the others."""
    from airflow.utils.session import create_session

    results = {}
    with create_session() as session:
        for run in runs:
            read_xcoms(run, session)
            results[run] = _run(run, load_dag_run(run, session), project, scrub)
            ancestor = run.parent
            while ancestor:
                results[ancestor].triggered.append(results[run])
                ancestor = ancestor.parent
    return results[runs[0]]


def _run(run: LiveRun, dag_run: Any, project: Project, scrub: Callable[[str], str]) -> Run:
    dag_shape, tasks = shape(run.dag, project), {}
    for task_id, task in dag_shape.tasks.items():
        if (places := run.instances.get(task_id)) and not run.script.is_stand_in(task_id):
            in_order = sorted(places.values(), key=lambda each: (each.result.map_index, each.row))
            each = [_task(instance, project, scrub) for instance in in_order]
            tasks[task_id] = each[0] if each[0].map_index < 0 and len(each) == 1 else _summed_up(each)
            if task.mapped and not tasks[task_id].instances:
                tasks[task_id].output = []
    assert run.started
    assert run.ended
    return Run(
        dag_id=run.dag_id,
        run_type=getattr(dag_run.run_type, "value", dag_run.run_type),
        state=run.state,
        logical_date=dag_run.logical_date,
        data_interval=dag_run.data_interval_start and Interval(dag_run.data_interval_start, dag_run.data_interval_end),
        started=run.started,
        elapsed=run.ended - run.started,
        shape=dag_shape,
        tasks=tasks,
        order=[task_id for task_id in run.order if task_id in tasks],
        requests=run.requests,
        callbacks=run.callbacks,
        reason=run.reason,
    )


def _task(instance: Instance, project: Project, scrub: Callable[[str], str]) -> TaskRun:
    result = instance.result
    result.state, result.log = instance.state, scrub("".join(instance.log))
    result.output = result.xcoms.get("return_value")
    if result.state != "failed":
        result.error = None
    elif error := result.error:
        advice = advice_for("".join(traceback.format_exception_only(error)), instance.lookups, project)
        for line in advice:
            error.add_note(line)
        cause = [f"Its trigger raised:\n{own_traceback(instance.trigger_error)}"] if instance.trigger_error else []
        result.traceback = scrub("\n".join([own_traceback(error), *cause]))
    return result


def _summed_up(instances: list[TaskRun]) -> TaskRun:
    """A mapped task, with the state that Airflow's grid shows for it."""
    states = {instance.state for instance in instances}
    order = ("failed", "upstream_failed", "up_for_retry", "up_for_reschedule", "running", "deferred", None, "success")
    failed = next((instance for instance in instances if instance.error), instances[0])
    return TaskRun(
        task_id=failed.task_id,
        state=next((state for state in (*order, "skipped") if state in states), instances[0].state),
        tries=max(instance.tries for instance in instances),
        output=[instance.output for instance in instances if "return_value" in instance.xcoms],
        error=failed.error,
        traceback=failed.traceback,
        log="".join(instance.log for instance in instances),
        requests=[request for instance in instances for request in instance.requests],
        callbacks=[callback for instance in instances for callback in instance.callbacks],
        emails=[email for instance in instances for email in instance.emails],
        instances=instances,
        ran=any(instance.ran for instance in instances),
        stubbed=any(instance.stubbed for instance in instances),
        ways_taken=sorted({way for instance in instances for way in instance.ways_taken}),
    )
