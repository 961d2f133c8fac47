"""A run as the debug run shows it."""

import textwrap
from datetime import timedelta

from dagtest.failures import instances_of, state_table
from dagtest.results import Run

_COLOURS = {"success": "green", "failed": "bold red", "upstream_failed": "yellow", "skipped": "dim"}


def show(run: Run) -> None:
    """Print each task's state and log."""
    from rich.console import Console
    from rich.text import Text

    write = Console(highlight=False, markup=False, emoji=False, soft_wrap=True).print
    for each in (run, *run.triggered):
        date = f" for {each.logical_date:%Y-%m-%d %H:%M} UTC" if each.logical_date else ""
        write(Text(f"{each.dag_id}: {each.run_type.replace('_', '-')} run{date}", "bold"))
        tasks = list(instances_of(each))
        for task, row in zip(tasks, state_table(tasks), strict=True):
            write(Text(row, _COLOURS.get(task.state or "", "")))
            if text := "\n".join(filter(None, [task.log.rstrip(), task.traceback])):
                write(textwrap.indent(text, "      "))
        verdict = "failed" if each.failed else "success"
        took = f" after {timedelta(seconds=round(each.elapsed.total_seconds()))}" * (each.elapsed.total_seconds() >= 1)
        write(Text(f"{verdict}{took}. {each.reason}".rstrip(), _COLOURS[verdict]))
