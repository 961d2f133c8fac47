"""Virtual time, and tasks that wait side by side."""

import asyncio
import os
import subprocess
import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from datetime import UTC, datetime, timedelta
from pathlib import Path
from time import sleep

import freezegun
import pendulum
import pytest
from building import HOUR, START, BashOperator, Variable, dag_of, done, get_current_context, never, new_dag, task

from dagtest import DagtestError


def hours(run):
    return round(run.elapsed / HOUR, 2)


def in_threads():
    with ThreadPoolExecutor(3) as pool:
        list(pool.map(time.sleep, [3600, 1800, 3600]))


async def gathered():
    await asyncio.gather(asyncio.sleep(3600), asyncio.sleep(60), asyncio.to_thread(sum, [1]))


WAITS = {
    "sleep": lambda: time.sleep(3600),
    "by name": lambda: sleep(3600),
    "asyncio": lambda: asyncio.run(gathered()),
    "threads": in_threads,
}


@pytest.mark.parametrize("wait", WAITS.values(), ids=WAITS)
def test_every_clock_agrees_after_a_wait(run_dag, wait):
    def measure():
        clocks = [time.time, time.monotonic, lambda: datetime.now().timestamp(), lambda: pendulum.now().timestamp()]
        before = [clock() for clock in clocks]
        wait()
        return [round((clock() - start) / 60) for clock, start in zip(clocks, before, strict=True)]

    run = run_dag(dag_of(measure))

    assert (run["it"].output, hours(run)) == ([60] * 4, 1)


def test_an_idle_loop_in_another_thread_hears_of_new_work(run_dag):
    def ask():
        loop = asyncio.new_event_loop()
        threading.Thread(target=loop.run_forever).start()
        threading.Event().wait(2.2)  # Longer than an idle loop's patience.
        answer = asyncio.run_coroutine_threadsafe(asyncio.sleep(0, "heard"), loop).result()
        loop.call_soon_threadsafe(loop.stop)
        return answer

    run = run_dag(dag_of(ask))

    assert (run["it"].output, hours(run)) == ("heard", 0)


@pytest.mark.parametrize("wait", ["sleep", "asyncio"])
def test_parallel_waits_overlap_and_each_keeps_its_own_context(run_dag, wait, tmp_path):
    def nap(name):
        os.environ["WHO"] = name
        (tmp_path / name).mkdir()
        os.chdir(tmp_path / name)
        WAITS[wait]()
        print(name)
        return [get_current_context()["ti"].task_id, os.environ["WHO"], Path.cwd().name]

    with new_dag() as dag:
        for name in "cab":
            task(task_id=name)(nap)(name)
    folder = Path.cwd()

    run = run_dag(dag)

    assert (hours(run), run.order) == (1, ["a", "b", "c"])
    assert all(run[name].output == [name] * 3 and run[name].log.startswith(f"{name}\n") for name in "abc")
    assert (Path.cwd(), os.environ.get("WHO")) == (folder, None)


@pytest.mark.parametrize(
    ("dag_options", "task_options"),
    [({"max_active_tasks": 2}, {}), ({}, {"max_active_tis_per_dag": 2}), ({}, {"pool_slots": 64})],
)
def test_concurrency_limits_hold(run_dag, dag_options, task_options):
    with new_dag(**dag_options) as dag:
        task(task_id="nap", **task_options)(lambda n: time.sleep(3600)).expand(n=[1, 2, 3, 4, 5])

    assert hours(run_dag(dag)) == 3


def test_the_clock_starts_at_now_in_utc_whatever_the_zone(run_dag, monkeypatch):
    monkeypatch.setenv("TZ", "Asia/Tokyo")
    time.tzset()
    try:
        run = run_dag(dag_of(lambda: f"{datetime.now():%F %R}"), now="2025-03-01T09:30Z")
    finally:
        monkeypatch.undo()
        time.tzset()

    assert run["it"].output == "2025-03-01 09:30"
    assert datetime.now(UTC) > START + timedelta(days=365)


def test_freezegun_around_a_run_points_to_now(run_dag):
    dag = dag_of(lambda: 1)
    with freezegun.freeze_time("2025-03-01"), pytest.raises(DagtestError, match="now="):
        run_dag(dag)


def test_backoff_costs_only_its_tries(run_dag):
    dag = dag_of(lambda: 1, retries=6, retry_delay=HOUR, retry_exponential_backoff=True, max_retry_delay=6 * HOUR)

    run = run_dag(dag, fail={"it": [OSError] * 6})

    assert run["it"].tries == 7
    assert 18 * HOUR < run.elapsed < 36 * HOUR
    assert [span.kind for span in run["it"].spans] == ["running", "up_for_retry"] * 6 + ["running"]


