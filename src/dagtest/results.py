"""What a run gives back, as plain data."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from datetime import UTC, datetime, timedelta
from typing import Any, Literal, NamedTuple

from dagtest.errors import DagtestError, did_you_mean

FAILED_STATES = ("failed", "upstream_failed")
OPEN_STATES = ("queued", "running")


class Interval(NamedTuple):
    start: datetime
    end: datetime


@dataclass(frozen=True)
class ScheduledRun:
    logical_date: datetime | None
    data_interval: Interval | None
    run_after: datetime


class RunPlan(NamedTuple):
    """The run that is to be made."""

    kind: Literal["scheduled", "manual", "asset", "backfill"]
    run_after: datetime
    logical_date: datetime | None
    data_interval: Any = None
    partition: dict[str, Any] | None = None
    events: Mapping[str, Any] | None = None


@dataclass
class Request:
    """An HTTP request that DAG code made, scrubbed of secrets. `status` is None if no reply came."""

    method: str
    url: str
    body: str | bytes | None
    status: int | None
    task_id: str | None

    def __post_init__(self) -> None:
        self.read_reply: Callable[[], str] = str  # Scrubbing a body is slow, so it waits until a report asks.


@dataclass(frozen=True)
class Email:
    to: list[str]
    subject: str
    body: str
    cc: list[str] = field(default_factory=list)
    bcc: list[str] = field(default_factory=list)
    files: list[str] = field(default_factory=list)


@dataclass(frozen=True)
class Effect:
    """One thing that a task did to the outside world, scrubbed of secrets."""

    task_id: str | None
    at: datetime
    service: str
    action: str  # One of read, write, delete, send and start.
    target: str
    detail: dict[str, Any] = field(default_factory=dict)

    def __str__(self) -> str:
        return f"{self.service} {self.action} {self.target}".rstrip()


@dataclass(frozen=True)
class Span:
    """A stretch of virtual time in which a task held a worker, or waited without one."""

    kind: Literal["running", "up_for_retry", "up_for_reschedule", "deferred", "awaiting_input"]
    try_number: int
    start: datetime
    end: datetime


@dataclass(frozen=True)
class TaskShape:
    operator: str
    downstream: list[str]
    trigger_rule: str
    mapped: bool
    ways: list[str]  # The ways out: a branch's downstream ids, or a short circuit's "continue" and "skip". Else empty.
    groups: list[str] = field(default_factory=list)  # The ids of the task groups that it is in, outermost first.


@dataclass(frozen=True)
class DagShape:
    dag_id: str
    file: str | None  # Relative to the project's root. None for a DAG that is not in the dags folder.
    schedule: str
    tasks: dict[str, TaskShape]


@dataclass
class Attempt:
    """One try of a task. One that was retried has the state `failed`."""

    state: str | None
    started_at: datetime
    ended_at: datetime | None = None
    error: BaseException | None = None
    log: str = field(default="", repr=False)


@dataclass(repr=False)
class TaskRun:
    task_id: str
    map_index: int = -1
    map_name: str | None = field(default=None, kw_only=True)  # What its `map_index_template` gave.
    state: str | None = None
    tries: int = 0
    output: Any = None
    xcoms: dict[str, Any] = field(default_factory=dict)
    error: BaseException | None = None
    traceback: str = ""  # The error's traceback without Airflow's frames.
    log: str = ""
    rendered: dict[str, Any] = field(default_factory=dict)
    requests: list[Request] = field(default_factory=list)
    effects: list[Effect] = field(default_factory=list)
    callbacks: list[str] = field(default_factory=list)
    emails: list[Email] = field(default_factory=list)
    instances: list["TaskRun"] = field(default_factory=list)
    attempts: list[Attempt] = field(default_factory=list)
    spans: list[Span] = field(default_factory=list)
    skip_message: str = ""  # What it said, if it skipped itself.
    ran: bool = False  # Whether the task's own code ran: not for a stub, nor for a try that `fail` replaced.
    stubbed: bool = False
    ways_taken: list[str] = field(default_factory=list)  # Which of `TaskShape.ways` the task took.

    @property
    def name(self) -> str:
        return self.task_id if self.map_index < 0 else f"{self.task_id}[{self.map_index}]"

    def __repr__(self) -> str:
        return f"<TaskRun {self.name}: {self.state}>"


@dataclass(repr=False)
class Run:
    dag_id: str
    run_type: str
    state: str
    logical_date: datetime | None
    data_interval: Interval | None
    started: datetime
    elapsed: timedelta = timedelta()
    shape: DagShape = field(default_factory=lambda: DagShape("", None, "", {}))
    tasks: dict[str, TaskRun] = field(default_factory=dict)
    order: list[str] = field(default_factory=list)
    requests: list[Request] = field(default_factory=list)
    effects: list[Effect] = field(default_factory=list)
    callbacks: list[str] = field(default_factory=list)
    triggered: list["Run"] = field(default_factory=list)
    """Every run that this one led to, directly or not, in the order in which they started."""
    reason: str = ""  # Why the run failed, where no task's error says it.
    unused_replies: list[str] = field(default_factory=list)
    run_id: str = ""
    conf: Any = None
    play_again: Callable[[tuple[str, ...]], "Run"] | None = field(default=None, compare=False)

    def clear(self, *task_ids: str) -> "Run":
        """The run after the Clear button was pressed on these tasks, downstream included. With none, on all."""
        __tracebackhide__ = True
        assert self.play_again
        return self.play_again(task_ids)

    @property
    def started_at(self) -> datetime | None:
        return None if self.state == "queued" else self.started

    @property
    def ended_at(self) -> datetime | None:
        return None if self.state in OPEN_STATES else self.started + self.elapsed

    @property
    def when(self) -> str:
        return f"{(self.logical_date or self.started).astimezone(UTC):%Y-%m-%d %H:%M}"

    @property
    def unused_note(self) -> str:
        lines = [f"\n  {reply}" for reply in self.unused_replies[:10]] + ["\n  ..."] * (len(self.unused_replies) > 10)
        return "".join(["Replies that nothing asked for:", *lines]) if lines else ""

    @property
    def states(self) -> dict[str, str | None]:
        return {task_id: task.state for task_id, task in self.tasks.items()}

    @property
    def failed(self) -> bool:
        """Whether it is stuck, or it or a task failed. Airflow calls a run a success if only its leaves are."""
        states = {each.state for task in self.tasks.values() for each in task.instances or [task]}
        return self.state in OPEN_STATES or not {self.state, *states}.isdisjoint(FAILED_STATES)

    def __getitem__(self, task_id: str) -> TaskRun:
        if task_id not in self.tasks:
            raise DagtestError(f"DAG {self.dag_id!r} has no task {task_id!r}. {did_you_mean(str(task_id), self.tasks)}")
        return self.tasks[task_id]

    def __repr__(self) -> str:
        return f"<Run {self.dag_id}: {self.state}>"
