import ast
from datetime import UTC, datetime, timedelta
from pathlib import Path

import pytest

import dagtest

EDGES = {
    "SPELLS": {"cast_spell": ["access_denied", "aparecium"], "aparecium": [], "access_denied": []},
    "find_the_iss": {
        "github_sensor": ["get_iss_coordinates"],
        "get_iss_coordinates": ["log_iss_location"],
        "log_iss_location": [],
    },
    "find_activity": {
        "get_activity": ["write_activity_to_file"],
        "write_activity_to_file": ["read_activity_from_file"],
        "read_activity_from_file": [],
    },
    "connection_details": {"get_connection_details": ["render_file_name"], "render_file_name": []},
    "word_count": {"print_text": ["count_words"], "count_words": []},
    "weather_dashboard": {
        "fetch_forecast": ["convert_to_celsius"],
        "convert_to_celsius": ["post_to_dashboard"],
        "post_to_dashboard": [],
    },
}


def test_every_file_imports(dag_bag):
    assert dag_bag.import_errors == {}
    assert set(EDGES) <= set(dag_bag.dag_ids)


@pytest.mark.parametrize("dag_id", EDGES)
def test_dependencies(load_dag, dag_id):
    assert dagtest.edges(load_dag(dag_id)) == EDGES[dag_id]


@pytest.mark.parametrize(
    ("dag_id", "hour"),
    [("SPELLS", 0), ("find_the_iss", 0), ("find_activity", 0), ("word_count", 0), ("weather_dashboard", 6)],
)
def test_runs_daily_from_2024_without_catching_up(load_dag, dag_id, hour):
    dag = load_dag(dag_id)

    runs = dagtest.schedule(dag, "2023-12-25", "2024-01-10")

    assert [run.logical_date for run in runs[:3]] == [datetime(2024, 1, day, hour, tzinfo=UTC) for day in (1, 2, 3)]
    assert not dag.catchup


def test_connection_details_runs_only_when_triggered(load_dag):
    assert dagtest.schedule(load_dag("connection_details"), "2024-01-01", "2025-01-01") == []


@pytest.mark.parametrize(
    ("dag_id", "tag"), [("SPELLS", "fiction"), ("find_the_iss", "Connections"), ("find_activity", "activity")]
)
def test_tags(load_dag, dag_id, tag):
    assert list(load_dag(dag_id).tags) == [tag]


def test_find_the_iss_retries_three_times_and_pokes_for_an_hour(load_dag):
    dag = load_dag("find_the_iss")
    sensor = dag.get_task("github_sensor")

    assert {task.retries for task in dag.tasks} == {3}
    assert (sensor.poke_interval, sensor.timeout) == (5, 3600)


def test_word_count_hands_its_default_args_to_each_task(load_dag):
    for task in load_dag("word_count").tasks:
        assert (task.owner, task.depends_on_past, task.retry_delay) == ("data-team", False, timedelta(minutes=5))


@pytest.mark.parametrize("dag_id", EDGES)
def test_is_fit_for_production(load_dag, dag_id):
    dag = load_dag(dag_id)
    top_level = ast.parse(Path(dag.fileloc).read_text(encoding="utf-8")).body
    imports = [ast.unparse(line) for line in top_level if isinstance(line, ast.Import | ast.ImportFrom)]

    assert "Needs" in dag.doc_md
    assert [task.task_id for task in dag.tasks if not task.execution_timeout] == []
    assert [line for line in imports if "dagtest" in line] == []
