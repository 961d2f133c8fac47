"""The AWS stand-in, through the Amazon provider and the clients that DAGs use."""

import io
import json
import os
import subprocess
import sys
import time
import urllib.request
from datetime import UTC, datetime, timedelta

import boto3
import httpx
import pytest
import requests
import s3fs
from airflow.providers.amazon.aws.hooks.s3 import S3Hook
from airflow.providers.amazon.aws.operators import s3
from airflow.providers.amazon.aws.operators.athena import AthenaOperator
from airflow.providers.amazon.aws.operators.glue import GlueJobOperator
from airflow.providers.amazon.aws.operators.lambda_function import LambdaInvokeFunctionOperator
from airflow.providers.amazon.aws.operators.sns import SnsPublishOperator
from airflow.providers.amazon.aws.operators.sqs import SqsPublishOperator
from airflow.providers.amazon.aws.sensors.s3 import S3KeySensor
from airflow.providers.amazon.aws.sensors.sqs import SqsSensor
from airflow.providers.amazon.aws.transfers.local_to_s3 import LocalFilesystemToS3Operator
from building import AIRFLOW_3, HOUR, dag_of, new_dag, task
from network import serving

from dagtest import DagtestError, RunFailed

CONNECTIONS = {
    "aws_default": {"conn_type": "aws"},
    "lake": {
        "conn_type": "aws",
        "login": "AKIAEXAMPLE",
        "password": "a/secret+key",
        "extra": {"region_name": "eu-west-1"},
    },
    "minio": {"conn_type": "aws", "extra": {"endpoint_url": "http://minio.corp.example:9000"}},
    "virtual": {
        "conn_type": "aws",
        "extra": {"endpoint_url": "https://store.example", "config_kwargs": {"s3": {"addressing_style": "virtual"}}},
    },
    "role": {"conn_type": "aws", "extra": {"role_arn": "arn:aws:iam::999999999999:role/etl"}},
    "profile": {"conn_type": "aws", "extra": {"profile_name": "production"}},
    "anonymous": {"conn_type": "aws", "extra": {"config_kwargs": {"signature_version": "unsigned"}}},
}


@pytest.fixture
def lake(repo):
    repo.write("fixtures/connections.yaml", json.dumps(CONNECTIONS))
    repo.write("fixtures/data/lake/raw/orders/1.csv", "id,total\n1,10\n")
    repo.write("fixtures/data/lake/raw/empty/.gitkeep", "")
    return repo.session.service("lake")


def effects(run):
    return [str(each) for each in run.effects]


def test_operators_work_on_the_fixtures_and_each_test_starts_from_them(repo, lake):
    local = repo.write("report.txt", "fine")
    with new_dag() as dag:
        (
            s3.S3CreateBucketOperator(task_id="bucket", bucket_name="clean")
            >> s3.S3CreateObjectOperator(task_id="create", s3_key="s3://clean/a b+ü%20.txt", data="é")
            >> s3.S3CopyObjectOperator(
                task_id="copy", source_bucket_key="s3://raw/orders/1.csv", dest_bucket_key="s3://archive/1.csv"
            )
            >> LocalFilesystemToS3Operator(task_id="up", filename=str(local), dest_key="s3://clean/r", replace=True)
            >> s3.S3DeleteObjectsOperator(task_id="delete", bucket="raw", keys=["orders/1.csv"])
            >> s3.S3ListOperator(task_id="list", bucket="clean", prefix="a")
        )

    run = repo.run(dag)

    assert run["list"].output == ["a b+ü%20.txt"]
    assert lake.snapshot() == {
        "archive/1.csv": b"id,total\n1,10\n",
        "clean/a b+ü%20.txt": "é".encode(),
        "clean/r": b"fine",
    }
    assert effects(run["copy"]) == ["s3 read raw/orders/1.csv", "s3 write archive/1.csv"]
    assert effects(run["delete"]) == ["s3 delete raw/orders/1.csv"]
    assert effects(run["list"]) == ["s3 read clean/a"]
    assert run.requests == []
    repo.next_test()
    assert repo.session.service("minio").list() == ["raw/orders/1.csv"]


@pytest.mark.parametrize("conn_id", CONNECTIONS)
def test_every_kind_of_connection_reaches_the_one_account(repo, lake, conn_id, monkeypatch):
    monkeypatch.setenv("AWS_PROFILE", "the-developers-own")

    def copy():
        hook = S3Hook(conn_id)
        hook.load_string(hook.read_key("orders/1.csv", "raw").upper(), "x/y.csv", "my.dotted.bucket")

    run = repo.run(dag_of(copy))

    assert lake.read("my.dotted.bucket/x/y.csv") == b"ID,TOTAL\n1,10\n"
    assert effects(run)[0] == "s3 read raw/orders/1.csv"
    assert effects(run)[-1] == "s3 write my.dotted.bucket/x/y.csv"


