"""Runs tasks and callbacks as Airflow 3's worker and DAG processor do."""

import json
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from types import SimpleNamespace
from typing import Any
from unittest.mock import patch

import msgspec
import structlog
from airflow import settings
from airflow.callbacks.database_callback_sink import DatabaseCallbackSink
from airflow.models.trigger import Trigger
from airflow.sdk.api.datamodels._generated import TaskInstance
from airflow.sdk.execution_time import comms as messages
from airflow.sdk.execution_time import supervisor, task_runner
from airflow.sdk.execution_time.xcom import XCom
from airflow.utils.session import create_session

from dagtest.engine import api, comms
from dagtest.engine.board import LiveRun
from dagtest.engine.job import Job
from dagtest.engine.readiness import load_tis
from dagtest.engine.shortcuts3 import Shortcuts, known_xcom
from dagtest.engine.versions import is_a, moved
from dagtest.sandbox.database import MemoryDatabase
from dagtest.sandbox.fibers import Killed

STARTS_AS = "queued"


@contextmanager
def seams(
    current: Callable[[], Job | None], need_dag: Callable[[str], None], scheduler: Any, database: MemoryDatabase
) -> Iterator[None]:
    execute, notify, finalize = (
        task_runner._execute_task,
        task_runner._run_task_state_change_callbacks,
        task_runner.finalize,
    )

    def execute_task(context: Any, ti: Any, log: Any) -> Any:
        job = current()
        return job.execute(ti.task, context, lambda: execute(context, ti, log)) if job else execute(context, ti, log)

    def run_callbacks(task: Any, kind: str, context: Any, log: Any) -> None:
        if job := current():
            task = SimpleNamespace(**{kind: job.watched(getattr(task, kind), kind)})
        notify(task, kind, context, log)

    def finalize_task(ti: Any, state: Any, context: Any, log: Any, error: Any = None) -> None:
        """Mends: up to 3.2, a callback under `dag.test()` gets no `exception`."""
        context["exception"] = error
        try:
            finalize(ti, state, context, log, error)
        except Exception as late:  # The task's outcome stands, as on a worker.
            log.error(f"Airflow failed after the task had ended: {late!r}")

    def on_message(message: Any, send_on: Callable[[], Any]) -> Any:
        job, kind = current(), type(message).__name__
        if job is None:
            return send_on()
        if job.is_over:
            raise Killed
        if kind == "SetRenderedFields":  # They are stored only for the web pages.
            return None
        if kind in ("TriggerDagRun", "GetDag"):
            need_dag(message.dag_id)
        if kind == "GetXCom" and (known := known_xcom(job.run, message)):
            return known
        reply = send_on()
        if kind in ("SetXCom", "DeleteXCom"):
            _note_xcom(job, message)
        return reply

    def in_dag_code() -> bool:
        job = current()
        return bool(job and job.hub.current and job.hub.current.in_dag_code and not comms.is_serving())

    with ExitStack() as stack:
        mended: dict[str, Any] = {
            "_execute_task": execute_task,
            "_run_task_state_change_callbacks": run_callbacks,
            "finalize": finalize_task,
        }
        stack.enter_context(patch.multiple(task_runner, **mended))
        stack.enter_context(patch.object(comms, "listener", on_message))
        stack.enter_context(patch.object(settings, "Session", _BarredSessions(settings.Session, in_dag_code)))
        stack.enter_context(api.server().using(scheduler.scheduler_dag_bag, Shortcuts(current, database).answer))
        yield


def _note_xcom(job: Job, message: Any) -> None:
    """Keep a task's XComs as JSON text in its result, until `read_xcoms`."""
    instance, run = job.instance, job.run
    if not instance or (message.dag_id, message.run_id, message.task_id) != (run.dag_id, run.run_id, instance.task_id):
        run.xcoms_are_known = False
    elif hasattr(message, "value"):
        instance.result.xcoms[message.key] = json.dumps(message.value)
    else:
        instance.result.xcoms.pop(message.key, None)


