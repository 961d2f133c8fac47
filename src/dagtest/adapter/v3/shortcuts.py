"""Requests that Airflow 3 makes for most tasks, and whose answer is known here. Others go to its server."""

import copy
import json
from collections.abc import Callable
from datetime import UTC, datetime
from itertools import islice
from typing import Any, ClassVar

from airflow.api_fastapi.execution_api.datamodels.taskinstance import TIRunContext
from airflow.configuration import conf
from airflow.models.dagrun import DagRun
from airflow.sdk.execution_time.comms import GetXComSequenceSlice, XComResult, XComSequenceIndexResult
from airflow.utils.session import create_session

from dagtest.adapter.database import stored_time
from dagtest.adapter.tracked import TrackedRun, TrackedTask
from dagtest.adapter.v3.api import server
from dagtest.adapter.worker import Workers
from dagtest.patching import Patch, speeds_up
from dagtest.versions import UNTESTED

Reply = tuple[int, bytes, Any]


def _answers_for(operation: str, reason: str) -> Patch:
    return Patch({(3,): f"airflow.sdk.api.client:{operation}", UNTESTED: None}, reason, is_shortcut=True)


_START = _answers_for("TaskInstanceOperations.start", "First tries get replies that differ only in their run.")
_SUCCEED = _answers_for("TaskInstanceOperations.succeed", "A plain success is one UPDATE.")
_PULL = _answers_for("XComOperations.get", "What a plain task has pushed is at hand.")
_ITEM = _answers_for("XComOperations.get_sequence_item", "One request for them all serves a loop over mapped results.")
_RENDERED = _answers_for("TaskInstanceOperations.set_rtif", "Rendered fields are stored only for the web pages.")


@speeds_up({(3, 4): "airflow.api_fastapi.execution_api.routes.xcoms:_find_writer_id", UNTESTED: None})
def _own_id(task: TrackedTask, find: Any, token: Any, **asked: Any) -> Any:
    """It loads the task instance, only to see that it pushes its own XCom."""
    own = {"dag_id": task.run.dag_id, "run_id": task.run.run_id, "task_id": task.task_id, "map_index": -1}
    return token.id if token.id.int and own == {name: asked[name] for name in own} else find(token, **asked)


