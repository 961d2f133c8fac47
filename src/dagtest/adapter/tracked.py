"""dagtest's copy of the runs and task instances in the metadata database, with what it has seen them do."""

import copy
from collections import Counter, defaultdict
from collections.abc import Hashable, Iterator
from dataclasses import dataclass, field, replace
from datetime import datetime, timedelta
from typing import Any, NamedTuple

from dagtest.results import OPEN_STATES, Attempt, Run, TaskRun
from dagtest.sandbox.time.fibers import Fiber

FINISHED = frozenset({"success", "failed", "skipped", "upstream_failed", "removed"})
UNDER_WAY = frozenset({"running", "deferred", "up_for_retry", "up_for_reschedule"})


class Limit(NamedTuple):
    """A task's share of one of the scheduler's limits on how much runs at once."""

    name: str
    scope: Hashable  # Tasks with the same name and scope share the limit.
    most: float
    amount: int = 1
    counts_deferred: bool = False


class NewRun(NamedTuple):
    id: int
    dag_id: str
    run_type: str

    @property
    def is_by_assets(self) -> bool:
        return self.run_type in ("asset_triggered", "dataset_triggered")


class Watch(NamedTuple):
    """A task's wait for another DAG, in which it only asks Airflow about that DAG's runs."""

    dag_id: str
    periods: tuple[float, ...]  # The seconds between two polls are one of these.
    timeout: timedelta | None


@dataclass(eq=False)
class TrackedRun:
    id: int
    result: Run
    run_id: str
    due: datetime  # When a queued run may start.
    parent: "TrackedRun | None" = None
    timeout: timedelta | None = None
    dag: Any = None  # As a worker has it.
    scheduler_dag: Any = None  # As the scheduler has it, from its serialized form.
    state: str = "new"
    started: datetime | None = None
    is_own: bool = True  # Whether the test asked for it, or another run led to it.
    is_in_span: bool = False
    watched_until: Any = None  # Where the clock goes on from, if it is cleared.
    xcoms_are_known: bool = True  # Whether each of its XComs was pushed by the task that it belongs to.
    has_mapped_tasks: bool = False
    setups: frozenset[str] = frozenset()
    tasks: defaultdict[str, dict[Any, "TrackedTask"]] = field(default_factory=lambda: defaultdict(dict))
    """By task id, then by place."""
    unfinished: Counter[str] = field(default_factory=Counter)
    order: dict[str, None] = field(default_factory=dict)

    @property
    def dag_id(self) -> str:
        return self.result.dag_id

    @property
    def is_open(self) -> bool:
        return self.state in OPEN_STATES

    @property
    def ancestors(self) -> list["TrackedRun"]:
        """The run that started it, the one that started that, and so on."""
        return [self.parent, *self.parent.ancestors] if self.parent else []

    def can_go_on_after(self, cleared: "TrackedRun") -> bool:
        """Whether a span left it stuck, perhaps behind that run, and with no worker or trigger to lose."""
        is_idle = all(task.state in (*FINISHED, None, "up_for_reschedule") for task in self.all_tasks())
        return self.is_in_span and self.is_open and self.dag_id == cleared.dag_id and is_idle

    def renew_results(self) -> None:
        """Go on with copies, so that the results that the test holds stay as they are."""
        self.result = replace(_own_copy(self.result), reason="")
        for task in self.all_tasks():
            task.result = replace(_own_copy(task.result), attempts=list(map(copy.copy, task.result.attempts)))

    def all_tasks(self) -> Iterator["TrackedTask"]:
        return (task for places in self.tasks.values() for task in places.values())


@dataclass(eq=False)
class TrackedTask:
    """A task instance, over all its tries."""

    run: TrackedRun
    result: TaskRun
    place: tuple[Any, int] = (0, -1)  # Its region (a pass of a loop, from Airflow 3.4) and its map index.
    priority: int = 1
    pool: str = "default_pool"
    pool_slots: int = 1
    row: int = 0
    state: str | None = "new"
    since: datetime | None = None
    try_since: int = 0  # The try that it was in when it got its state.
    fiber: Fiber | None = None  # Its worker, or its trigger.
    launches: int = 0
    waits: int = 0
    trigger_class: str = ""
    trigger_error: BaseException | None = None
    stopped_by: BaseException | None = None  # What it raised when the guard stopped it.
    logs: list[list[str]] = field(default_factory=lambda: [[]])  # One for each attempt.
    pushed: dict[str, str] = field(default_factory=dict)  # On Airflow 3, its XComs as JSON.
    awaited_dates: list[datetime] = field(default_factory=list)  # Of the runs that its sensor looks for.
    lookups: dict[Any, str | None] = field(default_factory=dict)
    finished_ti: Any = None  # Airflow's TaskInstance, kept once it no longer changes.

    def begin_attempt(self, now: datetime) -> None:
        """Unless one is open: a try that was deferred or rescheduled goes on."""
        attempts = self.result.attempts
        if attempts and attempts[-1].ended_at:
            attempts[-1].error, self.result.error, self.stopped_by = self.result.error, None, None
            self.logs.append([])
        if len(attempts) < len(self.logs):
            attempts.append(Attempt("running", now))

    def end_attempt(self, now: datetime) -> None:
        for last in self.result.attempts[-1:]:
            if not last.ended_at:
                last.state, last.ended_at = "failed" if self.state == "up_for_retry" else self.state, now

    @property
    def task_id(self) -> str:
        return self.result.task_id

    @property
    def is_plain(self) -> bool:
        """Neither mapped nor in a loop."""
        return self.result.map_index == -1 and not str(self.place[0]).strip("0")

    @property
    def has_worker(self) -> bool:
        return self.fiber is not None and not self.fiber.ended

    @property
    def operator(self) -> Any:
        return self.run.dag.task_dict[self.task_id]

    @property
    def serialized(self) -> Any:
        """The operator as the scheduler has it."""
        return self.run.scheduler_dag.task_dict[self.task_id]

    @property
    def name(self) -> str:
        return f"task {self.result.name!r} of DAG {self.run.dag_id!r}"


def _own_copy(result: Any) -> Any:
    return replace(
        result, **{name: value.copy() for name, value in vars(result).items() if type(value) in (list, dict)}
    )
