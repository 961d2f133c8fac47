"""Spans and backfills. What a real scheduler makes of them is in tests/fidelity."""

import random
import time
from contextlib import nullcontext
from datetime import timedelta

import pytest
from airflow.timetables.interval import CronDataIntervalTimetable
from airflow.timetables.trigger import CronTriggerTimetable
from building import (
    AIRFLOW_3,
    HOUR,
    START,
    Asset,
    ExternalTaskSensor,
    LatestOnlyOperator,
    TriggerDagRunOperator,
    boom,
    dag_of,
    done,
    get_current_context,
    never,
    new_dag,
    nothing,
)

import dagtest
from dagtest import DagtestError, RunFailed
from dagtest.adapter.timetable import as_moment, count_ticks
from dagtest.session.options import Options

DAY = timedelta(days=1)


def ticking(cron="0 0 * * *", **options):
    """Options for a DAG whose run for a moment starts at that moment, on every version."""
    return {"schedule": CronTriggerTimetable(cron, timezone="UTC"), **options}


def bad_day(day):
    def work():
        assert get_current_context()["logical_date"].day != day, "a bad day"

    return work


def waiter(**options):
    with new_dag("down", **ticking("0 3 * * *")) as down:
        ExternalTaskSensor(task_id="wait", external_dag_id="up", **options)
    return down


def test_runs_start_as_they_fall_due_and_the_end_is_included(run_span):
    runs = run_span(dag_of(lambda: time.sleep(600), ticking()), START + 9 * DAY + HOUR, START + 12 * DAY)

    later = [run for run in runs if run.logical_date > START + 9 * DAY]
    assert [run.logical_date.day for run in later] == [11, 12, 13]
    for run in later:
        assert timedelta() < run.started_at - run.logical_date < timedelta(seconds=1)
        assert round((run.ended_at - run.started_at).total_seconds()) == 600


def test_a_backlog_makes_no_more_runs_after_the_end(run_span):
    slow = dag_of(lambda: time.sleep(3600), ticking(catchup=True, max_active_runs=1))

    assert len(run_span(slow, START + 9 * DAY, START + 9 * DAY + 2.5 * HOUR)) == 3


def test_a_backlog_of_quick_runs_is_made_in_a_span_of_no_length(run_span):
    assert (
        len(run_span(dag_of(nothing, ticking(catchup=True, max_active_runs=2)), START + 9 * DAY, START + 9 * DAY)) == 10
    )


def test_a_continuous_dag_starts_again_as_each_run_ends(run_span):
    dag = dag_of(lambda: time.sleep(1000), {"schedule": "@continuous", "max_active_runs": 1})

    runs = run_span(dag, START + DAY, START + DAY + HOUR)

    assert [round((run.started_at - START - DAY).total_seconds()) for run in runs] == [0, 1000, 2000, 3000]


def test_a_second_span_goes_on_from_the_first(run_span):
    dag = dag_of(nothing, ticking(catchup=True), depends_on_past=True)
    run_span(dag, START, START + DAY)

    assert [run.logical_date.day for run in run_span(dag, START + 3 * DAY, START + 3 * DAY)] == [3, 4]


def test_only_the_listed_dags_run_on_their_schedule(run_span, run_dag):
    with new_dag("child", **ticking("0 * * * *", catchup=True)) as child:
        done()()
    with new_dag("parent", **ticking()) as parent:
        TriggerDagRunOperator(task_id="start", trigger_dag_id="child")
    run_dag(child)

    runs = run_span(parent, START + DAY, START + 2 * DAY)

    assert [[each.dag_id for each in run.triggered] for run in runs] == [["child"], ["child"]]


def test_a_listed_consumer_is_among_the_runs_and_can_be_stubbed(run_span):
    orders = Asset("span://orders")
    with new_dag("consumer", [orders]) as consumer:
        boom()()
    producer = dag_of(nothing, ticking(), outlets=[orders])

    runs = run_span([producer, consumer], START, START + DAY, stubs={"boom": None}, follow=False)

    assert [run.dag_id for run in runs] == ["sample", "consumer", "sample", "consumer"]


def test_a_stuck_span_shows_a_grid_and_which_run_blocks_which(run_span):
    dag = dag_of(bad_day(3), ticking(catchup=True, max_active_runs=2), depends_on_past=True)

    with pytest.raises(RunFailed) as failure:
        run_span(dag, START, START + 9 * DAY)

    lines = [" ".join(line.split()) for line in str(failure.value).splitlines()]
    assert lines[:6] == [
        "3 of 5 runs failed or are stuck.",
        "",
        "sample run it",
        "2025-01-01 00:00 and 1 more success success",
        "2025-01-03 00:00 failed failed",
        "2025-01-04 00:00 and 1 more running -",
    ]
    assert "2025-01-04 00:00: task 'it' of DAG 'sample' is blocked by the run for 2025-01-03 00:00" in lines[8]
    assert "a bad day" in str(failure.value)


