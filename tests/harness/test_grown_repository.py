"""init on a repository with old findings and a deployment of its own, and the gate that it leaves behind."""

import random
import shutil
import string
from collections import Counter
from dataclasses import replace

import pytest
import yaml
from building import HOUR, Asset, BashOperator, ExternalTaskSensor, new_dag
from commands import run, write_files

from dagtest import DagtestError
from dagtest.adapter.snapshot import snapshot
from dagtest.checks import FileResult, Finding, check_project, snapshots, waivers
from dagtest.checks.findings import annotate
from dagtest.checks.related import related_files
from dagtest.cli.repository import Repository, runs_plain_pytest
from dagtest.project import KNOWN_FILE, Project

HEAD = """\
import json, os
from datetime import datetime
from airflow.providers.common.compat.sdk import DAG, BaseHook, Variable, task
from airflow.providers.standard.operators.bash import BashOperator
from airflow.providers.standard.sensors.external_task import ExternalTaskSensor
from acme.shared.tools import make, moving, setting
"""
TOOLS = """
from datetime import datetime
from airflow.providers.common.compat.sdk import DAG, Variable
def make(name, start=datetime(2025, 1, 1)): return DAG(name, start_date=start, schedule="@daily", catchup=False)
def moving(): return dict(start=datetime.now())
def setting(name): return Variable.get("acme_" + name)
"""
ETL = """
LIMIT = json.loads(setting("limits"))[str.lower("ROWS")] + 1
with make("etl"):
    @task
    def write_script():
        open(os.path.join(os.path.dirname(__file__), "made.sh"), "w").write("echo made")
    @task(multiple_outputs=True)
    def fetch():
        import requests
        return requests.get(setting("shop_url")).json()
    @task
    def total(rows):
        from airflow.providers.http.hooks.http import HttpHook
        return len(rows) + len(setting("unit")) + len(HttpHook.get_connection("till".upper()).host)
    @task
    def tidy():
        os.remove(os.path.join(os.path.dirname(__file__), "notes.txt"))
    show = BashOperator(task_id="show", bash_command="echo {{ ti.xcom_pull('wait').day }}")
    wait = ExternalTaskSensor(task_id="wait", external_dag_id="elsewhere")
    wait >> show >> write_script() >> BashOperator(task_id="script", bash_command="made.sh") >> total(fetch()["rows"])
    show >> tidy()
"""
GROWN = {
    "shared/tools.py": TOOLS,
    "flows/etl.py": HEAD + ETL,
    "flows/notes.txt": "Mine",
    "old/test_mocked.py": "import sys\nsys.modules['jinja2'] = None\ndef test_it(): pass\n",
    "flows/typo.py": HEAD + 'with make("typo"):\n    BashOperator(task_id="t", bash_command="{{ nope }}")\n',
    "flows/picky.py": HEAD + '{"prod": 1}[Variable.get("stage")]\n',
    "flows/private.py": HEAD + "import a_private_library\n",
    "plugins/script.py": "import requests\nrequests.get('http://login.invalid')\n",
    **{
        f"flows/m{n}.py": HEAD + f'with make("m{n}", **moving()):\n    task(task_id="t")(lambda *_: 1)()\n'
        for n in range(3)
    },
}


@pytest.fixture(scope="module")
def initialised(tmp_path_factory):
    write_files(root := tmp_path_factory.mktemp("checkout"), GROWN)
    return root, *run(root, "dagtest", "init", "--run")


@pytest.fixture
def grown(initialised, tmp_path):
    return shutil.copytree(initialised[0], tmp_path / "copy")


def edit(path, old, new):
    assert old in path.read_text()
    path.write_text(path.read_text().replace(old, new))


