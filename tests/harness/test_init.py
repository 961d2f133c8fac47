import pytest
import yaml
from commands import run, write_files

from dagtest.checks.placeholders import Placeholders
from dagtest.project import Project

IMPORTS = """
import json
from datetime import datetime
from airflow.providers.common.compat.sdk import DAG, BaseHook, Variable, task
from airflow.providers.http.operators.http import HttpOperator
from airflow.providers.standard.operators.bash import BashOperator
START = datetime(2024, 1, 1)
"""
MESSY = {
    "mes données/dags/sales/orders.py": IMPORTS
    + """
BUCKET = Variable.get("settings", deserialize_json=True)["s3"]["bucket"]
with DAG("Orders", start_date=START, schedule=Variable.get("when", "@daily")):
    fetch = HttpOperator(task_id="fetch", http_conn_id="shop")
    fetch >> BashOperator(task_id="load", bash_command="load.sh")
""",
    "mes données/dags/sales/load.sh": "echo {{ var.value.target }} {{ conn.warehouse.host }}",
    "mes données/dags/factory.py": IMPORTS
    + """
for name in ("orders", "a.b", "a-b"):
    with DAG(name, start_date=START, schedule=None) as globals()[name]:
        for number in range(int(Variable.get("width"))):
            BashOperator(task_id=f"t{number}", bash_command="true")
""",
    "mes données/dags/picky.py": IMPORTS
    + """
with DAG("picky", start_date=datetime.fromisoformat(Variable.get("first_day")), schedule=None):
    BashOperator(task_id="t", bash_command="true")
""",
    "mes données/dags/fussy.py": IMPORTS
    + """
with DAG("fussy", start_date=START, schedule=None):
    BashOperator(task_id="t", bash_command=BaseHook.get_connection("vault").extra_dejson["command"])
""",
    "noxfile.py": "# Mine\n",
}


def contents(folder):
    return {path: path.read_bytes() for path in folder.rglob("*") if path.is_file() and path.suffix != ".pyc"}


def test_init_leads_a_messy_repository_to_a_green_gate(tmp_path):
    write_files(tmp_path, MESSY)
    theirs = contents(tmp_path)

    code, output = run(tmp_path, "dagtest", "init")

    assert code == 0, output
    assert theirs.items() < contents(tmp_path).items()
    assert yaml.safe_load((tmp_path / "fixtures/variables.yaml").read_text()) == {
        "first_day": "2025-01-01",
        "settings": {"s3": {"bucket": "placeholder-bucket"}},
        "target": "placeholder_target",
        "when": "@daily",
        "width": 1,
    }
    connections = yaml.safe_load((tmp_path / "fixtures/connections.yaml").read_text())
    types = {name: each["conn_type"] for name, each in connections.items()}
    assert types == {"shop": "http", "vault": "generic", "warehouse": "generic"}
    assert connections["vault"]["extra"] == {"command": "placeholder_command"}
    code, output = run(tmp_path / "tests", "pytest", "-q")
    assert (code, "10 passed" in output) == (0, True), output


@pytest.mark.any_airflow
def test_a_second_init_changes_nothing_and_a_broken_dag_fails_the_gate(tmp_path):
    write_files(tmp_path, {name.removeprefix("mes données/"): text for name, text in MESSY.items() if "sales" in name})
    run(tmp_path, "dagtest", "init")
    first = contents(tmp_path)

    code, output = run(tmp_path / "dags", "dagtest", "init")

    assert (code, contents(tmp_path)) == (0, first), output
    orders = tmp_path / "dags/sales/orders.py"
    orders.write_text(orders.read_text().replace("fetch >> ", ""))
    code, output = run(tmp_path, "pytest", "-q")
    assert (code, "tasks: fetch: downstream: was ['load'], is now not set" in output) == (1, True), output


@pytest.mark.any_airflow
def test_existing_settings_and_fixtures_are_left_for_their_owner_to_edit(tmp_path):
    files = {"flows/a.py": MESSY["mes données/dags/factory.py"], "tox.ini": "[pytest]\n", "fixtures/variables.yaml": ""}
    write_files(tmp_path, files)
    theirs = contents(tmp_path)

    code, output = run(tmp_path, "dagtest", "init")

    assert (code, theirs.items() < contents(tmp_path).items()) == (0, True), output
    assert (tmp_path / "dagtest.ini").read_text() == "[dagtest]\ndagtest_dags = flows\n"
    assert "Add to fixtures/variables.yaml: width." in output
    assert Project.find(tmp_path).dags == tmp_path.resolve() / "flows"
    assert not (tmp_path / "pytest.ini").exists()


