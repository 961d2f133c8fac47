"""Recording, replay and the guard, through real runs, pytest and the command."""

import dataclasses
import glob
import json
import os
import shutil
import subprocess
import tempfile
from pathlib import Path

import pytest
from network import listening, recording, serving

from dagtest import DagtestError

SECRET = "Zq1x/real secret"

FETCH = """
    import requests
    from airflow.providers.common.compat.sdk import BaseHook
    from airflow.providers.http.operators.http import HttpOperator

    LABEL = requests.get("URL/label").text

    with DAG("d", start_date=datetime(2024, 1, 1), schedule=None):
        HttpOperator(task_id="plain", http_conn_id="api", method="GET", endpoint="a", log_response=True)
        HttpOperator(task_id="deferred", http_conn_id="api", endpoint="b", data={"n": 1}, deferrable=True)

        @task
        def sign_in():
            password = BaseHook.get_connection("api").password
            token = requests.post("URL/token", {"p": password}).json()["access_token"]
            print("got", token, "for", Variable.get("team"))
            return LABEL + requests.get(f"URL/a?t={token}").text[:3]

        sign_in()
"""
TESTS = """
    import pytest

    @pytest.mark.parametrize("n", range(3))
    def test_d(run_dag, n):
        run = run_dag("d")
        assert (run["deferred"].output, run["sign_in"].output) == ("second", "parsed:you")
        assert [request.status for request in run["deferred"].requests] == [200]
"""
ROUTES = {
    "/label": (200, [], b"parsed:"),
    "/a": (200, [], f"you sent {SECRET}".encode()),
    "/b": (200, [], b"second"),
    "/token": (200, [], {"access_token": "Zq2x-issued-token"}),
}


def prepare(repo, server):
    """Gives the shell's real values."""
    connection = {"conn_type": "http", "host": "127.0.0.1", "port": server.server_port, "login": "me"}
    repo.dag("d", FETCH.replace("URL", server.url))
    repo.write("tests/test_d.py", TESTS)
    repo.write("fixtures/connections.yaml", json.dumps({"api": connection | {"password": "placeholder"}}))
    repo.write("fixtures/variables.yaml", "team: test")
    return {"AIRFLOW_CONN_API": json.dumps(connection | {"password": SECRET}), "AIRFLOW_VAR_TEAM": "data"}


def test_pytest_records_once_and_replays_without_server_or_secret(repo):
    with serving(ROUTES) as server:
        done = repo.pytest("--dagtest-record", "-rA", env=prepare(repo, server))

    assert done.returncode == 0, done.stdout
    assert sorted(path.partition("?")[0] for path in server.seen) == ["/a", "/a", "/b", "/label", "/token"]
    assert "Recording fixtures/http/d/default.yaml" in done.stdout
    assert "Variable 'team' is 'data' in the shell but 'test' in fixtures/" in done.stdout
    assert "Zq" not in done.stdout + recording(repo.root / "fixtures").read_text()
    run = repo.run("d")
    assert (run["plain"].output, run["deferred"].output) == ("you sent REDACTED", "second")
    assert f"recorded_at: {run.started:%Y-%m-%dT%H:%M:%SZ}" in recording(repo.root / "fixtures").read_text()


@pytest.mark.any_airflow
def test_xdist_workers_renew_a_file_once_and_a_failing_test_never(repo):
    path = recording(repo.root / "fixtures", old := "recorded_at: 2025-01-01\nexchanges: []\n")
    with serving(ROUTES | {"/b": (200, [], b"wrong")}) as server:
        shell = prepare(repo, server)
        failed = repo.pytest("--dagtest-record=all", "-x", env=shell)
        assert (failed.returncode, path.read_text()) == (1, old), failed.stdout
        assert "Zq" not in failed.stdout
        server.routes, server.seen = ROUTES, []
        done = repo.pytest("--dagtest-record=all", "-n2", env=shell)

    assert done.returncode == 0, done.stdout
    assert server.seen.count("/token") == 1
    assert "Recording fixtures/http/d/default.yaml" in done.stdout


@pytest.mark.any_airflow
def test_the_command_records_under_a_name(repo):
    with serving(ROUTES) as server:
        done = repo.python("-m", "dagtest", "run", "d", "--record", "happy", env=prepare(repo, server))

    assert done.returncode == 0, done.stdout
    assert "got REDACTED for data" in done.stdout
    assert "Zq" not in done.stdout
    assert repo.run("d", recording="happy")["sign_in"].output == "parsed:you"


def test_what_a_task_or_its_child_swallows_still_fails_the_test(repo):
    with listening() as web, listening() as child:
        repo.dag(
            "d",
            f"""
            import contextlib, requests
            from airflow.providers.standard.operators.bash import BashOperator

            with DAG("d", start_date=datetime(2024, 1, 1), schedule=None):
                BashOperator(task_id="curl", bash_command="curl -sm1 {child.address} || echo fine", env={{}})

                @task
                def careless():
                    with contextlib.suppress(Exception):
                        requests.get("http://{web.address}/x?token=abc")

                careless()
            """,
        )
        with pytest.raises(DagtestError) as caught:
            repo.run("d", check=False)
        assert (web.was_reached(), child.was_reached()) == (False, False)

    assert f"task 'curl' of DAG 'd' tried to reach {child.address} through a child process" in str(caught.value)
    assert "task 'careless' of DAG 'd' made a request that has no reply" in str(caught.value)
    assert f"GET http://{web.address}/x?token=REDACTED" in str(caught.value)


@pytest.fixture
def postgres():
    """The port of a PostgreSQL server of this test's own."""
    initdb = shutil.which("initdb") or max(glob.glob("/usr/lib/postgresql/*/bin/initdb"), default=None)  # noqa: PTH207
    if not initdb:
        pytest.skip("PostgreSQL is not installed")
    with listening() as free, tempfile.TemporaryDirectory() as folder:
        user = "nobody" if os.getuid() == 0 else None  # It refuses to run as root.
        shutil.chown(folder, user or os.getuid())

        def call(program, *args):
            command = [Path(initdb).with_name(program), "-D", f"{folder}/data", *args]
            subprocess.run(command, user=user, cwd=folder, check=True, stdout=subprocess.DEVNULL)

        call("initdb", "--no-sync", "--auth=trust", "--username=tester")
        free.close()
        call("pg_ctl", "start", "-l", "log", "-o", f"-h 127.0.0.1 -p {free.port} -k {folder}")
        yield free.port
        call("pg_ctl", "stop", "--mode=immediate")


def test_postgres_is_stopped_unless_its_host_is_allowed(repo, postgres):
    repo.dag(
        "d",
        """
        from airflow.providers.postgres.hooks.postgres import PostgresHook

        with DAG("d", start_date=datetime(2024, 1, 1), schedule=None):
            @task
            def where():
                return PostgresHook.get_connection("db").port

            @task
            def query():
                return PostgresHook("db").get_first("select 6 * 7")[0]

            where() >> query()
        """,
    )
    connections = {"db": f"generic://tester@127.0.0.1:{postgres}/postgres"}  # A type that has no stand-in.

    assert repo.run("d", connections=connections, stubs={"query": 0})["where"].output == postgres
    with pytest.raises(DagtestError, match=f"task 'query' of DAG 'd' tried to reach 127.0.0.1:{postgres} through psy"):
        repo.run("d", connections=connections)
    repo.session.project = dataclasses.replace(repo.session.project, allow_hosts=(f"localhost:{postgres}",))
    assert repo.run("d", connections=connections)["query"].output == 42
    assert repo.run("d", connections={"db": connections["db"].replace("generic", "postgres")})["query"].output == 42
