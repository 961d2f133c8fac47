"""Seeded DAGs end alike with the shortcuts open and closed, and the shortcuts do spare the work that they claim to."""

import random
from collections import Counter
from datetime import timedelta

import pytest
from building import AIRFLOW_3, HOUR, START, Asset, EmptyOperator, dag_of, new_dag, task
from sqlalchemy import event

from dagtest.session.session import Session

RULES = ["all_success"] * 4 + ["all_done", "none_failed", "none_skipped", "one_success", "none_failed_min_one_success"]
VALUES = [1, None, "é\"'", [1, {"a": None}], {"n": 1.5}, (1, 2), START]
ROWS = """SELECT run_id, task_id, state, try_number, max_tries, hostname, pid, start_date NOT NULL, end_date NOT NULL
          FROM task_instance ORDER BY 1, 2, 4, 3"""


def ask(query):
    return Session.current.sandbox.database.own.execute(query).fetchall()


def what_it_is_told(context):
    ti = context["ti"]
    told = {name: str(context.get(name)) for name in ("run_id", "prev_data_interval_end_success")}
    if AIRFLOW_3:
        reply = ti._ti_context_from_server.model_dump(exclude_defaults=True)
        # The clock moves with each request, and an empty list says the same as none.
        reply["dag_run"]["start_date"] = reply["dag_run"]["start_date"].date()
        told |= {name: value.date() if name.endswith("_date") else value for name, value in reply.items() if value}
    return ti.task_id, ti.try_number, ti.map_index, told


def random_task(rng, name, above, log):
    options = {"task_id": name, "trigger_rule": rng.choice(RULES), "retries": rng.choice([0, 0, 2])}
    value, failures, key = rng.choice(VALUES), rng.choice([0, 0, 0, 1]), rng.choice(["plain", "a key"])

    def work(n=0, **context):
        ti = context["ti"]
        log.append((*what_it_is_told(context), repr([ti.xcom_pull(task_ids=each, key=key) for each in [name, *plain]])))
        ti.xcom_push(key, value)
        assert ti.try_number > failures
        return value

    def poke(**context):
        log.append(what_it_is_told(context))
        return sum(each[0] == name for each in log) % 3 == 0

    plain = [each.task_id for each in above if not each.get_needs_expansion()]
    match rng.choice(["plain"] * 4 + ["mapped", "sensor", "empty", "stop"]):
        case "plain":
            return task(**options)(work)().operator
        case "mapped":
            return task(**options)(work).expand(n=[1, 2]).operator
        case "sensor":
            return task.sensor(mode="reschedule", poke_interval=300, **options)(poke)().operator
        case "stop":
            return task.short_circuit(ignore_downstream_trigger_rules=False, **options)(lambda: failures)().operator
    return EmptyOperator(**options)


def play(run_span, seed):
    rng, log, tasks = random.Random(seed), [], []
    with new_dag(schedule="@hourly", max_active_runs=1) as dag:
        for number in range(7):
            above = rng.sample(tasks, min(len(tasks), rng.choice([0, 1, 1, 2])))
            tasks.append(random_task(rng, f"t{number}", above, log))
            tasks[-1].set_upstream(above)
    runs = run_span(dag, START + HOUR, START + 2 * HOUR, check=False)
    runs.append(runs[0].clear(rng.choice(tasks).task_id))
    outcome = [(run.run_id, run.state, run.states, [each.xcoms for each in run.tasks.values()]) for run in runs]
    found = outcome, sorted(log, key=lambda each: (each[3]["run_id"], *each[:3])), ask(ROWS)
    Session.current.sandbox.reset()
    return found


@pytest.mark.parametrize("seed", range(5))
def test_a_span_and_a_clear_are_the_same_without_shortcuts(run_span, monkeypatch, seed):
    quick = play(run_span, seed)
    monkeypatch.setenv("DAGTEST_SHORTCUTS", "off")

    assert play(run_span, seed) == quick


