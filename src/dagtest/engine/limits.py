"""When a run counts as one that cannot move, and what to say then."""

from collections.abc import Iterable
from datetime import timedelta
from typing import Any

from dagtest.engine.board import FINISHED, Instance, LiveRun
from dagtest.engine.readiness import load_dag_run, load_tis
from dagtest.engine.slots import Slots
from dagtest.engine.versions import is_a
from dagtest.errors import Unsound
from dagtest.sandbox.fibers import Fiber

OPEN_ENDED_WAITS = 2_500
"""For a sensor or a trigger that nobody gave a timeout."""
BOUNDED_WAITS = 100_000
RESTART_COST = 5
"""A reschedule, a retry or a deferral counts as this many waits."""
DEEPEST_TRIGGER = 20
MOST_TRIGGERED_RUNS = 200

WAITING_STATES = ("running", "deferred", "up_for_retry", "up_for_reschedule")


def is_exhausted(instance: Instance) -> bool:
    return instance.waits >= OPEN_ENDED_WAITS and instance.waits >= _most_waits(instance)


def _most_waits(instance: Instance) -> int:
    from airflow.configuration import conf

    task = instance.run.dag.task_dict[instance.task_id]
    if instance.run.dag.dagrun_timeout or instance.state == "up_for_retry":
        return BOUNDED_WAITS
    if task.execution_timeout and instance.state == "running":
        return BOUNDED_WAITS
    if is_a(task, "BaseSensorOperator"):
        default = conf.getfloat("sensors", "default_timeout")
        timeout = task.partial_kwargs.get("timeout", default) if hasattr(task, "partial_kwargs") else task.timeout
        return OPEN_ENDED_WAITS if timeout == default else BOUNDED_WAITS
    polls = instance.state != "running" or is_a(task, "TriggerDagRunOperator")
    return OPEN_ENDED_WAITS if polls and not instance.waits_have_an_end else BOUNDED_WAITS


def check_sleeps(fiber: Fiber) -> None:
    if fiber.sleeps > BOUNDED_WAITS:
        raise Unsound(f"The run cannot move: {fiber.owner.name} has slept {BOUNDED_WAITS:,} times, which is the limit.")


def check_triggering(run: LiveRun, count: int, starter: Instance | None) -> None:
    if run.depth > DEEPEST_TRIGGER or count > MOST_TRIGGERED_RUNS:
        chain = [run]
        while chain[0].parent and len(chain) < 5:
            chain.insert(0, chain[0].parent)
        raise Unsound(
            f"Runs keep triggering runs: ... -> {' -> '.join(each.dag_id for each in chain)}"
            f"{f', the last by {starter.name}' if starter else ''}. "
            f"The limits are {DEEPEST_TRIGGER} runs in a chain and {MOST_TRIGGERED_RUNS} in all."
        )


def stuck(runs: Iterable[LiveRun], slots: Slots, elapsed: float, session: Any) -> Unsound:
    lines = []
    for run in runs:
        if run.state == "queued":
            lines.append(f"a run of DAG {run.dag_id!r} is queued, and cannot start")
        elif run.state == "running":
            load_dag_run(run, session)
            unfinished = [each for each in run.all_instances() if each.state not in FINISHED]
            for instance, ti in load_tis(unfinished, session).items():
                if reason := _reason(instance, ti, slots, session):
                    lines.append(f"{instance.name} {reason}")
    return Unsound(
        f"The run cannot move, after {timedelta(seconds=round(elapsed))} of virtual time:\n"
        + "".join(f"  {line}\n" for line in lines[:10])
        + "Supply what it waits for, stub the task, or give it a timeout."
    )


def _reason(instance: Instance, ti: Any, slots: Slots, session: Any) -> str | None:
    task = instance.run.dag.task_dict[instance.task_id]
    if instance.state == "awaiting_input" or (instance.state == "deferred" and is_a(task, "HITLOperator")):
        return "waits for a person's input or approval"
    if instance.state == "scheduled":
        return f"waits for a free slot under {slots.blocker(instance)}"
    if instance.state in WAITING_STATES:
        fields = ", ".join(f"{name}={value!r:.60}" for name, value in instance.result.rendered.items() if value)
        what = instance.waits_for if instance.state == "deferred" else f"its {task.operator_name}({fields})"
        limit = f", past the limit of {_most_waits(instance):,} waits" if is_exhausted(instance) else ""
        return f"is {instance.state} and still waits for {what}{limit}"
    failing = [status for status in ti.get_failed_dep_statuses(session=session) if status.dep_name != "Trigger Rule"]
    return f"waits: {' '.join(status.reason for status in failing)}" if failing else None
