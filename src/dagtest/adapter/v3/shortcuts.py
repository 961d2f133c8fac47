"""Requests that Airflow 3 makes for each plain task, and whose answer is known here. Others go to its server."""

import json
from collections.abc import Callable
from datetime import UTC, datetime
from itertools import islice
from typing import Any

from airflow.configuration import conf
from airflow.sdk.execution_time.comms import XComResult

from dagtest.adapter.database import MetadataDatabase, stored_time
from dagtest.adapter.tracked import TrackedRun, TrackedTask
from dagtest.adapter.worker import Workers
from dagtest.patching import Patch
from dagtest.versions import UNTESTED

Reply = tuple[int, bytes, Any]


def _answers_for(operation: str, reason: str) -> Patch:
    return Patch({(3,): f"airflow.sdk.api.client:{operation}", UNTESTED: None}, reason, is_shortcut=True)


_START = _answers_for("TaskInstanceOperations.start", "The plain tasks of a run all get the same reply.")
_SUCCEED = _answers_for("TaskInstanceOperations.succeed", "A plain success is one UPDATE.")
_PULL = _answers_for("XComOperations.get", "What a plain task has pushed is at hand.")
_RENDERED = _answers_for("TaskInstanceOperations.set_rtif", "Rendered fields are stored only for the web pages.")


class Shortcuts:
    def __init__(self, workers: Workers, database: MetadataDatabase) -> None:
        self._workers, self._ask = workers, database.own.execute
        self._first_starts: dict[tuple[TrackedRun, int], Reply] = {}
        self._open = {patch for patch in (_START, _SUCCEED, _PULL, _RENDERED) if patch.is_open}
        if conf.getboolean("state_store", "clear_on_success", fallback=False):
            self._open -= {_START, _SUCCEED}

    def reply(self, run: TrackedRun, message: Any, send: Callable[[], Any]) -> Any:
        """To a message from a task to its supervisor."""
        kind = type(message).__name__
        if kind == "SetRenderedFields" and _RENDERED in self._open:
            return None
        return (kind == "GetXCom" and _PULL in self._open and _known_xcom(run, message)) or send()

    def answer(self, sent: Any, serve: Callable[[], Reply]) -> Reply:
        """To a request from a supervisor to the API server."""
        task = self._workers.current and self._workers.current.task
        if task and task.is_plain and sent.method == "PATCH":
            action = sent.url.path.rpartition("/")[2]
            if action == "run" and _START in self._open:
                return self._start(task, json.loads(sent.read()), serve)
            if action == "state" and _SUCCEED in self._open and self._succeed(task, json.loads(sent.read())):
                return 204, b"", {}
        return serve()

    def _start(self, task: TrackedTask, body: dict[str, Any], serve: Callable[[], Reply]) -> Reply:
        """The first start of a task with nothing mapped above it tells only of the run and of the task's retries."""
        if task.launches > 1 or any(each.get_needs_expansion() for each in task.serialized.upstream_list):
            return serve()
        tries = "SELECT max_tries, next_method FROM task_instance WHERE rowid = ?"
        [[most_tries, resumes]] = self._ask(tries, [task.row])
        if resumes or task.result.tries != 1:
            return serve()
        if (key := (task.run, most_tries)) not in self._first_starts:
            self._first_starts[key] = serve()
            return self._first_starts[key]
        start = "UPDATE task_instance SET state = 'running', start_date = ?, hostname = ?, pid = ? WHERE rowid = ?"
        self._ask(start, [stored_time(datetime.now(UTC)), body["hostname"], body["pid"], task.row])
        status, content, _ = self._first_starts[key]
        context = json.loads(content)
        if "upstream_map_indexes" in context:
            context["upstream_map_indexes"] = dict.fromkeys(task.serialized.upstream_task_ids)
        return status, json.dumps(context).encode(), {}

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
