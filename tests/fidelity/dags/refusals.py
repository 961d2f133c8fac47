"""Airflow DAGs that ask for what a deployment refuses."""

import time

from airflow import settings
from airflow.settings import Session
from airflow.utils.session import create_session
from folder_trigger import InTheFolder
from sqlalchemy import text
from support import (
    AWAY,
    BaseOperator,
    Defer,
    Pause,
    Variable,
    case,
    empty,
    flag,
    get_current_context,
    give,
    seconds,
    task,
    wait_for,
    write_note,
)

RUNS = text("select count(*) from dag_run")


def in_a_session():
    with create_session() as session:
        return session.execute(RUNS).scalar() > 0


def through_the_engine():
    with settings.engine.connect() as connection:
        return connection.execute(RUNS).scalar() > 0


def note_if_let_in(context):
    try:
        write_note("metadata_database", f"a callback was let in: {in_a_session()}")
    except Exception:
        write_note("metadata_database", "a callback was refused")


with case("metadata_database", user_defined_macros={"query": in_a_session}):
    task(in_a_session, on_execute_callback=note_if_let_in)()
    task(through_the_engine)()
    task(lambda: Session().execute(RUNS).scalar() > 0, task_id="with_an_early_import")()
    give.override(task_id="in_a_macro")("{{ query() }}")


class InTheFile(Pause):
    def serialize(self):
        return f"{__name__}.InTheFile", super().serialize()[1]


class WaitsFor(BaseOperator):
    def __init__(self, kind, **kwargs):
        super().__init__(**kwargs)
        self.kind = kind

    def execute(self, context):
        self.defer(trigger=self.kind(payload="sent"), method_name="resume")

    def resume(self, context, event):
        return event


with case("trigger_in_a_dag_file"):
    WaitsFor(kind=InTheFile, task_id="wait")

with case("trigger_in_the_dags_folder"):
    WaitsFor(kind=InTheFolder, task_id="wait")

with case("xcom_key_length"):
    for length in (512, 513):
        task(lambda n: get_current_context()["ti"].xcom_push(key="k" * n, value=1), task_id=f"key_of_{length}")(length)

with case("map_label_length"):
    labelled = give.override(map_index_template="{{ 'x' * task.op_kwargs.value }}")
    labelled.expand(value=[250, 251]) >> empty()

with case("xcom_with_a_nul"):
    task(lambda: "a\0b", task_id="text")()

with case("pool_that_does_not_exist", dagrun_timeout=seconds(40)):
    give.override(pool="mistyped")()

with case("pool_set_by_the_mutation_hook", dagrun_timeout=seconds(40)):
    give.override(task_id="moved_to_a_full_pool")()

for name, pool in {
    "pool_counts_deferred_tasks": "one_slot_with_deferred",
    "pool_frees_deferred_tasks": "one_slot",
}.items():
    with case(name):

        @task
        def pause():
            wait_for("deferring")
            time.sleep(AWAY / 2)

        @task(pool=pool)
        def second():
            return "after the first" if flag("resumed").exists() else "while the first was deferred"

        marks = {
            "on_execute_callback": lambda context: flag("deferring", context).touch(),
            "post_execute": lambda context, _: flag("resumed", context).touch(),
        }
        Defer(task_id="first", wait=3 * AWAY, pool=pool, priority_weight=9, **marks)
        pause() >> second()

with case("variable_is_set_then_deleted"):

    @task
    def cycle():
        Variable.set("case_mark", "1")
        Variable.set("case_mark", "2")
        second = Variable.get("case_mark")
        Variable.delete("case_mark")
        return [second, Variable.get("case_mark", "gone")]

    cycle()
