"""Starts fibers for tasks, triggers and callbacks, each as closed off as a worker's process."""

import re
import signal
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import TYPE_CHECKING, Any

from dagtest.adapter import logs
from dagtest.adapter.overrides import Overrides
from dagtest.adapter.protocol import Scheduler
from dagtest.adapter.serving import is_serving, serving
from dagtest.adapter.spawning import SPAWNING
from dagtest.adapter.structure import arguments, defining_file, file_of
from dagtest.adapter.tracked import TrackedRun, TrackedTask
from dagtest.errors import DagtestError, RunFailed
from dagtest.parsing.module_record import ModuleRecord
from dagtest.patching import swapped
from dagtest.sandbox.environment import laid_over
from dagtest.sandbox.process.leftovers import leftovers_ended
from dagtest.sandbox.process.module_data import OwnData, SharedData
from dagtest.sandbox.process.output import OwnOutput
from dagtest.sandbox.process.state import OwnSettings
from dagtest.sandbox.time.clock import TICK
from dagtest.sandbox.time.fibers import Fiber, Fibers
from dagtest.services import email
from dagtest.session.workspace import Workspace
from dagtest.versions import since

if TYPE_CHECKING:  # It imports Airflow.
    from dagtest.adapter.worker import Worker


class FiberExecutor:
    """The simulation's `Executor`, and the adapter's `Workers`. With `echo`, a task's output also reaches the test."""

    def __init__(self, workspace: Workspace, fibers: Fibers, echo: bool) -> None:
        self.fibers = fibers
        self.mocks: dict[int, Any] = {}
        self.callback_errors: list[RunFailed] = []
        self._project, self._sandbox, self._modules, self._parser, self._store = workspace
        self.dags_folder, self.database, self._echo = self._project.dags, self._sandbox.database, echo
        self._module_data = SharedData(self._modules.is_ours)
        self._overrides: dict[TrackedRun, Overrides] = {}

    @property
    def current(self) -> "Worker | None":
        return self.fibers.current.owner if self.fibers.current else None

    @contextmanager
    def running(self, scheduler: Scheduler, worker_class: "type[Worker]") -> Iterator[None]:
        self._worker_class = worker_class
        with worker_class.patches(self, scheduler) as undo:
            undo.enter_context(scheduler.shortcuts())
            undo.enter_context(SPAWNING.apply(self))
            undo.enter_context(logs.captured(self._log, echo=self._echo))
            undo.enter_context(leftovers_ended())
            undo.callback(self.fibers.kill_all)
            with laid_over(email.SETTINGS), swapped(self._modules, on_load=self._isolate, closures={}):
                yield

    def prepare(self, run: TrackedRun, overrides: Overrides) -> None:
        self._overrides[run] = overrides
        overrides.prepare(run.scheduler_dag)
        if record := self._modules.records.get(file_of(run.dag)):
            for each in self._modules.used_by(record):
                self._isolate(each)

    def start_task(self, task: TrackedTask) -> None:
        def work(worker: "Worker") -> None:
            try:
                with serving():
                    operator = self._parser.for_worker(task.operator)
            except LookupError as error:
                task.result.error = error
                return
            error_of_try = worker.run_task(worker.overrides.operator_for(operator))
            task.result.error = task.stopped_by or error_of_try
            worker.stop_run_if_meant(task.result.error)  # It may come from a template, too.

        self._start_for(task, work, self._data_of(task.operator))

    def start_trigger(self, task: TrackedTask) -> None:
        self._start_for(task, lambda worker: worker.run_trigger())

    def start_callbacks(self, run: TrackedRun, request: Any, task: TrackedTask | None = None) -> None:
        if task or not self._overrides[run].only:
            self.fibers.start(self._new_fiber(run, task, lambda worker: worker.run_callbacks(request)))

    def need_dag(self, dag_id: str) -> None:
        try:
            with serving():
                self._store.need(dag_id)
        except DagtestError as error:
            self.fibers.fatal = error
            raise

    def stubbed(self, operator: Any, context: Any) -> None:
        self._sandbox.services.stubbed(operator, context)

    def refuse_unimportable(self, kind: type, path: str, run: TrackedRun) -> None:
        file = defining_file(kind)
        if not file.is_relative_to(self.dags_folder):
            return
        # A worker runs a DAG's file under a made-up name, so a path that is built from `__name__` leads nowhere.
        is_nameless = file == file_of(run.dag) and path.rpartition(".")[0] not in _quoted_modules(file)
        on_path = any(map(file.is_relative_to, self._project.deployed_python_path))
        if is_nameless or (since(3) and not on_path):
            raise ImportError(
                f"A triggerer cannot import {path} from {self._project.relative(file)}. Move the class to the plugins "
                "folder. If the deployment has the dags folder on its PYTHONPATH, say so in dagtest_env."
            )

    def _start_for(self, task: TrackedTask, work: Callable[[Any], None], *data: SharedData) -> None:
        task.fiber = fiber = self._new_fiber(task.run, task, work, *data)
        fiber.at_end.callback(_note_exit, task, fiber)
        if task.run.timeout and task.run.started:
            fiber.gives_way_at = self.fibers.clock.seconds_at(task.run.started + task.run.timeout) + 2 * TICK
        self.fibers.start(fiber)

    def _new_fiber(self, run: TrackedRun, task: TrackedTask | None, work: Callable[[Any], None], *data: Any) -> Fiber:
        worker = self._worker_class(self, run, task, self._overrides[run])
        settings, output = OwnSettings(), OwnOutput(worker.log, echo=self._echo)
        own_data = OwnData(self._module_data, *data)

        @contextmanager
        def turn() -> Iterator[None]:
            with worker, settings, own_data, output, self._sandbox.lookups.noted(task.lookups if task else {}):
                yield

        return Fiber(lambda: work(worker), worker, turn)

    def _isolate(self, record: ModuleRecord) -> None:
        self._modules.track_data(record, self._module_data)
        self.mocks |= record.replaced_functions()

    def _data_of(self, operator: Any) -> SharedData:
        """A worker parses the DAG afresh, so nothing that a try does to its operator or its params lasts."""
        data = SharedData(self._modules.is_ours, self._module_data.seen)
        for params in (operator.dag.params, operator.params):
            for name in params if hasattr(params, "get_param") else ():
                data.add(vars(params.get_param(name)), [params.get_param(name).value])
        given = arguments(operator)
        if file_of(operator.dag) in self._modules.records:
            data.add(None, (value for name, value in given.items() if "stream_task_ids" not in name))
        else:  # The lists in a DAG that a test has built are the test's, to watch the run with.
            data.add(None, (value for value in given.values() if hasattr(type(value), "template_fields")))
        return data

    def _log(self, anywhere: bool) -> list[str] | None:
        fiber = self.fibers.current
        return fiber.owner.log if fiber and (anywhere or fiber.in_dag_code) and not is_serving() else None


def _quoted_modules(file: Path) -> list[str]:
    return re.findall(r"""["']([\w.]+)\.\w+["']""", file.read_text(encoding="utf-8", errors="replace"))


def _note_exit(task: TrackedTask, fiber: Fiber) -> None:
    if (code := fiber.exit_code) is not None:
        how = f"was killed by {signal.Signals(-code).name}" if code < 0 else f"exited with status {code}"
        task.result.error = ChildProcessError(f"The task ended its own process, which {how}.")