@pytest.mark.any_airflow
def test_an_empty_folder_gets_a_first_dag(tmp_path):
    assert "dagtest run hello" in run(tmp_path, "dagtest", "init")[1]

    code, output = run(tmp_path, "pytest", "-q")

    assert (code, "3 passed" in output) == (0, True), output


def test_a_new_dag_runs_and_its_test_fails_for_the_right_reason(tmp_path):
    assert run(tmp_path, "dagtest", "new", "Daily-Report")[0] == 0

    code, output = run(tmp_path, "pytest", "-q")

    assert (code, "assert None == 'done'" in output) == (1, True), output
    assert (tmp_path / "fixtures/http/Daily-Report/default.yaml").exists()


@pytest.mark.any_airflow
@pytest.mark.parametrize(
    ("name", "cause"), [("../up", "NAME is a DAG id"), ("email", "would clash"), ("mine", "exists already")]
)
def test_new_refuses_a_name_that_would_do_harm(tmp_path, name, cause):
    write_files(tmp_path, {"dags/mine.py": "# Mine\n"})
    before = contents(tmp_path)

    code, output = run(tmp_path, "dagtest", "new", name)

    assert (code, cause in output, contents(tmp_path)) == (2, True, before), output


WRAPPERS = """
def setting(name): return Variable.get(name)
def secret(key): return json.loads(setting(key))
class Client:
    def __init__(self, conn_id="dwh"): self.hook = PostgresHook(conn_id)
"""


@pytest.mark.any_airflow
@pytest.mark.parametrize(
    ("source", "variables", "connections"),
    [
        ("KEY = 'a'\nmodels.Variable.get(key=KEY)", {"a": "placeholder_a"}, {}),
        ("Variable.get('a', default_var=None); Variable.get('b', default=False)", {"a": None, "b": None}, {}),
        ("Variable.get('a', [1], True); Variable.get('b', 'x', True)", {"a": [1], "b": None}, {}),
        ("c = json.loads(Variable.get('a'))\nint(c['x']), c.get('y', 2)", {"a": {"x": 1, "y": 2}}, {}),
        ("""'{{ var.json.a.x }} {{ var.value.get("b-c", 1) }}'""", {"a": {"x": "placeholder_x"}, "b-c": None}, {}),
        ("Variable.get('API_URL')", {"API_URL": "https://placeholder.invalid"}, {}),
        ("""'conn.close() {{ conn["a"].host }} {{ my.conn.b }} {{ conn.get(name) }}'""", {}, {"a": "generic"}),
        ("S3Hook('a'); HttpHook('GET', 'b'); MongoHook('c')", {}, {"a": "aws", "b": "http", "c": "mongo"}),
        ("BaseHook.get_connection('a'); S3Hook()", {}, {"a": "generic", "aws_default": "aws"}),
        ("args = {'gcp_conn_id': 'a'}; Op(conn_id='{{ params.c }}')", {}, {"a": "google_cloud_platform"}),
        ("SFTPToS3Operator(sftp_conn_id='a', s3_conn_id='b')", {}, {"a": "sftp", "b": "aws"}),
        (WRAPPERS + "secret(key='a')['b']", {"a": {"b": "placeholder_b"}}, {}),
        (WRAPPERS + "Client(), Client('other')", {}, {"dwh": "postgres", "other": "postgres"}),
        ("Variable.get(f'{name}_url'); Variable.get()", {}, {}),
        ("Variable.get('a'", {}, {}),
    ],
)
def test_names_are_read_from_the_source(tmp_path, source, variables, connections):
    (tmp_path / "dag.py").write_text(source)

    found = Placeholders([tmp_path / "dag.py"])

    assert found.defaults | {name: found.variable(name) for name in found.shapes} == variables
    assert {name: found.connection(name)["conn_type"] for name in found.connections} == connections
