"""Airflow DAGs that are joined by a partitioned asset."""

from datetime import UTC, datetime

from support import VERSION, case, get_current_context, task

if VERSION >= (3, 2):
    from airflow.sdk import Asset, CronPartitionTimetable, PartitionedAssetTimetable

    orders, day = Asset("partitioned_orders"), datetime(2025, 1, 1, tzinfo=UTC)

    @task
    def key():
        return get_current_context()["dag_run"].partition_key

    with case("scheduled_partition", CronPartitionTimetable("0 0 * * *", timezone="UTC"), end_date=day, catchup=True):
        key.override(outlets=[orders])()

    with case("scheduled_partition__consumer", PartitionedAssetTimetable(assets=orders)):
        key()
