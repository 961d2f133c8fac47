"""Runs tasks and callbacks as Airflow 3's worker and DAG processor do."""

import json
from collections.abc import Callable
from contextlib import ExitStack, suppress
from types import SimpleNamespace
from typing import Any

import msgspec
import structlog
from airflow.configuration import conf
from airflow.models.serialized_dag import SerializedDagModel
from airflow.models.trigger import Trigger
from airflow.sdk.api.datamodels._generated import TaskInstance
from airflow.sdk.execution_time import comms, supervisor, task_runner
from airflow.sdk.execution_time.xcom import XCom
from airflow.utils.session import create_session

from dagtest.adapter.names import is_a, moved
from dagtest.adapter.rows import load_dag_run
from dagtest.adapter.serving import is_serving, serving
from dagtest.adapter.tracked import TrackedRun
from dagtest.adapter.v3 import api, deadlines
from dagtest.adapter.v3.channel import BUNDLE, SUPERVISOR, TASK_RUNNER, IdleChannel, supervisor_class
from dagtest.adapter.v3.shortcuts import REQUESTS, Shortcuts
from dagtest.adapter.worker import Worker, Workers
from dagtest.patching import Patch, PatchGroup, mends, speeds_up, swapped
from dagtest.sandbox.time.fibers import Killed
from dagtest.versions import since

_DURING_A_RUN = PatchGroup()
_IDS = ["id", "task_id", "dag_id", "run_id", "try_number", "dag_version_id", "region_id", "region_index"]
_IDS = [name for name in _IDS if name in TaskInstance.model_fields]


@mends(f"{TASK_RUNNER}:_execute_task", _DURING_A_RUN)
def _execute(workers: Workers, execute: Any, context: Any, ti: Any, log: Any) -> Any:
    """A task's own code starts here, so this is where it is stubbed or watched."""
    if worker := workers.current:
        # A task that starts another Python puts this folder on its path.
        ti.bundle_instance = SimpleNamespace(name=BUNDLE, version=None, path=workers.dags_folder)
        return worker.execute(ti.task, context, lambda: execute(context, ti, log))
    return execute(context, ti, log)


@mends(f"{TASK_RUNNER}:_run_task_state_change_callbacks", _DURING_A_RUN)
def _callbacks(workers: Workers, call: Any, task: Any, kind: str, context: Any, log: Any) -> None:
    """Airflow logs an error in a callback and goes on."""
    if worker := workers.current:
        task = SimpleNamespace(**{kind: worker.watched(getattr(task, kind), kind)})
    call(task, kind, context, log)


@mends(f"{TASK_RUNNER}:finalize", _DURING_A_RUN)
def _finalize(_: Workers, finalize: Any, ti: Any, state: Any, context: Any, log: Any, error: Any = None) -> None:
    """Up to 3.2, a callback under `dag.test()` gets no `exception`."""
    context["exception"] = error
    try:
        finalize(ti, state, context, log, error)
    except Exception as late:  # The task's outcome stands, as on a worker.
        log.error(f"Airflow failed after the task had ended: {late!r}")


_MASKER = "airflow.sdk.{}secrets_masker:SecretsMasker.redact".format
_UNMASKED = Patch(
    {(3,): _MASKER("execution_time."), (3, 1): _MASKER("_shared.")},
    "It reads every value in a task's arguments.",
    lambda _: lambda masker, item, *_, **__: item,
    is_shortcut=True,
)


@speeds_up(f"{TASK_RUNNER}:_serialize_rendered_fields", _DURING_A_RUN)
def _serialize_fields(_: Workers, serialize: Any, task: Any) -> Any:
    """It hides secrets for the web pages, and here there are none."""
    with _UNMASKED.apply():
        return serialize(task)


@speeds_up({(3, 4): "airflow.ti_deps.dep_context:DepContext._dag_can_have_regions"}, _DURING_A_RUN)
def _has_loops(_: Workers, search: Any, context: Any, ti: Any) -> bool:
    """It searches the whole DAG each time that a task is judged."""
    known = getattr(getattr(ti.task, "dag", None), "__dict__", {})
    if "dagtest_has_loops" not in known:
        known["dagtest_has_loops"] = search(context, ti)
    return known["dagtest_has_loops"]


