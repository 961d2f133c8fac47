"""Airflow DAGs that pass values between tasks."""

from datetime import UTC, date, datetime, timedelta
from decimal import Decimal

from airflow.providers.common.compat.sdk import Param, task
from support import case, empty, give


@task
def describe(values):
    return {name: f"{type(value).__name__} {value}" for name, value in values.items()}


with case("xcom_types"):

    @task
    def make():
        return {
            "tuple": (1, 2),
            "set": {1},
            "int_keys": {1: "a"},
            "datetime": datetime(2025, 3, 1, 12, tzinfo=UTC),
            "date": date(2025, 3, 1),
            "timedelta": timedelta(hours=1),
            "decimal": Decimal("1.5"),
            "whole_float": 2.0,
        }

    describe(make())

with case("xcom_tuple_at_top_level"):

    @task
    def pair():
        return 1, 2

    describe({"pair": pair()})

with case("unserializable_result"):

    @task
    def make_object():
        return object()

    make_object() >> empty()

with case("xcom_keys_and_pulls"):

    @task(multiple_outputs=True)
    def split():
        return {"rows": 3, "name": "orders"}

    @task
    def pull(rows, ti=None):
        return {
            "argument": rows,
            "by_key": ti.xcom_pull(task_ids="split", key="name"),
            "without_task_ids": ti.xcom_pull(key="name"),
            "list_of_one": list(ti.xcom_pull(task_ids=["split"], key="rows")),
            "missing": ti.xcom_pull(task_ids="split", key="nope", default="default"),
        }

    pull(split()["rows"])

with case("xcom_key_that_was_never_pushed"):
    give.override(task_id="use")(give({"a": 1})["b"])

with case("conf_overrides_params", params={"rows": Param(1, type="integer"), "name": "orders"}):
    describe({"rows": "{{ params.rows }}", "name": "{{ params.name }}", "extra": "{{ dag_run.conf.extra }}"})

with case("native_templates", params={"rows": [1, 2]}, render_template_as_native_obj=True):
    describe({"rows": "{{ params.rows }}", "sum": "{{ 1 + 1 }}"})
