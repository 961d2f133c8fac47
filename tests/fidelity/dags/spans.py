"""Airflow DAGs with several runs each, which the scheduler or a backfill makes."""

import time
from datetime import UTC, datetime, timedelta

import pendulum
from airflow.timetables.events import EventsTimetable
from airflow.timetables.interval import CronDataIntervalTimetable
from support import (
    VERSION,
    ExternalTaskSensor,
    LatestOnlyOperator,
    Variable,
    case,
    empty,
    flag,
    get_current_context,
    seconds,
    task,
    wait_for,
    write_note,
)

if VERSION >= (3, 0):
    from airflow.sdk import Asset
else:
    from airflow.datasets import Dataset as Asset


def day(number):
    return datetime(2025, 1, number, tzinfo=UTC)


def span(dag_id, schedule="@daily", last=3, **kwargs):
    return case(dag_id, schedule, **{"end_date": day(last), "catchup": True} | kwargs)


def today():
    return get_current_context()["ds"][-1]


@task
def fails_on(bad_day):
    if today() == bad_day:
        raise RuntimeError("a bad day")
    return today()


@task
def advance_watermark():
    name = get_current_context()["dag"].dag_id
    Variable.set(name, seen := Variable.get(name, "") + today())
    return seen


with span("span_catches_up"):
    fails_on("2") >> empty()

with span("span_one_run_at_a_time", max_active_runs=1):
    advance_watermark()

with span("span_runs_overlap", last=2):

    @task
    def meet():
        flag(today()).touch()
        wait_for({"1": "2", "2": "1"}[today()])

    meet()

with span("span_follows_its_past"):
    advance_watermark.override(depends_on_past=True)()

with span("span_stuck_behind_a_failure", last=5, max_active_runs=2):
    fails_on.override(depends_on_past=True)("2")

with span("span_stuck_behind_a_downstream_failure", last=2):
    empty("first", wait_for_downstream=True) >> fails_on("1")

with span("span_timeout_frees_its_place", last=2, max_active_runs=1, dagrun_timeout=seconds(60)):
    task(lambda: time.sleep(200 * (today() == "1")), task_id="slow_at_first")()

with span("span_pauses_itself", last=5, max_active_runs=1, max_consecutive_failed_dag_runs=2):
    task(lambda: 1 / (today() == "1"), task_id="works_once")()

with span("span_sensor__upstream", "0 2 * * *"):
    fails_on("2")

with span("span_sensor", "0 3 * * *"):
    upstream = {"external_dag_id": "span_sensor__upstream", "external_task_id": "fails_on", "poke_interval": 5}
    ExternalTaskSensor(task_id="right_hour", execution_delta=timedelta(hours=1), failed_states=["failed"], **upstream)
    ExternalTaskSensor(task_id="wrong_hour", timeout=10, soft_fail=True, **upstream)

for name in ("span_shared_pool", "span_shared_pool__other"):
    with span(name, last=2):

        @task(pool="shared_slot")
        def alone():
            flag("busy").touch(exist_ok=False)
            time.sleep(3)
            flag("busy").unlink()

        alone()

with span("span_feeds_a_consumer", last=2, max_active_runs=1):
    task(lambda: time.sleep(60 * (today() == "2")), task_id="publish", outlets=[Asset("span_orders")])()

with case("span_feeds_a_consumer__consumer", [Asset("span_orders")]):
    empty()

with span("span_latest_only", last=2):
    LatestOnlyOperator(task_id="latest") >> empty()

with span("span_once", "@once"):
    empty()

with span("span_of_events", EventsTimetable([pendulum.datetime(2025, 1, number, 12) for number in (1, 2, 9)])):
    empty()

spring = {"start_date": datetime(2025, 3, 28, tzinfo=UTC), "end_date": datetime(2025, 3, 31, tzinfo=UTC)}
with span("span_over_a_change_of_the_clocks", CronDataIntervalTimetable("30 2 * * *", "Europe/Paris"), **spring):
    empty()

with span("span_starts_at_once_without_catchup", "@yearly", end_date=None, catchup=False):
    empty()

with span("span_task_starts_later"):
    empty("early") >> empty("late", start_date=day(2)) >> empty("last")

if VERSION < (3, 0):

    def note_miss(dag, task_list, *_):
        write_note(dag.dag_id, f"missed by {task_list.split()[0]}")

    with span("span_sla_is_missed", last=2, max_active_runs=1, sla_miss_callback=note_miss):
        task(lambda: time.sleep(60 * (today() == "2")), task_id="load", sla=timedelta(hours=1))()

with span("backfill_fills_its_days", last=9, catchup=False):
    fails_on("none")

with span("backfill_has_a_bad_day", last=9, catchup=False):
    fails_on("2") >> empty()

with span("backfill_follows_its_past", last=9, catchup=False):
    advance_watermark.override(depends_on_past=True)()

with span("backfill_one_run_at_a_time", last=9, catchup=False, max_active_runs=1):
    fails_on("2")

with span("backfill_from_before_the_start", last=9, catchup=False, start_date=day(2)):
    fails_on("none")