@pytest.mark.parametrize("mode", [{}, {"mode": "reschedule"}, {"deferrable": True}], ids=str)
def test_a_sensor_waits_on_the_runs_clock(repo, lake, mode):
    with new_dag() as dag:
        S3KeySensor(task_id="wait", bucket_key="s3://raw/late.csv", aws_conn_id="lake", poke_interval=1800, **mode)

    run = repo.run(dag, at={timedelta(minutes=100): lambda: lake.write("raw/late.csv", "1")})

    first, *_, last = run["wait"].effects
    assert round((last.at - first.at) / HOUR, 1) == 2


def test_a_large_file_goes_in_parts_and_threads_as_one_effect(repo, lake):
    data = os.urandom(20 * 2**20)

    def there_and_back():
        client, back = boto3.client("s3"), io.BytesIO()
        client.upload_fileobj(io.BytesIO(data), "big", "file")
        client.download_fileobj("big", "file", back)
        return back.getvalue() == data

    run = repo.run(dag_of(there_and_back))

    assert run["it"].output is True
    assert effects(run) == ["s3 write big/file", "s3 read big/file"]


def test_pandas_and_object_storage_paths(repo, lake):
    def convert(idle):
        import pandas as pd

        path = sys.modules["airflow.sdk"] if AIRFLOW_3 else __import__("airflow.io.path", fromlist=["*"])
        began = time.time()
        pd.read_csv("s3://raw/orders/1.csv").to_parquet("s3://raw/1.parquet")
        subprocess.run(["/bin/sleep", idle], check=True)  # fsspec's thread must not take this for a wait.
        pd.read_parquet("s3://raw/1.parquet").to_json("s3://clean/1.json", orient="records")
        time.sleep(60)
        folder = path.ObjectStoragePath("s3://lake@clean/")
        (folder / "copy").write_bytes((folder / "1.json").read_bytes())
        return sorted(each.name for each in folder.iterdir()), time.time() - began < 100

    for idle in ("2.5", "0"):  # The second run meets the first one's thread and caches.
        assert list(repo.run(dag_of(lambda idle=idle: convert(idle)))["it"].output) == [["1.json", "copy"], True]
        assert repo.session.service("lake").read("clean/copy") == b'[{"id":1,"total":10}]'
        repo.next_test()


def test_objects_are_dated_by_the_runs_clock(repo, lake):
    def dates():
        S3Hook().load_string("", "new", "raw")
        return {str(each["LastModified"].date()) for each in S3Hook().iter_file_metadata("", "raw")}.pop()

    assert repo.run(dag_of(dates), now=datetime(2025, 3, 1, 12, tzinfo=UTC))["it"].output == "2025-03-01"


def test_a_missing_object_fails_as_in_production(repo, lake):
    with pytest.raises(RunFailed, match="404"):
        repo.run(dag_of(lambda: S3Hook().read_key("nothing", "raw")))
    with pytest.raises(DagtestError, match=r"Did you mean 'raw/orders/1\.csv'"):
        lake.read("raw/orders/2.csv")
    with pytest.raises(DagtestError, match="bucket/key"):
        lake.write("only-a-bucket", "")


def test_the_test_can_use_hooks_and_other_services(repo, lake):
    queue = boto3.client("sqs", "us-east-1", aws_access_key_id="a", aws_secret_access_key="b").create_queue(
        QueueName="q"
    )
    with new_dag() as dag:
        send = SqsPublishOperator(task_id="send", sqs_queue=queue["QueueUrl"], message_content="hello")
        send >> SqsSensor(task_id="get", sqs_queue=queue["QueueUrl"], deferrable=True)

    run = repo.run(dag)

    assert effects(run["send"]) == ["sqs send SendMessage"]
    assert run["get"].xcoms["messages"][0]["Body"] == "hello"
    assert S3Hook("lake").list_keys("raw") == ["orders/1.csv"]


def test_a_missing_resource_says_that_the_stand_in_starts_empty(repo, lake):
    with new_dag() as dag:
        SnsPublishOperator(task_id="it", target_arn="arn:aws:sns:us-east-1:123456789012:alerts", message="x")

    with pytest.raises(RunFailed, match="starts empty"):
        repo.run(dag)


