"""One test with PostgreSQL and S3, three ways: on dagtest's stand-ins, with neither service, and with both by hand."""

import itertools
import os
import shutil
import statistics
from pathlib import Path

TESTS = 30

DAG_FILE = """\
from datetime import datetime

from airflow.providers.amazon.aws.hooks.s3 import S3Hook
from airflow.providers.common.compat.sdk import DAG, task
from airflow.providers.postgres.hooks.postgres import PostgresHook

with DAG("load", start_date=datetime(2025, 1, 1), schedule="@daily", catchup=False):

    @task
    def extract():
        return {extract}

    @task
    def insert(text):
        {insert}

    insert(extract())
"""
REAL_WORK = {
    "extract": 'S3Hook("lake").read_key("s3://raw/order.txt")',
    "insert": 'PostgresHook("warehouse").run("insert into orders values (%s)", parameters=[int(text)])',
}
SCHEMA = "create table orders (id int primary key); insert into orders values (1);"
CONNECTIONS = "lake: aws://key:secret@\nwarehouse: postgres://etl@db.example.com/shop\n"

TEST_FILE = """\
import pytest


@pytest.mark.parametrize("_", range({tests}))
def test_load(_, run_dag, {fixtures}):
    run = run_dag("load", {options})
    assert {claim}
"""

# From the start of one test to the start of the next, so that work in the background counts too.
STOPWATCH = """\
import time


def pytest_runtest_logstart():
    with open("starts", "a") as file:
        print(time.perf_counter(), file=file)
"""

# The fastest that we could make it: one server, a template database, no fsync, and moto in the process.
BY_HAND = """
import pathlib

import boto3
import moto
import pytest
from pytest_postgresql import factories

server = factories.postgresql_proc(
    load=[pathlib.Path("schema.sql")], executable={pg_ctl!r}, postgres_options="-c fsync=off -c full_page_writes=off"
)
database = factories.postgresql("server")


@pytest.fixture
def connections(database):
    with moto.mock_aws():
        s3 = boto3.client("s3", region_name="us-east-1")
        s3.create_bucket(Bucket="raw")
        s3.put_object(Bucket="raw", Key="order.txt", Body="2")
        info = database.info
        yield {{"lake": "aws://key:secret@", "warehouse": f"postgres://{{info.user}}@127.0.0.1:{{info.port}}/{{info.dbname}}"}}
"""


def _job(workshop, dag, test, files):
    job = workshop.job("dagtest", [])
    own = {"dags/load.py": DAG_FILE.format(**dag), "tests/test_runs.py": TEST_FILE.format(tests=TESTS, **test)}
    for name, text in (own | {"conftest.py": STOPWATCH} | files).items():
        (job.folder / name).parent.mkdir(parents=True, exist_ok=True)
        (job.folder / name).write_text(text)
    return job


def twin(workshop):
    test = {"fixtures": "", "options": "", "claim": 'run["insert"].output == 2'}
    return _job(workshop, {"extract": '"2"', "insert": "return int(text)"}, test, {})


def on_stand_ins(workshop):
    claim = 'len(services["warehouse"].rows("select id from orders")) == 2'
    files = {"connections.yaml": CONNECTIONS, "data/warehouse/schema.sql": SCHEMA, "data/lake/raw/order.txt": "2"}
    test = {"fixtures": "services", "options": "", "claim": claim}
    return _job(workshop, REAL_WORK, test, {f"fixtures/{name}": text for name, text in files.items()})


def by_hand(workshop):
    from dagtest.services.postgres.server import find_programs

    pg_ctl = find_programs() / "pg_ctl"
    claim = 'len(database.execute("select id from orders").fetchall()) == 2'
    test = {"fixtures": "database, connections", "options": "connections=connections", "claim": claim}
    settings = "[pytest]\ndagtest_allow_hosts = 127.0.0.1\n"
    files = {
        "conftest.py": STOPWATCH + BY_HAND.format(pg_ctl=str(pg_ctl)),
        "schema.sql": SCHEMA,
        "pytest.ini": settings,
    }
    job = _job(workshop, REAL_WORK, test, files)
    job.env["PYTHONPATH"] = str(workshop.installed_beside("pytest-postgresql==11.0.0", "mirakuru", "port-for"))
    job.env["PYTEST_PLUGINS"] += ",pytest_postgresql.plugin"
    if os.geteuid() == 0:  # PostgreSQL refuses root, so the whole test process passes for another user.
        job.prefix = [shutil.which("unshare"), "--user", "--map-user=65534", "--map-group=65534"]
    return job


def seconds_per_test(job):
    """For the first test, and the mean for the later ones."""
    log = Path(job.folder, "starts")
    log.unlink(missing_ok=True)
    job.measure()
    starts = [float(line) for line in log.read_text().split()]
    return starts[1] - starts[0], statistics.mean(b - a for a, b in itertools.pairwise(starts[1:]))