@mends(f"{SUPERVISOR}:InProcessSupervisorComms.send")
def _hear_message(workers: Workers, shortcuts: Shortcuts, send: Any, channel: Any, msg: Any) -> Any:
    """A killed worker can say no more, a DAG is stored only once a task asks for it, and results need the XComs."""
    if not (worker := workers.current):
        return send(channel, msg)
    if worker.is_over:
        raise Killed
    if is_a(msg, "TriggerDagRun", "GetDag"):
        workers.need_dag(msg.dag_id)
    if is_a(msg, "SucceedTask", "TaskState", "RetryTask") and (fiber := workers.fibers.current):
        # The task has its final state. A worker that is still busy with callbacks after a while is killed.
        fiber.stopped_at = workers.fibers.clock.seconds + conf.getfloat("core", "task_success_overtime")
    reply = shortcuts.reply(worker, msg, lambda message: send(channel, message))
    if is_a(msg, "SetXCom", "DeleteXCom"):
        _note_xcom(worker, msg)
    return reply


def _note_xcom(worker: Worker, message: Any) -> None:
    """Keep a task's XComs as JSON text, until `read_xcoms`."""
    task, run = worker.task, worker.run
    if not task or (message.dag_id, message.run_id, message.task_id) != (run.dag_id, run.run_id, task.task_id):
        run.xcoms_are_known = False
    elif is_a(message, "SetXCom"):
        task.pushed[message.key] = json.dumps(message.value)
    else:
        task.pushed.pop(message.key, None)


class _BarredSessions:
    def __init__(self, workers: Workers, sessions: Any) -> None:
        self._fibers, self._sessions = workers.fibers, sessions

    def __call__(self, **options: Any) -> Any:
        is_barred = self._fibers.current and not is_serving()
        return supervisor.BlockedDBSession() if is_barred else self._sessions(**options)

    def __getattr__(self, name: str) -> Any:
        return getattr(self._sessions, name)


_DURING_A_RUN.append(Patch("airflow.settings:Session", "A worker bars DAG code from the database.", _BarredSessions))


@mends("airflow.callbacks.database_callback_sink:DatabaseCallbackSink.send")
def _keep_request(keep: Callable[[Any], None], _: Any, sink: Any, callback: Any, **__: Any) -> None:
    """No DAG processor is there to read the request from the database."""
    keep(callback)


