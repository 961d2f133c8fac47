"""Airflow DAGs that meet the edge of a worker's process."""

import csv
import decimal
import locale
import logging
import os
import signal
import socket
import sys
import tempfile
import threading
import time
import warnings

from support import case, empty, flag, note, noted_callbacks, seconds, task, try_number, write_note


def ends_by(name, end, **options):
    with case(name):

        @task(**noted_callbacks(), **options)
        def leave():
            try:
                if try_number() == 1:
                    end()
                    time.sleep(5)
            finally:
                write_note(name, f"cleaned up after try {try_number()}")
            return "returned"

        leave() >> empty()


def in_a_thread(function):
    thread = threading.Thread(target=function)
    thread.start()
    thread.join()


ends_by("worker_exits_with_1", lambda: os._exit(1))
ends_by("worker_exits_with_0", lambda: os._exit(0))
ends_by("worker_exits_in_a_thread", lambda: in_a_thread(lambda: os._exit(3)))
ends_by("worker_exits_and_is_retried", lambda: os._exit(1), retries=1, retry_delay=seconds(100))
ends_by("worker_is_killed", lambda: os.kill(os.getpid(), signal.SIGKILL))
ends_by(
    "worker_is_killed_and_is_retried", lambda: os.kill(os.getpid(), signal.SIGKILL), retries=1, retry_delay=seconds(100)
)
ends_by("worker_is_told_to_stop", lambda: os.kill(os.getpid(), signal.SIGTERM))
ends_by("worker_raises_a_signal", lambda: signal.raise_signal(signal.SIGUSR1))
ends_by("worker_aborts", os.abort)
ends_by("worker_becomes_another_program", lambda: os.execvp("false", ["false"]))

with case("worker_handles_its_own_signal"):

    @task
    def ring():
        heard = []
        signal.signal(signal.SIGUSR1, lambda number, _: heard.append(number))
        os.kill(os.getpid(), signal.SIGUSR1)
        time.sleep(1)
        return heard

    ring()

with case("forked_children_stay_out_of_the_run"):

    @task
    def a_parent():
        if not (child := os.fork()):
            time.sleep(0.1)
            os._exit(7)
        return os.waitstatus_to_exitcode(os.waitpid(child, 0)[1])

    @task
    def b_sibling():
        write_note("forked_children_stay_out_of_the_run", "the sibling ran")

    a_parent(), b_sibling()


def settings():
    os.umask(umask := os.umask(0))
    return {
        "zone": time.localtime(0).tm_hour == 9,
        "umask": umask == 0o707,
        "csv": csv.field_size_limit() == 7,
        "dialect": "pipes" in csv.list_dialects(),
        "logging": logging.root.manager.disable == logging.CRITICAL,
        "logger": logging.getLogger("shop").level == logging.ERROR or bool(logging.getLogger("shop").handlers),
        "handler": signal.getsignal(signal.SIGUSR1) is print,
        "recursion": sys.getrecursionlimit() == 4321,
        "digits": sys.get_int_max_str_digits() == 1234,
        "decimal": decimal.getcontext().prec == 3,
        "socket": socket.getdefaulttimeout() == 123,
        "warnings": any(each[2] is BytesWarning and each[0] == "error" for each in warnings.filters),
        "tempdir": tempfile.tempdir == "/nowhere",
        "locale": locale.setlocale(locale.LC_NUMERIC) == "C.UTF-8",
        "argv": sys.argv == ["script"],
    }


with case("process_settings_do_not_carry_over"):

    @task
    def change():
        os.environ["TZ"] = "Asia/Tokyo"
        time.tzset()
        os.umask(0o707)
        csv.field_size_limit(7)
        csv.register_dialect("pipes", delimiter="|")
        logging.disable(logging.CRITICAL)
        logging.getLogger("shop").setLevel(logging.ERROR)
        logging.getLogger("shop").addHandler(logging.NullHandler())
        signal.signal(signal.SIGUSR1, print)
        sys.setrecursionlimit(4321)
        sys.set_int_max_str_digits(1234)
        decimal.getcontext().prec = 3
        socket.setdefaulttimeout(123)
        warnings.simplefilter("error", BytesWarning)
        tempfile.tempdir = "/nowhere"
        locale.setlocale(locale.LC_NUMERIC, "C.UTF-8")
        sys.argv = ["script"]
        time.sleep(1)
        return [name for name, is_changed in settings().items() if not is_changed]

    @task
    def look():
        return [name for name, is_changed in settings().items() if is_changed]

    change() >> look()

with case("thread_left_behind_ends_with_its_worker"):

    @task
    def start():
        def write_late(file):
            time.sleep(40)
            file.touch()

        threading.Thread(target=write_late, args=[flag("late")], daemon=True).start()

    @task
    def look_later():
        time.sleep(50)
        return flag("late").exists()

    start() >> look_later()

with case("run_timeout_stops_a_blocked_task", dagrun_timeout=seconds(45)):
    task(lambda: time.sleep(40) or threading.Event().wait(), task_id="block")() >> empty()

with case("stopwatches_see_a_sleep"):

    @task
    def timed():
        watches = [
            time.perf_counter,
            time.monotonic,
            lambda: time.perf_counter_ns() / 1e9,
            lambda: time.monotonic_ns() / 1e9,
        ]
        starts = [watch() for watch in watches]
        time.sleep(3)
        return [watch() - start > 2.9 for watch, start in zip(watches, starts, strict=True)]

    timed()

with case("slow_callbacks_after_a_task"):

    def slow(text):
        return [note(f"{text} began"), lambda _: time.sleep(70), note(f"{text} ended")]

    task(lambda: 1, task_id="passes", on_success_callback=slow("success"))()
    task(lambda: 1 / 0, task_id="fails", on_failure_callback=slow("failure"))()
    task(lambda: time.sleep(90), task_id="outlasts_them")()
