"""Starts fibers for tasks, triggers and callbacks, each as closed off as a worker process."""

import copy
import importlib
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import Any
from unittest.mock import patch

from dagtest.engine import comms, emails, logs
from dagtest.engine.board import Instance, LiveRun
from dagtest.engine.catalog import Catalog
from dagtest.engine.job import Job
from dagtest.engine.loaded import Loaded
from dagtest.engine.lookups import Lookups
from dagtest.engine.modules import Modules
from dagtest.engine.triggerer import run_trigger
from dagtest.engine.versions import is_airflow_3
from dagtest.errors import DagtestError, RunFailed
from dagtest.results import Email
from dagtest.sandbox.environment import laid_over
from dagtest.sandbox.fibers import Fiber, Hub
from dagtest.sandbox.isolation import Process, SharedData


class Workers:
    def __init__(self, hub: Hub, modules: Modules, lookups: Lookups, catalog: Catalog, *, echo: bool) -> None:
        self.hub = hub
        self.airflow: Any = importlib.import_module(f"dagtest.engine.worker{3 if is_airflow_3() else 2}")
        self.callback_errors: list[RunFailed] = []
        self._modules, self._lookups, self._catalog, self._echo = modules, lookups, catalog, echo
        self._shared = SharedData(modules.is_ours)
        self._replacements: dict[int, Any] = {}

    @property
    def job(self) -> Job | None:
        return self.hub.current.owner if self.hub.current else None

    @contextmanager
    def ready(self, scheduler: Any) -> Iterator[None]:
        with ExitStack() as stack:
            stack.enter_context(self.airflow.seams(lambda: self.job, self._need_dag, scheduler, self._catalog.database))
            stack.enter_context(logs.captured(self._log, echo=self._echo))
            stack.enter_context(laid_over({"AIRFLOW__EMAIL__EMAIL_BACKEND": f"{emails.__name__}.send"}))
            stack.enter_context(patch.object(emails, "catcher", self._catch))
            stack.enter_context(patch.object(self._modules, "on_load", self._isolate))
            stack.callback(self.hub.kill_all)
            yield

    def take_on(self, dag: Any) -> None:
        if loaded := self._modules.loaded.get(Path(dag.fileloc).resolve()):
            for each in self._modules.used_by(loaded):
                self._isolate(each)

    def start_task(self, instance: Instance) -> None:
        task, result = instance.run.dag.task_dict[instance.task_id], instance.result

        def work(job: Job) -> None:
            result.error = self.airflow.run_task(
                job, _stand_in_for(task) if job.run.script.is_stand_in(task.task_id) else task
            )
            job.stop_run_if_meant(result.error)  # It may come from a template, too.

        self._start(instance.run, instance, work, self._data_of(task))

    def start_trigger(self, instance: Instance) -> None:
        self._start(instance.run, instance, lambda job: run_trigger(job, self.airflow.submit_event))

    def start_callbacks(self, run: LiveRun, request: Any) -> None:
        self._start(run, None, lambda job: self.airflow.run_callbacks(job, request))

    def _start(self, run: LiveRun, instance: Instance | None, work: Callable[[Job], None], *data: SharedData) -> None:
        job = Job(self.hub, run, instance, self._replacements, self.callback_errors, instance.log if instance else [])
        scopes: list[Any] = [
            job,
            Process(self._shared, *data),
            logs.Printed(job.log, echo=self._echo),
            *self.airflow.scope(job),
        ]
        fiber = Fiber(lambda: work(job), job, scopes)
        if instance:
            instance.fiber = fiber
            fiber.scopes.append(self._lookups.noted(instance.lookups))
        self.hub.start(fiber)

    def _isolate(self, loaded: Loaded) -> None:
        self._modules.share(loaded, self._shared)
        self._replacements |= loaded.replaced_functions()

    def _data_of(self, task: Any) -> SharedData:
        """A worker parses the DAG afresh, so nothing that a try does to its operator or its params lasts."""
        data = SharedData(self._modules.is_ours, self._shared.seen)
        for params in (task.dag.params, task.params):
            for name in params or ():
                if hasattr(params, "get_param"):
                    data.add(vars(params.get_param(name)), [params.get_param(name).value])
        given = task.partial_kwargs if hasattr(task, "partial_kwargs") else vars(task)
        if Path(task.dag.fileloc).resolve() in self._modules.loaded:
            data.add(None, (value for name, value in given.items() if "stream_task_ids" not in name))
        else:  # The lists in a DAG that a test has built are the test's, to watch the run with.
            data.add(None, (value for value in given.values() if hasattr(type(value), "template_fields")))
        return data

    def _need_dag(self, dag_id: str) -> None:
        try:
            with comms.serving():
                self._catalog.need(dag_id)
        except DagtestError as error:
            self.hub.fatal = error
            raise

    def _log(self, anywhere: bool) -> list[str] | None:
        fiber = self.hub.current
        return fiber.owner.log if fiber and (anywhere or fiber.in_dag_code) and not comms.is_serving() else None

    def _catch(self, email: Email) -> None:
        if (job := self.job) and job.instance and not job.is_over:
            job.instance.result.emails.append(email)


def _stand_in_for(task: Any) -> Any:
    """A copy with nothing to render: under `run_task`, the results that it would take do not exist."""
    if hasattr(task, "partial_kwargs"):
        return task
    stand_in = copy.copy(task)
    object.__setattr__(stand_in, "template_fields", ())
    object.__setattr__(stand_in, "outlets", [])
    return stand_in