@pytest.mark.any_airflow
def test_todays_findings_become_known_one_for_each_cause(initialised):
    root, code, output = initialised

    assert code == 0, output
    assert (root / KNOWN_FILE).read_text().splitlines()[1:] == [
        "*: [import-error] ModuleNotFoundError: No module named 'a_private_library'",
        "flows/etl.py: [reference] There is no DAG 'elsewhere'.",
        "flows/typo.py: [template] DAG 'typo' cannot render bash_command in scheduled runs: 'nope' is undefined.",
        "plugins/script.py: [network] It reaches login.invalid.",
        "shared/tools.py: [unstable] Two parses differ in start_date.",
    ]
    assert output.count("[unstable]") == 1
    assert "leaves out your tests in old." in output
    assert "The same cause is in 2 more: m1, m2" in output


@pytest.mark.any_airflow
def test_run_tests_stub_what_cannot_run_and_no_file_changes(initialised):
    root, _, output = initialised
    test = (root / "tests/runs/test_etl_run.py").read_text()

    assert {name: (root / name).read_text() for name in GROWN} == GROWN
    assert "GET https://placeholder.invalid/\n    'fetch': {'rows': 'placeholder'}," in test
    assert "tried to delete flows/notes.txt, and was stopped.\n    'tidy': None," in test
    assert ["etl", "7", "4"] in [line.split()[:3] for line in output.splitlines()]
    assert yaml.safe_load((root / "fixtures/connections.yaml").read_text())["TILL"]["conn_type"] == "http"
    assert yaml.safe_load((root / "fixtures/variables.yaml").read_text()) == {
        "acme_limits": {"rows": 1},
        "acme_shop_url": "https://placeholder.invalid",
        "acme_unit": "placeholder_acme_unit",
        "stage": "placeholder_stage",
    }


@pytest.mark.any_airflow
def test_only_what_is_new_fails_pytest(grown):
    edit(grown / "flows/typo.py", "with make", "# Moved\n\nwith make")
    edit(grown / "flows/m0.py", "task(", "task(retries=2, ")
    edit(grown / "flows/m1.py", "1)()", "1)('{{ new }}')")
    edit(grown / "flows/private.py", "import a_private_library", "")

    code, output = run(grown, "pytest", "-q", "--tb=short")

    failed = sorted(line.split()[1].rpartition("/test_")[2] for line in output.splitlines() if line[:6] == "FAILED")
    assert (code, failed) == (
        1,
        [
            "dagtest_checks.py::test_dag_file[flows/m1.py]",
            "dagtest_checks.py::test_dag_structure[m0]",
            "m1_run.py::test_it_runs",
        ],
    ), output
    assert "tasks: t: retries: was not set, is now 2" in output
    assert "Mended, so run `dagtest check --update`: *: [import-error]" in output


@pytest.mark.any_airflow
def test_the_flags_renew_the_files_and_a_file_that_cannot_import_stays_red(grown):
    edit(grown / "flows/m0.py", '"m0"', '"renamed"')
    edit(grown / "flows/typo.py", "nope", "ds")
    write_files(grown, {"flows/broken.py": HEAD + "from acme.shared.tools import gone\n"})

    code, output = run(grown, "dagtest", "check", "--update")
    run(grown, "pytest", "-q", "--dagtest-update", "-k", "structure and (m0 or renamed) and not test_dag_file")

    assert (code, "flows/broken.py:7: [import-error]" in output) == (1, True), output
    assert "flows/picky.py:7: [note] This file was not checked" in output
    assert [word for word in ("typo", "broken") if word in (grown / KNOWN_FILE).read_text()] == []
    assert sorted(path.stem for path in grown.glob("tests/structure/snapshots/[mr]*")) == ["m1", "m2", "renamed"]


@pytest.mark.any_airflow
def test_a_check_of_one_file_imports_only_those_that_it_has_to_do_with(repo):
    repo.dag("first", 'with DAG("twin"): pass')
    repo.dag("apart", f'open({str(repo.root / "was_imported")!r}, "w")')
    second = repo.dag("second", 'with DAG(dag_id="twin"): pass')
    user = repo.dag("user", "import tools")
    project = Project.find(repo.root)

    [finding] = check_project(project, paths=[second]).findings

    assert (finding.file, finding.name) == ("dags/second.py", "duplicate-id")
    assert not (repo.root / "was_imported").exists()
    assert related_files(project, [repo.write("plugins/tools.py", "")]) == [user]


