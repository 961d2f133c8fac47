"""Why a run has failed, or a task has not run, as text."""

from collections import Counter
from collections.abc import Iterator, Sequence
from itertools import groupby
from operator import itemgetter

from dagtest.results import FAILED_STATES, OPEN_STATES, Run, TaskRun

_MOST_ROWS, _MOST_ERRORS, _LOG_LINES, _MOST_COLUMNS = 20, 3, 12, 8


def failure_text(*runs: Run) -> str | None:
    """Why a test of these runs fails, or None if it does not."""
    every = list({id(each): each for run in runs for each in (run, *run.triggered)}.values())
    if not (bad := [each for each in every if each.failed]):
        return None
    is_span = len(runs) > 1 or any(each.state in OPEN_STATES for each in bad)
    parts = [f"{len(bad)} of {len(every)} runs failed or are stuck.", *grids(every)] if is_span else []
    if stuck := [f"  {each.dag_id} {each.when}: {each.reason}" for each in bad if each.state in OPEN_STATES]:
        parts.append("\n".join(["Stuck:", *stuck[: _MOST_ROWS // 2]]))
    ended = [each for each in bad if each.state not in OPEN_STATES][:_MOST_ERRORS]
    parts += [_failure(each, any(each is run for run in runs), is_span) for each in ended]
    return "\n\n".join(filter(None, [*parts, runs[0].unused_note]))


def grids(runs: Sequence[Run]) -> Iterator[str]:
    """For each DAG, its runs by its tasks. Runs in a row that ended alike share a line."""
    for dag_id in dict.fromkeys(run.dag_id for run in runs):
        of_dag = [run for run in runs if run.dag_id == dag_id]
        task_ids = list(dict.fromkeys(task_id for run in of_dag for task_id in (*run.order, *run.tasks)))
        troubled = {name for run in of_dag for name, state in run.states.items() if state not in ("success", "skipped")}
        shown = sorted(task_ids, key=lambda name: name not in troubled)[:_MOST_COLUMNS]
        columns = [name for name in task_ids if name in shown]
        rows = [[dag_id, "run", *columns]]
        cells = [[run.state, *(run.states.get(name) or "-" for name in columns)] for run in of_dag]
        for states, group in groupby(zip(cells, of_dag, strict=True), itemgetter(0)):
            (_, first), *more = group
            rows.append([first.when + f" and {len(more)} more" * bool(more), *states])
        widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
        lines = ["  ".join(map(str.ljust, row, widths)).rstrip() for row in rows]
        yield "\n".join(lines[: 2 * _MOST_ROWS] + ["..."] * (len(lines) > 2 * _MOST_ROWS))


def _failure(run: Run, is_root: bool, with_date: bool) -> str:
    tasks = list(instances_of(run))
    failed = [task for task in tasks if task.state == "failed"]
    names = ", ".join([repr(task.name) for task in failed[:_MOST_ERRORS]] + ["..."] * bool(failed[_MOST_ERRORS:]))
    subject = (
        f"{'DAG' if is_root else 'The triggered DAG'} {run.dag_id!r}" + f", in its run for {run.when}," * with_date
    )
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


def why_not_run(task: TaskRun, run: Run) -> str:
    """For a task that is skipped or upstream_failed, from what it and the others did."""
    shapes, own = run.shape.tasks, run.shape.tasks[task.task_id]
    upstream = [each for each in run.tasks.values() if each.state and task.task_id in shapes[each.task_id].downstream]
    if task.state == "skipped":
        for each in (one for t in run.tasks.values() for one in t.instances[task.map_index :][:1] or [t]):
            if not isinstance(decision := each.xcoms.get("skipmixin_key"), dict):
                continue
            is_next = task.task_id in shapes[each.task_id].downstream
            if is_next and task.task_id not in decision.get("followed", [task.task_id]):
                return f"The branch {each.name} chose {', '.join(sorted(decision['followed'])) or 'no task'}."
            if task.task_id in decision.get("skipped", ()):
                return f"{each.name} short-circuited, and skipped it."
        if task.attempts and (task.skip_message or not run.reason):
            return f"It skipped itself. {task.skip_message}".rstrip()
        if not any(each.state == "skipped" for each in upstream) and (run.reason or own.mapped):
            return run.reason or "It was mapped over nothing."
    above = [f"{each.name} is {each.state}" for each in sorted(upstream, key=lambda each: each.state == "success")]
    return f"Its trigger rule is {own.trigger_rule}. Upstream, {', '.join(above[:5])}." if above else ""


def _how_bad(task: TaskRun) -> int:
    return (*FAILED_STATES, task.state).index(task.state)
