"""Reads the `stubs` and `fail` of a test: which entry is for which task of which DAG."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from fnmatch import fnmatchcase
from typing import Any, NamedTuple

from dagtest.errors import DagtestError, did_you_mean

ByInstance = dict[int | None, Any]
"""A task's entries by map index. The one under None is for every other instance."""


@dataclass(frozen=True)
class AfterWork:
    error: Any


def after_work(error: BaseException | type[BaseException]) -> AfterWork:
    """For `fail`: the task's code runs to its end, and then the try fails, as when a worker is lost."""
    return AfterWork(error)


class _Entry(NamedTuple):
    dags: str  # A glob. Empty for the DAGs that the test runs itself.
    tasks: str | type
    map_index: int | None
    value: Any

    @property
    def rank(self) -> tuple[int, int]:
        """An exact id beats a class, a class its base classes, and all of them a glob."""
        if isinstance(self.tasks, type):
            return 1, len(self.tasks.__mro__)
        return 0 if _is_glob(self.tasks) else 2, 0 if _is_glob(self.dags) else 1

    def matches(self, task: Any) -> bool:
        if isinstance(self.tasks, str):
            return fnmatchcase(task.task_id, self.tasks)
        return issubclass(getattr(task, "operator_class", type(task)), self.tasks)


class Choices:
    """One of the two options."""

    def __init__(self, option: str, given: Mapping[Any, Any] | None) -> None:
        self.option = option
        self.entries = sorted((self._read(*each) for each in (given or {}).items()), key=lambda each: each.rank)

    def _read(self, key: Any, value: Any) -> _Entry:
        for each in (value if isinstance(value, list | tuple) else [value]) if self.option == "fail" else ():
            error = each.error if isinstance(each, AfterWork) else each
            if not issubclass(error if isinstance(error, type) else type(error), BaseException):
                raise DagtestError(f"fail takes an exception or a list of them for {key!r}, not {error!r}.")
        match key:
            case type():
                return _Entry("*", key, None, value)
            case str():
                return _Entry(*key.rpartition(":")[::2], None, value)
            case (str(name), int(index)) if index >= 0:
                return _Entry(*name.rpartition(":")[::2], index, value)
        raise DagtestError(
            f"A key of {self.option} is a task's id, a glob, an operator class or (id, index), not {key!r}."
        )

    def verify(self, own_dags: Sequence[Any], find: Any) -> None:
        """A name that matches nothing is a slip. A class, or a glob over DAGs, need not match."""
        for entry in (each for each in self.entries if not _is_glob(each.dags)):
            dags = [find(entry.dags)] if entry.dags else own_dags
            tasks = [task for dag in dags for task in dag.tasks]
            if not any(map(entry.matches, tasks)):
                hint = did_you_mean(str(entry.tasks), [task.task_id for task in tasks])
                where = " or ".join(repr(dag.dag_id) for dag in dags)
                raise DagtestError(f"{self.option} names {entry.tasks!r}, which matches no task of DAG {where}. {hint}")

    def for_dag(self, dag: Any, *, is_own: bool) -> dict[str, ByInstance]:
        # In a DAG that triggers itself, "dag:task" is for the later runs.
        is_first = is_own and any(getattr(task, "trigger_dag_id", None) == dag.dag_id for task in dag.tasks)
        chosen: dict[str, ByInstance] = {}
        for entry in self.entries:
            if (fnmatchcase(dag.dag_id, entry.dags) if entry.dags else is_own) and not (
                is_first and entry.dags == dag.dag_id
            ):
                for task in filter(entry.matches, dag.tasks):
                    chosen.setdefault(task.task_id, {})[entry.map_index] = entry.value
        return chosen


def _is_glob(text: str) -> bool:
    return any(sign in text for sign in "*?[")
