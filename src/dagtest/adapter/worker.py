"""Runs one try of a task, one trigger or one round of callbacks, and watches Airflow's calls into DAG code."""

import asyncio
import functools
import pkgutil
from abc import ABC, abstractmethod
from bdb import BdbQuit
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from traceback import extract_tb
from typing import Any, Protocol

from airflow.exceptions import AirflowFailException
from airflow.models.trigger import Trigger
from airflow.utils.session import create_session

from dagtest.adapter.database import MetadataDatabase
from dagtest.adapter.names import is_a, moved, moved_target
from dagtest.adapter.overrides import EmptyStub, Overrides
from dagtest.adapter.rows import load_tis
from dagtest.adapter.serving import serving
from dagtest.adapter.structure import SHORT_CIRCUITS, ways_out
from dagtest.adapter.tracked import TrackedRun, TrackedTask
from dagtest.errors import RunFailed
from dagtest.patching import mends, skips
from dagtest.results import TaskRun
from dagtest.sandbox.guard import Caller, current_guard
from dagtest.sandbox.time.fibers import Fibers, Killed
from dagtest.tracebacks import own_traceback

_DEPENDANTS = moved_target("BaseOperator.iter_mapped_dependants")
_NO_DEPENDANTS = skips(_DEPENDANTS, "It searches the whole DAG after each task.", iter(()), is_shortcut=True)


class Workers(Protocol):
    """What the workers of one simulation share."""

    fibers: Fibers
    database: MetadataDatabase
    mocks: dict[int, Any]  # What the test has patched in, by the id of the function that it replaces.
    callback_errors: list[RunFailed]
    dags_folder: Path

    @property
    def current(self) -> "Worker | None": ...
    def need_dag(self, dag_id: str) -> None:
        """A task is about to ask Airflow for this DAG."""

    def stubbed(self, operator: Any, context: Any) -> None:
        """Tell the stand-ins of a rendered task that will not run."""

    def refuse_unimportable(self, kind: type, path: str, run: TrackedRun) -> None:
        """Raise ImportError if a triggerer could not import the class under that path."""


