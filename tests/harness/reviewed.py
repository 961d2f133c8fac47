"""A project with one of everything that a reviewer asks the report about."""

import json

SECRET = "Zq7wh9Kx41pLm"
HOSTILE = "</script><img src=x onerror=document.title='hacked'><!--<script>"

HEADER = """\
from datetime import datetime, timedelta
from airflow.providers.common.compat.sdk import DAG, TaskGroup, Variable, get_current_context, task

def step(name, **options):
    return task(task_id=name, **options)(lambda: None)()
"""
ORDERS = f"""
import requests
from airflow.exceptions import AirflowSkipException
from airflow.utils.email import send_email

with DAG("orders", schedule=None):
    with TaskGroup("extract") as extract:
        @task(retries=2, retry_delay=timedelta(minutes=5))
        def fetch(ti=None):
            print(f"asking, time {{ti.try_number}}\\0")
            if ti.try_number < 3:
                raise ConnectionError(f"refusal {{ti.try_number}} of {{Variable.get('api_token')}}")
            return requests.post("https://shop.example.com/orders", json={{"page": 1}}).json()["orders"]

        fetched = fetch()
        with TaskGroup("clean"):
            fetched >> step("dedupe") >> step("validate")

    @task(map_index_template="{{{{ region }}}}")
    def load(region):
        get_current_context()["region"] = region
        if region == "asia":
            raise ValueError("no warehouse in asia")
        return region

    @task.branch
    def pick():
        return "quick"

    @task
    def refunds():
        return []

    @task
    def audit():
        raise AirflowSkipException(f"nothing to audit for {{Variable.get('api_token')}}")

    @task
    def tell():
        send_email("ops@example.com", "Orders are in", {HOSTILE!r})

    extract >> load.expand(region=["europe", "asia", {SECRET!r}, {HOSTILE!r}]) >> step("publish")
    extract >> (choice := pick()) >> [step("quick"), full := step("full")]
    full >> step("archive")
    refunds() >> [tell(), audit()]
"""
OTHERS = """
from airflow.providers.standard.operators.trigger_dagrun import TriggerDagRunOperator

for name, next_one in ("first", "second"), ("second", "third"):
    with DAG(name, schedule=None):
        TriggerDagRunOperator(task_id="start", trigger_dag_id=next_one)

with DAG("third", schedule=None):
    step("finish")

with DAG("wide", schedule=None):
    for table in range(50):
        step(f"read_{table}") >> step(f"check_{table}") >> step(f"write_{table}")

with DAG("daily", schedule="@daily", start_date=datetime(2025, 1, 1), catchup=True):
    @task
    def count(ds=None):
        assert ds != "2025-01-03", "a bad day"

    step("wait") >> count() >> step("send")
"""
TESTS = f"""\
def test_orders(run_dag):
    conf = {{"day": "monday", "password": "Zq7-unknown", "note": {HOSTILE!r}, "id": 9007199254740993}}
    run = run_dag("orders", conf=conf, variables={{"api_token": {SECRET!r}}}, check=False)
    assert run["load"].state == "success", {SECRET!r}

def test_sum():
    assert 1 + 1 == 3, {HOSTILE!r}

def test_chain(run_dag):
    run_dag("first")

def test_span(run_span):
    run_span("daily", "2025-01-01", "2025-01-05", check=False)
"""
REPLY = json.dumps({"orders": [7, 8], "access_token": "Zq7-issued-8h2k", "echo": SECRET, "note": HOSTILE})
RECORDING = {
    "version": 1,
    "exchanges": [
        {
            "request": {"method": "POST", "url": "https://shop.example.com/orders"},
            "response": {"status": 200, "text": REPLY},
        }
    ],
}
FINDING = {"name": "not-idempotent", "dag_id": "orders", "task_ids": ["load"], "file": "dags/orders.py", "line": 24}
MUTANT = {"dag_id": "orders", "task_id": "extract.fetch", "downstream": None, "argument": "retries", "survived": True}
MUTANT |= {"change": "2 -> 0", "hint": "Let it fail once."}
EXTRAS = {
    "chaos": {
        "findings": [FINDING | {"cause": f"A second run doubles the rows.\n{HOSTILE}", "fix": "Delete them first."}],
        "notes": [FINDING | {"name": "note", "task_ids": ["tell"], "line": None, "cause": "Sent twice.", "fix": ""}],
        "examined": 3,
        "not_examined": ["wide.read_0"],
    },
    "mutants": [
        MUTANT,
        MUTANT | {"task_id": "refunds", "downstream": "tell", "argument": "downstream", "change": "edge dropped"},
        MUTANT | {"task_id": None, "argument": "catchup", "change": "False -> True"},
        MUTANT | {"task_id": "pick", "argument": "noticed", "survived": False},
    ],
}
FILES = {
    "pytest.ini": "[pytest]\n",
    "dags/orders.py": HEADER + ORDERS,
    "dags/others.py": HEADER + OTHERS,
    "dags/broken.py": f"{HEADER}raise OSError({HOSTILE + ' for ' + SECRET!r})",
    "fixtures/variables.yaml": f"api_token: {SECRET}",
    "fixtures/http/orders/default.yaml": json.dumps(RECORDING),
    "test_it.py": TESTS,
    "test_unreadable.py": "import no_such_module",
    "conftest.py": f"""\
from dagtest.plugin.reporting import EXTRAS

def pytest_sessionstart(session):
    session.config.stash[EXTRAS] = {EXTRAS!r}
""",
}
