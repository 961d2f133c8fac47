"""A run as the debug run shows it."""

import textwrap
from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from datetime import timedelta
from typing import Any

from dagtest.failures import failure_text, grids, instances_of, state_table
from dagtest.results import Run, TaskRun

_COLOURS = {"success": "green", "failed": "bold red", "upstream_failed": "yellow", "skipped": "dim"}
_MOST_EFFECTS = 20


def show(runs: list[Run]) -> None:
    """Print each task's state, log and effects."""
    from rich.console import Console
    from rich.text import Text

    write = Console(highlight=False, markup=False, emoji=False, soft_wrap=True).print
    for each in _with_triggered(runs):
        date = f" for {each.logical_date:%Y-%m-%d %H:%M} UTC" if each.logical_date else ""
        write(Text(f"{each.dag_id}: {each.run_type.replace('_', '-')} run{date}", "bold"))
        tasks = list(instances_of(each))
        for task, row in zip(tasks, state_table(tasks), strict=True):
            write(Text(row, _COLOURS.get(task.state or "", "")))
            if text := "\n".join(filter(None, [task.log.rstrip(), *_effects(task), task.traceback])):
                write(textwrap.indent(text, "      "))
        verdict = "failed" if each.failed else "success"
        took = f" after {timedelta(seconds=round(each.elapsed.total_seconds()))}" * (each.elapsed.total_seconds() >= 1)
        write(Text(f"{verdict}{took}. {each.reason}".rstrip(), _COLOURS[verdict]))


def show_span(runs: list[Run]) -> None:
    count = f"{len(runs):,} run{'s' * (len(runs) != 1)}, and none failed."
    print(failure_text(*runs) or "\n\n".join([*grids(_with_triggered(runs)), count]))


@contextmanager
def progress_bar() -> Iterator[Callable[[int, int], object]]:
    """It shows only on a terminal. It has no thread and no timer, since the clock is the run's."""
    from rich.console import Console
    from rich.progress import BarColumn, MofNCompleteColumn, Progress

    console = Console(stderr=True)
    quiet: dict[str, Any] = dict.fromkeys(["auto_refresh", "redirect_stdout", "redirect_stderr"], False)
    columns = BarColumn(), MofNCompleteColumn(), "runs"
    with Progress(*columns, console=console, transient=True, disable=not console.is_terminal, **quiet) as bar:
        runs = bar.add_task("", total=None)
        yield lambda done, total: bar.update(runs, completed=done, total=total, refresh=True)


def _with_triggered(runs: list[Run]) -> list[Run]:
    return [each for run in runs for each in (run, *run.triggered)]


def _effects(task: TaskRun) -> list[str]:
    counted = Counter(map(str, task.effects))
    lines = [f"-> {text:.200}{f' ({count} times)' * (count > 1)}" for text, count in counted.items()]
    return lines[:_MOST_EFFECTS] + [f"-> and {len(lines) - _MOST_EFFECTS} more"] * (len(lines) > _MOST_EFFECTS)
