"""Airflow DAGs whose tasks fail, retry and time out."""

import sys
import time

from airflow.providers.common.compat.sdk import BaseHook, BaseOperator, Variable, get_current_context, task
from support import (
    VERSION,
    AirflowFailException,
    BashOperator,
    act,
    boom,
    case,
    empty,
    flag,
    give,
    note,
    noted_callbacks,
    seconds,
    skip,
    try_number,
    wait_for,
    write_note,
)

with case("retry_then_succeed"):
    act.override(retries=3, **noted_callbacks())("flaky") >> empty()

with case("retries_run_out", on_failure_callback=note("dag failed"), on_success_callback=note("dag succeeded")):
    boom.override(retries=1, **noted_callbacks())() >> empty()

with case("retry_waits_with_backoff"):

    @task(retries=2, retry_delay=seconds(6), retry_exponential_backoff=2 if VERSION >= (3, 2) else True)
    def impatient():
        with flag("tries").open("a") as tries:
            print(time.time(), file=tries)
        if try_number() < 3:
            raise ConnectionError("not yet")
        first, second, third = map(float, flag("tries").read_text().split())
        return [second - first >= 6, third - second >= 12]

    impatient()

with case("max_retry_delay_caps_the_wait", dagrun_timeout=seconds(600)):
    act.override(retries=1, retry_delay=seconds(3000), retry_exponential_backoff=True, max_retry_delay=seconds(2))(
        "flaky"
    )

with case("fail_without_retry"):

    @task(retries=3, **noted_callbacks())
    def fatal():
        raise AirflowFailException("no use trying again")

    fatal() >> empty()

with case("skip_is_not_retried"):
    skip.override(retries=2, **noted_callbacks())() >> empty()

with case("assert_is_an_ordinary_failure"):

    @task(retries=1)
    def check():
        assert try_number() == 2

    check() >> empty()

with case("execution_timeout_then_retry"):

    @task(retries=1, execution_timeout=seconds(8))
    def slow_once():
        time.sleep(90 if try_number() == 1 else 0)
        return try_number()

    slow_once() >> empty()

with case("execution_timeout_passes_except_exception"):

    class Stubborn(BaseOperator):
        def execute(self, context):
            try:
                time.sleep(90)
            except Exception:
                return "caught"

        def on_kill(self):
            write_note(self.dag_id, "on_kill")

    Stubborn(task_id="stubborn", execution_timeout=seconds(5), **noted_callbacks()) >> empty()

with case("execution_timeout_stops_a_command"):
    BashOperator(task_id="slow", bash_command="sleep 60", execution_timeout=seconds(1)) >> empty()

with case("cleanup_leaf_hides_failure", on_success_callback=note("dag succeeded")):
    boom() >> empty(rule="all_done")

with case("template_renders_each_try"):
    BashOperator(task_id="echo", retries=2, bash_command="test {{ ti.try_number }} -ge 2 && echo {{ ti.try_number }}")

with case("template_error_is_retried"):
    give.override(retries=1, **noted_callbacks())("{{ no_such_name }}") >> empty()

with case("command_exit_codes"):
    BashOperator(task_id="exit_99", bash_command="exit 99") >> empty("after_99")
    BashOperator(task_id="exit_1", bash_command="exit 1") >> empty("after_1")

with case("task_exits_nonzero"):

    @task(retries=1, **noted_callbacks())
    def leave():
        sys.exit(3)

    leave() >> empty()

with case("task_exits_zero"):

    @task(**noted_callbacks())
    def leave_quietly():
        sys.exit(0)

    leave_quietly() >> empty()

with case("hooks_around_execute"):
    give.override(task_id="skipped_before", pre_execute=lambda context: skip.function())() >> empty("after_skip")
    give.override(task_id="fails_after", post_execute=lambda context, result: boom.function())() >> empty("after_fail")

with case("missing_variable_and_connection"):

    @task
    def look_up():
        errors = []
        for get in (Variable.get, BaseHook.get_connection):
            try:
                get("case_missing")
            except Exception as error:
                errors.append(type(error).__name__)
        return errors

    look_up()

with case("fail_fast_stops_the_rest", **{"fail_fast" if VERSION >= (3, 0) else "fail_stop": True}):

    @task
    def long_job():
        flag("started").touch()
        time.sleep(60)

    @task
    def fail_meanwhile():
        wait_for("started")
        raise RuntimeError("boom")

    long_job() >> empty("after_long_job")
    fail_meanwhile()

with case("xcom_cleared_between_tries"):

    @task(retries=1)
    def push_then_fail():
        ti = get_current_context()["ti"]
        left_over = ti.xcom_pull(task_ids=ti.task_id, key="progress")
        ti.xcom_push(key="progress", value="half")
        if try_number() == 1:
            raise RuntimeError("interrupted")
        return f"left over: {left_over}"

    push_then_fail()
