"""Airflow DAGs that show what tasks share on real workers, and what they do not."""

import os
import tempfile
from pathlib import Path

import support
from airflow.providers.common.compat.sdk import BaseOperator, Variable, get_current_context, task
from support import case, flag, wait_for

SEEN = []
token = "unset"

with case("environment_stays_in_its_task"):

    @task
    def export():
        os.environ["CASE_EXPORTED"] = "yes"

    @task
    def read():
        return [os.environ.get("CASE_EXPORTED", "unset"), os.environ.get("AIRFLOW_CTX_TASK_ID")]

    export() >> read()

with case("waiting_task_keeps_its_own_surroundings"):

    @task
    def move_and_wait():
        os.environ["CASE_OWNER"] = "mover"
        with tempfile.TemporaryDirectory(prefix="case-moved-") as folder:
            os.chdir(folder)
            flag("moved").touch()
            wait_for("looked")
            found = surroundings()
            os.chdir("/")
        return found

    @task
    def look_meanwhile():
        wait_for("moved")
        found = surroundings()
        flag("looked").touch()
        return found

    def surroundings():
        moved = Path.cwd().name.startswith("case-moved-")
        return [os.environ.get("CASE_OWNER"), moved, get_current_context()["ti"].task_id]

    move_and_wait()
    look_meanwhile()

with case("working_folder_stays_in_its_task"):

    @task
    def move():
        os.chdir("/usr")

    @task
    def has_moved():
        return Path.cwd() == Path("/usr")

    move() >> has_moved()

with case("module_globals_stay_in_their_task"):

    @task
    def remember():
        global token
        token = "set"
        SEEN.append("remember")

    @task
    def recall():
        return [token, SEEN]

    remember() >> recall()

with case("helper_globals_stay_in_their_task"):

    @task
    def remember_in_helper():
        support.SEEN_BY_HELPER.append("remember")

    @task
    def recall_from_helper():
        return support.SEEN_BY_HELPER

    remember_in_helper() >> recall_from_helper()

with case("operator_is_fresh_for_each_try"):

    class Collect(BaseOperator):
        def __init__(self, **kwargs):
            super().__init__(**kwargs)
            self.tries = []

        def execute(self, context):
            self.tries.append(context["ti"].try_number)
            if context["ti"].try_number == 1:
                raise RuntimeError("interrupted")
            return self.tries

    Collect(task_id="collect", retries=1)

with case("changed_params_stay_in_their_task", params={"tables": ["orders"]}):

    @task
    def add_table(params=None):
        params["tables"].append("refunds")

    @task
    def list_tables(params=None):
        return params["tables"]

    add_table() >> list_tables()

with case("variable_set_then_read"):

    @task
    def store():
        Variable.set("case_watermark", "2025-03-01")

    @task
    def load(rendered):
        return [Variable.get("case_watermark"), rendered]

    store() >> load("{{ var.value.case_watermark }}")

with case("task_queries_the_metadata_database"):

    @task
    def count_runs():
        from airflow.models import DagRun
        from airflow.utils.session import create_session

        with create_session() as session:
            return session.query(DagRun).filter(DagRun.dag_id == "task_queries_the_metadata_database").count()

    count_runs()
