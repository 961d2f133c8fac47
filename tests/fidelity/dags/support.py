"""What the cases share. A DAG named `x__y` belongs to case `x`.

No outcome may depend on a race: a wait is either far shorter or far longer than the limit that it meets.
"""

import os
import time
from datetime import UTC, datetime, timedelta
from pathlib import Path

from airflow import __version__
from airflow.providers.common.compat.sdk import DAG, BaseOperator, Variable, get_current_context, task
from case_triggers import AWAY, Pause

VERSION = tuple(int(part) for part in __version__.split(".")[:2])

if VERSION >= (3, 0):
    from airflow.providers.common.compat.sdk import AirflowFailException, AirflowSkipException
    from airflow.providers.standard.operators.bash import BashOperator
    from airflow.providers.standard.operators.empty import EmptyOperator
    from airflow.providers.standard.operators.latest_only import LatestOnlyOperator
    from airflow.providers.standard.operators.trigger_dagrun import TriggerDagRunOperator
    from airflow.providers.standard.sensors.external_task import ExternalTaskSensor
    from airflow.providers.standard.triggers.temporal import TimeDeltaTrigger
else:
    from airflow.exceptions import AirflowFailException, AirflowSkipException
    from airflow.operators.bash import BashOperator
    from airflow.operators.empty import EmptyOperator
    from airflow.operators.latest_only import LatestOnlyOperator
    from airflow.operators.trigger_dagrun import TriggerDagRunOperator
    from airflow.sensors.external_task import ExternalTaskSensor
    from airflow.triggers.temporal import TimeDeltaTrigger

__all__ = ["AirflowFailException", "BashOperator", "ExternalTaskSensor", "LatestOnlyOperator", "TriggerDagRunOperator"]

SEEN_BY_HELPER = []


def seconds(n):
    return timedelta(seconds=n)


def case(dag_id, schedule=None, **kwargs):
    defaults = {
        "start_date": datetime(2025, 1, 1, tzinfo=UTC),
        "catchup": False,
        "default_args": {"retry_delay": seconds(2)},
    }
    return DAG(dag_id, schedule=schedule, **defaults | kwargs)


def empty(task_id="after", rule="all_success", **kwargs):
    """Shows where the flow went, and costs a real scheduler no worker."""
    return EmptyOperator(task_id=task_id, trigger_rule=rule, **kwargs)


def try_number():
    return get_current_context()["ti"].try_number


def write_note(dag_id, text):
    with Path(os.environ["CASE_NOTES"]).open("a") as notes:
        notes.write(f"{dag_id} {text}\n")


def note(text):
    """A callback that leaves `text` in the outcome."""
    return lambda context: write_note(context["dag"].dag_id, text)


def noted_callbacks():
    return {f"on_{event}_callback": note(event) for event in ("execute", "success", "failure", "retry", "skipped")}


def flag(name, context=None):
    """A file through which the tasks of one case signal to each other."""
    dag_id = (context or get_current_context())["dag"].dag_id
    return Path(os.environ["CASE_NOTES"]).with_name(f"{dag_id.split('__')[0]}.{name}")


def wait_for(name):
    for _ in range(240):
        if flag(name).exists():
            return
        time.sleep(0.5)
    raise TimeoutError(f"no sibling raised {name}")


def count_call(name):
    """How often this was called, across tries and pokes."""
    calls = int(Variable.get(name, 0)) + 1
    Variable.set(name, str(calls))
    return calls


class Defer(BaseOperator):
    """Defers `rounds` times, carrying a count, and fails after resuming on its first `bad_tries` tries."""

    def __init__(self, *, wait=AWAY, then=None, limit=None, rounds=1, bad_tries=0, **kwargs):
        super().__init__(**kwargs)
        self.wait, self.then, self.limit, self.rounds, self.bad_tries = wait, then, limit, rounds, bad_tries

    def execute(self, context):
        self._defer(1)

    def _defer(self, count):
        self.defer(
            trigger=Pause(self.wait, self.then, "sent") if self.then else TimeDeltaTrigger(seconds(self.wait)),
            method_name="resume",
            kwargs={"count": count},
            timeout=seconds(self.limit) if self.limit else None,
        )

    def resume(self, context, count, event=None):
        if count < self.rounds:
            self._defer(count + 1)
        if context["ti"].try_number <= self.bad_tries:
            raise RuntimeError("the job reported a failure")
        return count


@task
def give(value="done"):
    return value


@task
def boom():
    raise RuntimeError("boom")


@task
def skip():
    raise AirflowSkipException("nothing to do")


@task
def act(how):
    if how == "fail" or (how == "flaky" and try_number() == 1):
        raise RuntimeError("boom")
    if how == "skip":
        raise AirflowSkipException("nothing to do")
    return how


@task
def gather(values):
    return None if values is None else list(values)
