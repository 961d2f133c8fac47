"""Why a run has failed, as text."""

from collections import Counter
from collections.abc import Iterator

from dagtest.results import FAILED_STATES, Run, TaskRun

_MOST_ROWS, _MOST_ERRORS, _LOG_LINES = 20, 3, 12


def failure_text(run: Run) -> str | None:
    """Why a test of this run fails, or None if it does not."""
    parts = [_failure(each, each is run) for each in (run, *run.triggered) if each.failed]
    return "\n\n".join(filter(None, [*parts[:_MOST_ERRORS], run.unused_note])) if parts else None


def _failure(run: Run, is_root: bool) -> str:
    tasks = list(instances_of(run))
    failed = [task for task in tasks if task.state == "failed"]
    names = ", ".join([repr(task.name) for task in failed[:_MOST_ERRORS]] + ["..."] * bool(failed[_MOST_ERRORS:]))
    subject = f"{'DAG' if is_root else 'The triggered DAG'} {run.dag_id!r}"
    heading = f"{subject} failed{f' in {names}' * bool(failed)}. {run.reason}"
    shown = tasks if len(tasks) <= _MOST_ROWS else sorted(tasks, key=_how_bad)[: _MOST_ROWS // 2]
    lines = [heading.rstrip(), "", *state_table(shown)]
    if rest := Counter(task.state for task in tasks) - Counter(task.state for task in shown):
        lines.append(f"  and {', '.join(f'{count} {state}' for state, count in rest.most_common())}")
    for task in failed[:_MOST_ERRORS]:
        lines += ["", f"{task.name}:", task.traceback or "Its state was set to failed."]
        if log := task.log.strip().splitlines()[-_LOG_LINES:]:
            lines += ["The end of its log:", *(f"  {line:.300}" for line in log)]
    return "\n".join(lines)


def instances_of(run: Run) -> Iterator[TaskRun]:
    for task_id in dict.fromkeys([*run.order, *run.tasks]):
        yield from run[task_id].instances or [run[task_id]]


def state_table(tasks: list[TaskRun]) -> list[str]:
    width = max(len(task.name) for task in tasks)
    notes = [f" ({task.tries} tries)" * (task.tries > 1) + " (stub)" * task.stubbed for task in tasks]
    return [f"  {task.name:{width}}  {task.state or 'not run'}{note}" for task, note in zip(tasks, notes, strict=True)]


def _how_bad(task: TaskRun) -> int:
    return (*FAILED_STATES, task.state).index(task.state)
