"""A live or recording run reaches the real service, which here is a loopback server, and no stand-in."""

import json
import socket

import pytest
from commands import run, write_files
from network import serving

DAG = """
from airflow.providers.amazon.aws.hooks.s3 import S3Hook
from airflow.providers.common.compat.sdk import DAG, task
from airflow.providers.postgres.hooks.postgres import PostgresHook

with DAG("reads", schedule=None):
    @task
    def bucket():
        return "the object is " + S3Hook("lake").get_conn().get_object(Bucket="raw", Key="a")["Body"].read().decode()

    @task
    def database():
        try:
            return f"the database gives {PostgresHook('db').get_first('select 1')[0]}"
        except Exception as error:
            return f"the database is closed: {'refused' in str(error)}"

    bucket(), database()
"""


@pytest.mark.parametrize(
    ("flags", "shown"),
    [
        ([], ["is a fixture", "gives 1"]),
        (["--live"], ["is real", "is closed: True"]),
        (["--record", "default"], ["is real", "tried to reach 127.0.0.1"]),  # Unless its host is allowed.
    ],
)
def test_who_answers(tmp_path, flags, shown):
    with serving({"/raw/a": (200, [], b"real")}) as server, socket.socket() as closed:
        closed.bind(("127.0.0.1", 0))
        lake = {"conn_type": "aws", "login": "dummy", "password": "dummy-secret", "extra": {"endpoint_url": server.url}}
        connections = {"lake": lake, "db": f"postgres://me@127.0.0.1:{closed.getsockname()[1]}/db"}
        files = {"fixtures/connections.yaml": json.dumps(connections), "fixtures/data/lake/raw/a": "a fixture"}
        write_files(tmp_path, files | {"dags/reads.py": DAG})

        code, output = run(tmp_path, "dagtest", "run", "reads", *flags)

    assert [each for each in shown if each in output] == shown, output
    assert code == ("--record" in flags)
    assert len(server.seen) == bool(flags)
