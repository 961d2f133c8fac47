"""Which run a test gets, and runs that see or start other runs."""

import random
from datetime import UTC, datetime, timedelta

import pendulum
import pytest
from airflow.timetables.interval import CronDataIntervalTimetable
from building import (
    AIRFLOW_3,
    HOUR,
    START,
    Asset,
    ExternalTaskSensor,
    TriggerDagRunOperator,
    boom,
    dag_of,
    done,
    get_current_context,
    new_dag,
)

import dagtest
from dagtest import DagtestError, RunFailed


def at(hour, minute=0):
    return datetime(2025, 3, 1, hour, minute, tzinfo=UTC)


def test_scheduled_and_manual_runs_get_their_own_intervals(run_dag):
    dag = dag_of(lambda: f"{datetime.now():%R}", {"schedule": CronDataIntervalTimetable("20 */3 * * *", "UTC")})

    scheduled, manual = (run_dag(dag, logical_date=at(7), manual=manual) for manual in (False, True))

    assert (scheduled.logical_date, scheduled.data_interval) == (at(9, 20), (at(9, 20), at(12, 20)))
    assert (manual.logical_date, manual.data_interval) == (at(7), (at(3, 20), at(6, 20)))
    assert (scheduled["it"].output, manual["it"].output) == ("12:20", "07:00")


def test_a_cron_string_follows_the_installed_version(run_dag):
    run = run_dag(dag_of(lambda: get_current_context()["run_id"], {"schedule": "20 */3 * * *"}), logical_date=at(7))

    assert run.data_interval == (at(9, 20), at(9, 20) if AIRFLOW_3 else at(12, 20))
    assert run["it"].output == "scheduled__2025-03-01T09:20:00+00:00"


def test_a_date_after_the_last_run_is_an_error(run_dag):
    with pytest.raises(DagtestError, match="no scheduled run at or after"):
        run_dag(dag_of(lambda: 1, {"schedule": "@daily", "end_date": at(0)}), logical_date="2026-01-01")


def test_schedule_follows_daylight_saving():
    dag = new_dag(schedule="0 6 * * *", start_date=pendulum.datetime(2025, 1, 1, tz="Europe/Berlin"))

    assert [run.logical_date.hour for run in dagtest.schedule(dag, "2025-03-29", "2025-04-01")] == [5, 4, 4]


@pytest.mark.parametrize("seed", range(20))
def test_joining_a_schedule_late_gives_the_runs_that_walking_it_does(seed):
    draw = random.Random(seed)
    schedule = draw.choice(
        [timedelta(minutes=draw.randint(50, 3000)), f"{draw.randint(0, 59)} */{draw.randint(1, 9)} * * *"]
    )
    dag = new_dag(schedule=schedule, start_date=START + timedelta(minutes=draw.randint(0, 999)))
    late, end = START + timedelta(minutes=draw.randint(0, 9999)), START + timedelta(days=12)

    walked = [run for run in dagtest.schedule(dag, START, end) if run.logical_date >= late]

    assert walked
    assert dagtest.schedule(dag, late, end) == walked


def test_an_asset_triggered_run_has_an_event_and_on_airflow_3_no_date(run_dag):
    def look(day="{{ ds }}"):
        return len(get_current_context()[f"triggering_{'asset' if AIRFLOW_3 else 'dataset'}_events"])

    with new_dag(schedule=[Asset("file:///orders")]) as dag:
        done("dated")("{{ ds }}")
    assert run_dag(dag, check=False).state == ("failed" if AIRFLOW_3 else "success")
    assert run_dag(dag_of(look, {"schedule": [Asset("file:///orders")]}))["it"].output == 1


def test_a_second_run_replaces_a_failed_one_of_the_same_date(run_dag):
    dag = dag_of(lambda: 1, {"schedule": "@daily"})

    assert run_dag(dag, fail={"it": OSError}, check=False).state == "failed"
    assert run_dag(dag)["it"].tries == 1


def test_depends_on_past_sees_the_earlier_run(run_dag):
    dag = dag_of(lambda: 1, {"schedule": "@daily"}, depends_on_past=True)
    run_dag(dag, logical_date="2025-01-01")
    run_dag(dag, logical_date="2025-01-02", fail={"it": OSError}, check=False)

    with pytest.raises(DagtestError, match=r"task 'it' .*depends_on_past"):
        run_dag(dag, logical_date="2025-01-03", check=False)


def test_an_external_task_sensor_sees_the_earlier_run(run_dag):
    with new_dag("waiter") as waiter:
        ExternalTaskSensor(task_id="wait", external_dag_id="sample", external_task_id="it", timeout=HOUR.seconds)

    assert run_dag(waiter, check=False).state == "failed"
    run_dag(dag_of(lambda: 1))
    assert run_dag(waiter).state == "success"


def test_a_failure_in_a_triggered_run_fails_the_test(run_dag):
    with new_dag("child") as child:
        boom()()
    with new_dag() as parent:
        TriggerDagRunOperator(task_id="start", trigger_dag_id="child")
    run_dag(child, check=False, logical_date="2025-06-01")

    with pytest.raises(RunFailed, match="The triggered DAG 'child' failed in 'boom'"):
        run_dag(parent)
    [triggered] = run_dag(parent, stubs={"child:boom": 1}, now="2025-02-01").triggered
    assert triggered["boom"].output == 1


def test_a_parent_can_be_run_again(run_dag):
    child = dag_of(lambda: 1, {"dag_id": "child"})
    with new_dag() as parent:
        TriggerDagRunOperator(task_id="start", trigger_dag_id="child", trigger_run_id="for_{{ ds }}")
    run_dag(child, logical_date="2025-06-01")

    assert [len(run_dag(parent).triggered) for _ in range(2)] == [1, 1]


def test_runs_that_trigger_each_other_for_ever_are_stopped(run_dag):
    with new_dag() as dag:
        TriggerDagRunOperator(task_id="again", trigger_dag_id="sample")

    with pytest.raises(DagtestError, match=r"sample -> sample, the last by task 'again'.* 20 runs"):
        run_dag(dag, check=False)


def test_a_task_that_can_never_get_its_slots_is_named(run_dag):
    with pytest.raises(DagtestError, match=r"task 'it' .* pool 'default_pool'"):
        run_dag(dag_of(lambda: 1, pool_slots=1000))