@pytest.mark.any_airflow
def test_a_check_of_a_helper_shows_the_files_that_it_breaks(repo, tmp_path_factory):
    helper = repo.write("plugins/tools.py", "def renamed(): pass")
    repo.dag("user", "from tools import load")
    repo.dag("apart", "import tools_of_others  # Not tools.")
    outside = tmp_path_factory.mktemp("monorepo") / "script.py"
    outside.touch()

    done = repo.python("-m", "dagtest", "check", outside, helper, cwd=outside.parent)

    assert (done.returncode, "dags/user.py:3: [import-error]" in done.stdout) == (1, True), done.stdout
    assert "apart" not in done.stdout


@pytest.mark.any_airflow
def test_known_findings_are_counted_and_those_of_chaos_are_kept(tmp_path):
    project = Project.from_settings(tmp_path, {})
    (tmp_path / "a b.py").touch()
    chaos = Finding("unsafe-retry", "a b.py", None, "DAG 'a' (é)  differs.\nRows: 2")
    template = Finding("template", "a b.py", 3, "Task 't' fails.", gist="It fails.", times=2)
    text = waivers.known_text(Counter({chaos.entry: 1, template.entry: 2}))
    (tmp_path / KNOWN_FILE).write_text(text.replace("\n", " \r\n\n"), encoding="utf-8-sig")

    def left(*findings):
        waivers.waive(project, file := FileResult("a b.py", findings=[*findings]))
        return file.findings

    assert left(chaos, template) == left(replace(template, times=1, line=9)) == []
    assert left(more := replace(template, times=3)) == [more]
    assert waivers.todays(project, [FileResult("a b.py", imported=True)]) == {chaos.entry: 1}
    (tmp_path / KNOWN_FILE).write_text("\n<<<<<<< HEAD\n")
    with pytest.raises(DagtestError, match="line 2: expected"):
        left()


@pytest.mark.any_airflow
def test_a_job_annotates_each_finding_once(tmp_path, monkeypatch):
    monkeypatch.setenv("GITHUB_ACTIONS", "true")
    monkeypatch.setenv("RUNNER_TEMP", str(tmp_path))
    shown = []

    annotate(["a"], shown.append)
    annotate(["a", "b"], shown.append)

    assert shown == ["a", "b"]


COMPOSE = """
x-common: &common
  image: apache/airflow
  environment:
    AIRFLOW_CONN_DWH: postgresql://etl:$S@db.example:5433/shop?sslmode=require&password=$S
    AIRFLOW_CONN_LAKE: aws://$S:$S@/?region_name=eu-west-1&aws_session_token=$S
    AIRFLOW_CONN_HOOK: '{"conn_type": "http", "host": "https://chat.example/$S", "extra": {"Authorization": "$S"}}'
    AIRFLOW_CONN_LOST: http://me:$S
    AIRFLOW_VAR_COUNTRY: ${COUNTRY:-NO}
    AIRFLOW_VAR_API: '{"token": "$S", "url": "https://me:$S@api.example"}'
    AIRFLOW__CORE__FERNET_KEY: $S
    DSN: host=db user=${DB_PASSWORD:-$S}
    STAGE: dev
  volumes: ["${DIR:-.}/lib:/srv/lib:ro", {type: volume, source: out, target: /data}, ./lib:/unnamed]
services:
  scheduler: {<<: *common}
  other: {image: redis, environment: [STAGE=other]}
"""