def spin():
    while True:
        pass


@pytest.mark.parametrize("work", [WAITS["sleep"], in_threads, spin, lambda: threading.Event().wait()])
def test_execution_timeout_ends_any_kind_of_work(run_dag, work):
    run = run_dag(dag_of(work, execution_timeout=timedelta(seconds=0.2)), check=False)

    assert type(run["it"].error).__name__ == "AirflowTaskTimeout"


def test_a_bash_sleep_is_on_the_clock_unless_the_command_minds_real_time(run_dag, tmp_path):
    with new_dag() as dag:
        BashOperator(task_id="wait", bash_command=f"until test -f {tmp_path}/flag; do sleep 20m; done; echo seen")
        BashOperator(task_id="write", bash_command=f"echo start && sleep 3000 && touch {tmp_path}/flag")
        BashOperator(task_id="real", bash_command="timeout 0.1 sleep 9 || echo cut")

    run = run_dag(dag)

    assert (hours(run), run["wait"].output, run["real"].output) == (1, "seen", "cut")


@pytest.mark.parametrize("command", ["sleep 600", "date; sleep 600"])
def test_execution_timeout_ends_a_child_process(run_dag, command):
    with new_dag() as dag:
        BashOperator(task_id="it", bash_command=command, execution_timeout=timedelta(seconds=0.2))

    assert run_dag(dag, check=False).states == {"it": "failed"}


def test_polling_a_child_process_waits_for_it(run_dag):
    def poll():
        child = subprocess.Popen([sys.executable, "-c", "import time; time.sleep(0.2)"])
        while child.poll() is None:
            time.sleep(60)

    assert run_dag(dag_of(poll)).elapsed < timedelta(minutes=2)


def test_dagrun_timeout_ends_a_running_task(run_dag):
    reached = []
    dag = dag_of(lambda: reached.append(time.sleep(7200)), {"dagrun_timeout": HOUR}, on_failure_callback=reached.append)

    run = run_dag(dag, check=False)

    assert (run.state, run.states, hours(run), reached) == ("failed", {"it": "skipped"}, 1, [])
    assert "dagrun_timeout" in run.reason


def test_a_slow_callback_does_not_lose_the_retry(run_dag):
    dag = dag_of(
        lambda: 1, retries=1, on_retry_callback=lambda _: time.sleep(3600), on_success_callback=lambda _: sleep(9)
    )

    assert run_dag(dag, fail={"it": [OSError]})["it"].callbacks == ["on_retry_callback", "on_success_callback"]


@pytest.mark.parametrize("mode", ["poke", "reschedule"])
def test_a_sensor_times_out(run_dag, mode):
    with new_dag() as dag:
        never(mode=mode, poke_interval=600, timeout=3600, retries=1)

    run = run_dag(dag, check=False)

    assert (type(run["never"].error).__name__, run["never"].tries, hours(run)) == ("AirflowSensorTimeout", 1, 1)


@pytest.mark.parametrize("mode", ["poke", "reschedule"])
def test_a_sensor_that_never_times_out_is_stopped_and_named(run_dag, mode, monkeypatch):
    monkeypatch.setattr("dagtest.simulation.stalls.OPEN_ENDED_WAITS", 100)
    with new_dag() as dag:
        never(mode=mode) >> done()()

    with pytest.raises(DagtestError, match=r"task 'never' of DAG 'sample' .* limit of 100 waits"):
        run_dag(dag, check=False)


def test_a_callback_that_sleeps_for_ever_is_stopped(run_dag, monkeypatch):
    def doze(context):
        while True:
            time.sleep(1)

    monkeypatch.setattr("dagtest.simulation.stalls.BOUNDED_WAITS", 50)
    with pytest.raises(DagtestError, match="callback of DAG 'sample' has slept 50 times"):
        run_dag(dag_of(lambda: 1, {"on_success_callback": doze}))


def test_a_retry_needs_no_delay(run_dag):
    assert (
        run_dag(dag_of(lambda: 1, retries=20, retry_delay=timedelta(0)), fail={"it": [OSError] * 20})["it"].tries == 21
    )


def test_a_sensor_may_pass_the_limit_while_a_sibling_still_works(run_dag, monkeypatch):
    monkeypatch.setattr("dagtest.simulation.stalls.OPEN_ENDED_WAITS", 20)
    with new_dag() as dag:
        task.sensor(task_id="wait", poke_interval=60)(lambda: Variable.get("flag", "") == "up")()
        task(task_id="nap")(WAITS["sleep"])() >> task(task_id="raise")(lambda: Variable.set("flag", "up"))()

    assert run_dag(dag).states["wait"] == "success"
