"""The PostgreSQL stand-in, through the providers and the drivers that DAGs use."""

import asyncio
import json
import multiprocessing
import socket
import time
from datetime import UTC, date, datetime
from decimal import Decimal
from unittest import mock

import asyncpg
import pandas as pd
import psycopg
import psycopg2
import pytest
import sqlalchemy
from airflow.providers.common.sql.operators import sql as operators
from airflow.providers.common.sql.operators.generic_transfer import GenericTransfer
from airflow.providers.common.sql.sensors.sql import SqlSensor
from airflow.providers.postgres.hooks.postgres import PostgresHook
from building import HOUR, BashOperator, EmptyOperator, dag_of, new_dag, task

from dagtest import DagtestError, RunFailed
from dagtest.services.postgres import server

URL = "postgresql://etl:s3cret-word@db.corp.example:6432/dwh"
CONNECTIONS = {
    "warehouse": {"conn_type": "postgres", "host": "db.corp.example", "port": 6432, "schema": "dwh", "login": "etl"}
    | {"password": "s3cret-word", "extra": {"sslmode": "verify-full", "sslrootcert": "/etc/ca.pem"}},
    "reader": "postgres://reader:other-word@DB.corp.example:6432/dwh?channel_binding=require",
    "shop": "postgres://shop:shop-word@shop.corp.example/dwh",
}
SCHEMA = """
create table orders (id serial primary key, total numeric(8, 2), at timestamptz default now());
alter table orders owner to admin;
grant select on orders to analyst, "BI tool";
"""


@pytest.fixture
def db(repo):
    repo.write("fixtures/connections.yaml", json.dumps(CONNECTIONS))
    repo.write("fixtures/data/warehouse/schema.sql", SCHEMA)
    repo.write("fixtures/data/warehouse/orders.csv", "id,total\n1,10.00\n")
    return repo.session.service("warehouse")


def sql_dag(sql, conn_id="warehouse", **options):
    with new_dag() as dag:
        operators.SQLExecuteQueryOperator(task_id="it", conn_id=conn_id, sql=sql, **options)
    return dag


def ids(db):
    return [row["id"] for row in db.rows("select id from orders order by id")]


def test_operators_work_and_each_statement_is_an_effect(repo, db):
    with new_dag(default_args={"conn_id": "warehouse"}) as dag:
        script = "create table copy as select * from dwh.public.orders; -- ; it's\ndelete from copy where 'a;' = 'a;'"
        (
            operators.SQLExecuteQueryOperator(task_id="script", sql=script)
            >> operators.SQLExecuteQueryOperator(
                task_id="add", sql="insert into orders (total) values (%(total)s)", parameters={"total": 5}
            )
            >> operators.SQLValueCheckOperator(task_id="value", sql="select sum(total) from orders", pass_value=15)
            >> operators.SQLColumnCheckOperator(
                task_id="column", table="orders", column_mapping={"id": {"unique_check": {"equal_to": 0}}}
            )
            >> operators.BranchSQLOperator(
                task_id="branch", sql="select false", follow_task_ids_if_true=["yes"], follow_task_ids_if_false=["no"]
            )
            >> [EmptyOperator(task_id="yes"), EmptyOperator(task_id="no")]
        )
    run = repo.run(dag, now="2025-03-01T09:30Z")

    assert [(each.task_id, each.action, each.target) for each in run.effects] == [
        ("script", "write", "copy, dwh.public.orders"),
        ("script", "delete", "copy"),
        ("add", "write", "orders"),
        ("value", "read", "orders"),
        ("column", "read", "orders"),
        ("branch", "read", ""),
    ]
    assert run["value"].effects[0].detail == {"sql": "select sum(total) from orders"}
    assert run.states["yes"] == "skipped"
    assert db.rows("select id, total, at from orders where id = 2") == [
        {"id": 2, "total": Decimal(5), "at": run["add"].effects[0].at}
    ]
    assert run["add"].effects[0].at.date() == date(2025, 3, 1)


