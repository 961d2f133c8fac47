"""The Snowflake stand-in, through the providers and the connector."""

import json
from datetime import UTC, date, datetime

import pandas as pd
import pytest
from airflow.providers.common.sql.operators import sql as operators
from airflow.providers.common.sql.operators.generic_transfer import GenericTransfer
from airflow.providers.common.sql.sensors.sql import SqlSensor
from airflow.providers.snowflake.hooks.snowflake import SnowflakeHook
from airflow.providers.snowflake.operators.snowflake import (
    SnowflakeCheckOperator,
    SnowflakeSqlApiOperator,
    SnowflakeValueCheckOperator,
)
from airflow.providers.snowflake.transfers.copy_into_snowflake import CopyFromExternalStageToSnowflakeOperator
from building import HOUR, dag_of, new_dag
from network import listening
from snowflake.connector import connect

from dagtest import DagtestError, RunFailed


def connection(schema="mart", **extra):
    extra = {"account": "acme-prod", "database": "analytics", "warehouse": "etl", "role": "etl"} | extra
    return {"conn_type": "snowflake", "login": "etl", "password": "s3cret-word", "schema": schema, "extra": extra}


CONNECTIONS = {
    "snow": connection(private_key_file="/run/secrets/key.p8"),
    "oauth": connection("raw", refresh_token="placeholder-token", authenticator="oauth"),
    "other": connection(account="acme-dev"),
    "shop": "postgres://shop:shop-word@shop.corp.example/shop",
}


@pytest.fixture
def db(repo):
    repo.write("fixtures/connections.yaml", json.dumps(CONNECTIONS))
    schema = "create table orders (id int primary key, total float, at_time timestamp_ntz default current_timestamp());"
    repo.write("fixtures/data/snow/schema.sql", schema + "create schema spare;")
    repo.write("fixtures/data/snow/orders.csv", "id,total\n1,10\n")
    return repo.session.service("snow")


def sql_dag(sql, conn_id="snow", **options):
    with new_dag() as dag:
        operators.SQLExecuteQueryOperator(task_id="it", conn_id=conn_id, sql=sql, **options)
    return dag


def ids(db):
    return [row["ID"] for row in db.rows("select id from orders order by id")]


def test_operators_work_and_each_statement_is_an_effect(repo, db):
    script = """
        use warehouse big; alter session set query_tag = 'etl';
        create or replace transient table staged as select 1 as id, 5 as total union all select 2, 7;
        merge into orders o using (select * from staged qualify row_number() over (partition by id order by id) = 1) s
        on o.id = s.id when matched then update set total = s.total
        when not matched then insert (id, total) values (s.id, s.total);
        drop table staged;
    """
    with sql_dag(script, split_statements=True) as dag:
        (
            dag.get_task("it")
            >> SnowflakeValueCheckOperator(
                task_id="sum", snowflake_conn_id="snow", sql="select sum(total) from orders", pass_value=12
            )
            >> SnowflakeCheckOperator(task_id="any", snowflake_conn_id="oauth", sql="select count(*) from mart.orders")
            >> operators.SQLColumnCheckOperator(
                task_id="column", conn_id="snow", table="orders", column_mapping={"id": {"null_check": {"equal_to": 0}}}
            )
        )
    run = repo.run(dag)

    assert [str(each).removeprefix("snowflake ") for each in run.effects] == [
        *("write staged", "write orders, staged", "delete staged"),
        *("read orders", "read mart.orders", "read orders"),
    ]
    assert repo.session.service("other").snapshot() == {}
    repo.next_test()
    assert ids(repo.session.service("snow")) == [1]


def test_the_clock_is_the_runs_in_queries_views_and_defaults(repo, db):
    db.execute("create view today as select current_date as day")
    with new_dag() as dag:
        wait = SqlSensor(task_id="wait", conn_id="snow", sql="select day = '2025-03-02' from today", poke_interval=3600)
        wait >> operators.SQLExecuteQueryOperator(
            task_id="add", conn_id="snow", sql="insert into orders (id) values (2)"
        )
    seen = []
    ask = "select current_timestamp() a, sysdate() b, dateadd(day, -1, current_date) c, current_time d, current_date()"
    repo.run(dag, now="2025-03-01T22:00Z", at={HOUR: lambda: seen.extend(db.rows(ask)[0].values())})

    late = datetime(2025, 3, 1, 23)
    assert seen == [late.replace(tzinfo=UTC), late, date(2025, 2, 28), late.time(), late.date()]
    assert db.rows("select at_time::date as day from orders where id = 2") == [{"DAY": date(2025, 3, 2)}]


