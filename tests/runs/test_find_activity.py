from datetime import timedelta

import pytest


@pytest.fixture
def activity_file(tmp_path):
    return tmp_path / "activities.txt"


def test_each_run_adds_a_line(run_dag, activity_file):
    activity_file.write_text("Today you will: Bake bread\n")

    run = run_dag("find_activity", variables={"activity_file": activity_file})

    line = f"Today you will: {run['get_activity'].output['activity']}"
    assert activity_file.read_text(encoding="utf-8").splitlines() == ["Today you will: Bake bread", line]
    assert "Bake bread" in run["read_activity_from_file"].log
    assert line in run["read_activity_from_file"].log


def test_nothing_is_written_while_the_service_refuses(run_dag, activity_file):
    run = run_dag("find_activity", recording="rate_limited", variables={"activity_file": activity_file}, check=False)

    assert (run["get_activity"].state, run["get_activity"].tries) == ("failed", 2)
    assert run.elapsed >= timedelta(minutes=15)
    assert not activity_file.exists()
