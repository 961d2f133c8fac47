"""The SFTP and SSH stand-in, through the providers' operators, sensors, transfers and hooks."""

import json
import socket
import sys
import time
from datetime import UTC, datetime, timedelta

import pytest
from airflow.providers.amazon.aws.transfers.s3_to_sftp import S3ToSFTPOperator
from airflow.providers.amazon.aws.transfers.sftp_to_s3 import SFTPToS3Operator
from airflow.providers.sftp.hooks.sftp import SFTPHook
from airflow.providers.sftp.operators.sftp import SFTPOperator
from airflow.providers.sftp.sensors.sftp import SFTPSensor
from airflow.providers.ssh.operators.ssh import SSHOperator
from building import dag_of, new_dag

from dagtest import DagtestError, RunFailed

HOST = {"conn_type": "sftp", "host": "files.partner.example", "login": "us"}
CONNECTIONS = {
    "partner": HOST | {"password": "made-up"},
    "key_file": HOST | {"port": 2222, "extra": {"key_file": "/opt/keys/id_rsa"}},
    "key_text": HOST | {"conn_type": "ssh", "extra": {"private_key": "made-up"}},
    "other": HOST | {"host": "other.example"},
    "aws_default": {"conn_type": "aws"},
}


@pytest.fixture
def partner(repo):
    repo.write("fixtures/connections.yaml", json.dumps(CONNECTIONS))
    repo.write("fixtures/data/partner/out/orders.csv", "1,10\n")
    repo.write("fixtures/data/partner/in/.gitkeep", "")
    return repo.session.service("partner")


@pytest.mark.parametrize("deferrable", [False, True])
@pytest.mark.parametrize("conn_id", ["partner", "key_file", "key_text"])
def test_get_put_and_delete_whatever_the_credentials(repo, partner, conn_id, deferrable):
    common = {"ssh_conn_id": conn_id, "deferrable": deferrable}
    local = {"local_filepath": str(repo.root / "orders.csv")}
    with new_dag() as dag:
        (
            SFTPOperator(task_id="get", operation="get", remote_filepath="/out/orders.csv", **local, **common)
            >> SFTPOperator(task_id="put", operation="put", remote_filepath="in/copy.csv", **local, **common)
            >> SFTPOperator(task_id="delete", operation="delete", remote_filepath="/out/orders.csv", **common)
        )

    run = repo.run(dag)

    assert (partner.list(), partner.read("/in/copy.csv")) == (["/in/copy.csv"], b"1,10\n")
    assert [(each.task_id, str(each)) for each in run.effects] == [
        ("get", "sftp read /out/orders.csv"),
        ("put", "sftp write /in/copy.csv"),
        ("delete", "sftp delete /out/orders.csv"),
    ]
    assert "Starting SSH server" not in run["put"].log
    assert repo.session.service("other").list() == []
    repo.next_test()
    assert repo.session.service(conn_id).list("/out") == ["/out/orders.csv"]


@pytest.mark.parametrize("mode", [{}, {"mode": "reschedule"}, {"deferrable": True}], ids=str)
def test_a_sensor_waits_for_a_newer_file_on_the_runs_clock(repo, partner, mode):
    start = datetime(2025, 3, 1, 12, tzinfo=UTC)
    with new_dag() as dag:
        newer_than = start + timedelta(minutes=10)
        SFTPSensor(
            task_id="it",
            sftp_conn_id="partner",
            path="/out/orders.csv",
            newer_than=newer_than,
            poke_interval=1800,
            **mode,
        ) >> SFTPSensor(task_id="then", sftp_conn_id="partner", path="/out", file_pattern="*.csv", **mode)

    run = repo.run(dag, now=start, at={timedelta(minutes=100): lambda: partner.write("/out/orders.csv", "2")})

    assert round((run["then"].effects[0].at - start) / timedelta(hours=1), 1) == 2


def test_transfers_to_and_from_s3(repo, partner):
    common = {"s3_bucket": "lake", "s3_key": "orders.csv", "sftp_conn_id": "partner"}
    with new_dag() as dag:
        fetch = SFTPToS3Operator(task_id="fetch", sftp_path="/out/orders.csv", **common)
        fetch >> S3ToSFTPOperator(task_id="back", sftp_path="/in/back.csv", **common)

    repo.run(dag)

    assert repo.session.service("aws_default").read("lake/orders.csv") == partner.read("/in/back.csv") == b"1,10\n"
    assert SFTPHook("partner").list_directory("/in") == ["back.csv"]


def test_paths_stay_in_the_folder_and_a_missing_one_is_explained(repo, partner):
    def tidy():
        with SFTPHook("partner").get_managed_conn() as sftp:
            sftp.rename("/out/orders.csv", "../../../moved.csv")
            return sorted(sftp.listdir("/../.."))

    run = repo.run(dag_of(tidy))

    assert run["it"].output == ["in", "moved.csv", "out"]
    assert [str(each) for each in run.effects][:2] == ["sftp delete /out/orders.csv", "sftp write /moved.csv"]
    with pytest.raises(RunFailed, match=r"No such file: /nowhere/a\. .*fixtures/data"):
        repo.run(dag_of(lambda: SFTPHook("partner").store_file("/nowhere/a", __file__)))
    with pytest.raises(DagtestError, match="no symbolic links"):
        repo.run(dag_of(lambda: SFTPHook("partner").get_conn().symlink("/", "/up")), check=False)
    with pytest.raises(DagtestError, match=r"Did you mean '/moved\.csv'"):
        partner.read("/move.csv")


def test_a_command_is_never_run(repo, partner):
    with new_dag() as dag:
        SSHOperator(task_id="it", ssh_conn_id="key_text", command=f"touch {repo.root}/{{{{ ds }}}}")

    with pytest.raises(DagtestError, match=r"never runs an SSH command.*stubs"):
        repo.run(dag, logical_date="2025-03-01", check=False)
    [effect] = repo.run(dag, logical_date="2025-03-01", stubs={"it": ""}).effects

    assert str(effect) == "sftp start files.partner.example"
    assert effect.detail == {"command": f"touch {repo.root}/2025-03-01"}
    assert not (repo.root / "2025-03-01").exists()


def test_an_allowed_host_wins(repo):
    with socket.socket() as closed:
        closed.bind(("127.0.0.1", 0))
        port = closed.getsockname()[1]
        repo.settings["dagtest_allow_hosts"] = [f"127.0.0.1:{port}"]
        connections = {"local": HOST | {"host": "127.0.0.1", "port": port}}

        with pytest.raises(RunFailed, match=f"Unable to connect to port {port}"):
            repo.run(dag_of(lambda: SFTPHook("local").get_conn()), connections=connections)


def test_a_missing_extra_gives_the_command(repo, partner, monkeypatch):
    monkeypatch.setitem(sys.modules, "asyncssh", None)

    with pytest.raises(DagtestError, match=r"pip install 'dagtest\[sftp\]'"):
        repo.run(dag_of(lambda: SFTPHook("partner").get_conn()), check=False)


def test_a_long_transfer_does_not_look_like_a_hang(repo, partner):
    def poll():
        with SFTPHook("partner").get_managed_conn() as sftp:
            until = time.clock_gettime(time.CLOCK_MONOTONIC) + 1.5
            while time.clock_gettime(time.CLOCK_MONOTONIC) < until:
                sftp.stat("/out")
        return "done"

    assert repo.run(dag_of(poll, execution_timeout=timedelta(hours=1)))["it"].output == "done"
