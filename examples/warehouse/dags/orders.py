"""Loads each day's file of orders from the lake into the warehouse."""

from datetime import datetime, timedelta
from tempfile import NamedTemporaryFile

from airflow.providers.amazon.aws.hooks.s3 import S3Hook
from airflow.providers.amazon.aws.sensors.s3 import S3KeySensor
from airflow.providers.common.compat.sdk import DAG, Asset, task
from airflow.providers.common.sql.operators.sql import SQLColumnCheckOperator, SQLExecuteQueryOperator
from airflow.providers.postgres.hooks.postgres import PostgresHook
from airflow.providers.slack.notifications.slack import send_slack_notification

FILE = "s3://acme-lake/orders/{{ ds }}.csv"

alert = send_slack_notification(
    slack_conn_id="alerts", channel="#data-alerts", text="orders: {{ ti.task_id }} failed for {{ ds }}"
)

with DAG(
    "orders",
    schedule="@daily",
    start_date=datetime(2025, 1, 1),
    catchup=False,
    max_active_runs=1,
    default_args={"on_failure_callback": alert},
):
    wait_for_file = S3KeySensor(
        task_id="wait_for_file",
        aws_conn_id="lake",
        bucket_key=FILE,
        deferrable=True,
        poke_interval=timedelta(minutes=15),
        timeout=timedelta(hours=6),
    )

    @task
    def stage(url):
        warehouse = PostgresHook("warehouse")
        warehouse.run("truncate staged_orders")
        with NamedTemporaryFile("w") as file:
            file.write(S3Hook("lake").read_key(url))
            file.flush()
            warehouse.copy_expert("copy staged_orders from stdin with (format csv, header)", file.name)

    upsert = SQLExecuteQueryOperator(task_id="upsert", conn_id="warehouse", sql="sql/upsert_orders.sql")
    check_quality = SQLColumnCheckOperator(
        task_id="check_quality",
        conn_id="warehouse",
        table="orders",
        column_mapping={"total": {"min": {"geq_to": 0}}},
        outlets=[Asset("orders")],
    )

    wait_for_file >> stage(FILE) >> upsert >> check_quality
