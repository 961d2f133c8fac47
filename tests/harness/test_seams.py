"""Shortcuts through Airflow's insides: each is in use on this version, and a run is as right without it."""

import time
from contextlib import nullcontext

import pytest
from airflow.models.dagrun import DagRun
from building import AIRFLOW_3, Variable, boom, dag_of, done, new_dag, task

from dagtest.engine import api, readiness


def busy_dag():
    with new_dag() as dag:
        rows = task(task_id="rows")(lambda: Variable.set("seen", "yes") or [1, 2])()
        doubled = task(task_id="double")(lambda n: time.sleep(n) or 2 * n).expand(n=rows)
        (
            task(task_id="total")(lambda values: [sum(values), Variable.get("seen")])(doubled)
            >> boom(retries=1)()
            >> done()()
        )
    return dag


def outcome(run):
    return run.states, run["total"].output, run["boom"].tries


def test_a_run_goes_through_dag_test(run_dag, mocker):
    dag = dag_of(lambda: 1)
    entered = mocker.spy(type(dag), "validate"), mocker.spy(type(dag), "test")

    run_dag(dag)

    assert all(spy.called for spy in entered)


def test_one_whole_pass_is_enough_for_a_run(run_dag, mocker):
    whole_pass = mocker.spy(DagRun, "task_instance_scheduling_decisions")

    run_dag(busy_dag(), check=False)

    assert whole_pass.call_count == 1


def test_a_run_is_the_same_with_every_shortcut_closed(run_dag, monkeypatch):
    served_by_stock = api.server().fallbacks if AIRFLOW_3 else 0
    quick = outcome(run_dag(busy_dag(), check=False))
    monkeypatch.setattr(readiness, "can_ask_about_a_few", lambda: False)
    if AIRFLOW_3:
        assert api.server().fallbacks == served_by_stock
        monkeypatch.setattr("dagtest.engine.shortcuts3.NEWEST", (2, 0))
        monkeypatch.setattr("dagtest.engine.worker3.known_xcom", lambda *_: None)
        monkeypatch.setattr(api.server()._routes, "find", lambda *_: None)
    else:
        monkeypatch.setattr("dagtest.engine.worker2.shortcuts", lambda *_: nullcontext())

    assert outcome(run_dag(busy_dag(), check=False)) == quick
    assert quick[1:] == ([6, "yes"], 2)


def test_a_run_is_refused_once_airflow_is_bound_elsewhere(run_dag, monkeypatch):
    import sqlalchemy

    from dagtest import DagtestError

    monkeypatch.setattr("airflow.settings.engine", sqlalchemy.create_engine("sqlite://"))
    with pytest.raises(DagtestError, match="not dagtest's"):
        run_dag(dag_of(lambda: 1))


def test_flask_is_imported_only_when_needed_and_works_then(repo):
    repo.write(
        "test_it.py",
        """
        import sys
        def test_it():
            import airflow.models.dag
            assert "flask.json.provider" not in sys.modules or "flask" in sys.modules
            if airflow.__version__.startswith("2"):
                assert "flask" not in sys.modules
                import flask
                from airflow.utils.json import AirflowJsonProvider
                app = flask.Flask("app")
                assert AirflowJsonProvider(app).response([1]).json == [1]
        """,
    )

    done = repo.pytest()

    assert done.returncode == 0, done.stdout
