"""Writes the DAG repositories that bench.py times: one whole-run test for each DAG, in each tool's own words."""

import random
from pathlib import Path
from textwrap import indent

MODULUS = 1009

DAG_FILE = """\
if __name__ == "__main__":
    import dagtest

    dagtest.debug(__file__)

from datetime import datetime

from airflow.providers.common.compat.sdk import dag, task


@dag(start_date=datetime(2025, 1, 1), schedule={schedule}, catchup=False)
def {name}():
    @task
    def add(*values):
        return (sum(values) + 1) % {modulus}

    @task
    def check(value, expected):
        assert value == expected

{body}


pipeline = {name}()
"""

# For each tool: its pytest settings, its test's fixtures, and what the test asserts.
TOOLS = {
    "dagtest": ("", "run_dag, run_span", 'run_dag(name).states["check"] == "success"'),
    "stock": ("pythonpath = dags", "", 'importlib.import_module(name).pipeline.test().state == "success"'),
    "box": ("addopts = --dag-folder=dags", "dag_bag, run_dag", "run_dag(dag_bag.dags[name]).success"),
}

TEST_FILE = """\
import importlib
from datetime import UTC, datetime, timedelta

import pytest


@pytest.mark.parametrize("name", {names})
def test_run(name, {fixtures}):
    assert {claim}
"""


def graph(tasks: int, seed: int = 0) -> str:
    """Each task adds up one or two of the four before it, and the last checks what reaches it."""
    rng = random.Random(seed)
    values, lines = [], []
    for index in range(tasks - 1):
        recent = range(max(0, index - 4), index)
        parents = rng.sample(recent, min(len(recent), rng.choice([1, 1, 2])))
        values.append((sum(values[parent] for parent in parents) + 1) % MODULUS)
        lines.append(f't{index} = add.override(task_id="t{index}")({", ".join(f"t{parent}" for parent in parents)})')
    return "\n".join([*lines, f"check(t{tasks - 2}, {values[-1]})"])


def mapped(instances: int) -> str:
    return f"""\
@task
def numbers():
    return list(range({instances}))

@task
def double(n):
    return 2 * n

@task
def total(values):
    return sum(values)

check(total(double.expand(n=numbers())), {instances * (instances - 1)})"""


def failing_chain(tasks: int) -> str:
    return f"""\
value = add("not a number")
for _ in range({tasks - 2}):
    value = add(value)
check(value, None)"""


def hour_of_pokes() -> str:
    return """\
@task.sensor(poke_interval=5, timeout=3600)
def never():
    return False

check(never(), None)"""


def reschedules(count: int) -> str:
    return f"""\
@task.sensor(poke_interval=60, timeout={60 * count - 90}, mode="reschedule", soft_fail=True)
def never():
    return False

never()
check(1, 1)"""


def variables_and_assets(tasks: int) -> str:
    return f"""\
from airflow.providers.common.compat.sdk import Asset, Variable

@task(outlets=[Asset("s3://lake/marks")])
def mark():
    Variable.set("mark", "1")
    return Variable.get("mark")

for _ in range({tasks}):
    mark()
check(1, 1)"""


def writing_graph(tasks: int, seed: int) -> str:
    """As `graph`, with tasks that have retries and that each set a variable, so that chaos has all to try."""
    return f"""\
from airflow.providers.common.compat.sdk import Variable

@task(retries=1)
def add(*values, ti=None):
    Variable.set(ti.task_id, str(sum(values)))
    return (sum(values) + 1) % {MODULUS}

{graph(tasks, seed)}"""


def hours_claim(tool: str, runs: int) -> str:
    """That so many hourly runs succeed."""
    hour = "datetime(2025, 2, 1, tzinfo=UTC) + timedelta(hours={})".format
    if tool == "dagtest":
        return f"len(run_span(name, {hour(0)}, {hour(runs - 1)})) == {runs}"
    # The date is the first argument on Airflow 2, and the second on 3.
    dates = f'[{hour("n")}] * (1 + importlib.import_module("airflow").__version__.startswith("3"))'
    return f'all(importlib.import_module(name).pipeline.test(*{dates}).state == "success" for n in range({runs}))'


def write_repo(
    folder: Path, tool: str, bodies: list[str], claim: str = "", tested: list[int] | None = None, hourly: bool = False
) -> Path:
    """One DAG for each of `bodies`. `tested` lists the DAGs that get a test, by index (default: each once)."""
    (folder / "dags").mkdir(parents=True)
    (folder / "tests").mkdir()
    schedule = '"@hourly"' if hourly else '"@daily"'
    for index, body in enumerate(bodies):
        source = DAG_FILE.format(
            name=f"pipeline_{index}", modulus=MODULUS, schedule=schedule, body=indent(body, "    ")
        )
        (folder / "dags" / f"pipeline_{index}.py").write_text(source)
    settings, fixtures, usual_claim = TOOLS[tool]
    names = [f"pipeline_{index}" for index in tested or range(len(bodies))]
    test = TEST_FILE.format(names=names, fixtures=fixtures, claim=claim or usual_claim)
    (folder / "tests" / "test_runs.py").write_text(test)
    (folder / "pytest.ini").write_text(f"[pytest]\ntestpaths = tests\n{settings}\n")
    return folder
