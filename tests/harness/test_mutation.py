"""--dagtest-mutate, and the mutants themselves."""

import json
import os
import pty
import re
import subprocess
import sys
from datetime import timedelta
from zoneinfo import ZoneInfo

import pytest
from building import START, Asset, BashOperator, EmptyOperator, done, new_dag, task
from commands import run, write_files

import dagtest
from dagtest.adapter.mutants import mutants_of, mutate

any_airflow = pytest.mark.any_airflow
OSLO = ZoneInfo("Europe/Oslo")
DAG = """
from datetime import datetime, timedelta
from airflow.providers.common.compat.sdk import DAG, Variable, task

with DAG("{}", start_date=datetime(2025, 1, 1), schedule="@daily", catchup=False, max_active_runs=1) as dag:
    Variable.get("region", "")
    @task(retries=2)
    def check(day):
        return day

    @task(depends_on_past=True)
    def publish():
        return "published"

    check("{{{{ ds }}}}") >> publish()
"""
TESTS = """
import itertools
from datetime import datetime, timedelta
import pytest
from airflow.models import DagBag
from imported import dag as imported

def facts(dag):
    tasks = [(t.retries, t.trigger_rule, t.depends_on_past, len(t.downstream_task_ids)) for t in dag.tasks]
    return dag.catchup, dag.max_active_runs, tasks

FACTS = False, 1, [(2, "all_success", False, 1), (0, "all_success", True, 0)]

def test_weak(run_dag):
    run_dag("weak")

def test_strong(run_dag):
    run = run_dag("strong", logical_date="2025-03-01", variables={"region": "eu"})
    assert (run["check"].output, run["publish"].output) == ("2025-03-01", "published")

def test_strong_failures(run_dag):
    run = run_dag("strong", fail={"check": OSError()}, check=False)
    assert (run["check"].tries, run["publish"].state) == (3, "upstream_failed")

def test_strong_schedule(run_span):
    runs = run_span("strong", "2025-03-01", "2025-03-02T12:00", fail={"publish": OSError()}, check=False)
    assert [(run.state, run["publish"].tries) for run in runs] == [("failed", 1), ("running", 0)]
    assert runs[1].logical_date == runs[0].logical_date + timedelta(days=1) > runs[0].started_at - timedelta(days=9)

def test_strong_settings(load_dag):
    dag = load_dag("strong")
    assert (dag.max_active_runs, dag.get_task("check").depends_on_past) == (1, False)

def test_imported():
    assert facts(imported) == FACTS

@pytest.fixture(scope="session")
def own_bag():
    return DagBag("dags/bagged.py")

def test_bagged(own_bag):
    assert facts(own_bag.dags["bagged"]) == FACTS

def test_once(load_dag, calls=itertools.count()):
    assert load_dag("weak").tasks and next(calls) == 0

def test_the_folder_imports(dag_bag):
    assert not dag_bag.import_errors
"""


@pytest.fixture(scope="module")
def project(tmp_path_factory):
    files = {f"dags/{name}.py": DAG.format(name) for name in ("weak", "strong", "imported", "bagged", "untested")}
    write_files(folder := tmp_path_factory.mktemp("mutation"), files | {"test_it.py": TESTS, "pytest.ini": "[pytest]"})
    return folder


def survivors(output):
    return {line.partition(":")[0] for line in output.splitlines() if line.startswith("[survived]")}


@pytest.fixture(scope="module")
def mutated(project):
    return run(project, "pytest", "-q", "--dagtest-mutate", "--dagtest-report=report")


def test_only_what_no_test_notices_survives(project, mutated):
    code, output = mutated
    mutants = json.loads((project / "report/runs.json").read_text())["mutants"]

    def left(dag_id):
        return {each["argument"] for each in mutants if each["dag_id"] == dag_id and each["survived"]}

    assert (code, "9 passed" in output) == (0, True), output
    assert left("strong") == set()
    assert left("imported") == left("bagged") == {"schedule", "work", "op_args"}
    assert left("weak") == {each["argument"] for each in mutants}
    assert "untested" not in {each["dag_id"] for each in mutants}
    assert "[survived] DAG 'weak', task 'publish', trigger_rule: all_success -> all_done. To catch it, make" in output
    assert "Left out, since it fails when it runs again: test_it.py::test_once" in output
    assert (project / "dags/weak.py").read_text() == DAG.format("weak")


@any_airflow
def test_xdist_gives_the_same_and_the_share_is_a_gate(project, mutated):
    code, output = run(project, "pytest", "-q", "-n2", "--dagtest-mutate-fail-under=90", "-k", "strong or imported")

    assert survivors(output) == {each for each in survivors(mutated[1]) if "'imported'" in each}
    assert (code, "of the mutants, under the required 90%" in output) == (1, True), output


@any_airflow
def test_a_terminal_shows_progress(project):
    terminal, side = pty.openpty()
    command = [sys.executable, "-m", "pytest", "-q", "--dagtest-mutate", "-k", "imported"]
    env = {name: value for name, value in os.environ.items() if not name.startswith(("AIRFLOW", "PYTEST_CURRENT"))}

    subprocess.run(command, cwd=project, env=env, stdout=subprocess.DEVNULL, stderr=side, timeout=300, check=True)

    assert re.search(rb"mutant 2 of \d\d", os.read(terminal, 4096))