@pytest.mark.parametrize("shortcuts", ["on", "off"])
def test_an_asset_whose_uri_is_taken_fails_its_task_on_airflow_3(run_dag, monkeypatch, shortcuts):
    monkeypatch.setenv("DAGTEST_SHORTCUTS", shortcuts)
    names = [{"name": name} if AIRFLOW_3 else {} for name in ("first", "second")]
    dags = [dag_of(lambda: 1, {"dag_id": f"d{n}"}, outlets=[Asset(uri="x://a", **names[n])]) for n in (0, 1)]

    assert [run_dag(dag, check=False).state for dag in dags] == ["success", "failed" if AIRFLOW_3 else "success"]


def test_a_later_run_of_a_span_builds_few_statements(run_span):
    from airflow.settings import engine

    built = []
    event.listen(engine, "before_cursor_execute", note := lambda *_: built.append(1))
    try:
        seen = [
            run["it"].output
            for run in run_span(dag_of(lambda: len(built), {"schedule": "@hourly"}), START, START + 4 * HOUR)
        ]
    finally:
        event.remove(engine, "before_cursor_execute", note)

    assert 0 < seen[-1] - seen[-2] <= 10


def test_no_query_of_a_task_reads_all_earlier_runs(run_span):
    steps, own = Counter(), Session.current.sandbox.database.own
    own.set_progress_handler(lambda: steps.update(["all"]), 10)
    try:
        runs = run_span(dag_of(lambda: steps["all"], {"schedule": "@hourly"}), START, START + 60 * HOUR)
    finally:
        own.set_progress_handler(None, 0)

    early, late = (runs[n + 5]["it"].output - runs[n]["it"].output for n in (3, -6))
    assert 0 < late < 1.5 * early


@pytest.mark.parametrize("turn", range(5))
def test_rows_that_an_earlier_test_stored_serve_only_the_same_dag(run_dag, turn):
    retries = turn // 2 % 2

    run = run_dag(dag_of(lambda: 1, retries=retries, retry_delay=timedelta(0)), fail={"it": ValueError}, check=False)

    assert run["it"].tries == retries + 1
    assert ask("SELECT count(*), max(is_paused) FROM dag") == [(1, 0)]


@pytest.mark.parametrize("change", ["DELETE FROM slot_pool", "CREATE TABLE mine (id)", "DROP TABLE log_template"] * 2)
def test_what_a_test_does_to_the_database_is_undone(run_dag, change):
    assert (ask("SELECT count(*) FROM slot_pool"), ask("SELECT * FROM dag_run")) == ([(1,)], [])
    run_dag(dag_of(lambda: 1))

    ask("DELETE FROM dag_run")
    ask(change)


def test_a_plain_dag_needs_no_slow_library(repo):
    repo.dag("one", "with DAG('one', schedule=None): task(lambda n: n, task_id='b')(task(lambda: 1, task_id='a')())")
    repo.write(
        "test_it.py",
        """
        import sys
        def test_it(run_dag):
            run_dag("one")
            assert "libcst" not in sys.modules
            sdk_needs_it = sys.modules["airflow"].__version__.startswith("3.0")
            assert ("fastapi" in sys.modules) == sdk_needs_it
            from airflow.providers.common.compat.sdk import task
            def f(): return 1
            assert task.external_python(python=sys.executable)(f)().operator.get_python_source().startswith("def f")
        """,
    )

    done = repo.pytest()

    assert done.returncode == 0, done.stdout


def test_the_first_request_may_be_for_any_route(repo):
    repo.dag("one", "with DAG('one'): task(lambda n: n, task_id='b').expand(n=task(lambda: [1], task_id='a')())")
    repo.write(
        "test_it.py",
        """
        from dagtest.adapter.v3.api import server
        from dagtest.versions import since
        def test_it(run_dag):
            run_dag("one")
            assert not (since(3) and server().fallbacks)
        """,
    )

    done = repo.pytest()

    assert done.returncode == 0, done.stdout
