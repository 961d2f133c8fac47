"""What `dagtest check` reads from a DAG, and patches for the process in which it imports DAG files."""

import importlib
import logging
import signal
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

from dagtest.adapter.names import is_a, moved
from dagtest.adapter.structure import SHORT_CIRCUITS, arguments, ways_out
from dagtest.adapter.timetable import as_moment, core_timetable
from dagtest.patching import PatchGroup, mends, speeds_up
from dagtest.versions import since

WHILE_CHECKING = PatchGroup()
_sound_schemas: set[str] = set()


class AssetUse(NamedTuple):
    """An asset has a name and a URI, a reference or a dataset of Airflow 2 one of them, and an alias neither."""

    role: str  # "schedule", "inlet", or "outlet" for whatever makes its events.
    name: str = ""
    uri: str = ""
    alias: str = ""

    @property
    def labels(self) -> list[tuple[str, str]]:
        return [(kind, text) for kind in ("name", "uri", "alias") if (text := getattr(self, kind))]


def assets(dag: Any) -> list[AssetUse]:
    timetable = core_timetable(dag)
    found = [*_uses("schedule", [getattr(timetable, f"{word}_condition", None) for word in ("asset", "dataset")])]
    for task in dag.tasks:
        found += [*_uses("inlet", task.inlets), *_uses("outlet", task.outlets)]
    return list(dict.fromkeys(found))


def _uses(role: str, things: Any) -> Iterator[AssetUse]:
    for thing in things if isinstance(things, list | tuple | set) else []:
        kinds = " ".join(base.__name__ for base in type(thing).__mro__)
        if "Alias" in kinds:
            yield AssetUse(role, alias=thing.name)
        elif hasattr(thing, "objects"):
            yield from _uses(role, thing.objects)
        elif ("Asset" in kinds or "Dataset" in kinds) and (hasattr(thing, "name") or hasattr(thing, "uri")):
            made_by = "outlet" if getattr(thing, "watchers", None) else role
            yield AssetUse(made_by, getattr(thing, "name", ""), getattr(thing, "uri", ""))


def neutral_result(task: Any, text: str) -> Any:
    """The stub's result with which the most tasks go on."""
    if ways := ways_out(task):
        return True if is_a(task, *SHORT_CIRCUITS) else ways
    if any(task.iter_mapped_dependants()):
        return []
    given = [arguments(each).get(name) for each in task.dag.tasks for name in each.template_fields]
    keys = {key for source, key in moved("XComArg").iter_xcom_references(given) if source.task_id == task.task_id}
    return dict.fromkeys(sorted(keys - {"return_value"}), text) or None


def load_plugins() -> None:
    importlib.import_module("airflow.plugins_manager").ensure_plugins_loaded()
    if since(3, 2):  # A task's side of Airflow loads them once more.
        importlib.import_module("airflow.sdk.plugins_manager").integrate_macros_plugins()


def cron_lines_that_never_come(dag: Any) -> Iterator[str]:
    from croniter import CroniterBadDateError

    pending, seen = [core_timetable(dag)], set()
    for timetable in pending:
        seen.add(id(timetable))
        if is_a(timetable, "CronMixin"):
            try:
                timetable._get_next(as_moment("2000-01-01", "start"))
            except CroniterBadDateError:
                yield timetable._expression
        for value in getattr(timetable, "__dict__", {}).values():
            parts = value if isinstance(value, list | tuple) else [value]
            pending += [part for part in parts if hasattr(part, "next_dagrun_info") and id(part) not in seen]


@mends("logging:Logger.handle")
def note_dag_factory_errors(errors: list[Any], handle: Any, logger: Any, record: logging.LogRecord) -> None:
    """dag-factory only logs a YAML file that it cannot load, and its DAGs are then missing with no import error."""
    if record.levelno >= logging.ERROR and "/dagfactory/" in record.pathname:
        errors.append(record)
    handle(logger, record)


@speeds_up("jsonschema:Draft202012Validator.check_schema", WHILE_CHECKING)
def _check_schema_once(check: Callable[..., None], cls: type, schema: Any, *args: Any, **options: Any) -> None:
    """Each look at a param checks its schema anew, which can be most of the time that a DAG takes."""
    if (key := repr(schema)) not in _sound_schemas:
        check(cls, schema, *args, **options)
        _sound_schemas.add(key)


@mends("signal:signal", WHILE_CHECKING)
def _let_it_crash(set_handler: Callable[..., Any], number: int, handler: Any) -> Any:
    """Airflow 3 handles SIGSEGV in Python, so a file that crashes would spin until it timed out."""
    return number == signal.SIGSEGV or set_handler(number, handler)
