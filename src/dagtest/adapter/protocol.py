"""All that the rest of dagtest may ask of Airflow. DAGs and tasks pass through as Airflow's own objects."""

from collections.abc import Callable, Hashable, Iterable, Iterator, Mapping
from contextlib import AbstractContextManager, ExitStack
from datetime import datetime
from pathlib import Path
from types import ModuleType
from typing import Any, Protocol

from dagtest.adapter.tracked import Limit, NewRun, TrackedRun, TrackedTask, Watch
from dagtest.fixtures.values import Pool
from dagtest.results import RunPlan
from dagtest.services.service import Connection

ImportFile = Callable[[ModuleType, Callable[[ModuleType], None]], None]
"""Fills the module that DagBag has made for a file. It is also given DagBag's own way to do that."""


class Scheduler(Protocol):
    """Airflow's scheduler and metadata database, one decision at a time. It lives for one simulation."""

    # Making runs. One for a date that has a run replaces that, with the runs that it led to.
    def create_run(self, dag_id: str, plan: RunPlan, conf: Any) -> int:
        """Gives the DagRun's id."""

    def switch_on(self, dag_ids: list[str], until: datetime) -> None: ...
    def start_backfill(self, dag_id: str, first: datetime, last: datetime, conf: Any) -> None: ...
    def clear(self, run: TrackedRun, task_ids: Iterable[str]) -> None: ...
    def reopen(self, run: TrackedRun, state: str) -> None:
        """Undo `fail_runs`."""

    def remove_runs(self, run_ids: Iterable[int]) -> None: ...
    def start_runs(self, now: datetime) -> datetime | None:
        """Make those that are due, and start those that have room. Gives when the next one is due."""

    def shortcuts(self) -> ExitStack:
        """Those that hold for as long as the simulation."""

    def track(self, run_id: int, dag: Any, parent: TrackedRun | None) -> TrackedRun: ...
    def task_ids(self, run: TrackedRun) -> set[str]: ...
    def pass_over(self, run: TrackedRun, task_ids: Iterable[str]) -> None: ...
    def fail_runs(self, runs: Iterable[TrackedRun]) -> None: ...

    # What has changed in the database since the last call.
    def has_changes(self) -> bool: ...
    def has_asset_events(self) -> bool: ...
    def untracked_runs(self) -> list[NewRun]:
        """The open ones."""

    def changed_runs(self) -> Iterator[TrackedRun]: ...
    def changed_tasks(self) -> Iterator[tuple[TrackedTask, str | None]]:
        """Each with the state that it had."""

    # Tasks.
    def consider(self, task: TrackedTask) -> None: ...
    def has_tasks_to_consider(self) -> bool: ...
    def schedule_ready_tasks(self) -> list[tuple[TrackedTask, datetime]]:
        """Gives those that wait for a retry, each with the time of it."""

    def limits_on(self, task: TrackedTask) -> list[Limit]: ...
    def queue(self, task: TrackedTask, now: datetime) -> None: ...
    def fail_for_dead_worker(self, task: TrackedTask) -> list[Any]:
        """Gives what the DAG processor is asked to do about it."""

    def end_of_wait(self, task: TrackedTask) -> datetime | None:
        """When a rescheduled task is due, or a deferred one times out."""

    def time_out_wait(self, task: TrackedTask) -> None: ...
    def has_a_deadline(self, task: TrackedTask) -> bool:
        """Whether the wait that it is in would end without help."""

    def watch_of(self, task: TrackedTask) -> Watch | None: ...
    def why_waiting(self, task: TrackedTask) -> str | None: ...
    def runs_awaited(self, task: TrackedTask) -> str | None: ...

    # Runs. The first two give the request for the DAG's callback, if one is due.
    def update_run(self, run: TrackedRun) -> Any: ...
    def full_pass(self, run: TrackedRun) -> Any:
        """It also minds the run's timeout, and the DAG's next run."""

    def alert_times(self, run: TrackedRun) -> list[datetime]:
        """When a deadline or an SLA may be missed."""

    def has_alerts(self, run: TrackedRun, moment: datetime) -> bool:
        """Whether one of those times still matters."""

    def due_alerts(self, run: TrackedRun) -> list[Any]:
        """Gives the requests for their callbacks."""


class Executor(Protocol):
    """Starts a fiber for each piece of DAG code, and gives it its first turn."""

    def start_task(self, task: TrackedTask) -> None: ...
    def start_trigger(self, task: TrackedTask) -> None: ...
    def start_callbacks(self, run: TrackedRun, request: Any, task: TrackedTask | None = None) -> None: ...


class AirflowAdapter(Hashable, Protocol):
    """One for each process. Making it binds Airflow to the sandbox, and does not import Airflow."""

    def start(self) -> None:
        """Import Airflow now."""

    # DAG files.
    @property
    def is_parsing(self) -> bool:
        """Whether a block of `dag_bag` is under way."""

    def files_in(self, folder: Path) -> list[Path]:
        """Those that Airflow would look at, with `.airflowignore` applied."""

    def might_contain_dag(self, path: Path) -> bool:
        """False for a file that safe mode passes over."""

    def import_timeout(self, path: Path) -> float:
        """The seconds that Airflow gives a file, or 0 or less for no limit."""

    def dag_bag(self, folder: Path, import_file: ImportFile) -> AbstractContextManager[Any]:
        """An empty DagBag."""

    def dags_made_by(self, module_name: str) -> AbstractContextManager[list[Any]]:
        """Gives the DAGs that are made in the block, also those with no name and those that share an id."""

    def serialize(self, dag: Any, *, validate: bool) -> dict[str, Any]:
        """The DAG as the scheduler would get it. Raises what the DAG processor would."""

    def sample_context(self, kind_of_run: str) -> dict[str, Any]: ...
    def sample_dag(self) -> Any: ...

    # Runs.
    def forget_file_systems(self) -> None:
        """ObjectStoragePath keeps each one, with the connection and the files that it first saw."""

    def connections(self) -> dict[str, Connection]:
        """Those in the environment and the metadata database, by lower-case id."""

    def store_dag(self, dag: Any, *, with_next_run: bool) -> None:
        """Only `with_next_run` is the date of its next run sure to be worked out from the present time."""

    def start_scheduler(self, pools: Mapping[str, Pool], led_to: Mapping[int, list[int]]) -> tuple[Scheduler, Any]:
        """Also gives the installed version's subclass of `worker.Worker`."""

    def through_dag_test(self, dag: Any, plan: RunPlan, options: Any, play: Callable[[], TrackedRun]) -> Any:
        """Call `dag.test(**options)`, with `play` in place of its own run and loop. Gives the finished DagRun."""