def test_each_test_starts_from_the_fixtures(repo, db):
    for change in ("drop table orders", "create role intruder", "create role intruder", "truncate orders", "select"):
        assert ids(repo.session.service("warehouse")) == [1]
        repo.run(sql_dag(change))
        repo.next_test()
    repo.write("fixtures/data/warehouse/orders.csv", "id\n7\n")

    assert ids(repo.session.service("warehouse")) == [7]


@pytest.mark.parametrize("page_size", [None, 1], ids=["plain", "deferred"])
def test_a_host_and_database_are_one_database(repo, db, page_size):
    with new_dag() as dag:
        GenericTransfer(
            task_id="copy",
            sql="select id from orders order by id",
            source_conn_id="reader",
            destination_conn_id="shop",
            destination_table="orders",
            preoperator="create table if not exists orders (id int)",
            page_size=page_size,
        )
    db.load("orders", [{"id": 2}])
    repo.run(dag)

    assert repo.session.service("shop").snapshot() == {"public.orders": [{"id": 1}, {"id": 2}]}


@pytest.mark.parametrize(
    "mode", [{}, {"mode": "reschedule"}, {"deferrable": True}], ids=["poke", "reschedule", "defer"]
)
def test_a_sensor_sees_a_late_row_and_the_clock(repo, db, mode):
    with new_dag(default_args={"conn_id": "warehouse", "poke_interval": 1800} | mode) as dag:
        row = SqlSensor(task_id="row", sql="select count(*) from orders where id = 2")
        row >> SqlSensor(task_id="time", sql="select current_date = '2025-03-02'")
    run = repo.run(dag, now="2025-03-01T21:00Z", at={HOUR: lambda: db.load("orders", [{"id": 2}])})

    assert 3 * HOUR <= run.elapsed < 4 * HOUR
    assert db.rows("select at from orders where id = 2") == [{"at": datetime(2025, 3, 1, 22, tzinfo=UTC)}]


def test_hooks_drivers_and_psql(repo, db, tmp_path):
    def in_fork():
        with psycopg.connect(URL) as connection:
            connection.execute("insert into orders values (10)")

    async def without_blocking():
        async with await psycopg.AsyncConnection.connect(URL) as first:
            await first.execute("insert into orders values (%s)", [8])
        second = await asyncpg.connect(URL)
        await second.execute("insert into orders values ($1)", 9)
        await second.close()

    def work():
        hook = PostgresHook("warehouse")
        hook.insert_rows("public.orders", [(1, 11), (2, 20)], ["id", "total"], replace=True)
        (tmp_path / "in").write_text("3\n")
        hook.copy_expert("copy orders (id) from stdin", str(tmp_path / "in"))
        hook.bulk_dump("orders", str(tmp_path / "out"))
        pd.DataFrame({"id": [4]}).to_sql("orders", sqlalchemy.create_engine(URL), if_exists="append", index=False)
        with psycopg2.connect(URL) as connection:
            connection.cursor().execute("select pg_sleep(0.01); insert into orders values (5)")
        with psycopg.connect(URL) as connection:
            connection.cursor().executemany("insert into orders values (%s)", [[6], [7]])
        asyncio.run(without_blocking())
        (fork := multiprocessing.get_context("fork").Process(target=in_fork)).start()
        fork.join()
        return hook.get_first("select current_user, current_database(), max(total)::int from orders")

    with dag_of(work) as dag:
        command = f"psql {URL} -c 'insert into orders values (11)' && "
        command += "psql -h db.corp.example -p 6432 dwh -c 'table orders'"
        BashOperator(task_id="psql", bash_command=command)
    run = repo.run(dag)

    assert list(run["it"].output) == ["etl", "dwh", 20]
    assert ids(db) == list(range(1, 12))
    assert (tmp_path / "out").read_text().count("\n") == 3
    assert [str(each) for each in run["psql"].effects] == ["postgres write orders", "postgres read orders"]
    assert [each.action for each in run["it"].effects if each.target.endswith("orders")].count("write") == 10


def test_a_session_ends_with_its_task_and_a_kept_connection_works_on(repo, db):
    kept = []

    def forget_to_commit():
        kept[:] = kept or [psycopg.connect(URL)]
        kept[0].execute("delete from orders where id = %s", [1], prepare=True)
        kept[0].execute("lock orders")

    for _ in range(2):
        with new_dag() as dag:
            task(forget_to_commit)() >> operators.SQLCheckOperator(
                task_id="it", conn_id="reader", sql="select id from orders"
            )
        assert [each.action for each in repo.run(dag).effects] == ["delete", "write", "read"]
        repo.next_test()
    kept[0].close()