class Shortcuts:
    _plain_starts: ClassVar[dict[int, dict[str, Any]]] = {}  # By the most tries that the task has.

    def __init__(self, workers: Workers) -> None:
        self._workers, self._ask = workers, workers.database.own.execute
        self._starts: dict[Any, dict[str, Any]] = {}
        self._sequence: tuple[Any, list[Any]] = None, []  # What a task is looping over, and its items.
        self._open = {patch for patch in (_START, _SUCCEED, _PULL, _ITEM, _RENDERED) if patch.is_open}
        if conf.getboolean("state_store", "clear_on_success", fallback=False):
            self._open -= {_START, _SUCCEED}

    def reply(self, run: TrackedRun, message: Any, send: Callable[[Any], Any]) -> Any:
        """To a message from a task to its supervisor."""
        kind = type(message).__name__
        if kind == "GetXComSequenceItem" and _ITEM in self._open:
            return self._item(message, send) or send(message)
        self._sequence = None, []
        if kind == "SetRenderedFields" and _RENDERED in self._open:
            return None
        return (kind == "GetXCom" and _PULL in self._open and _known_xcom(run, message)) or send(message)

    def answer(self, sent: Any, serve: Callable[[], Reply]) -> Reply:
        """To a request from a supervisor to the API server."""
        task = self._workers.current and self._workers.current.task
        if task and sent.method == "POST" and task.is_plain and (xcoms := server().routes.module("xcoms")):
            with _own_id.apply(task, to=xcoms):
                return serve()
        if task and sent.method == "PATCH" and (task.is_plain or task.serialized.get_needs_expansion()):
            action = sent.url.path.rpartition("/")[2]
            if action == "run" and _START in self._open:
                return self._start(task, json.loads(sent.read()), serve)
            if action == "state" and _SUCCEED in self._open and self._succeed(task, json.loads(sent.read())):
                return 204, b"", {}
        return serve()

    def _item(self, message: Any, send: Callable[[Any], Any]) -> Any:
        asked = message.model_dump(exclude={"offset", "type"})
        if self._sequence[0] != (key := (self._workers.fibers.turn, asked)) and message.offset == 1:
            self._sequence = key, getattr(send(GetXComSequenceSlice(**asked, start=0, stop=None, step=1)), "root", [])
        if self._sequence[0] == key and 0 <= message.offset < len(self._sequence[1]):
            return XComSequenceIndexResult.model_construct(root=copy.deepcopy(self._sequence[1][message.offset]))
        return None

    def _start(self, task: TrackedTask, body: dict[str, Any], serve: Callable[[], Reply]) -> Reply:
        """The first start of a task with nothing mapped above it tells only of the run and of the task's retries."""
        if task.launches > 1 or any(each.get_needs_expansion() for each in task.serialized.upstream_list):
            return serve()
        tries = "SELECT max_tries, next_method FROM task_instance WHERE rowid = ?"
        [[most_tries, resumes]] = self._ask(tries, [task.row])
        if resumes or task.result.tries != 1:
            return serve()
        key = task.run, most_tries, None if task.is_plain else (task.task_id, task.place[0])
        is_usual = task.is_plain and task.run.result.run_type != "asset_triggered"
        if key not in self._starts and is_usual and most_tries in self._plain_starts:
            with create_session() as session:
                told = TIRunContext(dag_run=session.get(DagRun, task.run.id), max_tries=most_tries)
            self._starts[key] = self._plain_starts[most_tries] | told.model_dump(mode="json", exclude_unset=True)
        if key not in self._starts:
            context = json.loads((reply := serve())[1])
            if not context.get("xcom_keys_to_clear") and not context.get("loop"):
                self._starts[key] = context
                self._plain_starts.update({most_tries: context} if is_usual else {})
            return reply
        start = "UPDATE task_instance SET state = 'running', start_date = ?, hostname = ?, pid = ? WHERE rowid = ?"
        self._ask(start, [stored_time(datetime.now(UTC)), body["hostname"], body["pid"], task.row])
        context = self._starts[key]
        if "upstream_map_indexes" in context:
            context["upstream_map_indexes"] = dict.fromkeys(task.serialized.upstream_task_ids)
        return 200, json.dumps(context).encode(), {}

    def _succeed(self, task: TrackedTask, body: dict[str, Any]) -> bool:
        """A success that brings no asset event, nor anything else, is only stored."""
        if body.get("state") != "success" or {name for name, value in body.items() if value} != {"state", "end_date"}:
            return False
        done = self._ask(
            "UPDATE task_instance SET state = 'success', end_date = :end, next_method = NULL, next_kwargs = NULL, "
            "duration = (julianday(:end) - julianday(start_date)) * 86400 WHERE rowid = :row AND state = 'running'",
            {"end": stored_time(datetime.fromisoformat(body["end_date"])), "row": task.row},
        )
        return done.rowcount == 1


def _known_xcom(run: TrackedRun, message: Any) -> Any:
    """The reply to the plainest pull: of what an unmapped task of the same run has pushed."""
    asked = message.model_dump(exclude_defaults=True)
    if asked.pop("map_index", -1) != -1 or asked.keys() != {"key", "dag_id", "run_id", "task_id"}:
        return None
    if run.xcoms_are_known and (message.dag_id, message.run_id) == (run.dag_id, run.run_id):
        for task in islice(run.tasks.get(message.task_id, {}).values(), 1):
            if task.is_plain and task.state == "success" and (text := task.pushed.get(message.key)):
                return XComResult.model_construct(key=message.key, value=json.loads(text))
    return None
