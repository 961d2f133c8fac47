"""The coverage and report flags, on real runs."""

import gzip
import json
import re
import socket
import subprocess
import sys
import threading
import urllib.request
from http.server import BaseHTTPRequestHandler, HTTPServer

import pytest
import requests
import responses
import reviewed
from building import boom, dag_of, new_dag, task
from building import done as step

from dagtest.report.records import Recorder

TOKEN = b'{"access_token": "Zq7-issued-8h2k"}'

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


def recorded(repo, dag, **options):
    run = repo.run(dag, check=False, **options)
    return Recorder(repo.session.scrubber, repo.root).test("it", "passed", "", [run])["runs"]


@pytest.mark.filterwarnings("ignore:.*is deprecated")
def test_a_record_has_the_conf_groups_tries_and_names_of_instances(repo):
    repo.write("dags/orders.py", reviewed.FILES["dags/orders.py"])
    repo.write("fixtures/http/orders/default.yaml", json.dumps(reviewed.RECORDING))

    [run] = recorded(repo, "orders", conf={"day": 1}, variables={"api_token": reviewed.SECRET})

    tasks = run["tasks"]
    assert run["conf"] == {"day": 1}
    assert run["shape"]["tasks"]["extract.clean.dedupe"]["groups"] == ["extract", "extract.clean"]
    assert [each["map_name"] for each in tasks["load"]["instances"]] == ["europe", "asia", "REDACTED", reviewed.HOSTILE]
    assert [(each["state"], each["error"], each["log"][:14]) for each in tasks["extract.fetch"]["attempts"]] == [
        ("failed", "ConnectionError: refusal 1 of REDACTED", "asking, time 1"),
        ("failed", "ConnectionError: refusal 2 of REDACTED", "asking, time 2"),
        ("success", None, "asking, time 3"),
    ]
    assert tasks["audit"]["reason"] == "It skipped itself. nothing to audit for REDACTED"
    assert "Zq7" not in json.dumps(run)


def test_each_triggered_run_names_its_own_parent_and_conf(repo):
    repo.write("dags/others.py", reviewed.FILES["dags/others.py"].replace("=next_one", "=next_one, conf={'by': name}"))

    assert [(run["dag_id"], run["triggered_by"], run["parent"], run["conf"]) for run in recorded(repo, "first")] == [
        ("first", None, None, {}),
        ("second", "first", 0, {"by": "first"}),
        ("third", "second", 1, {"by": "second"}),
    ]


def test_a_record_says_why_a_task_did_not_run(repo):
    with new_dag() as dag:
        task.branch(task_id="pick")(lambda: "left")() >> [step("left")(), right := step("right")()]
        right >> step("after")()
        task.short_circuit(task_id="gate")(lambda: False)() >> step("near")() >> step("far")()
        boom()() >> step("blocked")()
        task(task_id="each")(lambda n: n).expand(n=task(task_id="none")(lambda: [])())

    [run] = recorded(repo, dag)

    assert {name: each["reason"] for name, each in run["tasks"].items() if each["reason"]} == {
        "right": "The branch pick chose left.",
        "after": "Its trigger rule is all_success. Upstream, right is skipped.",
        "near": "gate short-circuited, and skipped it.",
        "far": "gate short-circuited, and skipped it.",
        "blocked": "Its trigger rule is all_success. Upstream, boom is failed.",
        "each": "It was mapped over nothing.",
    }


class Replies(BaseHTTPRequestHandler):
    def do_GET(self):
        body = {"/big": b"x" * 300_000, "/long": b"y " * 6000, "/binary": b"\xff\0"}.get(self.path, TOKEN)
        self.send_response(200)
        if self.path == "/packed":
            self.send_header("Content-Encoding", "gzip")
        else:
            self.send_header("Content-Length", str(len(body)))
        self.end_headers()
        self.wfile.write(gzip.compress(body) if self.path == "/packed" else body)


@pytest.mark.any_airflow
def test_a_record_has_the_replies_of_allowed_hosts_and_of_stubs(repo):
    def ask():
        urllib.request.urlopen(f"{url}/plain").read()
        urllib.request.urlopen(f"{url}/plain").read(25)
        for path in "plain", "packed", "big", "binary", "long":
            requests.get(f"{url}/{path}")
        with responses.RequestsMock() as stubs:
            stubs.get("https://example.com/", body=TOKEN)
            assert requests.get("https://example.com/").content == TOKEN

    with HTTPServer(("127.0.0.1", 0), Replies) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        url, repo.settings["dagtest_allow_hosts"] = f"http://127.0.0.1:{server.server_port}", ["127.0.0.1"]
        [run] = recorded(repo, dag_of(ask))
        server.shutdown()

    clean, left_out = '{"access_token": "REDACTED"}', "[Not shown: it is binary, over 256 KiB or not read to its end.]"
    assert [request["reply"] for request in run["tasks"]["it"]["requests"]] == [
        clean,
        left_out,
        *[clean] * 2,
        *[left_out] * 2,
        "y " * 5000 + "\n[and 2,000 more characters]",
        clean,
    ]


@pytest.mark.any_airflow
def test_the_report_of_a_command_says_why_nothing_ran(repo):
    repo.dag("broken", "1 / 0")

    repo.python("-m", "dagtest", "run", "dags/broken.py", "--report", "out")

    [test] = json.loads((repo.root / "out/runs.json").read_text())["tests"]
    assert (test["name"], test["outcome"]) == ("dagtest run dags/broken.py", "failed")
    assert "ZeroDivisionError" in test["message"]