class Worker3(Worker):
    _channel: Any = IdleChannel()

    @staticmethod
    def patches(workers: Workers, scheduler: Any) -> ExitStack:
        shortcuts = Shortcuts(workers)
        with _DURING_A_RUN.apply(workers) as undo:
            undo.enter_context(swapped(workers.database, is_barred=lambda: workers.current is not None))
            undo.enter_context(_hear_message.apply(workers, shortcuts))
            undo.enter_context(REQUESTS.apply(shortcuts))
            undo.enter_context(api.server().using(scheduler.job.scheduler_dag_bag))
            return undo.pop_all()

    def __enter__(self) -> None:
        """Airflow keeps the channel to the supervisor in a global."""
        super().__enter__()
        self._outer_channel, task_runner.SUPERVISOR_COMMS = vars(task_runner)["SUPERVISOR_COMMS"], self._channel

    def __exit__(self, *_: object) -> None:
        self._channel, task_runner.SUPERVISOR_COMMS = vars(task_runner)["SUPERVISOR_COMMS"], self._outer_channel
        super().__exit__()

    def _identity(self, operator: Any) -> Any:
        assert self.task
        row = self.workers.database.own.execute(
            f"SELECT {', '.join(_IDS)} FROM task_instance WHERE rowid = ?", [self.task.row]
        )
        fields = dict(zip(_IDS, row.fetchone(), strict=True))
        return TaskInstance(**fields, map_index=self.task.result.map_index if operator.get_needs_expansion() else -1)

    def run_task(self, operator: Any) -> BaseException | None:
        if since(3, 3):
            related = SimpleNamespace(tasks=[operator, *operator.upstream_list])
            task_runner._register_deserialization_allowed_classes(related, structlog.get_logger())
        what = self._identity(operator)
        starter = supervisor_class(what.id, needs_socket=is_a(operator, "_BasePythonVirtualenvOperator"))
        try:
            return starter.start(what=what, task=operator).error
        except Exception as error:
            return error

    def run_callbacks(self, request: Any) -> None:
        if isinstance(request, deadlines.Missed):
            for call in self.watched(deadlines.call_back, "deadline"):
                call(request, lambda kind, path: self.workers.refuse_unimportable(kind, path, self.run))
            return
        from airflow.dag_processing import processor

        dag, bag = self.run.dag, SimpleNamespace(dags={self.run.dag_id: self.run.dag})
        request = type(request).from_json(request.to_json())
        if is_a(request, "EmailRequest", "EmailNotificationRequest"):
            processor._execute_email_callbacks(bag, request, structlog.get_logger())
            return
        if self.task:
            owner, execute = self.task.operator, processor._execute_task_callbacks
            kind = "on_retry_callback" if request.task_callback_type == "up_for_retry" else "on_failure_callback"
        else:
            owner, execute = dag, processor._execute_dag_callbacks
            kind = "on_failure_callback" if request.is_failure_callback else "on_success_callback"
        with swapped(owner, **{kind: self.watched(getattr(owner, kind), kind)}):
            execute(bag, request, structlog.get_logger())

    def _build_trigger(self, kind: Any, kwargs: dict[str, Any], ti: Any) -> Any:
        assert self.task
        trigger = kind(**{name: moved("smart_decode_trigger_kwargs")(value) for name, value in kwargs.items()})
        ti.task = None  # The triggerer has no operator, unless it must render the trigger's templates.
        if not (since(3, 3) and self.task.serialized.start_from_trigger):
            trigger.task_instance = ti
            return trigger
        from airflow.jobs.triggerer_job_runner import TriggerRunner

        with serving(), create_session() as session:
            dag_run = load_dag_run(self.run, session).dag_run_data.model_dump(exclude_unset=True)
            stored = SerializedDagModel.get(self.run.dag_id, session=session).data
        trigger.task_instance = TriggerRunner().create_runtime_ti(self._identity(self.task.operator), stored, dag_run)
        trigger.render_template_fields(context=trigger.task_instance.get_template_context())
        return trigger

    def _submit_event(self, trigger_id: int, event: Any) -> None:
        assert self.task
        result, requests = self.task.result, list[Any]()
        if not is_a(event, "BaseTaskEndEvent"):  # On its way from the triggerer, a tuple becomes a list.
            packed = msgspec.msgpack.encode(event.payload, enc_hook=comms._msgpack_enc_hook)
            event.payload = msgspec.msgpack.decode(packed)
        with serving(), _keep_request.apply(requests.append):
            Trigger.submit_event(trigger_id, event)
        place = {"dag_id": self.run.dag_id, "run_id": self.run.run_id, "task_id": result.task_id}
        for key in getattr(event, "xcoms", None) or ():
            self.task.pushed.pop(key, None)
            pushed = IdleChannel().send(comms.GetXCom(key=key, map_index=result.map_index, **place))
            self.task.pushed[key] = json.dumps(pushed.value)
        for request in requests:
            self.run_callbacks(request)

    @staticmethod
    def read_xcoms(run: TrackedRun) -> None:
        for task in run.all_tasks():
            task.result.xcoms = xcoms = {}
            for key, text in task.pushed.items():
                xcoms[key] = value = json.loads(text)
                with suppress(ImportError):  # Its class is not allowed. A task that pulls it fails, and says so.
                    xcoms[key] = XCom.deserialize_value(SimpleNamespace(key=key, value=value))
