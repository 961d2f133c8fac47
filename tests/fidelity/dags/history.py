"""Airflow DAGs that look at earlier runs, and at their own dates. cases.py says which runs each gets."""

from datetime import UTC, datetime, timedelta

import pendulum
from airflow.providers.common.compat.sdk import task
from airflow.timetables.interval import CronDataIntervalTimetable
from support import ExternalTaskSensor, act, boom, case, empty, give, seconds

HOW = "{{ dag_run.conf.get('how', 'ok') }}"
DATES = "{{ ds }} {{ ts }} {{ data_interval_start | ts }} {{ data_interval_end | ts }}"

with case("depends_on_past_after_success"):
    act.override(depends_on_past=True)(HOW)

with case("depends_on_past_after_failure", dagrun_timeout=seconds(60)):
    act.override(depends_on_past=True)(HOW)
    empty("free")

with case("second_run_after_a_failed_one"):
    act(HOW) >> empty()

with case("run_sees_the_previous_one"):

    @task
    def look_back(ti=None, ds=None, prev_data_interval_end_success=None):
        earlier = ti.xcom_pull(task_ids="look_back", key="day", include_prior_dates=True)
        ti.xcom_push(key="day", value=ds)
        return [earlier, str(prev_data_interval_end_success)]

    look_back()

with case("external_sensor__upstream"):
    empty("good")
    boom()

with case("external_sensor"):
    upstream = {"external_dag_id": "external_sensor__upstream", "poke_interval": 2}
    ExternalTaskSensor(task_id="finds_task", external_task_id="good", timeout=600, **upstream)
    ExternalTaskSensor(task_id="finds_deferred", external_task_id="good", timeout=600, deferrable=True, **upstream)
    ExternalTaskSensor(task_id="finds_failed_run", failed_states=["failed"], timeout=600, **upstream)
    ExternalTaskSensor(
        task_id="wrong_day", external_task_id="good", execution_delta=timedelta(days=1), timeout=3, **upstream
    )


def catching_up(dag_id, schedule, start, span):
    return case(dag_id, schedule=schedule, start_date=start, end_date=start + span, catchup=True)


MARCH = datetime(2025, 3, 1, tzinfo=UTC)

with catching_up("scheduled_cron", "20 */3 * * *", MARCH, timedelta(hours=4)):
    give(DATES + " {{ run_id }}")

with catching_up("scheduled_timedelta", timedelta(hours=5), MARCH, timedelta(hours=6)):
    empty()

with catching_up("scheduled_intervals", CronDataIntervalTimetable("0 6 * * *", "UTC"), MARCH, timedelta(days=1)):
    give(DATES + " {{ run_id }}")

with catching_up("scheduled_once", "@once", MARCH, timedelta(days=1)):
    empty()

for season, day in [("spring", (3, 29)), ("autumn", (10, 25))]:
    start = pendulum.datetime(2025, *day, tz="Europe/Berlin")
    with catching_up(f"scheduled_across_{season}_clock_change", "30 2 * * *", start, timedelta(days=3)):
        empty()

with catching_up("scheduled_with_a_late_task", "@daily", MARCH, timedelta(days=1)):
    empty("always", depends_on_past=True)
    empty("late", start_date=MARCH + timedelta(days=1))

# The end date keeps the scheduler from adding runs of its own.
with case("manual_run_of_a_cron_dag", schedule="20 */3 * * *", end_date=MARCH + timedelta(days=9)):
    give(DATES)

with case(
    "manual_run_of_an_interval_dag",
    schedule=CronDataIntervalTimetable("20 */3 * * *", "UTC"),
    end_date=MARCH + timedelta(days=9),
):
    give(DATES)
