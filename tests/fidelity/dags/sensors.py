"""Airflow DAGs whose sensors poke, reschedule and give up."""

from airflow.providers.common.compat.sdk import PokeReturnValue, Variable, task
from support import AWAY, case, count_call, empty, give, noted_callbacks, try_number


@task.sensor(poke_interval=2)
def never():
    return False


@task.sensor(poke_interval=1, timeout=600)
def on_poke(number, counter):
    pokes = count_call(counter)
    return PokeReturnValue(is_done=pokes >= number, xcom_value=pokes)


@task.sensor(poke_interval=1, timeout=600)
def raises_on_first_try():
    if try_number() == 1:
        raise ConnectionError("the service went away")
    return True


with case("poke_sensor_succeeds"):
    on_poke(3, "case_pokes") >> empty()

with case("poke_sensor_times_out_without_retry"):
    never.override(timeout=4, retries=2, **noted_callbacks())() >> empty()

with case("reschedule_sensor_succeeds"):
    on_poke.override(mode="reschedule", poke_interval=AWAY, **noted_callbacks())(2, "case_reschedules") >> empty()

with case("reschedule_sensor_times_out_without_retry"):
    never.override(timeout=AWAY - 5, poke_interval=AWAY, mode="reschedule", retries=2)() >> empty()

with case("soft_fail_sensor_skips"):
    never.override(task_id="poke", timeout=2, soft_fail=True)() >> empty("after_poke")
    rescheduled = never.override(timeout=AWAY - 5, poke_interval=AWAY, soft_fail=True, mode="reschedule")
    rescheduled() >> empty("after_reschedule")

with case("sensor_error_is_retried"):
    raises_on_first_try.override(retries=1, mode="reschedule")() >> empty()

with case("soft_fail_sensor_that_raises"):
    raises_on_first_try.override(soft_fail=True)() >> empty()

with case("sensor_sees_sibling"):

    @task.sensor(poke_interval=2, timeout=600)
    def wait():
        return Variable.get("case_flag", "down") == "up"

    @task
    def raise_flag():
        Variable.set("case_flag", "up")

    wait()
    give() >> raise_flag()
