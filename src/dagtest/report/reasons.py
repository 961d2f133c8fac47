"""Why a task was skipped, or never got to run, from what the other tasks did."""

from collections import defaultdict

from dagtest.results import Run, TaskRun


def why_not_run(run: Run) -> dict[str, str]:
    """A sentence for each such task and mapped instance, by its name."""
    upstream = defaultdict(list)
    for task_id, shape in run.shape.tasks.items():
        for other in shape.downstream if task_id in run.tasks else ():
            upstream[other].append(run.tasks[task_id])
    every = [each for task in run.tasks.values() for each in (task, *task.instances)]
    deciders = [task for task in every if isinstance(task.xcoms.get("skipmixin_key"), dict)]
    idle = (task for task in every if task.state in ("skipped", "upstream_failed"))
    return {task.name: _why(task, upstream[task.task_id], deciders, run) for task in idle}


def _why(task: TaskRun, upstream: list[TaskRun], deciders: list[TaskRun], run: Run) -> str:
    shape = run.shape.tasks[task.task_id]
    if task.state == "skipped":
        if task.skip_message:
            return f"It skipped itself: {task.skip_message}"
        for each in (each for each in deciders if each.map_index in (-1, task.map_index)):
            decision, is_next = each.xcoms["skipmixin_key"], task.task_id in run.shape.tasks[each.task_id].downstream
            if is_next and task.task_id not in decision.get("followed", [task.task_id]):
                return f"The branch {each.name} chose {', '.join(sorted(decision['followed'])) or 'no task'}."
            if task.task_id in decision.get("skipped", ()):
                return f"{each.name} short-circuited, and skipped it."
        if run.reason or task.attempts:
            return f"The run ended before it did. {run.reason}" if run.reason else "It skipped itself."
        if shape.mapped and task.map_index < 0 and not task.instances and "skipped" not in {t.state for t in upstream}:
            return "It was mapped over nothing."
    above = [
        f"{each.name} is {each.state}" for each in sorted(upstream, key=lambda t: t.state == "success") if each.state
    ]
    listed = ", ".join(above[:5] + ["..."] * (len(above) > 5))
    return f"Its trigger rule is {shape.trigger_rule}, and upstream {listed}." if above else ""