@pytest.mark.parametrize(
    ("operator", "arguments", "named"),
    [
        (AthenaOperator, {"query": "selec", "database": "d", "output_location": "s3://out/"}, "StartQueryExecution"),
        (LambdaInvokeFunctionOperator, {"function_name": "f"}, "lambda"),
        (
            GlueJobOperator,
            {"job_name": "j", "iam_role_arn": "arn:r", "script_location": "s3://etl/j.py"},
            "StartJobRun",
        ),
    ],
)
def test_what_moto_only_pretends_is_refused(repo, lake, operator, arguments, named):
    with new_dag() as dag:
        operator(task_id="it", **arguments)

    with pytest.raises(DagtestError, match=f"(?s)aws stand-in cannot do .*{named}.*stubs"):
        repo.run(dag, check=False)


def test_moto_does_not_call_out(repo, lake):
    def publish():
        sns = boto3.client("sns")
        topic = sns.create_topic(Name="t")["TopicArn"]
        sns.subscribe(TopicArn=topic, Protocol="http", Endpoint="http://subscriber.invalid/")
        sns.publish(TopicArn=topic, Message="x")

    with pytest.raises(DagtestError, match=r"does not deliver to subscriber\.invalid"):
        repo.run(dag_of(publish))


def test_a_recorded_reply_and_a_users_mock_win(repo, lake):
    from moto import mock_aws

    repo.write(
        "fixtures/http/sample/default.yaml",
        """
        version: 1
        exchanges:
          - request: {method: GET, url: "https://raw.s3.amazonaws.com/orders/1.csv"}
            response: {status: 200, text: recorded}
        """,
    )
    dag = dag_of(lambda: S3Hook().conn.get_object(Bucket="raw", Key="orders/1.csv")["Body"].read().decode())
    assert repo.run(dag)["it"].output == "recorded"

    with mock_aws(), pytest.raises(RunFailed, match="NoSuchBucket"):
        repo.run(dag)


def test_a_missing_extra_gives_the_command(repo, lake, monkeypatch):
    with monkeypatch.context() as patch:
        patch.setitem(sys.modules, "moto.s3.models", None)
        with pytest.raises(DagtestError, match=r"pip install 'dagtest\[aws\]'"):
            repo.run(dag_of(lambda: S3Hook().list_keys("raw")), check=False)


def test_a_later_task_sees_what_was_written_since_s3fs_listed(repo, lake):
    def listing():
        return sorted(s3fs.S3FileSystem().ls("raw/orders"))

    with new_dag() as dag:
        write = s3.S3CreateObjectOperator(task_id="write", s3_key="s3://raw/orders/2.csv", data="")
        task(task_id="before")(listing)() >> write >> task(task_id="after")(listing)()

    assert repo.run(dag)["after"].output == ["raw/orders/1.csv", "raw/orders/2.csv"]


def test_a_fixture_outside_any_bucket_is_named(repo, lake):
    repo.write("fixtures/data/lake/orders.csv", "")
    repo.next_test()

    with pytest.raises(DagtestError, match=r"not 'orders\.csv' in fixtures/data/lake"):
        repo.run(dag_of(lambda: S3Hook().list_keys("raw")), check=False)


def test_an_allowed_endpoint_and_the_tests_other_requests_go_out(repo):
    with serving({"/raw/a": (200, [], b"real")}) as server:
        repo.settings["dagtest_allow_hosts"] = [server.address]
        local = {"local": {"conn_type": "aws", "extra": {"endpoint_url": server.url}}}
        dag = dag_of(lambda: S3Hook("local").conn.get_object(Bucket="raw", Key="a")["Body"].read().decode())

        assert repo.run(dag, connections=local)["it"].output == "real"
        assert repo.session.service("local").list() == []
        url = f"{server.url}/raw/a"
        assert requests.get(url).content == httpx.get(url).content == urllib.request.urlopen(url).read() == b"real"


@pytest.mark.parametrize("path", ["raw/deleted", "raw/never", "elsewhere/a", "raw"])
def test_only_an_object_that_is_there_can_be_read(lake, path):
    client = S3Hook("lake").get_conn()
    client.put_bucket_versioning(Bucket="raw", VersioningConfiguration={"Status": "Enabled"})
    lake.write("raw/deleted", "a")
    client.delete_object(Bucket="raw", Key="deleted")

    with pytest.raises(DagtestError, match="There is no object"):
        lake.read(path)
