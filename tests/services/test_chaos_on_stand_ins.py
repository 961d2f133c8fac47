"""Chaos on tables and buckets: duplicates are found, and generated keys and load times are not."""

import sys

from commands import REPOSITORY, run, write_files

sys.path.append(str(REPOSITORY / "benchmarks"))
import planted

DAG = """
from airflow.providers.common.compat.sdk import DAG, BaseHook, task
from helpers import *
import pandas as pd

def snow(text):
    BaseHook.get_hook("snow").run(text, split_statements=True, autocommit=True)

with DAG({!r}, start_date=datetime(2025, 1, 1), schedule="@daily", catchup=False):
    @task(retries=1)
    def load():
        {}
    load()
"""
FRAME = "pd.DataFrame({'n': random.sample([1, 2, 3], 3), 'at': now()}).to_parquet()"
SOUND = {
    "serial": "sql('delete from facts; delete from dims; insert into dims (n) values (1); "
    "insert into facts select id, id from dims')",
    "drawn": """sql("delete from facts; insert into facts values (nextval('numbers'))")""",
    "autoincrement": "snow('delete from dims; insert into dims (n, loaded) select 1, current_timestamp()')",
    "parquet": f"put('day.parquet', {FRAME})",
}
FAULTY = {
    "inserts": "sql('insert into dims (n) values (1)')",
    "calls_a_function": "sql('select add_one()')",
    "inserts_in_snowflake": "snow('insert into dims (n) values (1)')",
    "names_by_time": f"put(f'{{now()}}.parquet', {FRAME})",
}
FIXTURES = {
    "fixtures/connections.yaml": """
        db: postgres://db.example/db
        lake: aws://
        snow: {conn_type: snowflake, login: u, password: p, schema: s, extra: {account: a, database: d}}
    """,
    "fixtures/data/db/schema.sql": """
        create table dims (id serial primary key, n int, loaded timestamptz default now());
        create table facts (dim_id int, dim int references dims);
        create sequence numbers;
        create function add_one() returns int as 'insert into facts values (7) returning 1' language sql;
    """,
    "fixtures/data/snow/schema.sql": "create table dims (id int autoincrement, n int, loaded timestamp_tz)",
    "dags/helpers.py": planted.HELPERS,
    "test_it.py": f"""
        import pytest

        @pytest.mark.parametrize("name", {[*SOUND, *FAULTY]})
        def test_run(run_dag, name):
            run_dag(name)
    """,
}


def test_only_real_duplicates_are_findings(tmp_path):
    write_files(
        tmp_path, FIXTURES | {f"dags/{name}.py": DAG.format(name, code) for name, code in (SOUND | FAULTY).items()}
    )

    _, output = run(tmp_path, "pytest", "-q", "--dagtest-chaos")

    assert "8 passed" in output, output
    assert planted.findings_in(output) == {
        (name, each) for name in FAULTY for each in ("not-idempotent", "unsafe-retry")
    }, output
    assert "postgres db.example/db/public.dims has 2 rows, not 1\n        + n=1\n" in output
