"""What a task that does not end is waiting for, and whether anything will end that wait."""

from datetime import datetime, timedelta
from typing import Any

from airflow.configuration import conf as settings
from airflow.utils.session import create_session

from dagtest.adapter.database import read_time, stored_time
from dagtest.adapter.names import is_a
from dagtest.adapter.rows import Rows, load_dag_run, load_tis
from dagtest.adapter.run_making import DATE
from dagtest.adapter.structure import arguments
from dagtest.adapter.tracked import UNDER_WAY, TrackedTask, Watch


class Waiting(Rows):
    RESCHEDULES_OF_TASK: str  # How `task_reschedule` joins `task_instance`.

    def end_of_wait(self, task: TrackedTask) -> datetime | None:
        ask = "SELECT trigger_timeout FROM task_instance WHERE rowid = ?"
        if task.state == "up_for_reschedule":
            ask = f"SELECT reschedule_date FROM task_instance t JOIN task_reschedule r {self.RESCHEDULES_OF_TASK}"
            ask += " WHERE t.rowid = ? ORDER BY r.id DESC LIMIT 1"
        return next((read_time(moment) for [moment] in self._ask(ask, [task.row]) if moment), None)

    def has_a_deadline(self, task: TrackedTask) -> bool:
        operator = task.operator
        if task.run.timeout or task.state == "up_for_retry" or (operator.execution_timeout and task.state == "running"):
            return True
        if is_a(operator, "BaseSensorOperator"):
            default = settings.getfloat("sensors", "default_timeout")
            return arguments(operator).get("timeout", default) != default
        if task.state == "running":
            return not is_a(operator, "TriggerDagRunOperator")
        return task.state == "deferred" and self.end_of_wait(task) is not None

    def why_waiting(self, task: TrackedTask) -> str | None:
        if self._has("dag WHERE dag_id = ? AND is_paused", task.run.dag_id):
            return "waits, since max_consecutive_failed_dag_runs has paused its DAG"
        if task.state == "awaiting_input" or (task.state == "deferred" and is_a(task.operator, "HITLOperator")):
            return "waits for a person's input or approval"
        if awaited := self.runs_awaited(task):
            return awaited
        if task.state == "deferred":
            return f"is deferred and still waits for its trigger {task.trigger_class}"
        if task.state in UNDER_WAY:
            fields = ", ".join(f"{name}={value!r:.60}" for name, value in task.result.rendered.items() if value)
            return f"is {task.state} and still waits for its {task.operator.operator_name}({fields})"
        with create_session() as session:
            ti = load_tis([task], session)[task]
            ti.dag_run = load_dag_run(task.run, session)
            statuses = list(ti.get_failed_dep_statuses(session=session))
        failing = [each.reason for each in statuses if each.dep_name != "Trigger Rule"]
        is_behind = any(each.dep_name == "Previous Dagrun State" for each in statuses)
        return f"{self._run_before(task) if is_behind else 'waits'}: {' '.join(failing)}" if failing else None

    def watch_of(self, task: TrackedTask) -> Watch | None:
        operator = task.operator
        kind = getattr(operator, "operator_class", type(operator))
        if not is_a(operator, "ExternalTaskSensor", "TriggerDagRunOperator") or not kind.__module__.startswith(
            "airflow."
        ):
            return None  # A subclass may look at more than Airflow's database.
        given, rendered = arguments(operator), task.result.rendered
        if given.get("exponential_backoff") or (operator.execution_timeout and task.state == "running"):
            return None
        periods = tuple(_seconds(given.get(name) or 60) for name in ("poke_interval", "poll_interval"))
        if dag_id := rendered.get("trigger_dag_id"):
            return Watch(dag_id, periods, None)
        timeout = timedelta(seconds=_seconds(given.get("timeout", settings.getfloat("sensors", "default_timeout"))))
        return Watch(rendered.get("external_dag_id", ""), periods, None if task.state == "deferred" else timeout)

    def runs_awaited(self, task: TrackedTask) -> str | None:
        if not task.awaited_dates:
            return None
        dag_id, told = task.result.rendered["external_dag_id"], []
        nearest = f"SELECT {DATE}, state FROM dag_run WHERE dag_id = ? AND {DATE} NOT NULL"
        nearest += f" ORDER BY abs(julianday({DATE}) - julianday(?)) LIMIT 1"
        for date in task.awaited_dates[:3]:
            found, state = self._ask(nearest, [dag_id, stored_time(date)]).fetchone() or (None, None)
            how = "does not exist (the DAG has no runs here)"
            if found:
                how = (
                    f"is {state}" if found == stored_time(date) else f"does not exist (the nearest is for {found[:19]})"
                )
            told.append(f"{stored_time(date)[:19]}, which {how}")
        return f"waits for the run of DAG {dag_id!r} for {', and for '.join(told)}"

    def _run_before(self, task: TrackedTask) -> str:
        before = f"SELECT {DATE}, state FROM dag_run WHERE dag_id = ? AND {DATE} < ? ORDER BY 1 DESC LIMIT 1"
        date = task.run.result.logical_date
        found = self._ask(before, [task.run.dag_id, date and stored_time(date)]).fetchone()
        return f"is blocked by the run for {found[0][:16]}, which is {found[1]}" if found else "waits"


def _seconds(length: Any) -> float:
    return length.total_seconds() if isinstance(length, timedelta) else float(length)
