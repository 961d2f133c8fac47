"""Requests that Airflow 3 makes for each plain task, and whose answer is known here. Others go to its server."""

import json
from collections.abc import Callable
from datetime import UTC, datetime
from itertools import islice
from typing import Any

from airflow.configuration import conf
from airflow.sdk.execution_time.comms import XComResult

from dagtest.engine.board import Instance, LiveRun
from dagtest.engine.job import Job
from dagtest.engine.versions import NEWEST, installed
from dagtest.sandbox.database import MemoryDatabase, stored_time

Reply = tuple[int, bytes, Any]


class Shortcuts:
    def __init__(self, current: Callable[[], Job | None], database: MemoryDatabase) -> None:
        self._current, self._ask = current, database.own.execute
        self._first_starts: dict[tuple[LiveRun, int], Reply] = {}
        self._open = installed() <= NEWEST and not conf.getboolean("state_store", "clear_on_success", fallback=False)

    def answer(self, sent: Any, serve: Callable[[], Reply]) -> Reply:
        job = self._current()
        if self._open and job and job.instance and job.instance.is_plain and sent.method == "PATCH":
            action = sent.url.path.rpartition("/")[2]
            if action == "run":
                return self._start(job.instance, json.loads(sent.read()), serve)
            if action == "state" and self._succeed(job.instance, json.loads(sent.read())):
                return 204, b"", {}
        return serve()

    def _start(self, instance: Instance, body: dict[str, Any], serve: Callable[[], Reply]) -> Reply:
        """The first start of a task with nothing mapped above it tells only of the run and of the task's retries."""
        if instance.launches > 1 or any(each.get_needs_expansion() for each in instance.task.upstream_list):
            return serve()
        [most_tries, resumes] = self._ask(
            "SELECT max_tries, next_method FROM task_instance WHERE rowid = ?", [instance.row]
        ).fetchone()
        if resumes or instance.result.tries != 1:
            return serve()
        if (key := (instance.run, most_tries)) not in self._first_starts:
            self._first_starts[key] = serve()
            return self._first_starts[key]
        self._ask(
            "UPDATE task_instance SET state = 'running', start_date = ?, hostname = ?, pid = ? WHERE rowid = ?",
            [stored_time(datetime.now(UTC)), body["hostname"], body["pid"], instance.row],
        )
        status, content, _ = self._first_starts[key]
        context = json.loads(content)
        if "upstream_map_indexes" in context:
            context["upstream_map_indexes"] = dict.fromkeys(instance.task.upstream_task_ids)
        return status, json.dumps(context).encode(), {}

    def _succeed(self, instance: Instance, body: dict[str, Any]) -> bool:
        """A success that brings no asset event, nor anything else, is only stored."""
        if body.get("state") != "success" or {name for name, value in body.items() if value} != {"state", "end_date"}:
            return False
        done = self._ask(
            "UPDATE task_instance SET state = 'success', end_date = :end, next_method = NULL, next_kwargs = NULL, "
            "duration = (julianday(:end) - julianday(start_date)) * 86400 WHERE rowid = :row AND state = 'running'",
            {"end": stored_time(datetime.fromisoformat(body["end_date"])), "row": instance.row},
        )
        return done.rowcount == 1


def known_xcom(run: LiveRun, message: Any) -> Any:
    """The reply to the plainest pull: of what an unmapped task of the same run has pushed."""
    asked = message.model_dump(exclude_defaults=True)
    if asked.pop("map_index", -1) != -1 or asked.keys() != {"key", "dag_id", "run_id", "task_id"}:
        return None
    if run.xcoms_are_known and (message.dag_id, message.run_id) == (run.dag_id, run.run_id):
        for instance in islice(run.instances.get(message.task_id, {}).values(), 1):
            if instance.is_plain and instance.state == "success" and (text := instance.result.xcoms.get(message.key)):
                return XComResult.model_construct(key=message.key, value=json.loads(text))
    return None