@pytest.mark.any_airflow
@pytest.mark.parametrize("seed", range(5))
def test_the_deployment_is_read_and_no_secret_is_copied(tmp_path, seed):
    chance = random.Random(seed)
    secret = "zq" + "".join(chance.choices(string.ascii_letters, k=chance.randint(3, 30)))
    files = {
        "docker-compose.yaml": COMPOSE.replace("$S", secret),
        "Dockerfile": 'FROM apache/airflow\nARG AT=/srv\nENV A=1 \\\n PYTHONPATH="$PYTHONPATH:${AT}/lib"\n',
        "airflow.cfg": f"[core]\ndefault_timezone = Europe/Oslo\n[smtp]\nsmtp_password = {secret}\n",
        "dags/a.py": 'open("/data/x"), "/srv/lib/a.sql", os.getenv("STAGE"), os.getenv("DSN"), os.environ["API_URL"]',
        "lib/a.sql": "",
    }
    write_files(tmp_path, files)
    repository, steps = Repository(Project.from_settings(tmp_path, {})), []

    settings = repository.settings([tmp_path / "dags/a.py"], set(), steps)
    values = {each.key: value for each, value in repository.values()}

    assert secret.lower() not in repr([settings, values]).lower()
    assert (settings["dagtest_paths"], steps) == (["/data", "/srv/lib = lib"], [])
    assert {
        "AIRFLOW__CORE__DEFAULT_TIMEZONE=Europe/Oslo",
        "API_URL=https://placeholder.invalid",
        "PYTHONPATH=lib",
        "STAGE=dev",
    } < {*settings["dagtest_env"]}
    extra = {"sslmode": "require", "password": "placeholder_password"}
    assert values["dwh"] == {
        "conn_type": "postgres",
        "host": "db.example",
        "port": 5433,
        "schema": "shop",
        "extra": extra,
    }
    assert (values["lake"]["extra"]["region_name"], values["country"]) == ("eu-west-1", "NO")


@pytest.mark.any_airflow
@pytest.mark.parametrize(
    ("line", "is_plain"),
    [("pytest", True), ("python -m pytest -q --cov dags", True), ("pytest a/b", False), ("pip install pytest", False)],
)
def test_tests_that_ci_runs_with_a_plain_pytest_are_known_as_such(tmp_path, line, is_plain):
    write_files(tmp_path, {".github/workflows/ci.yml": f"steps:\n  - run: {line}\n"})

    assert runs_plain_pytest(tmp_path) == is_plain


def shaped(dag=(), task=(), sensor=(), edge=True):
    with new_dag(**{"schedule": "@daily", **dict(dag)}) as made:
        wait = ExternalTaskSensor(task_id="wait", external_dag_id="a", **dict(sensor))
        work = BashOperator.partial(task_id="work", **dict(task)).expand(bash_command=["a"])
        wait.set_downstream([work] * edge)
    return snapshot(made)


def test_a_snapshot_notices_each_change(tmp_path):
    (path := tmp_path / "sample.yaml").write_text(snapshots.text_of(shaped()))
    a, b = Asset("s3://lake/a"), Asset("s3://lake/b")
    of_dag = {"schedule": "@hourly", "catchup": True, "max_active_runs": 1, "dagrun_timeout": HOUR}
    of_task = {"trigger_rule": "all_done", "retries": 1, "execution_timeout": HOUR, "depends_on_past": True}
    changed = {name: shaped(dag={name: value}) for name, value in of_dag.items()}
    changed |= {name: shaped(task={name: value}) for name, value in (of_task | {"inlets": [a], "outlets": [a]}).items()}
    changed |= {"timeout": shaped(sensor={"timeout": 5}), "downstream": shaped(edge=False)}

    assert snapshots.changes(path, shaped()) == []
    assert [name for name, each in changed.items() if f"{name}: was" not in str(snapshots.changes(path, each))] == []
    assert [shaped(dag={"schedule": each})["schedule"] for each in ([a], [b, a], a | b)] == [
        "assets s3://lake/a",
        "assets (s3://lake/a & s3://lake/b)",
        "assets (s3://lake/a | s3://lake/b)",
    ]