class _BarredSessions:
    """Mends: a worker bars DAG code from the metadata database, and `dag.test()` does not."""

    def __init__(self, sessions: Any, barred: Callable[[], bool]) -> None:
        self._sessions, self._barred = sessions, barred

    def __call__(self, **options: Any) -> Any:
        return supervisor.BlockedDBSession() if self._barred() else self._sessions(**options)

    def __getattr__(self, name: str) -> Any:
        return getattr(self._sessions, name)


class _Channel:
    """A fiber's scope: Airflow keeps the channel to the supervisor in a global."""

    def __init__(self) -> None:
        self._own: Any = comms.Idle()

    def __enter__(self) -> None:
        self._outer, task_runner.SUPERVISOR_COMMS = vars(task_runner).get("SUPERVISOR_COMMS"), self._own

    def __exit__(self, *_: object) -> None:
        self._own, task_runner.SUPERVISOR_COMMS = vars(task_runner).get("SUPERVISOR_COMMS"), self._outer


def scope(job: Job) -> list[Any]:
    return [_Channel()]


def run_task(job: Job, task: Any) -> BaseException | None:
    assert job.instance
    with create_session() as session:
        ti = load_tis([job.instance], session)[job.instance]
        names = ("id", "task_id", "dag_id", "run_id", "try_number", "dag_version_id", "region_id", "region_index")
        fields = {name: getattr(ti, name) for name in names if name in TaskInstance.model_fields}
    if register := moved("_register_deserialization_allowed_classes"):
        register(SimpleNamespace(tasks=[task, *task.upstream_list]), structlog.get_logger())
    what = TaskInstance(**fields, map_index=job.instance.result.map_index if task.get_needs_expansion() else -1)
    # Only a task that starts a Python of its own needs the supervisor's socket, and the thread that serves it.
    with comms.supervising(what.id, socket=is_a(task, "_BasePythonVirtualenvOperator")) as starter:
        try:
            return starter.start(what=what, task=task).error
        except Exception as error:
            return error


def run_callbacks(job: Job, request: Any) -> None:
    from airflow.dag_processing import processor

    dag, log = job.run.dag, structlog.get_logger()
    bag = SimpleNamespace(dags={dag.dag_id: dag})
    if job.instance:
        owner, execute = dag.task_dict[job.instance.task_id], processor._execute_task_callbacks
        kind = "on_retry_callback" if request.task_callback_type == "up_for_retry" else "on_failure_callback"
    else:
        owner, execute = dag, processor._execute_dag_callbacks
        kind = "on_failure_callback" if request.is_failure_callback else "on_success_callback"
    callbacks = getattr(owner, kind)
    setattr(owner, kind, job.watched(callbacks, kind))
    try:
        execute(bag, type(request).from_json(request.to_json()), log)
    finally:
        setattr(owner, kind, callbacks)


def submit_event(job: Job, trigger_id: int, event: Any) -> None:
    assert job.instance
    result, requests = job.instance.result, []
    if not is_a(event, "BaseTaskEndEvent"):  # On its way from the triggerer, a tuple becomes a list.
        event.payload = msgspec.msgpack.decode(
            msgspec.msgpack.encode(event.payload, enc_hook=messages._msgpack_enc_hook)
        )
    with patch.object(DatabaseCallbackSink, "send", lambda _, callback, **__: requests.append(callback)):
        Trigger.submit_event(trigger_id, event)
    place = {
        "dag_id": job.run.dag_id,
        "run_id": job.run.run_id,
        "task_id": result.task_id,
        "map_index": result.map_index,
    }
    for key in getattr(event, "xcoms", None) or ():
        result.xcoms.pop(key, None)
        result.xcoms[key] = json.dumps(comms.Idle().send(messages.GetXCom(key=key, **place)).value)
    for request in requests:
        run_callbacks(job, request)


def read_xcoms(run: LiveRun, session: Any) -> None:
    for instance in run.all_instances():
        for key, text in instance.result.xcoms.items():
            instance.result.xcoms[key] = value = json.loads(text)
            try:
                instance.result.xcoms[key] = XCom.deserialize_value(SimpleNamespace(key=key, value=value))
            except ImportError:  # Its class is not allowed. A task that pulls it fails, and says so.
                continue
