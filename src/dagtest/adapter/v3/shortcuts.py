"""Requests that Airflow 3 makes for most tasks, and whose answer is known here. Others go to its server."""

import copy
import json
import os
import re
import sqlite3
from collections.abc import Callable
from datetime import UTC, datetime
from functools import cached_property
from itertools import islice
from typing import Any
from uuid import uuid4

from airflow.api_fastapi.execution_api.datamodels.taskinstance import TIRunContext
from airflow.configuration import conf
from airflow.sdk.api import client
from airflow.sdk.execution_time.comms import GetXComSequenceSlice, XComResult, XComSequenceIndexResult
from airflow.utils.session import create_session

from dagtest.adapter.database import read_time, stored_time
from dagtest.adapter.rows import read_dag_run
from dagtest.adapter.serving import serving
from dagtest.adapter.tracked import TrackedRun, TrackedTask
from dagtest.adapter.worker import Worker, Workers
from dagtest.patching import Patch, PatchGroup, Target, speeds_up
from dagtest.versions import UNTESTED, since

REQUESTS = PatchGroup()


def _request(operation: str) -> Target:
    return {(3,): f"airflow.sdk.api.client:{operation}", UNTESTED: None}


def _answers_for(operation: str, reason: str) -> Patch:
    return Patch(_request(operation), reason, is_shortcut=True)


_PUSH = _answers_for("XComOperations.set", "A task's own, new XCom is one INSERT.")
_PULL = _answers_for("XComOperations.get", "What a plain task has pushed is at hand.")
_ITEM = _answers_for("XComOperations.get_sequence_item", "One request for them all serves a loop over mapped results.")
_RENDERED = _answers_for("TaskInstanceOperations.set_rtif", "Rendered fields are stored only for the web pages.")

_INSERT_XCOM = (
    "INSERT INTO xcom_v2 (id, task_instance_id, dag_result, key, value, timestamp) SELECT :id, id, 0, "
    if since(3, 4)
    else "INSERT INTO xcom (dag_run_id, dag_id, run_id, task_id, map_index, key, value, timestamp) "
    "SELECT :run, dag_id, run_id, task_id, map_index, "
) + ":key, :value, :now FROM task_instance WHERE rowid = :row"
_TRIES = (
    "SELECT max_tries, next_method, count(r.id), min(r.start_date) FROM task_instance t "
    "LEFT JOIN task_reschedule r ON r.ti_id = t.id WHERE t.rowid = ?"
)
_LEAVE = (
    "UPDATE task_instance SET state = :state, end_date = :end, next_method = NULL, next_kwargs = NULL, "
    "duration = (julianday(:end) - julianday(start_date)) * 86400 WHERE rowid = :row AND state = 'running'"
)
_RESCHEDULE = (
    "INSERT INTO task_reschedule (ti_id, start_date, end_date, reschedule_date, duration) "
    "SELECT id, ?, ?, ?, 0 FROM task_instance WHERE rowid = ?"
)


