"""A run as text, for a failed test and for the debug run."""

import textwrap
from collections import Counter
from collections.abc import Iterator
from datetime import timedelta

from dagtest.results import FAILED_STATES, Run, TaskRun

_MOST_ROWS, _MOST_ERRORS, _LOG_LINES = 20, 3, 12
_COLOURS = {"success": "green", "failed": "bold red", "upstream_failed": "yellow", "skipped": "dim"}


def failure_text(run: Run) -> str | None:
    """Why a test of this run fails, or None if it does not."""
    parts = [_failure(each, each is run) for each in (run, *run.triggered) if each.failed]
    return "\n\n".join(filter(None, [*parts[:_MOST_ERRORS], run.unused_note])) if parts else None


def show(run: Run) -> None:
    """Print each task's state and log."""
    from rich.console import Console
    from rich.text import Text

    write = Console(highlight=False, markup=False, emoji=False, soft_wrap=True).print
    for each in (run, *run.triggered):
        date = f" for {each.logical_date:%Y-%m-%d %H:%M} UTC" if each.logical_date else ""
        write(Text(f"{each.dag_id}: {each.run_type.replace('_', '-')} run{date}", "bold"))
        tasks = list(_instances(each))
        for task, row in zip(tasks, _table(tasks), strict=True):
            write(Text(row, _COLOURS.get(task.state or "", "")))
            if text := "\n".join(filter(None, [task.log.rstrip(), task.traceback])):
                write(textwrap.indent(text, "      "))
        verdict = "failed" if each.failed else "success"
        took = f" after {timedelta(seconds=round(each.elapsed.total_seconds()))}" * (each.elapsed.total_seconds() >= 1)
        write(Text(f"{verdict}{took}. {each.reason}".rstrip(), _COLOURS[verdict]))


def _failure(run: Run, is_root: bool) -> str:
    tasks = list(_instances(run))
    failed = [task for task in tasks if task.state == "failed"]
    names = ", ".join([repr(task.name) for task in failed[:_MOST_ERRORS]] + ["..."] * bool(failed[_MOST_ERRORS:]))
    subject = f"{'DAG' if is_root else 'The triggered DAG'} {run.dag_id!r}"
    heading = f"{subject} failed{f' in {names}' * bool(failed)}. {run.reason}"
    shown = tasks if len(tasks) <= _MOST_ROWS else sorted(tasks, key=_how_bad)[: _MOST_ROWS // 2]
    lines = [heading.rstrip(), "", *_table(shown)]
    if rest := Counter(task.state for task in tasks) - Counter(task.state for task in shown):
        lines.append(f"  and {', '.join(f'{count} {state}' for state, count in rest.most_common())}")
    for task in failed[:_MOST_ERRORS]:
        lines += ["", f"{task.name}:", task.traceback or "Its state was set to failed."]
        if log := task.log.strip().splitlines()[-_LOG_LINES:]:
            lines += ["The end of its log:", *(f"  {line:.300}" for line in log)]
    return "\n".join(lines)


def _instances(run: Run) -> Iterator[TaskRun]:
    for task_id in dict.fromkeys([*run.order, *run.tasks]):
        yield from run[task_id].instances or [run[task_id]]


def _table(tasks: list[TaskRun]) -> list[str]:
    width = max(len(task.name) for task in tasks)
    notes = [f" ({task.tries} tries)" * (task.tries > 1) + " (stub)" * task.stubbed for task in tasks]
    return [f"  {task.name:{width}}  {task.state or 'not run'}{note}" for task, note in zip(tasks, notes, strict=True)]


def _how_bad(task: TaskRun) -> int:
    return (*FAILED_STATES, task.state).index(task.state)
