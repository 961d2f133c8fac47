import contextlib
import json
import os
import shutil
import subprocess
import sys

import pytest

DAG = """\
import time
from datetime import timedelta

from airflow.providers.common.compat.sdk import DAG, Variable, task

with DAG("counter", schedule=None):

    @task(retries=1, execution_timeout=timedelta(minutes=1))
    def count(ti=None):
        time.sleep(3600 if ti.try_number == 1 else 0)
        Variable.set("runs", str(int(Variable.get("runs", 0)) + 1))
        return Variable.get("runs")

    count()
"""
TESTS = """\
import os

import pytest

@pytest.mark.parametrize("n", range(4))
def test_same_dag_and_date(run_dag, record_property, n):
    task = run_dag("counter")["count"]
    assert (task.output, task.tries) == ("1", 2)
    record_property("worker", [os.getpid(), os.environ["AIRFLOW_HOME"], os.getcwd()])

def test_fails(run_dag):
    run_dag("counter", fail={"count": OSError("the disk is full")})
"""
CONFTEST = """\
import json, os

def pytest_runtest_logreport(report):
    if "PYTEST_XDIST_WORKER" not in os.environ and report.when == "call":
        for _, worker in report.user_properties:
            print("\\nworker", json.dumps(worker))
"""
# execnet's own socket server, on a free port that it prints first.
SERVER = """\
import sys
from execnet.gateway_base import get_execmodel
from execnet.script import socketserver

socketserver.execmodel = get_execmodel("thread")
server = socketserver.bind_and_listen(("127.0.0.1", 0), socketserver.execmodel)
print(server.getsockname()[1], flush=True)
socketserver.startserver(server)
"""


@pytest.fixture
def project(tmp_path):
    root = tmp_path / "project"
    (root / "dags").mkdir(parents=True)
    for name, text in {"dags/counter.py": DAG, "test_runs.py": TESTS, "conftest.py": CONFTEST}.items():
        (root / name).write_text(text)
    (root / "pytest.ini").write_text("[pytest]\ntestpaths = test_runs.py\n")
    return root


def clean_env():
    return {name: value for name, value in os.environ.items() if not name.startswith(("AIRFLOW", "PYTEST"))}


def workers_of_a_session(root, *args):
    """Checks the verdict, and gives each worker's process id, Airflow home and working folder."""
    command = [sys.executable, "-m", "pytest", "-q", *args]
    result = subprocess.run(command, cwd=root, env=clean_env(), capture_output=True, text=True, timeout=300)
    assert "1 failed, 4 passed" in result.stdout, result.stdout + result.stderr
    assert "OSError: the disk is full" in result.stdout
    return {tuple(json.loads(line[7:])) for line in result.stdout.splitlines() if line.startswith("worker [")}


def test_two_workers_share_nothing(project):
    first, second = workers_of_a_session(project, "-n", "2")
    assert first[0] != second[0]
    assert first[1] != second[1]


@pytest.mark.any_airflow
def test_remote_workers_over_the_socket_gateway(project, tmp_path):
    gateways, expected = [], set()
    with contextlib.ExitStack() as stack:
        for name in ("machine-1", "machine-2"):
            checkout = shutil.copytree(project, tmp_path / name)
            env = clean_env() | {"XDG_CACHE_HOME": str(tmp_path / f"{name}-cache")}
            server = subprocess.Popen([sys.executable, "-c", SERVER], cwd=tmp_path, env=env, stdout=subprocess.PIPE)
            stack.enter_context(server)
            stack.callback(server.terminate)
            gateways += ["--tx", f"socket=127.0.0.1:{int(server.stdout.readline())}//chdir={checkout}"]
            expected.add((server.pid, str(checkout.resolve())))

        workers = workers_of_a_session(project, "--dist", "load", *gateways)

    assert {(pid, folder) for pid, _, folder in workers} == expected
