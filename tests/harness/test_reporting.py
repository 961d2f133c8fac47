"""The coverage and report flags, on real runs."""

import json
import re
import socket
import subprocess
import sys

import pytest

DAG = """
import tempfile, time, uuid
from airflow.providers.standard.operators.empty import EmptyOperator

@dag(start_date=datetime(2025, 1, 1), schedule="@daily")
def etl():
    @task.branch
    def pick():
        return Variable.get("side")

    @task.short_circuit
    def left():
        return Variable.get("go") == "yes"

    @task(retries=1)
    def work(run, n):
        with tempfile.NamedTemporaryFile() as file:
            return [uuid.uuid4().hex, str(datetime.now()), time.time(), file.name, __file__, Variable.get("api_token")]

    gate, start = left(), EmptyOperator(task_id="right")
    pick() >> [gate, start]
    start >> work.partial(run="{{ run_id }}").expand(n=[1, 2])
    gate >> EmptyOperator(task_id="done")

etl()
"""
TESTS = """
import pytest

@pytest.mark.parametrize("go", ["yes", "no"])
def test_left(run_dag, go):
    run_dag("etl", variables={"side": "left", "go": go})

def test_right(run_dag):
    run_dag("etl", variables={"side": "right", "api_token": "Zq7wh9Kx41pLm"}, fail={"work": [OSError()]})

@pytest.mark.skip
def test_skipped():
    pass
"""


@pytest.fixture
def suite(repo):
    repo.dag("etl", DAG)
    repo.write("test_etl.py", TESTS)
    return repo


def row(output, name):
    return re.search(rf"(?m)^{name} +(.*)", output)[1].split(maxsplit=3)


def test_full_coverage_passes_the_gate_and_a_second_run_on_two_workers_differs_in_nothing(suite):
    alone = suite.pytest("--dagtest-cov-fail-under=100", "--dagtest-report=a")
    shared = suite.pytest("--dagtest-cov-fail-under=100", "--dagtest-report=b", "-n2")

    for done in alone, shared:
        assert (done.returncode, row(done.stdout, "etl")) == (0, ["5/5", "4/4", "100%"]), done.stdout
    assert sorted(path.name for path in (suite.root / "b").iterdir()) == ["index.html", "runs.json", "summary.md"]
    assert not any("Zq7wh9" in path.read_text() for path in (suite.root / "b").iterdir())
    compared = suite.python("-m", "dagtest", "diff", "a/runs.json", "b")
    assert (compared.returncode, compared.stdout) == (0, "No differences.\n")


@pytest.mark.any_airflow
def test_untested_dags_and_broken_files_fail_the_gate(suite):
    suite.dag("untested", 'with DAG("untested"):\n    task(lambda: 1, task_id="a")()')
    suite.dag("broken", "1 / 0")

    done = suite.pytest("--dagtest-cov-fail-under=45.5", "-k", "yes")

    assert done.returncode == 1
    assert row(done.stdout, "etl") == ["3/5", "2/4", "55%", "right, work, left -> skip, pick -> right"]
    assert row(done.stdout, "untested") == ["0/1", "0/0", "0%", "a"]
    assert row(done.stdout, "dags/broken.py")[-1] == "does not import"
    assert "FAIL: DAG coverage is 45.4%, under the required 45.5%." in done.stdout


@pytest.mark.any_airflow
def test_a_remote_worker_reports_its_runs_and_outcomes(suite):
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    suite.write("test_more.py", 'def test_fails(run_dag):\n    run_dag("etl", fail={"pick": OSError("disk full")})')
    command = [sys.executable, "-u", "-m", "execnet.script.socketserver", f"127.0.0.1:{port}"]
    with subprocess.Popen(command, cwd=suite.root, stdout=subprocess.PIPE) as server:
        try:
            server.stdout.readline()
            done = suite.pytest("-d", f"--tx=socket=127.0.0.1:{port}//chdir=.", "--dagtest-cov", "--dagtest-report=out")
        finally:
            server.kill()

    assert row(done.stdout, "TOTAL") == ["5/5", "4/4", "100%"], done.stdout
    tests = json.loads((suite.root / "out/runs.json").read_text())["tests"]
    assert [(test["outcome"], len(test["runs"])) for test in tests] == [
        *[("passed", 1)] * 3,
        ("skipped", 0),
        ("failed", 1),
    ]
    assert tests[-1]["runs"][0]["tasks"]["pick"]["error"] == "OSError: disk full"