def test_an_open_ended_sensor_leaves_its_run_running(run_span):
    with new_dag(**ticking()) as dag:
        never(poke_interval=1)

    [run] = run_span(dag, START, START, check=False)

    assert (run.state, run.ended_at, run.failed) == ("running", None, True)
    assert "past the limit of 2,500 waits" in run.reason


@pytest.mark.parametrize(
    "mode", [{"mode": "poke"}, {"mode": "reschedule"}, {"deferrable": True, "execution_timeout": 7 * DAY}]
)
def test_a_sensor_on_the_wrong_hour_ends_after_few_polls_and_names_both_hours(run_span, mode):
    up = dag_of(nothing, {"dag_id": "up", **ticking("0 2 * * *")})

    runs = run_span([up, waiter(**mode)], START + 2 * HOUR, START + DAY + 3 * HOUR, check=False)

    first = next(run for run in runs if run.logical_date == START + 3 * HOUR)
    assert (first.state, first.elapsed.days) == ("failed", 7)
    assert "'up' for 2025-01-01 03:00:00, which does not exist (the nearest is for 2025-01-01 02:00:00)" in first.reason
    assert first["wait"].log.count("Poking") < 10


@pytest.mark.parametrize("mode", ["poke", "reschedule"])
def test_a_sensor_sees_a_late_run_at_its_next_poll(run_span, mode):
    up = dag_of(lambda: time.sleep(5.1 * 3600), {"dag_id": "up", **ticking("0 2 * * *")})
    down = waiter(execution_delta=HOUR, poke_interval=1800, mode=mode)

    runs = run_span([up, down], START + 2 * HOUR, START + 3 * HOUR)

    assert round(runs[-1].elapsed.total_seconds() / 60) == 270


def test_a_single_run_that_waits_for_no_run_is_refused_at_once(run_dag):
    with pytest.raises(DagtestError, match=r"after 0:00:00 of(?s:.*)the run of DAG 'up' for 2025-01-01 03:00:00"):
        run_dag(waiter())


def test_at_counts_from_the_start_of_a_span(run_span):
    arrived = []
    dag = dag_of(lambda: len(arrived), ticking())

    runs = run_span(dag, START, START + 2 * DAY, at={DAY + HOUR: lambda: arrived.append(1)})

    assert [run["it"].output for run in runs] == [0, 0, 1]


@pytest.mark.parametrize(
    ("schedule", "count"),
    [
        (CronTriggerTimetable("* * * * *", timezone="UTC"), "525,601"),
        (CronDataIntervalTimetable("*/10 9-16 * * 1-5", "UTC"), "12,527"),
        (timedelta(minutes=30), "17,52"),
    ],
)
def test_too_long_a_span_is_refused_with_the_count(run_span, schedule, count):
    with pytest.raises(DagtestError, match=f"makes {count}.* the limit is 10,000"):
        run_span(dag_of(nothing, {"schedule": schedule}), START, START + 365 * DAY)


def test_too_long_a_backfill_is_refused(run_backfill):
    with pytest.raises(DagtestError, match="makes 14,401 runs"):
        run_backfill(dag_of(nothing, ticking("* * * * *")), START, START + 10 * DAY)


@pytest.mark.parametrize("seed", range(20))
def test_the_quick_count_is_that_of_airflows_timetable(seed):
    pick = random.Random(seed).choice
    cron = [pick(["0", "5,35"]), pick(["*", "3", "9-17"]), pick(["*", "1,15", "L"]), "*", pick(["*", "1-5", "0"])]
    dag = dag_of(nothing, {"schedule": CronTriggerTimetable(" ".join(cron), timezone=pick(["UTC", "Asia/Kolkata"]))})
    first = as_moment(START + timedelta(minutes=pick(range(0, 9000, 5))), "start")
    last = first + timedelta(minutes=pick(range(0, 30000, 5)))

    assert count_ticks(dag, first, last, 10_000) == len(dagtest.schedule(dag, first, last))


@pytest.mark.parametrize(
    ("start", "options", "message"),
    [
        (START + DAY, {}, "is before the start"),
        ("soon", {}, "start takes"),
        (START, {"manual": True}, "takes no manual"),
    ],
)
def test_misuse_of_a_span(run_span, start, options, message):
    with pytest.raises(DagtestError, match=message):
        run_span(dag_of(nothing, ticking()), start, START, **options)


