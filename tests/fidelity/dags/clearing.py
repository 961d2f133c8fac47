"""Airflow DAGs whose run is cleared once it has ended, and DAGs with deadlines."""

import time

from case_alerts import note_late
from support import (
    VERSION,
    TriggerDagRunOperator,
    case,
    count_call,
    empty,
    gather,
    give,
    note,
    seconds,
    task,
    try_number,
)


@task
def counts(name):
    return count_call(name)


@task
def fails_until(good_try):
    if try_number() < good_try:
        raise RuntimeError("not yet")
    return try_number()


with case("clear_a_failed_task", on_success_callback=note("success"), on_failure_callback=note("failure")):
    counts("clear_a_failed_task") >> fails_until.override(task_id="cleared")(2) >> give()

with case("clear_keeps_other_results"):
    give(give.override(task_id="cleared")(counts("clear_keeps_other_results")))
    give.override(task_id="aside")()

with case("clear_gives_new_retries"):
    fails_until.override(task_id="cleared", retries=1)(4)

with case("clear_the_whole_run"):
    give(counts("clear_the_whole_run"))

with case("clear_expands_anew"):
    numbers = task(lambda: list(range({1: 3, 2: 2}[try_number()])), task_id="cleared")()
    gather(give.expand(value=numbers))

with case("clear_takes_the_other_branch"):
    task.branch(lambda: f"way{try_number()}", task_id="cleared")() >> [
        give.override(task_id=f"way{n}")() for n in (1, 2)
    ]

with case("clear_cannot_trigger_twice"):
    TriggerDagRunOperator(task_id="cleared", trigger_dag_id="clear_cannot_trigger_twice__child", trigger_run_id="fixed")

with case("clear_cannot_trigger_twice__child"):
    empty()

if VERSION >= (3, 1):
    if VERSION >= (3, 2):
        from airflow.sdk import AsyncCallback, DeadlineAlert, DeadlineReference
    else:
        from airflow.sdk.definitions.deadline import AsyncCallback, DeadlineAlert, DeadlineReference

    def within(length):
        return DeadlineAlert(DeadlineReference.DAGRUN_QUEUED_AT, seconds(length), AsyncCallback(note_late))

    with case("deadline_is_missed", deadline=within(30)):
        task(lambda: time.sleep(60), task_id="slow")()

    with case("deadline_is_met", deadline=within(3000)):
        empty()
