"""One of a test's runs, played as it is or disturbed, and what came of it."""

import random
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass, field, replace
from datetime import datetime
from typing import Any

from dagtest.adapter.choices import after_work
from dagtest.adapter.mocks import hear_mock_calls
from dagtest.adapter.tracked import TrackedTask
from dagtest.chaos.data import Data
from dagtest.chaos.orders import Order
from dagtest.errors import DagtestError
from dagtest.results import Run, TaskRun
from dagtest.sandbox.guard import current_guard
from dagtest.session.session import Call, Played, Session
from dagtest.simulation.disturbance import Disturbance

LOST_WORKER = "The worker was lost."


@dataclass(frozen=True)
class Trial:
    """What is done to the run. Tasks are named as in the option `fail`."""

    order: Order = ()
    fail_once: tuple[str, ...] = ()
    fail_for_good: str | None = None
    clear: bool = False
    trace: bool = False  # Whether to look at the data after each task of the cleared run, which is slow.
    delay: float = 0


@dataclass
class Outcome:
    runs: list[Run] = field(default_factory=list)
    data: Data = field(default_factory=dict)
    began: datetime | None = None  # When the last run first started.
    error: str = ""  # Why there are no runs: the guard stopped a task, say.
    mock_users: defaultdict[Any, set[str]] = field(default_factory=lambda: defaultdict(set))
    """The tasks that called each mock whose answers may change. Under None, those that called any other."""
    changers: defaultdict[str, list[tuple[str, str]]] = field(default_factory=lambda: defaultdict(list))
    """For each name in the data, the DAGs and tasks that changed it, if it was traced."""

    def tasks(self, dag_id: str | None = None) -> Iterator[tuple[Run, TaskRun]]:
        """Those of one DAG, or of all, triggered ones too."""
        runs = (each for run in self.runs for each in (run, *run.triggered) if dag_id in (None, each.dag_id))
        return ((run, task) for run in runs for task in run.tasks.values())

    @property
    def is_success(self) -> bool:
        return bool(self.runs) and not any(each.failed for run in self.runs for each in (run, *run.triggered))

    @property
    def seconds(self) -> float:
        """From the start of the last run to the end of all."""
        ends = (each.started + each.elapsed for run in self.runs for each in (run, *run.triggered))
        return (max(ends) - self.began).total_seconds() if self.began else 0

    def with_results(self) -> Data:
        results: dict[str, Any] = defaultdict(list)
        for _, task in self.tasks():
            results[f"state of {task.task_id!r}"].append({"state": task.state, "tries": task.tries})
            results[f"result of {task.task_id!r}"] += [each.xcoms for each in task.instances or [task]]
        return {**self.data, **results}

    @property
    def users_of_changing_mocks(self) -> set[str]:
        return {task_id for mock, users in self.mock_users.items() if mock for task_id in users}

    def called_a_mock(self, task_id: str) -> bool:
        return any(task_id in users for users in self.mock_users.values())


def watch(session: Session, call: Call, outcome: Outcome) -> Played:
    """Play the call as it is."""

    def hear(mock: Any) -> None:
        if (guard := current_guard()) and (task_id := guard.caller().task_id):
            outcome.mock_users[id(mock) if mock.side_effect else None].add(task_id)

    with hear_mock_calls.apply(hear):
        played = call.play(call.options)
    try:
        outcome.data, outcome.runs = session.sandbox.data(), list(played[0])
    except DagtestError as error:  # The test holds a lock on a table, say. That must not fail it.
        outcome.error = str(error)
    outcome.began = outcome.runs[-1].started if outcome.runs else None
    return played


def disturb(session: Session, call: Call, trial: Trial) -> Outcome:
    outcome, since_last_look = Outcome(), dict[tuple[str, str], None]()

    def seed(task: TrackedTask) -> None:
        """A task draws the same numbers in any order, and others in another try and in a delayed run."""
        random.seed(f"{task.name} {task.result.tries} {bool(trial.delay)}")

    def look(task: TrackedTask, is_quiet: bool) -> None:
        """A task that is asleep may hold a lock on a table."""
        if outcome.runs and not task.has_worker:
            since_last_look[task.run.dag_id, task.task_id] = None
        if trial.trace and is_quiet and since_last_look:
            before, outcome.data = outcome.data, session.sandbox.data()
            for name in (each for each in {*before, *outcome.data} if before.get(each) != outcome.data.get(each)):
                outcome.changers[name] += since_last_look
            since_last_look.clear()

    fail: dict[str, Any] = {name: [after_work(RuntimeError(LOST_WORKER))] for name in trial.fail_once}
    fail |= {trial.fail_for_good: RuntimeError("It fails for good.")} if trial.fail_for_good else {}
    disturbance = Disturbance(trial.order, trial.delay, before_task=seed, after_turn=look)
    options = replace(call.options, fail=fail, check=False, disturbance=disturbance)
    try:
        watch(session, call._replace(options=options), outcome)
        if trial.clear and outcome.is_success:
            outcome.runs[-1] = call.play(options)[0][0] if call.kind == "task" else outcome.runs[-1].clear()
            outcome.data = session.sandbox.data()
    except DagtestError as error:
        return Outcome(error=str(error))
    return outcome
