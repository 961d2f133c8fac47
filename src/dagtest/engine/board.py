"""A copy of the runs' task states, kept current row by row, so that no step reads every task again."""

from collections import Counter, defaultdict
from collections.abc import Iterator
from dataclasses import dataclass, field
from datetime import datetime
from functools import cached_property
from typing import Any

from dagtest.engine.lookups import Seen
from dagtest.engine.script import Script
from dagtest.results import Request, TaskRun
from dagtest.sandbox.database import MemoryDatabase
from dagtest.sandbox.fibers import Fiber

FINISHED = frozenset({"success", "failed", "skipped", "upstream_failed", "removed"})


@dataclass(eq=False)
class LiveRun:
    id: int
    run_id: str
    dag: Any
    """As a worker has it."""
    scheduler_dag: Any
    """As the scheduler has it, from its serialized form."""
    script: Script
    parent: "LiveRun | None"
    state: str = "new"
    started: datetime | None = None
    ended: datetime | None = None
    reason: str = ""
    xcoms_are_known: bool = True
    """Whether each of its XComs was pushed by the task that it belongs to."""
    instances: defaultdict[str, dict[Any, "Instance"]] = field(default_factory=lambda: defaultdict(dict))
    """By task id, then by place in the task's expansion."""
    unfinished: Counter[str] = field(default_factory=Counter)
    order: dict[str, None] = field(default_factory=dict)
    requests: list[Request] = field(default_factory=list)
    callbacks: list[str] = field(default_factory=list)

    @property
    def dag_id(self) -> str:
        return self.dag.dag_id

    @property
    def depth(self) -> int:
        return self.parent.depth + 1 if self.parent else 0

    @cached_property
    def setups(self) -> set[str]:
        return {task.task_id for task in self.scheduler_dag.tasks if task.is_setup}

    @cached_property
    def has_mapping(self) -> bool:
        return any(task.get_needs_expansion() for task in self.scheduler_dag.tasks)

    def all_instances(self) -> Iterator["Instance"]:
        return (instance for places in self.instances.values() for instance in places.values())


@dataclass(eq=False)
class Instance:
    """A task instance, over all its tries."""

    run: LiveRun
    result: TaskRun
    place: tuple[Any, ...]
    priority: int
    row: int = 0
    state: str | None = None
    since: datetime | None = None
    span_try: int = 0
    fiber: Fiber | None = None
    """Its worker, or its trigger."""
    launches: int = 0
    waits: int = 0
    waits_for: str = ""
    waits_have_an_end: bool = False
    log: list[str] = field(default_factory=list)
    lookups: Seen = field(default_factory=dict)
    trigger_error: BaseException | None = None
    finished_ti: Any = None

    @property
    def task_id(self) -> str:
        return self.result.task_id

    @property
    def is_plain(self) -> bool:
        """Neither mapped nor in a loop."""
        return self.result.map_index == -1 and not str(self.place[0]).strip("0")

    @property
    def task(self) -> Any:
        return self.run.scheduler_dag.task_dict[self.task_id]

    @property
    def name(self) -> str:
        return f"task {self.result.name!r} of DAG {self.run.dag_id!r}"


class Board:
    def __init__(self, database: MemoryDatabase) -> None:
        self.runs: dict[tuple[str, str], LiveRun] = {}
        self._database = database
        self._by_row: dict[int, Instance] = {}
        columns = {name for _, name, *_ in database.own.execute("PRAGMA table_info(task_instance)")}
        # From Airflow 3.4 a task's instances lie in regions, and each try has its own row.
        regional = "region_index" in columns
        index, region, current = ("region_index", "region_id", "working_set") if regional else ("map_index", "0", "1")
        self._select = f"SELECT dag_id, run_id, task_id, {region}, {index}, state, try_number, priority_weight"
        self._select += f" FROM task_instance WHERE rowid = ? AND {current}"
        database.watch("task_instance", "state", "try_number", index, *([current, region] if regional else []))
        database.touched.clear()

    def add(self, run: LiveRun) -> None:
        self.runs[run.dag_id, run.run_id] = run
        rows = "SELECT rowid FROM task_instance WHERE dag_id = ? AND run_id = ? ORDER BY task_id"
        self._database.touched["task_instance"] |= {
            row: None for [row] in self._database.own.execute(rows, [run.dag_id, run.run_id])
        }

    def changes(self) -> Iterator[tuple[Instance, str | None]]:
        """Each instance that is new or has changed since the last call, with the state that it had."""
        touched = self._database.touched.pop("task_instance", {})
        rows = {row: self._database.own.execute(self._select, [row]).fetchone() for row in touched}
        lifted = [instance for row in rows if (instance := self._by_row.pop(row, None))]
        for instance in lifted:
            del instance.run.instances[instance.task_id][instance.place]
            instance.run.unfinished[instance.task_id] -= instance.state not in FINISHED
        known = {(instance.run, instance.task_id, instance.place): instance for instance in lifted}
        changed = []
        for row, found in rows.items():
            if found and (run := self.runs.get(found[:2])):
                task_id, region, index, state, tries, priority = found[2:]
                place = (region, index)
                if not (instance := known.get((run, task_id, place))):
                    instance = Instance(run, TaskRun(task_id, index), place, priority, state="new")
                before, same_try = instance.state, instance.result.tries == tries
                instance.row, instance.state, instance.result.tries = row, state, tries
                self._by_row[row] = run.instances[task_id][place] = instance
                run.unfinished[task_id] += state not in FINISHED
                if state != before or not same_try:
                    instance.finished_ti = None
                    changed.append((instance, before))
        # SQLite's order can follow the hash seed.
        return iter(sorted(changed, key=lambda each: (each[0].run.id, each[0].task_id, each[0].result.map_index)))
