"""What a deployment refuses, a test refuses too, and says why."""

import sys

import pytest
from airflow.utils.email import send_email
from building import AIRFLOW_3, Variable, boom, dag_of, get_current_context, new_dag, task
from network import listening

from dagtest import DagtestError, Email, RunFailed

TRIGGER = """
from airflow.triggers.base import BaseTrigger, TriggerEvent
class Ready(BaseTrigger):
    def serialize(self):
        return {path}, {{}}
    async def run(self):
        yield TriggerEvent("ready")
"""
WAITS = """
from airflow.providers.common.compat.sdk import BaseOperator
class Wait(BaseOperator):
    def execute(self, context):
        self.defer(trigger=Ready(), method_name="resume")
    def resume(self, context, event):
        return event
with DAG("waits", schedule=None):
    Wait(task_id="wait")
"""


def test_only_airflow_2_lets_a_file_query_the_metadata_database(repo):
    repo.write("fixtures/variables.yaml", "a: 1")
    repo.dag("asks", "from airflow import models\nmodels.Variable.get('b', 2)\ndag = DAG('asks', schedule=None)")
    repo.dag(
        "queries", "from airflow.models import DagRun\nDagRun.find(dag_id='d')\ndag = DAG('queries', schedule=None)"
    )

    errors = repo.session.dag_bag().import_errors

    assert ["Direct database access" in text for text in errors.values()] == [True] * AIRFLOW_3


@pytest.mark.parametrize("on_the_path", [False, True])
def test_airflow_3_needs_the_dags_folder_on_the_triggerers_path(repo, on_the_path):
    repo.settings = {"dagtest_env": "PYTHONPATH=/opt/airflow/dags"} if on_the_path else {}
    repo.write("dags/ready.py", TRIGGER.format(path="'ready.Ready'"))
    repo.dag("waits", "from ready import Ready" + WAITS)

    wait = repo.run("waits", check=False)["wait"]

    assert (wait.state == "success") == (on_the_path or not AIRFLOW_3)
    assert wait.state == "success" or "A triggerer cannot import ready.Ready from dags/ready.py" in wait.traceback


def test_no_triggerer_finds_a_class_by_the_name_of_a_dag_file(repo):
    repo.settings = {"dagtest_env": "PYTHONPATH=dags"}
    repo.dag("waits", TRIGGER.format(path="f'{__name__}.Ready'") + WAITS)

    with pytest.raises(RunFailed, match="Move the class to the plugins folder"):
        repo.run("waits")


@pytest.mark.parametrize("number", ["nan", "inf"])
def test_a_dag_that_postgresql_cannot_store(run_dag, number):
    with new_dag() as dag:
        task(lambda limit: None, task_id="load")(float(number))

    with pytest.raises(DagtestError, match=r"(?s)does not serialize.*NaN or infinite"):
        run_dag(dag)


def test_text_that_is_too_long_for_its_column(run_dag):
    for push in (lambda: get_current_context()["ti"].xcom_push("k" * 513, 1), lambda: Variable.set("k" * 251, "1")):
        assert run_dag(dag_of(push), check=False)["it"].state == "failed"


def test_a_pool_must_be_in_the_projects_list_if_there_is_one(repo):
    repo.dag("pooled", "with DAG('pooled', schedule=None): task(lambda: 1, task_id='load', pool='warehuose')()")
    assert repo.run("pooled").state == "success"

    repo.write("fixtures/pools.yaml", "warehouse: 4")
    with pytest.raises(DagtestError, match="pool 'warehuose', which is not in the project's list"):
        repo.run("pooled")


def test_an_email_keeps_its_copies_and_needs_its_attachments(run_dag, tmp_path):
    report = tmp_path / "report.csv"
    dag = dag_of(
        lambda: send_email("a@x.test", "Hi", "Text", files=[str(report)], cc="b@x.test; c@x.test", bcc=["d@x.test"])
    )
    assert isinstance(run_dag(dag, check=False)["it"].error, FileNotFoundError)

    report.touch()

    assert run_dag(dag)["it"].emails == [
        Email(["a@x.test"], "Hi", "Text", ["b@x.test", "c@x.test"], ["d@x.test"], [str(report)])
    ]


@pytest.mark.parametrize(
    "alert", [lambda _: {}["channel"], lambda _: __import__("requests").post("https://chat.invalid/hook")]
)
def test_a_broken_alert_comes_after_the_tasks_own_error(run_dag, alert):
    with new_dag() as dag:
        boom(on_failure_callback=alert)()

    with pytest.raises((RunFailed, DagtestError), match=r"(?s)RuntimeError: kaboom.*(KeyError|chat\.invalid)"):
        run_dag(dag, check=False)


def test_a_task_that_the_guard_has_stopped_is_not_tried_again(run_dag):
    def connect():
        tries.append(1)
        sys.modules["socket"].create_connection(("127.0.0.1", target.port))

    tries = []
    with listening() as target, pytest.raises(DagtestError, match=r"^task 'it' of DAG 'sample' tried to reach"):
        run_dag(dag_of(connect, retries=5))

    assert tries == [1]