class Worker(ABC):
    """It owns a fiber, and is entered for each of the fiber's turns."""

    def __init__(self, workers: Workers, run: TrackedRun, task: TrackedTask | None, overrides: Overrides) -> None:
        self.workers, self.run, self.task, self.overrides = workers, run, task, overrides
        self.log = task.logs[-1] if task else []
        self.caller = Caller(f"a callback of DAG {run.dag_id!r}")
        if task:
            self.caller = Caller(task.name, task.task_id, emails=task.result.emails)
        self.ti: Any = None  # Airflow 2's task instance, as this worker holds it.
        self.has_spawned = False  # Whether multiprocessing has started a new Python for it.
        self._contexts: list[Any] = []

    @staticmethod
    @abstractmethod
    def patches(workers: Workers, scheduler: Any) -> ExitStack:
        """Those that hold for as long as the simulation."""

    @abstractmethod
    def run_task(self, operator: Any) -> BaseException | None:
        """Gives the task's error."""

    @abstractmethod
    def run_callbacks(self, request: Any) -> None: ...

    @staticmethod
    @abstractmethod
    def read_xcoms(run: TrackedRun) -> None:
        """Put each task's XComs in its result, as a task downstream would get them."""

    @abstractmethod
    def _build_trigger(self, kind: Any, kwargs: dict[str, Any], ti: Any) -> Any: ...

    @abstractmethod
    def _submit_event(self, trigger_id: int, event: Any) -> None: ...

    def __enter__(self) -> None:
        """`get_current_context` reads a stack that Airflow keeps for the whole process."""
        stack = moved("_CURRENT_CONTEXT")
        self._outer_contexts, stack[:] = stack[:], self._contexts

    def __exit__(self, *_: object) -> None:
        stack = moved("_CURRENT_CONTEXT")
        self._contexts, stack[:] = stack[:], self._outer_contexts
        results: list[Any] = [each.result for each in (self.run, self.task) if each]
        for result in results:
            result.requests += self.caller.requests
            result.effects += self.caller.effects
        self.caller.requests.clear()
        self.caller.effects.clear()

    @property
    def is_over(self) -> bool:
        fibers = self.workers.fibers
        return fibers.fatal is not None or fibers.current is None or fibers.current.killed

    @contextmanager
    def dag_code(self, *, can_stop: bool = False) -> Iterator[None]:
        fiber = self.workers.fibers.current
        assert fiber
        before, fiber.in_dag_code = fiber.in_dag_code, True
        stops = self._times_stopped()
        try:
            yield
        except BaseException as error:
            fiber.leave_if_forked(error.code if isinstance(error, SystemExit) and isinstance(error.code, int) else 1)
            self.stop_run_if_meant(error)
            if self.task and can_stop and self._times_stopped() > stops:
                self.task.stopped_by = error
            raise
        finally:
            fiber.leave_if_forked(0)
            fiber.in_dag_code = before

    def _times_stopped(self) -> int:
        guard = current_guard()
        return sum(each.startswith(self.caller.name) for each in guard.violations) if guard else 0

    def stop_run_if_meant(self, error: BaseException | None) -> None:
        """Airflow takes Ctrl-C, `pytest.fail` and quitting the debugger for ordinary task failures."""
        from_pytest = type(error).__module__ in ("builtins", "_pytest.outcomes")
        if (from_pytest and is_a(error, "OutcomeException", "Exit")) or isinstance(
            error, KeyboardInterrupt | BdbQuit | EmptyStub
        ):
            self.workers.fibers.fatal = error
        elif isinstance(error, SystemExit) and "do_quit" in (each.name for each in extract_tb(error.__traceback__)):
            self.workers.fibers.fatal = BdbQuit()  # From Python 3.14, pdb quits by exiting.

    def execute(self, operator: Any, context: Any, proceed: Callable[[], Any]) -> Any:
        """Run `operator`, which is this try's own rendered copy, or do what the test has put in its place."""
        assert self.task
        result = self.task.result
        result.rendered = {name: _detached(getattr(operator, name, None)) for name in operator.template_fields}
        if mock := self.workers.mocks.get(id(getattr(operator, "python_callable", None))):
            object.__setattr__(operator, "python_callable", mock)
        if not self.run.has_mapped_tasks:
            _NO_DEPENDANTS.apply(to=operator)
        self.overrides.apply(operator, result, context, may_feed=self.run.has_mapped_tasks)
        if is_a(operator, "ExternalTaskSensor"):
            _note_awaited_dates.apply(self.task, to=operator)
        if ways := ways_out(operator):
            (_note_decision if is_a(operator, *SHORT_CIRCUITS) else _note_choice).apply(result, ways, to=operator)
        try:
            with self.dag_code(can_stop=True):
                if (
                    result.stubbed
                    and not self.overrides.only_feeds(name := result.task_id)
                    and name != self.overrides.idle
                ):
                    self.workers.stubbed(operator, context)
                output = proceed()
                self.overrides.after_work(result)
        except Exception as error:
            result.skip_message = str(error) if is_a(error, "AirflowSkipException") else ""
            if self.task.stopped_by:  # The guard would stop each retry too.
                raise AirflowFailException(str(error)) from error
            raise
        return output

    def watched(self, callbacks: Any, kind: str) -> list[Callable[..., Any]]:
        """The callbacks, each made to note that it was called and what it raised."""
        if not callbacks or self.is_over or (self.task and self.overrides.only_feeds(self.task.task_id)):
            return []

        def call(callback: Callable[..., Any], *args: Any, **kwargs: Any) -> None:
            (self.task or self.run).result.callbacks.append(kind)
            try:
                with self.dag_code():
                    self.workers.mocks.get(id(callback), callback)(*args, **kwargs)
            except Killed:
                self.log.append(f"ERROR The worker was stopped during its {kind}, as after task_success_overtime.\n")
                raise
            except BaseException as error:
                owner = self.task.name if self.task else f"DAG {self.run.dag_id!r}"
                self.workers.callback_errors.append(RunFailed(f"The {kind} of {owner} raised:\n{own_traceback(error)}"))

        listed = callbacks if isinstance(callbacks, list | tuple) else [callbacks]
        return [functools.partial(call, each) for each in listed]

    def run_trigger(self) -> None:
        """As the triggerer does: rebuild it from what was stored, and hand its first event to Airflow."""
        assert self.task
        with serving(), create_session() as session:
            ti = load_tis([self.task], session)[self.task]
            stored = session.get(Trigger, ti.trigger_id)
        self.task.trigger_class = stored.classpath.rpartition(".")[2]
        try:
            kind = pkgutil.resolve_name(stored.classpath)
            self.workers.refuse_unimportable(kind, stored.classpath, self.run)
            trigger = self._build_trigger(kind, stored.kwargs, ti)
            trigger.trigger_id = stored.id
            with self.dag_code(can_stop=True):
                event = asyncio.run(_first_event(trigger))
            if event is None:
                raise RuntimeError("The trigger ended without an event.")
            self._submit_event(stored.id, event)
        except Exception as error:
            self.task.trigger_error = error
            with serving():
                Trigger.submit_failure(stored.id, exc=error)


async def _first_event(trigger: Any) -> Any:
    try:
        return await anext(trigger.run(), None)
    finally:
        with suppress(Exception):
            await trigger.cleanup()


@mends(moved_target("ExternalTaskSensor._get_dttm_filter"))
def _note_awaited_dates(task: TrackedTask, dates_for: Any, context: Any) -> Any:
    """A sensor that waits in vain is reported with the runs that it looks for."""
    task.awaited_dates = dates_for(context)
    return task.awaited_dates


@mends(moved_target("ShortCircuitOperator.execute_callable"))
def _note_decision(result: TaskRun, _: list[str], decide: Callable[[], Any]) -> Any:
    """Coverage needs the way that a short circuit took."""
    result.ways_taken[:] = ["continue" if (answer := decide()) else "skip"]
    return answer


@mends(moved_target("SkipMixin.skip_all_except"))
def _note_choice(result: TaskRun, ways: list[str], skip_others: Any, ti: Any, branch_task_ids: Any) -> Any:
    """Coverage needs the ways that a branch took."""
    chosen = [branch_task_ids] if isinstance(branch_task_ids, str) else branch_task_ids
    if hasattr(chosen, "__iter__"):
        branch_task_ids = chosen = list(chosen)
        result.ways_taken[:] = [way for way in ways if way in chosen]
    return skip_others(ti, branch_task_ids)


def _detached(value: Any) -> Any:
    """A copy that the task cannot change, and that needs no database: a mapped task's results are read lazily."""
    if (kind := type(value)) is dict:
        return {key: _detached(item) for key, item in value.items()}
    if kind in (list, tuple):
        return kind(map(_detached, value))
    if kind.__name__ in ("LazyXComSequence", "LazyXComSelectSequence"):
        with suppress(Exception):  # If they cannot be read, the task will find that out itself.
            return list(value[:])
    return value
