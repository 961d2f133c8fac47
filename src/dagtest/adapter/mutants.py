"""Small changes to a parsed DAG. They are made in memory, and can be undone."""

import copy
import functools
import re
from collections.abc import Callable, Iterator
from contextlib import ExitStack
from datetime import timedelta
from typing import Any, NamedTuple

from dagtest.adapter.names import is_a, moved, moved_target
from dagtest.adapter.structure import BRANCHES, SHORT_CIRCUITS, argument_sources, arguments, expansion_sources
from dagtest.adapter.timetable import FIXED_DAY, core_timetable, is_on_assets
from dagtest.patching import mends

_SCHEDULE = ("timetable", "schedule", "schedule_interval", "dataset_triggers")  # Each version has some of these.
_LENIENT_RULES = ("all_done", "always", "one_done", "none_skipped", "all_done_min_one_success")
_DAY = "macros.timedelta(days=1)"
_A_DAY_EARLIER = {
    r"(\w+_)?ds": "macros.ds_add({}, -1)",
    r"(\w+_)?ds_nodash": "(macros.datetime.strptime({}, '%Y%m%d') - " + _DAY + ").strftime('%Y%m%d')",
    r"ts": f"(logical_date - {_DAY}).isoformat()",
    r"ts_nodash": f"(logical_date - {_DAY}).strftime('%Y%m%dT%H%M%S')",
    r"(dag_run\.)?(data_interval_(start|end)|logical_date|execution_date|run_after)": "({} - " + _DAY + ")",
}
_DATE_MACRO = re.compile(
    rf"""(?<![\w.'"|])(?<!\| )(?:{"|".join(_A_DAY_EARLIER)})\b(?!\s*=[^=]|['"]|\.(hour|minute|second)\b)"""
)
_JINJA = re.compile(r"(?s)\{#.*?#\}|\{%-? *raw.*?endraw|(?P<code>\{\{.*?\}\}|\{%.*?%\})")


class Mutant(NamedTuple):
    dag_id: str
    task_id: str | None
    argument: str  # Airflow's name for it, or "work".
    change: str
    kind: str = "value"
    value: Any = None  # The new one. For a date, an asset or an edge, which one changes.


@mends(moved_target("DAG.__getattribute__"))
def hear_dags(hear: Callable[[Any], object], read: Any, dag: Any, name: str) -> Any:
    """A test can get at a DAG in many ways, and mutation must know which tests use it."""
    if name not in ("dag_id", "__class__"):
        hear(dag)
    return read(dag, name)


@mends(moved_target("BaseOperator.__getattribute__"))
def hear_tasks(hear: Callable[[Any], object], read: Any, task: Any, name: str) -> Any:
    """A test may hold a task, and never look at its DAG."""
    if name != "__class__" and (dag := read(task, "__dict__").get("_dag")):
        hear(dag)
    return read(task, name)


def mutants_of(dag: Any) -> Iterator[Mutant]:
    """Only those with which some run could end otherwise."""
    timetable = core_timetable(dag)
    is_a_subdag = vars(dag).get("parent_dag")  # Its parent decides when it runs.
    is_repeated = not (is_a_subdag or is_a(timetable, "OnceTimetable", "ContinuousTimetable"))

    def changed(task: Any, name: str, value: Any) -> Mutant:
        old = getattr(
            old := arguments(task).get(name, getattr(task, name, None)) if task else getattr(dag, name), "value", old
        )
        return Mutant(dag.dag_id, task and task.task_id, name, f"{old} -> {value}", value=value)

    if is_on_assets(dag):
        for number, asset in enumerate(_assets_in(dag.timetable)):
            yield Mutant(
                dag.dag_id, None, "schedule", f"waits for another asset than {_name(asset)}", "awaited", number
            )
    elif timetable.periodic and is_repeated:
        yield Mutant(
            dag.dag_id, None, "schedule", f"{timetable.summary} -> {(more := _more_often(timetable))}", "schedule", more
        )
        yield from [changed(None, "catchup", not dag.catchup)] if any(each.start_date for each in dag.tasks) else []
    yield from [changed(None, "max_active_runs", 2 if dag.max_active_runs == 1 else 1)] * is_repeated
    yield from [changed(None, "dagrun_timeout", None)] * bool(dag.dagrun_timeout)
    for task in sorted(dag.tasks, key=lambda each: each.task_id):
        here = dag.dag_id, task.task_id
        for below in sorted(each.task_id for each in task.downstream_list if not _is_implied(task, each)):
            yield Mutant(*here, "downstream", f"the edge {task.task_id} >> {below} is dropped", "edge", below)
        if not task.is_teardown and not all(map(_is_empty, task.get_flat_relatives(upstream=True))):
            yield changed(task, "trigger_rule", "all_success" if task.trigger_rule in _LENIENT_RULES else "all_done")
        for number, asset in enumerate(task.outlets or []):
            yield Mutant(*here, "outlets", f"the asset {_name(asset)} is dropped", "outlet", number)
        if _is_empty(task):
            continue
        yield Mutant(*here, "work", "the task does nothing", "work")
        yield changed(task, "retries", 0 if task.retries else 1)
        yield from [changed(task, "depends_on_past", not task.depends_on_past)] * (
            is_repeated and not task.wait_for_downstream
        )
        yield from [changed(task, "execution_timeout", None)] * bool(task.execution_timeout)
        timeout = arguments(task).get("timeout") if is_a(task, "BaseSensorOperator") else None
        if isinstance(timeout, timedelta) or (timeout and timeout < timedelta(days=7).total_seconds()):
            yield changed(task, "timeout", 2 * timeout)
        for field in task.template_fields:
            _shift_date(arguments(task).get(field), -1, macros := list[str]())
            for number, macro in enumerate(macros):
                which = f" (date {number + 1} of {len(macros)})" * (len(macros) > 1)
                yield Mutant(*here, field, f"{{{{ {macro} }}}}{which} is a day earlier", "date", number)


