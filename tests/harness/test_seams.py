"""Shortcuts through Airflow's insides: each is in use on this version, and a run is as right without it."""

import time

import pytest
from airflow.models.dagrun import DagRun
from building import AIRFLOW_3, Variable, boom, dag_of, done, new_dag, task

from dagtest import DagtestError
from dagtest.adapter.v3 import api
from dagtest.patching import REGISTRY
from dagtest.session.session import Session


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


def test_no_request_needs_airflows_own_server(run_dag):
    before = AIRFLOW_3 and api.server().fallbacks

    assert outcome(run_dag(busy_dag(), check=False))[1:] == ([6, "yes"], 2)
    assert (AIRFLOW_3 and api.server().fallbacks) == before


def test_one_switch_closes_every_shortcut(run_dag, monkeypatch, mocker):
    quick = outcome(run_dag(busy_dag(), check=False))
    monkeypatch.setenv("DAGTEST_SHORTCUTS", "off")
    whole_pass = mocker.spy(DagRun, "task_instance_scheduling_decisions")

    assert outcome(run_dag(busy_dag(), check=False)) == quick
    assert whole_pass.call_count > 3
    assert not [each.target for each in REGISTRY if each.is_shortcut and each.is_open]


def test_a_shortcut_whose_target_has_moved_closes(run_dag, monkeypatch, mocker):
    quick = outcome(run_dag(busy_dag(), check=False))
    for shortcut in [each for each in REGISTRY if each.is_shortcut and each.target]:
        monkeypatch.setattr(shortcut, "target", f"{shortcut.target}_moved")
    whole_pass = mocker.spy(DagRun, "task_instance_scheduling_decisions")

    assert outcome(run_dag(busy_dag(), check=False)) == quick
    assert whole_pass.call_count > 3


def test_a_mend_whose_target_has_moved_is_an_error_that_names_it(run_dag, monkeypatch):
    home = "airflow.sdk.execution_time.task_runner" if AIRFLOW_3 else "airflow.models.taskinstance"
    monkeypatch.delattr(f"{home}._execute_task")

    with pytest.raises(DagtestError, match=f"must patch {home}:_execute_task.*where it is stubbed"):
        run_dag(dag_of(lambda: 1))

    monkeypatch.undo()
    assert run_dag(dag_of(lambda: 1))["it"].output == 1


def test_a_run_that_the_test_has_left_open_stays_open(run_dag):
    run_dag(dag_of(lambda: 1, {"dag_id": "earlier"}))
    ask = Session.current.sandbox.database.own.execute
    ask("UPDATE dag_run SET state = 'running'")

    run_dag(dag_of(lambda: 1))

    assert ask("SELECT dag_id, state FROM dag_run ORDER BY id").fetchall() == [
        ("earlier", "running"),
        ("sample", "success"),
    ]


def test_each_sensor_is_rescheduled_for_its_own_time(run_dag):
    with new_dag() as dag:
        for name, seconds in {"slow": 3000, "quick": 100}.items():
            options = {"mode": "reschedule", "poke_interval": seconds, "timeout": 1, "soft_fail": True}
            task.sensor(task_id=name, **options)(lambda: False)()

    run = run_dag(dag)

    waits = {name: [span for span in run[name].spans if span.kind == "up_for_reschedule"] for name in run.tasks}
    assert {name: round((span.end - span.start).total_seconds()) for name, [span] in waits.items()} == {
        "slow": 3000,
        "quick": 100,
    }


def test_a_run_is_refused_once_airflow_is_bound_elsewhere(run_dag, monkeypatch):
    import sqlalchemy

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
