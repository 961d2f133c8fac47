"""Airflow DAGs whose tasks wait side by side, queue for a slot, or run out of the run's time."""

import asyncio
import time

from airflow.providers.common.compat.sdk import get_current_context, task
from support import Defer, boom, case, empty, flag, note, seconds, wait_for


@task
def nap(length):
    time.sleep(length)


@task
def alone(n=0):
    flag("busy").touch(exist_ok=False)
    time.sleep(3)
    flag("busy").unlink()


with case("parallel_waits_overlap", dagrun_timeout=seconds(115)):

    @task
    def async_nap():
        asyncio.run(asyncio.sleep(60))

    [nap(60), async_nap(), Defer(task_id="deferred_nap", wait=60)] >> empty()

with case("siblings_meet"):

    @task
    def meet(me, other):
        flag(me).touch()
        wait_for(other)

    meet.expand_kwargs([{"me": "a", "other": "b"}, {"me": "b", "other": "a"}])

with case("one_success_does_not_wait_for_the_rest"):

    @task
    def straggle():
        wait_for("joined")

    @task(trigger_rule="one_success")
    def join():
        flag("joined").touch()

    [straggle(), empty("quick")] >> join()

with case("max_active_tasks", max_active_tasks=1):
    alone()
    alone()

with case("max_active_instances_of_a_mapped_task"):
    alone.override(max_active_tis_per_dag=1).expand(n=[1, 2])

with case("priority_decides_the_order", max_active_tasks=1):

    @task
    def sign():
        with flag("order").open("a") as order:
            print(get_current_context()["ti"].task_id, file=order)
        return flag("order").read_text().split()

    for name, weight in [("a", 2), ("b", 1), ("c", 3)]:
        sign.override(task_id=name, priority_weight=weight)()

with case("dagrun_timeout_over_a_deferral", dagrun_timeout=seconds(60), on_failure_callback=note("dag failed")):
    Defer(task_id="wait", wait=600) >> empty()

with case("dagrun_timeout_over_a_running_task", dagrun_timeout=seconds(60), on_failure_callback=note("dag failed")):
    empty("before") >> nap(200) >> empty(rule="all_done")

with case("dagrun_timeout_over_a_retry", dagrun_timeout=seconds(60)):
    boom.override(retries=1, retry_delay=seconds(600))() >> empty()