def test_a_second_backfill_runs_its_dates_again_with_its_conf(run_backfill):
    dag = dag_of(lambda: get_current_context()["dag_run"].conf.get("round"), ticking())
    run_backfill(dag, START, START + 2 * DAY)

    runs = run_backfill(dag, START + DAY, START + 3 * DAY, conf={"round": 2})

    assert [(run.logical_date.day, run.run_type, run["it"].output) for run in runs] == [
        (day, "backfill", 2) for day in (2, 3, 4)
    ]


def test_a_backfill_longer_than_its_places(run_backfill):
    runs = run_backfill(dag_of(nothing, ticking(), depends_on_past=True), START, START + 39 * DAY)

    assert [run.logical_date for run in runs] == [START + n * DAY for n in range(40)]


def test_a_backfill_needs_dates(run_backfill):
    with pytest.raises(DagtestError, match="has no run from"):
        run_backfill(dag_of(nothing), START, START + DAY)


def test_a_run_of_a_backfill_can_be_cleared(run_backfill):
    runs = run_backfill(dag_of(nothing, ticking()), START, START + DAY, fail={"it": [OSError]}, check=False)

    assert (runs[0].state, runs[0].clear().state) == ("failed", "success")


@pytest.mark.parametrize(("places", "states"), [(3, ["success"] * 3), (1, ["queued", "running"])])
def test_clearing_a_run_frees_those_stuck_behind_it_if_it_gets_a_place(run_span, places, states):
    broken = [True]
    daily = {"schedule": "@daily", "catchup": True, "max_active_runs": places, "end_date": START + 2 * DAY}
    dag = dag_of(lambda: 1 / (not broken), daily, depends_on_past=True)
    first, *later = run_span(dag, START, START + 3 * DAY, check=False)
    assert (first.state, {run.state for run in later}) == ("failed", {"running"})
    broken.clear()

    again = first.clear()

    assert [run.state for run in (again, *again.triggered)] == states


def test_a_file_that_reads_the_clock_is_parsed_for_each_run(repo):
    repo.dag(
        "dated",
        """
        with DAG("dated", schedule="@daily", start_date=datetime(2025, 1, 1), catchup=False):
            task(lambda day: day, task_id="it")(datetime.now().day)
        """,
    )

    runs = repo.session.run_span("dated", "2025-02-10", "2025-02-12", Options())

    assert [run["it"].output for run in runs] == [10, 11, 12]


def test_the_command_shows_effects(repo):
    repo.dag("marks", 'with DAG("marks", schedule=None):\n    task(lambda: Variable.set("mark", "1"), task_id="it")()')

    assert "-> variable write mark" in repo.python("-m", "dagtest", "run", "marks").stdout


def test_the_command_plays_a_span_or_a_backfill(repo):
    repo.dag(
        "daily",
        """
        with DAG("daily", schedule="@daily", start_date=datetime(2025, 1, 1), catchup=False):
            task(lambda ds=None: 1 / (ds != "2025-02-02"), task_id="it")()
        """,
    )
    command = ["-m", "dagtest", "run", "daily", "--from"]
    on_a_terminal = "import pty, sys; sys.exit(bool(pty.spawn([sys.executable, *sys.argv[1:]])))"

    span = repo.python("-c", on_a_terminal, *command, "2025-01-10", "--to", "2025-01-12", env={"TERM": "xterm"})
    backfill = repo.python(*command, "2025-02-01", "--to", "2025-02-03", "--backfill")

    assert (span.returncode, backfill.returncode) == (0, 1), span.stdout + backfill.stdout
    assert "3 runs, and none failed" in span.stdout
    assert "2/" in span.stdout  # The progress bar.
    assert "in its run for 2025-02-02 00:00, failed in 'it'" in backfill.stdout


def test_no_date_of_a_backfill_is_the_latest(run_backfill):
    with new_dag(schedule="@daily") as dag:
        LatestOnlyOperator(task_id="latest") >> done()()

    assert [run["done"].state for run in run_backfill(dag, "2025-01-01", "2025-01-02")] == ["skipped"] * 2


def test_a_backfill_past_the_end_date_runs_only_on_airflow_3(run_backfill):
    dag = dag_of(nothing, {"schedule": "@daily", "end_date": START})

    with nullcontext() if AIRFLOW_3 else pytest.raises(DagtestError, match="never finishes this backfill"):
        assert len(run_backfill(dag, "2025-01-01", "2025-01-02")) == 2