def test_a_connection_needs_only_its_type(repo):
    repo.write("fixtures/connections.yaml", "bare: {conn_type: postgres}")
    repo.run(sql_dag("create table made as select 1 as id", "bare"))

    assert repo.session.service("bare").rows("table made") == [{"id": 1}]


def test_the_users_own_faults_fail_the_task(repo, db):
    with pytest.raises(RunFailed, match='syntax error at or near "mrege"'):
        repo.run(sql_dag("mrege into orders"))
    with pytest.raises(RunFailed, match=r'(?s)"refunds" does not exist.*fixtures/data/warehouse/\*\.sql'):
        repo.run(sql_dag("select * from refunds", "reader"))
    with pytest.raises(RunFailed, match="duplicate key"):
        repo.run(sql_dag(["insert into orders values (2)", "insert into orders values (1)"]))
    assert ids(db) == [1]


def test_what_it_cannot_do_is_no_task_failure(repo, db, tmp_path):
    refused = {
        "create extension no_such_one": "lacks this",
        f"copy orders to '{tmp_path}/out'": "own files",
        f"do $$ begin copy orders to program 'touch {tmp_path}/out'; end $$": "own files",
    }
    for sql, reason in refused.items():
        with pytest.raises(DagtestError, match=reason):
            repo.run(sql_dag(sql), check=False)

    def hold():
        with psycopg.connect(URL) as connection:
            connection.execute("lock orders")
            time.sleep(60)

    with sql_dag("set lock_timeout = 20; table orders") as dag:
        task(task_id="a_holder", priority_weight=9)(hold)()
    with pytest.raises(DagtestError, match="cannot wait for a lock"):
        repo.run(dag, check=False)


def test_without_its_programs_it_says_what_to_install(repo, monkeypatch):
    repo.write("fixtures/connections.yaml", json.dumps(CONNECTIONS))
    monkeypatch.setattr(server, "_LIBRARIES", [])
    assert repo.run(sql_dag("select 1"))["it"].output
    with pytest.raises(DagtestError, match=r"'current_date' reads the date.*install.*libfaketime"):
        repo.run(sql_dag("select current_date"), check=False)
    repo.session.service("warehouse").is_spoiled = True
    repo.next_test()
    monkeypatch.setattr(server, "_PROGRAMS", [])
    monkeypatch.setattr(server.shutil, "which", lambda _: None)
    with pytest.raises(DagtestError, match="install postgresql"):
        repo.run(sql_dag("select 1"), check=False)


def test_an_allowed_host_and_a_mock_win_and_other_hosts_are_stopped(repo, unused_port):
    repo.settings["dagtest_allow_hosts"] = [f"127.0.0.1:{unused_port}"]
    connections = {"warehouse": f"postgres://127.0.0.1:{unused_port}/dwh", "shop": CONNECTIONS["shop"]}
    with pytest.raises(RunFailed, match="Connection refused"):
        repo.run(sql_dag("select 1"), connections=connections)
    with pytest.raises(DagtestError, match=r"tried to reach 127\.0\.0\.2"):
        repo.run(dag_of(lambda: psycopg2.connect(host="127.0.0.2", port=unused_port)), connections=connections)
    with mock.patch.object(PostgresHook, "get_conn") as get_conn:
        assert not repo.run(sql_dag("mrege", "shop", do_xcom_push=False), connections=connections).effects
    assert get_conn.called


@pytest.fixture
def unused_port():
    with socket.socket() as holder:
        holder.bind(("0.0.0.0", 0))
        yield holder.getsockname()[1]


def test_a_client_can_connect_again_to_where_it_is(repo, db):
    def again():
        connection = PostgresHook("warehouse").get_conn()
        place = {name: getattr(connection.info, name) for name in ("host", "port", "user", "dbname")}
        return psycopg2.connect(**place).info.dbname

    assert repo.run(dag_of(again))["it"].output == "dwh"
