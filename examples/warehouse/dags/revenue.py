"""Keeps the daily revenue in Snowflake up to date, and publishes it."""

from datetime import datetime

from airflow.providers.cncf.kubernetes.operators.pod import KubernetesPodOperator
from airflow.providers.common.compat.sdk import DAG, Asset, task
from airflow.providers.common.sql.operators.sql import SQLExecuteQueryOperator
from airflow.providers.postgres.hooks.postgres import PostgresHook
from airflow.providers.snowflake.hooks.snowflake import SnowflakeHook

with DAG("revenue", schedule=[Asset("orders")], start_date=datetime(2025, 1, 1), catchup=False):

    @task
    def stage():
        days = PostgresHook("warehouse").get_records("select day, sum(total) from orders group by day")
        with SnowflakeHook("analytics").get_conn() as analytics, analytics.cursor() as cursor:
            cursor.execute("truncate table staged_revenue")
            cursor.executemany("insert into staged_revenue values (%s, %s)", days)

    merge = SQLExecuteQueryOperator(task_id="merge", conn_id="analytics", sql="sql/merge_revenue.sql")
    publish = KubernetesPodOperator(
        task_id="publish",
        image="acme/reports:1.4",
        cmds=["publish"],
        arguments=["--table", "analytics.finance.revenue"],
    )

    stage() >> merge >> publish