class Shortcuts:
    def __init__(self, workers: Workers) -> None:
        self._workers, self._ask = workers, workers.database.own.execute
        self._starts: dict[Any, str] = {}
        self._sequence: tuple[Any, list[Any]] = None, []  # What a task is looping over, and its items.
        self._open = {patch for patch in (_PUSH, _PULL, _ITEM, _RENDERED) if patch.is_open}
        self._success_does_more = conf.getboolean("state_store", "clear_on_success", fallback=False)

    def reply(self, worker: Worker, message: Any, send: Callable[[Any], Any]) -> Any:
        """To a message from a task to its supervisor."""
        kind = type(message).__name__
        if kind == "GetXComSequenceItem" and _ITEM in self._open:
            return self._item(message, send) or send(message)
        self._sequence = None, []
        if kind == "SetRenderedFields" and _RENDERED in self._open:
            return None
        if kind == "SetXCom" and _PUSH in self._open and self._push(message):
            return None
        return (kind == "GetXCom" and _PULL in self._open and _known_xcom(worker.run, message)) or send(message)

    @property
    def _task(self) -> TrackedTask | None:
        """The one that is running, unless it is in a loop."""
        task = self._workers.current and self._workers.current.task
        return task if task and (task.is_plain or task.serialized.get_needs_expansion()) else None

    def _push(self, message: Any) -> bool:
        """Whatever is amiss is left for the server to refuse in its own words."""
        if not (task := self._task) or message.value is None or not re.fullmatch(r"[a-zA-Z]\w*", message.key, re.ASCII):
            return False
        own = {"dag_id": task.run.dag_id, "run_id": task.run.run_id, "task_id": task.task_id}
        given = {"map_index": -1} | message.model_dump(exclude={"key", "value"}, exclude_defaults=True)
        if given != own | {"map_index": task.result.map_index}:
            return False
        row = {"id": uuid4().hex, "run": task.run.id, "row": task.row, "now": stored_time(datetime.now(UTC))}
        try:
            text = json.dumps(message.value, allow_nan=False, ensure_ascii=False)
            return self._ask(_INSERT_XCOM, row | {"key": message.key, "value": text}).rowcount == 1
        except (ValueError, sqlite3.Error):
            return False

    def _item(self, message: Any, send: Callable[[Any], Any]) -> Any:
        asked = message.model_dump(exclude={"offset", "type"})
        if self._sequence[0] != (key := (self._workers.fibers.turn, asked)) and message.offset == 1:
            self._sequence = key, getattr(send(GetXComSequenceSlice(**asked, start=0, stop=None, step=1)), "root", [])
        if self._sequence[0] == key and 0 <= message.offset < len(self._sequence[1]):
            return XComSequenceIndexResult.model_construct(root=copy.deepcopy(self._sequence[1][message.offset]))
        return None

    @speeds_up(_request("TaskInstanceOperations.start"), REQUESTS)
    def _start(self, start: Any, *args: Any, **options: Any) -> Any:
        """For a task with no XCom to clear and nothing mapped above it, it tells only of the run and the tries."""
        task = self._task
        if not task or task.pushed or any(each.get_needs_expansion() for each in task.serialized.upstream_list):
            return start(*args, **options)
        [[most_tries, resumes, reschedules, first_poke]] = self._ask(_TRIES, [task.row])
        if resumes or not task.run.xcoms_are_known:
            return start(*args, **options)
        key = task.run, task.run.started, None if task.is_plain else (task.task_id, task.place[0])
        if key not in self._starts and task.is_plain and self._is_usual(task.run):
            with serving(), create_session() as session:
                told = TIRunContext(dag_run=read_dag_run(task.run.id, session), max_tries=most_tries)
            self._starts[key] = told.model_dump_json()
        if key not in self._starts:
            reply = start(*args, **options)
            if not (reschedules or reply.xcom_keys_to_clear or getattr(reply, "loop", None)):
                self._starts[key] = reply.model_dump_json()
            return reply
        run = "UPDATE task_instance SET state = 'running', start_date = ?, hostname = ?, pid = ? WHERE rowid = ?"
        self._ask(run, [stored_time(datetime.now(UTC)), self._hostname, os.getpid(), task.row])
        reply = client.TIRunContext.model_validate_json(self._starts[key])
        reply.max_tries, reply.task_reschedule_count = most_tries, reschedules
        reply.should_retry = most_tries != 0 and task.result.tries <= most_tries
        if reschedules and "first_task_reschedule_start_date" in type(reply).model_fields:
            reply.first_task_reschedule_start_date = read_time(first_poke)
        if "upstream_map_indexes" in type(reply).model_fields:
            reply.upstream_map_indexes = dict.fromkeys(task.serialized.upstream_task_ids)
        return reply

    def _is_usual(self, run: TrackedRun) -> bool:
        """Whether its row holds all that a task is told of it."""
        has_events = self._workers.database.has("dagrun_asset_event WHERE dag_run_id = ?", run.id)
        return not has_events and not conf.getboolean("core", "multi_team", fallback=False)

    @cached_property
    def _hostname(self) -> str:
        return client.get_hostname()

    @speeds_up(_request("TaskInstanceOperations.succeed"), REQUESTS)
    def _succeed(self, succeed: Any, operations: Any, id: Any, when: datetime, **more: Any) -> None:
        """A success that brings no asset event, nor anything else, is only stored."""
        if self._success_does_more or any(more.values()) or not self._leave_worker("success", when):
            succeed(operations, id=id, when=when, **more)

    @speeds_up(_request("TaskInstanceOperations.reschedule"), REQUESTS)
    def _reschedule(self, reschedule: Any, operations: Any, attempt: Any, message: Any) -> None:
        """It is only stored."""
        if task := self._leave_worker("up_for_reschedule", message.end_date):
            times = datetime.now(UTC), message.end_date, message.reschedule_date
            self._ask(_RESCHEDULE, [*map(stored_time, times), task.row])
        else:
            reschedule(operations, attempt, message)

    @speeds_up(_request("TaskInstanceOperations.validate_inlets_and_outlets"), REQUESTS)
    def _validate_assets(self, validate: Any, *args: Any, **options: Any) -> Any:
        """An asset is inactive only if another has its name or its URI."""
        if self._workers.database.has("asset WHERE (name, uri) NOT IN (SELECT name, uri FROM asset_active)"):
            return validate(*args, **options)
        return client.InactiveAssetsResponse(inactive_assets=[])

    def _leave_worker(self, state: str, when: datetime) -> TrackedTask | None:
        """Gives the task, unless something else has set its state."""
        task, values = self._task, {"state": state, "end": stored_time(when)}
        return task if task and self._ask(_LEAVE, values | {"row": task.row}).rowcount else None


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