FILES_DAG = """
import multiprocessing, os, shutil, subprocess
from datetime import datetime, timedelta
from pathlib import Path
from airflow.providers.common.compat.sdk import DAG, task

ROOT = Path(__file__).parents[1]
with DAG("files", start_date=datetime(2025, 1, 1), schedule=None, default_args={"retries": 0}) as dag:
    @task
    def take(day):
        (child := multiprocessing.get_context("fork").Process(target=shutil.rmtree, args=[ROOT / "old"])).start()
        child.join()
        (ROOT / "out" / day).mkdir(parents=True)
        subprocess.run(["mv", f"inbox/{day}", "out/latest"], cwd=ROOT, check=True)

    @task(execution_timeout=timedelta(seconds=0.2))
    def block():
        os.read(os.pipe()[0], 1)

    take("{{ ds }}"), block()
"""
FILES_TESTS = """
from files import DAG, ROOT, dag, shutil, task
from dagtest.plugin import replays

replays.SPARE_SECONDS = 3

def test_retries():
    assert dag.default_args["retries"] == 0

def test_tidies_up_after_itself(run_dag):
    (ROOT / "own").mkdir()
    (ROOT / "own/file").touch()
    with DAG("own", schedule=None) as own:
        task(task_id="it")(lambda: (ROOT / "own/file").write_text("x"))()
    run_dag(own)
    shutil.rmtree(ROOT / "own")

def test_files(run_dag):
    run = run_dag("files", logical_date="2025-03-02", check=False)
    assert ((ROOT / "out/latest").read_text(), run["block"].state) == ("today", "failed")
"""


@any_airflow
def test_no_file_changes_and_no_mutant_blocks(tmp_path):
    files = {"inbox/2025-03-01": "yesterday", "inbox/2025-03-02": "today", "old/a/b": "kept", "pytest.ini": "[pytest]"}
    write_files(tmp_path, files := files | {"dags/files.py": FILES_DAG, "test_it.py": FILES_TESTS})

    code, output = run(tmp_path, "pytest", "-q", "-pno:cacheprovider", "--dagtest-mutate")

    left = [path for path in tmp_path.rglob("*") if path.is_file() and path.suffix != ".pyc"]
    assert {str(path.relative_to(tmp_path)): path.read_text() for path in left} == files
    assert not (tmp_path / "out").exists()
    assert (code, "3 passed" in output, "fails when it runs again" in output) == (0, True, False), output
    assert {each.split()[-1] for each in survivors(output)} == {"depends_on_past", "max_active_runs"}


def changes(dag, argument):
    return [(each.task_id, each.change) for each in mutants_of(dag) if each.argument == argument]


def test_no_mutant_is_made_that_would_behave_the_same():
    with new_dag() as dag:
        start, first, last = EmptyOperator(task_id="start"), done("first")(), done("last")()
        start >> first >> last >> done("tidy")().as_teardown()
        start >> last
        done("takes")(first)

    assert changes(dag, "trigger_rule") == [(name, "all_success -> all_done") for name in ("last", "takes")]
    assert [change.split()[2:5:2] for _, change in changes(dag, "downstream")] == [
        ["first", "last"],
        ["last", "tidy"],
        ["start", "first"],
    ]
    assert [each.argument for each in mutants_of(dag) if each.task_id in (None, "start")] == [
        "max_active_runs",
        "downstream",
    ]


def test_each_date_in_a_template_moves_by_a_day(repo):
    macros = ["ds", "ds_nodash", "ts", "ts_nodash", "data_interval_start | ds", "dag_run.logical_date.day"]
    with new_dag(schedule="@daily") as dag:
        task(task_id="it")(lambda dates: dates)(
            {"ds": ["{{ 'ds' }} ds {# {{ ds }} #} {{ logical_date.hour }}", *(f"{{{{ {each} }}}}" for each in macros)]}
        )

    def rendered(day):
        return repo.run(dag, logical_date=day)["it"].output["ds"]

    usual, earlier = rendered("2025-03-02"), rendered("2025-03-01")
    mutants = [each for each in mutants_of(dag) if each.kind == "date"]
    assert len(mutants) == len(macros)
    for at, mutant in enumerate(mutants, 1):
        with mutate(dag, mutant):
            assert rendered("2025-03-02") == [*usual[:at], earlier[at], *usual[at + 1 :]]


def test_assets_and_timeouts_change_what_runs(repo):
    repo.dag(
        "consumer",
        "from building import Asset, done, new_dag\nwith new_dag('consumer', [Asset('s3://a/b')]):\n    done()()",
    )
    with new_dag(dagrun_timeout=timedelta(hours=1)) as dag:
        BashOperator(task_id="it", bash_command="sleep 60", execution_timeout=timedelta(seconds=9))
        done(outlets=[Asset("s3://a/b")])()
    consumer = repo.session.load_dag("consumer")

    def ending(of, argument):
        repo.next_test()
        with mutate(of, next(each for each in mutants_of(of) if each.argument == argument)):
            result = repo.run(dag, check=False)
        return result["it"].state, len(result.triggered)

    assert ending(dag, "execution_timeout") == ("success", 1)
    assert ending(dag, "outlets") == ending(consumer, "schedule") == ("failed", 0)
    assert ending(dag, "dagrun_timeout") == ("failed", 1)


@pytest.mark.parametrize("schedule", ["@daily", "30 6 * * 1", "@monthly", "*/20 * * * *", timedelta(days=2)])
def test_a_changed_schedule_has_more_runs_and_can_be_undone(schedule):
    with new_dag(schedule=schedule, start_date=None, default_args={"start_date": START.astimezone(OSLO)}) as dag:
        done()()

    def dates():
        return {each.logical_date for each in dagtest.schedule(dag, "2025-02-01", "2025-02-04")}

    usual = dates()
    with mutate(dag, next(each for each in mutants_of(dag) if each.kind == "schedule")):
        assert dates() > usual
    assert (dates(), changes(dag, "catchup")) == (usual, [(None, "False -> True")])
