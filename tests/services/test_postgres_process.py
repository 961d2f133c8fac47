"""The server's life: each way of running gets one, nobody else gets in, and nothing is left."""

import os
import re
import signal
import subprocess
import sys
import time
from pathlib import Path

import pytest

DAG = """
from airflow.providers.postgres.hooks.postgres import PostgresHook

with DAG("count", schedule=None, start_date=datetime(2025, 1, 1)) as counting:

    @task
    def add():
        hook = PostgresHook("warehouse")
        hook.run("insert into visits values (1)")
        assert hook.get_first("select count(*) from visits")[0] == 1

    add()
"""
TESTS = """
import pathlib, time, pytest
from dagtest.sandbox.own_work import own_sockets

@pytest.mark.parametrize("_", range(4))
def test_fresh(run_dag, _):
    run_dag("count")

def test_hang(run_dag, services):
    run_dag("count")
    relay = pathlib.Path(next(iter(own_sockets))).parents[1]
    print("ready", services["warehouse"].server.folder, relay, flush=True)
    time.sleep(60)
"""


@pytest.fixture
def project(repo):
    repo.write("fixtures/connections.yaml", "warehouse: postgres://etl@db.corp.example/dwh")
    repo.write("fixtures/data/warehouse/schema.sql", "create table visits (id int)")
    repo.write("test_it.py", TESTS)
    repo.dag("count", DAG)
    return repo


def started(project, *command):
    env = {name: value for name, value in os.environ.items() if not name.startswith(("AIRFLOW_", "PYTEST_"))}
    options = {"cwd": project.root, "env": env, "stdout": subprocess.PIPE, "text": True, "process_group": 0}
    return subprocess.Popen([sys.executable, "-m", *command], **options)


def test_each_xdist_worker_has_its_own(project):
    done = project.pytest("-n", "2", "-k", "fresh")

    assert "4 passed" in done.stdout, done.stdout


def test_each_round_of_watch_has_its_own(project):
    with started(project, "dagtest", "watch", "-q", "-k", "fresh") as watch:
        try:
            verdicts = (line for line in watch.stdout if re.search(r" in [\d.]+s", line))
            assert next(verdicts).startswith("4 passed")
            project.write("fixtures/data/warehouse/visits.csv", "id\n1\n")
            assert next(verdicts).startswith("4 failed")
        finally:
            watch.terminate()


# A suite that is started in the background ignores Ctrl-C, and so would the processes that its tests interrupt.
signal.signal(signal.SIGINT, signal.default_int_handler)


@pytest.mark.parametrize("ending", [signal.SIGINT, signal.SIGKILL], ids=["ctrl-c", "kill-9"])
def test_it_is_private_and_nothing_is_left(project, ending):
    with started(project, "pytest", "-qs", "-k", "hang") as run:
        try:
            folders = [Path(each) for each in next(line for line in run.stdout if "ready" in line).split()[-2:]]
            server = int((folders[0] / "data/postmaster.pid").read_text().split()[0])
            assert [folder.stat().st_mode & 0o777 for folder in folders] == [0o700, 0o700]
            assert "listen_addresses=\0" in Path(f"/proc/{server}/cmdline").read_text().replace('"', "")
        finally:
            os.killpg(run.pid, ending)
    give_up = time.monotonic() + 10
    while (left := [*filter(Path.exists, [*folders, Path(f"/proc/{server}")])]) and time.monotonic() < give_up:
        time.sleep(0.02)

    assert left == []