def test_hooks_pandas_and_the_connector(repo, db, tmp_path):
    def work():
        from snowflake.connector.pandas_tools import write_pandas

        hook = SnowflakeHook("snow")
        hook.insert_rows("orders", [(1,), (2,)], ["id"])  # Snowflake enforces no key.
        write_pandas(hook.get_conn(), pd.DataFrame({"ID": [3]}), "ORDERS")
        pd.DataFrame({"id": [4]}).to_sql("orders", hook.get_sqlalchemy_engine(), if_exists="append", index=False)
        (tmp_path / "more.csv").write_text("5\n")
        with connect(account="acme-prod", database="analytics", schema="mart") as session:
            session.execute_string(f"create stage files; put file://{tmp_path}/more.csv @files")
            session.cursor().execute("copy into orders (id) from @files")
            session.cursor().execute("insert into orders (id) values (%s); select 1", [6], num_statements=2)
        assert tuple(hook.get_first("select 1 as id, 2 as id")) == (1, 2)
        assert list(hook.get_conn().cursor().execute("select 1 union all select 2")) == [(1,), (2,)]
        return hook.get_df("select count(*) as n from orders").iloc[0, 0].item()

    assert repo.run(dag_of(work))["it"].output == 7
    assert ids(db) == [1, 1, 2, 3, 4, 5, 6]


@pytest.mark.parametrize("page_size", [None, 1], ids=["plain", "deferred"])
def test_a_transfer_from_postgres(repo, db, page_size):
    with new_dag() as dag:
        GenericTransfer(
            task_id="copy",
            sql="select generate_series(2, 3)",
            source_conn_id="shop",
            destination_conn_id="snow",
            destination_table="orders",
            insert_args={"target_fields": ["id"]},
            page_size=page_size,
        )
    repo.run(dag)

    assert ids(db) == [1, 2, 3]


def test_the_users_own_faults_fail_the_task(repo, db):
    faults = {
        "mrege into orders using x on 1 = 1": "Invalid expression",
        "select * from refunds": r"fixtures/data/snow/\*\.sql",
        "select totl from orders": "TOTL",
        "insert into orders (id) values ('x')": "convert",
        "insert into orders (total) values (1)": "NOT NULL",
        "select total / 0 from orders": "Division by zero",
    }
    for sql, reason in faults.items():
        with pytest.raises(RunFailed, match=reason):
            repo.run(sql_dag(sql))


def test_what_it_cannot_do_is_no_task_failure(repo, db):
    with new_dag() as copy:
        CopyFromExternalStageToSnowflakeOperator(
            task_id="it", snowflake_conn_id="snow", table="orders", stage="s3", file_format="(type = csv)"
        )
    beyond = [
        "call refresh()",
        "insert overwrite into orders select * from orders",
        "create function twice(x int) returns int as $$ x * 2 $$",
        "create stream changes on table orders",
        "create task nightly schedule = '1 minute' as select 1",
        "select snowflake.cortex.sentiment('good')",
        "select * from orders at (offset => -60)",
        "begin delete from orders; end",
        "create stage s3 url = 's3://lake/raw'",
    ]
    with new_dag() as api:
        SnowflakeSqlApiOperator(task_id="it", snowflake_conn_id="snow", sql="select 1", deferrable=True)
    arrow = dag_of(lambda: SnowflakeHook("snow").get_conn().cursor().fetch_arrow_batches())
    for dag in [copy, api, arrow, *(sql_dag(sql, split_statements=False) for sql in beyond)]:
        with pytest.raises(DagtestError, match="stand-in cannot"):
            repo.run(dag, check=False)
    assert ids(db) == [1]


def test_an_account_with_no_stand_in_is_never_reached(run_dag):
    with listening() as target:
        address = {"host": "127.0.0.1", "port": target.port, "protocol": "http", "login_timeout": 1}

        with pytest.raises(DagtestError, match=target.address):
            run_dag(dag_of(lambda: connect(account="unknown", user="u", password="p", **address)))

        assert not target.was_reached()


def test_quoted_names_keep_their_case_and_keys_are_not_enforced(repo, db):
    db.execute('create table "Items" ("id" int unique, id int references orders (id), note text)')
    db.execute("alter table orders add constraint one_total unique (total)")
    db.load("Items", [{"id": 1, "ID": 9}] * 2)

    def work():
        SnowflakeHook("snow").get_conn().cursor().executemany(
            "insert into orders (id, total) values (%s, 1)", [[2], [2]]
        )

    assert list(map(str, repo.run(dag_of(work)).effects)) == ["snowflake write orders"]
    assert db.snapshot()["ANALYTICS.MART.Items"] == [{"id": 1, "ID": 9, "NOTE": None}] * 2
    assert sorted(db.snapshot()) == ["ANALYTICS.MART.Items", "ANALYTICS.MART.ORDERS"]
    assert ids(db) == [1, 2, 2]