def mutate(dag: Any, mutant: Mutant) -> ExitStack:
    """Close the result to undo it. Another parse may have made a DAG without that task, which stays as it is."""
    undo, task, value = ExitStack(), dag.task_dict.get(mutant.task_id), mutant.value

    def put(values: dict[str, Any], name: str, value: Any) -> None:
        undo.callback(*((values.__setitem__, name, values[name]) if name in values else (values.pop, name)))
        values[name] = value

    if mutant.task_id and not task:
        return undo
    undo.callback(vars(dag).pop, "_time_restriction", None)  # Airflow 2 keeps `catchup` in it.
    vars(dag).pop("_time_restriction", None)
    schedule = {name: vars(dag)[name] for name in _SCHEDULE if name in vars(dag)}
    match mutant.kind:
        case "value":
            value = type(task.trigger_rule)(value) if mutant.argument == "trigger_rule" else value
            if task and dag.default_args.get(mutant.argument, undo) == arguments(task).get(mutant.argument):
                put(dag.default_args, mutant.argument, value)  # That is where it would be edited.
            put(arguments(task) if task else vars(dag), mutant.argument, value)
        case "work" if function := vars(task).get("python_callable"):  # For a test that calls it. Runs leave it out.
            put(vars(task), "python_callable", functools.wraps(function)(lambda *_, **__: None))
        case "edge" if below := dag.task_dict.get(value):
            for ids, other in ((task.downstream_task_ids, value), (below.upstream_task_ids, task.task_id)):
                undo.callback(ids.update, ids & {other})
                ids.discard(other)
        case "outlet":
            put(arguments(task), "outlets", [each for at, each in enumerate(task.outlets) if at != value])
        case "date":
            task.resolve_template_files()
            put(arguments(task), mutant.argument, _shift_date(arguments(task).get(mutant.argument), value, []))
        case "schedule":
            other = moved("DAG")(
                dag.dag_id, schedule=value, start_date=FIXED_DAY.astimezone(dag.timezone), catchup=False
            )
            for name in schedule:
                put(vars(dag), name, vars(other)[name])
        case "awaited":
            for name, copied in copy.deepcopy(schedule).items():
                put(vars(dag), name, copied)
            for asset in _assets_in(dag.timetable)[value : value + 1]:
                for name in (each for each in ("uri", "name") if hasattr(asset, each)):
                    object.__setattr__(asset, name, getattr(asset, name).rstrip("/") + "-other")
    return undo


def _is_empty(task: Any) -> bool:
    return is_a(task, "EmptyOperator")


def _is_implied(task: Any, below: Any) -> bool:
    """Whether an edge would stay, or change nothing: the task takes the other's result, or a longer way leads there."""
    if task.task_id in argument_sources(below) | {source.task_id for source in expansion_sources(below)}:
        return True
    reached, is_plain = [below], not (is_a(task, *BRANCHES, *SHORT_CIRCUITS) or task.is_setup)
    for each in reached:
        above = each.upstream_task_ids - {task.task_id} if each is below else each.upstream_task_ids
        reached += [
            new
            for name in above
            if each.trigger_rule == "all_success" and (new := task.dag.task_dict[name]) not in reached
        ]
    return is_plain and task in reached


def _more_often(timetable: Any) -> Any:
    """A schedule that still has the old ticks, so that a test's dates stay valid."""
    if type(step := getattr(timetable, "_delta", None)) is timedelta:
        return step / 2
    fields = getattr(timetable, "_expression", "0 0 * * *").split()
    at = next((at for at in (2, 4, 1, 0) if fields[at] != "*"), None)
    return "0 * * * *" if at is None else " ".join("*" if place == at else each for place, each in enumerate(fields))


def _assets_in(part: Any) -> list[Any]:
    inner = getattr(part, "asset_condition", None) or getattr(part, "dataset_condition", None)
    if inner or hasattr(part, "objects"):
        return [asset for each in ([inner] if inner else part.objects) for asset in _assets_in(each)]
    return [part]


def _name(asset: Any) -> str:
    return getattr(asset, "uri", None) or getattr(asset, "name", type(asset).__name__)


def _shift_date(value: Any, number: int, seen: list[str]) -> Any:
    """A copy in which that date macro gives the day before. `seen` gets all the macros."""

    def shift(macro: re.Match[str]) -> str:
        seen.append(macro[0])
        earlier = next(text for names, text in _A_DAY_EARLIER.items() if re.fullmatch(names, macro[0]))
        return earlier.format(macro[0]) if len(seen) == number + 1 else macro[0]

    if type(value) is str:
        return _JINJA.sub(lambda part: _DATE_MACRO.sub(shift, part[0]) if part["code"] else part[0], value)
    if type(value) is dict:
        return {key: _shift_date(each, number, seen) for key, each in value.items()}
    return type(value)(_shift_date(each, number, seen) for each in value) if type(value) in (list, tuple) else value
