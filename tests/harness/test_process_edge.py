"""What a task does to its process stays with that task. tests/fidelity has the cases that a scheduler can show."""

import asyncio
import multiprocessing
import os
import random
import signal
import subprocess
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from datetime import timedelta
from os import _exit

import psutil
import pytest
from building import HOUR, BashOperator, dag_of, new_dag, task
from network import listening

from dagtest import DagtestError, RunFailed


def in_turn(first, second):
    with new_dag() as dag:
        task(task_id="first")(first)() >> task(task_id="second")(second)()
    return dag


@pytest.mark.parametrize(
    ("end", "says"),
    [
        (lambda: _exit(0), "exited with status 0"),
        (lambda: psutil.Process().kill(), "killed by SIGKILL"),
        (lambda: os.killpg(0, signal.SIGHUP), "killed by SIGHUP"),
        (lambda: os.execlp("true", "true"), "exited with status 0"),
    ],
)
def test_a_task_that_ends_its_process_fails_and_says_how(run_dag, end, says):
    with pytest.raises(RunFailed, match=says):
        run_dag(dag_of(end))


def test_a_file_that_exits_at_once_does_not_import(repo):
    repo.dag("leaves", "import os\nos._exit(0)")

    with pytest.raises(DagtestError, match="SystemExit: 0"):
        repo.run("leaves")


def test_a_forked_child_that_raises_or_returns_goes_no_further(run_dag, tmp_path):
    def fork_twice():
        for ending in (lambda: 1 / 0, lambda: None):
            if not (child := os.fork()):
                return ending()
            codes.append(os.waitstatus_to_exitcode(os.waitpid(child, 0)[1]))
        return None

    codes = []
    run_dag(in_turn(fork_twice, lambda: (tmp_path / str(os.getpid())).touch()))

    assert (codes, [path.name for path in tmp_path.iterdir()]) == ([1, 0], [str(os.getpid())])


def test_a_seed_a_start_method_and_a_closed_event_loop_do_not_carry_over(run_dag):
    def change():
        random.seed(1)
        multiprocessing.set_start_method("spawn", force=True)
        asyncio.set_event_loop(loop := asyncio.new_event_loop())
        loop.close()

    def look():
        policy = asyncio.events._event_loop_policy
        return [
            random.random() == random.Random(1).random(),
            multiprocessing.get_start_method(),
            bool(policy and policy._local._loop),
        ]

    usual = multiprocessing.get_all_start_methods()[0]
    assert run_dag(in_turn(change, look))["second"].output == [False, usual, False]


def test_threads_end_with_their_task(run_dag):
    def beat(wait):
        while True:
            wait()

    def start():
        threads.extend(threading.Thread(target=beat, args=[wait]) for wait in waits)
        threads.append(threading.Timer(0.2, late.append, [1]))
        for thread in threads:
            thread.start()
        ThreadPoolExecutor(1).submit(beat, waits[0])

    threads, late, waits = [], [], [lambda: time.sleep(5), lambda: threading.Event().wait(0.01)]
    run_dag(dag_of(start))

    for thread in threads:
        thread.join(10)
    assert ([thread.is_alive() for thread in threads], late) == ([False] * 3, [])


@pytest.mark.any_airflow
def test_a_blocked_thread_does_not_hang_a_traced_run(repo):
    repo.dag(
        "d",
        """
        import threading
        with DAG("d", schedule=None):
            task(lambda: threading.Thread(target=lambda: threading.Event().wait()).start(), task_id="it")()
        """,
    )
    repo.write("test_it.py", "def test_it(run_dag):\n    run_dag('d')")

    assert "1 passed" in repo.python("-m", "coverage", "run", "--include=dags/*", "-m", "pytest", "-q").stdout


def test_processes_end_with_the_run(run_dag, tmp_path):
    with new_dag() as dag:
        BashOperator(
            task_id="daemon", bash_command=f"setsid tail -f /dev/null >/dev/null 2>&1 & echo $! >{tmp_path}/pid"
        )
        task(task_id="child")(lambda: subprocess.Popen(["tail", "-f", "/dev/null"]).pid)()

    with subprocess.Popen(["cat"], stdin=subprocess.PIPE) as the_tests_own:
        child = run_dag(dag)["child"].output

        assert the_tests_own.poll() is None
    assert not psutil.pid_exists(child)
    assert not psutil.pid_exists(int((tmp_path / "pid").read_text()))


