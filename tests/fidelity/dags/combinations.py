"""Airflow DAGs in which two or more kinds of behaviour meet."""

import asyncio
import functools
import sys
import time
from concurrent.futures import ThreadPoolExecutor

from airflow.providers.common.compat.sdk import Asset, Metadata, Param, Variable, task, task_group
from support import (
    AWAY,
    VERSION,
    Defer,
    ExternalTaskSensor,
    TriggerDagRunOperator,
    act,
    boom,
    case,
    count_call,
    empty,
    flag,
    gather,
    give,
    note,
    noted_callbacks,
    seconds,
    try_number,
    write_note,
)

FAIL_FAST = {"fail_fast" if VERSION >= (3, 0) else "fail_stop": True}


@task
def nap(length=AWAY):
    time.sleep(length)


with case("rescheduled_sensor_frees_the_only_slot", max_active_tasks=1):

    @task.sensor(mode="reschedule", poke_interval=AWAY, timeout=600, priority_weight=9)
    def wait():
        return flag("raised").exists()

    @task
    def raise_flag():
        flag("raised").touch()

    wait()
    raise_flag()

with case("mapped_sensors_reschedule"):

    @task.sensor(mode="reschedule", poke_interval=AWAY, timeout=600)
    def on_poke(number):
        return count_call(f"case_mapped_pokes_{number}") >= number

    on_poke.expand(number=[1, 2]) >> empty()

with case("execution_timeout_in_a_soft_fail_sensor"):

    @task.sensor(poke_interval=1, timeout=600, execution_timeout=seconds(4), soft_fail=True, retries=1)
    def never():
        return False

    never() >> empty()

with case("execution_timeout_in_an_event_loop"):

    @task(execution_timeout=seconds(4), **noted_callbacks())
    def await_long():
        asyncio.run(asyncio.sleep(90))

    await_long() >> empty()

with case("mapped_deferral_retries_alone"):
    gather(Defer.partial(task_id="wait", retries=1).expand(bad_tries=[0, 1]).output)

with case("fail_fast_over_waiting_tasks", **FAIL_FAST):
    create = empty("create")
    create >> Defer(task_id="deferred", wait=90) >> empty("drop").as_teardown(setups=create)
    nap(2 * AWAY) >> boom()

with case("short_circuit_in_a_mapped_group"):

    @task.short_circuit
    def gate(is_open):
        return is_open

    @task_group
    def lane(is_open):
        gate(is_open) >> give()

    lane.expand(is_open=[True, False])

with case("branch_decides_on_its_second_try"):

    @task.branch(retries=1)
    def choose():
        return "right" if try_number() == 2 else "nowhere"

    choose() >> [empty("left"), empty("right")] >> empty("join", "none_failed_min_one_success")

with case("mapped_results_as_a_sequence"):

    @task
    def inspect_results(values, ti=None):
        return [len(values), values[0], values[-1], list(values[1:]), ti.xcom_pull(task_ids="give", map_indexes=1)]

    inspect_results(give.expand(value=["a", "b"]))

with case("mapped_results_with_a_none"):
    gather(give.expand(value=[None, "b"]))

with case("wait_for_downstream_after_a_failure", dagrun_timeout=seconds(60)):
    empty("first", wait_for_downstream=True) >> act("{{ dag_run.conf.get('how', 'ok') }}")

with case("children_queue_for_max_active_runs"):
    for day in (1, 2):
        TriggerDagRunOperator(
            task_id=f"start_{day}",
            trigger_dag_id="children_queue_for_max_active_runs__child",
            logical_date=f"2025-03-0{day}T00:00:00+00:00",
        )

with case("children_queue_for_max_active_runs__child", max_active_runs=1):

    @task
    def alone():
        flag("busy").touch(exist_ok=False)
        time.sleep(10)
        flag("busy").unlink()

    alone()

with case("parent_resets_its_child"):
    again = {
        "trigger_dag_id": "parent_resets_its_child__child",
        "trigger_run_id": "same",
        "logical_date": "{{ ds }}",
        "wait_for_completion": True,
        "poke_interval": 2,
    }
    TriggerDagRunOperator(task_id="start", retries=1, reset_dag_run=True, **again) >> empty()

with case("parent_resets_its_child__child"):
    act("flaky")

with case("child_outlives_its_parent", dagrun_timeout=seconds(45)):
    TriggerDagRunOperator(
        task_id="start", trigger_dag_id="child_outlives_its_parent__child", wait_for_completion=True, poke_interval=5
    )

with case("child_outlives_its_parent__child", on_success_callback=note("child succeeded")):
    nap(80)

with case("child_refuses_its_conf"):
    TriggerDagRunOperator(task_id="start", trigger_dag_id="child_refuses_its_conf__child", conf={"rows": "many"})

with case("child_refuses_its_conf__child", params={"rows": Param(1, type="integer")}):
    empty()

with case("external_sensor_waits_for_a_child"):
    child = "external_sensor_waits_for_a_child__child"
    TriggerDagRunOperator(task_id="start", trigger_dag_id=child, logical_date="{{ ds }}")
    ExternalTaskSensor(task_id="wait", external_dag_id=child, external_task_id="give", poke_interval=3, timeout=600)

with case("external_sensor_waits_for_a_child__child"):
    give()

ledger = Asset("file:///cases/ledger")

with case("asset_updated_twice"):

    @task(outlets=[ledger])
    def post(number):
        yield Metadata(ledger, {"number": number})

    post(1) >> nap(2 * AWAY) >> post(2)

with case("asset_updated_twice__consumer", schedule=[ledger]):

    @task(inlets=[ledger])
    def read_all(inlet_events=None):
        return [event.extra["number"] for event in inlet_events[ledger]]

    read_all()

with case("callback_reads_a_result_and_a_variable"):

    def report(context):
        result = context["ti"].xcom_pull(task_ids="give")
        write_note(context["dag"].dag_id, f"{result} {Variable.get('case_absent', 'default')}")

    give() >> boom.override(on_failure_callback=report)()

with case("caches_and_closures_stay_in_their_task"):

    class Client:
        token = None

    @functools.cache
    def settings():
        return {}

    def counter():
        count = 0

        def step():
            nonlocal count
            count += 1
            return count

        return step

    next_number = counter()

    @task
    def use(visits=[]):  # noqa: B006
        found = [Client.token, dict(settings()), next_number(), list(visits)]
        Client.token = settings()["region"] = "set"
        visits.append(1)
        return found

    use() >> use()

with case("threads_in_a_task"):

    @task(execution_timeout=seconds(50))
    def fan_out():
        with ThreadPoolExecutor(4) as pool:
            return list(pool.map(lambda n: time.sleep(AWAY) or n, range(4)))

    fan_out()

with case("task_in_another_python"):

    @task.external_python(python=sys.executable, expect_airflow=False)
    def double(n):
        return 2 * n

    give(double(21))

with case("xcom_not_a_number"):

    @task
    def mean():
        return {"mean": float("nan")}

    @task
    def show(result):
        return repr(result)

    show(mean())