def test_a_library_thread_that_trips_the_guard_after_the_run_fails_the_test(repo):
    with listening() as target:
        repo.dag(
            "late",
            f"""
            import os, socket
            from concurrent.futures import ThreadPoolExecutor
            with DAG("late", schedule=None):
                @task
                def leave():
                    pool = socket.pool = ThreadPoolExecutor(1)
                    pool.submit(os.read, int(os.environ["GO"]), 1)
                    socket.attempt = pool.submit(socket.create_connection, ("127.0.0.1", {target.port}))
                leave()
            """,
        )
        wait, go = os.pipe()
        with pytest.MonkeyPatch.context() as patch:
            patch.setenv("GO", str(wait))
            repo.run("late")
        os.write(go, b"x")
        assert vars(__import__("socket")).pop("attempt").exception(10)

        with pytest.raises(DagtestError, match=f"(?s)left running.*{target.address}"):
            repo.next_test()


@pytest.mark.parametrize(
    "block", [lambda: threading.Event().wait(), lambda: subprocess.run(["tail", "-f", "/dev/null"])]
)
def test_the_runs_timeout_stops_a_task_that_blocks(run_dag, block):
    run = run_dag(dag_of(block, {"dagrun_timeout": timedelta(seconds=1)}), check=False)

    assert (run.state, run["it"].state) == ("failed", "skipped")


def test_a_wait_that_nothing_can_end_reaches_a_long_timeout_at_once(run_dag):
    run = run_dag(dag_of(lambda: threading.Event().wait(), execution_timeout=HOUR), check=False)

    assert (run["it"].state, run.elapsed // HOUR) == ("failed", 1)


def test_an_alarm_of_the_tests_still_rings_in_a_task_that_catches_everything(repo):
    repo.dag(
        "stubborn",
        """
        import threading
        with DAG("stubborn", schedule=None):
            @task(retries=3)
            def block():
                threading.Event().wait()
            block()
        """,
    )
    repo.session.parser.files()

    def ring(*_):
        raise TimeoutError("as pytest-timeout does")

    before = signal.signal(signal.SIGALRM, ring), signal.setitimer(signal.ITIMER_REAL, 60)
    try:
        repo.run("stubborn", stubs={"block": None})
        assert signal.setitimer(signal.ITIMER_REAL, 1)[0] > 0
        with pytest.raises(TimeoutError, match="as pytest-timeout"):
            repo.run("stubborn")
    finally:
        signal.signal(signal.SIGALRM, before[0])
        signal.setitimer(signal.ITIMER_REAL, *before[1])


def test_timing_work_that_does_not_sleep_gives_more_than_nothing(run_dag):
    assert run_dag(dag_of(lambda: -time.perf_counter() + time.perf_counter()))["it"].output > 0


def test_object_storage_starts_empty_in_each_test(repo):
    repo.dag(
        "store",
        """
        import fsspec
        try:
            from airflow.sdk import ObjectStoragePath
            from airflow.sdk.io import attach
        except ImportError:
            from airflow.io.path import ObjectStoragePath
            from airflow.io.store import attach
        with DAG("store", schedule=None):
            @task
            def write():
                attach("memory", fs=fsspec.filesystem("memory"))
                path = ObjectStoragePath("memory://bucket/file")
                was_there = path.exists()
                path.write_text("rows")
                return was_there
            write()
        """,
    )

    seen = [repo.run("store")["write"].output, repo.run("store")["write"].output]
    repo.next_test()

    assert [*seen, repo.run("store")["write"].output] == [False, True, False]


@pytest.mark.filterwarnings("ignore:.*fork.*:DeprecationWarning")
@pytest.mark.parametrize(("method", "state"), [("fork", "success"), ("forkserver", "failed"), ("spawn", "failed")])
def test_only_a_fork_can_call_a_function_of_the_dags_own_file(repo, method, state):
    repo.write("dags/doubling.py", "def twice(n): return 2 * n")
    repo.dag(
        "pooled",
        f"""
        import multiprocessing
        from doubling import twice

        def thrice(n):
            return 3 * n

        def in_a_pool(name):
            with multiprocessing.get_context({method!r}).Pool(1) as pool:
                return pool.apply(globals()[name], [1])

        with DAG("pooled", schedule=None):
            for name in ("twice", "thrice"):
                task(in_a_pool, task_id=name)(name)
        """,
    )

    run = repo.run("pooled", check=False)

    assert (run["twice"].output, run["thrice"].state) == (2, state)
    assert ("from the DAG's own file" in str(run["thrice"].error)) == (state == "failed")
