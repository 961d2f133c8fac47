"""What fails a test, what it says then, and what a result holds."""

import logging
from datetime import timedelta

import pytest
from building import (
    AIRFLOW_3,
    START,
    BaseHook,
    EmptyOperator,
    Param,
    Variable,
    boom,
    dag_of,
    done,
    get_current_context,
    new_dag,
    task,
)

import dagtest
from dagtest import DagtestError, RunFailed
from dagtest.versions import airflow_version


def test_a_result_holds_what_the_tasks_did(run_dag):
    with new_dag() as dag:

        @task
        def first(day):
            print("printed")
            logging.getLogger("mine").warning("logged %d", 2)
            get_current_context()["ti"].xcom_push("side", {"a": 1})
            return [day]

        first("{{ ds }}") >> EmptyOperator(task_id="empty") >> done()()

    run = run_dag(dag)

    assert (run.state, run.order, run.logical_date) == ("success", ["first", "empty", "done"], START)
    assert {type(state) for state in run.states.values()} == {str}
    assert run["first"].xcoms == {"side": {"a": 1}, "return_value": ["2025-01-01"]}
    assert list(run["first"].rendered["op_args"]) == ["2025-01-01"]
    assert run["first"].log.startswith("printed\nWARNING logged 2\n")
    assert (run["first"].tries, run["first"].error, run["first"].instances) == (1, None, [])
    assert dagtest.edges(dag) == {"first": ["empty"], "empty": ["done"], "done": []}
    with pytest.raises(DagtestError, match="Did you mean 'first'"):
        run["frist"]


def test_a_failure_under_an_all_done_leaf_fails_the_test_with_its_own_traceback(run_dag):
    with new_dag() as dag:
        boom()() >> done(trigger_rule="all_done")()

    with pytest.raises(RunFailed) as failure:
        run_dag(dag)

    text = str(failure.value)
    assert "  boom  failed\n  done  success\n" in text
    assert 'raise RuntimeError("kaboom")' in text
    assert "-packages/" not in text
    assert isinstance(run_dag(dag, check=False)["boom"].error, RuntimeError)


def test_a_long_failed_chain_is_summed_up(run_dag):
    with new_dag() as dag:
        last = boom()()
        for number in range(40):
            last = last >> EmptyOperator(task_id=f"step_{number}")

    with pytest.raises(RunFailed, match="and 31 upstream_failed"):
        run_dag(dag)


def test_a_mapped_task_is_summed_up(run_dag):
    with new_dag() as dag:
        task(task_id="invert")(lambda n: 1 / n).expand(n=[1, 0, 2])

    invert = run_dag(dag, check=False)["invert"]

    assert [each.state for each in invert.instances] == ["success", "failed", "success"]
    assert (invert.state, invert.output, type(invert.error)) == ("failed", [1.0, 0.5], ZeroDivisionError)


@pytest.mark.parametrize(("dag", "why"), [(new_dag, "has none"), (lambda: dag_of(lambda: 1), "outside its start_date")])
def test_a_run_with_no_tasks_is_an_error(run_dag, dag, why):
    with pytest.raises(DagtestError, match=why):
        run_dag(dag(), logical_date="2020-01-01", check=False)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"stub": {}}, "Did you mean 'stubs'"),
        ({"conf": "{}"}, "conf takes a dict"),
        ({"conf": {"size": "big"}}, "does not fit the params"),
        ({"conf": {"size": START}}, "as JSON"),
        ({"logical_date": "March"}, "ISO text"),
        ({"fail": {"it": "oops"}}, "takes an exception"),
    ],
)
def test_misuse_is_named(run_dag, options, message):
    with pytest.raises(DagtestError, match=message):
        run_dag(dag_of(lambda: 1, {"params": {"size": Param(1, type="integer")}}), check=False, **options)


def test_one_runs_conf_does_not_reach_the_next(run_dag):
    with new_dag(params={"size": Param(1, type="integer")}) as dag:
        task(task_id="it")(lambda n, params=None: params["size"]).expand(n=[0])

    assert [run_dag(dag, conf=conf)["it"].output for conf in ({"size": 2}, None)] == [[2], [1]]


def test_failure_email_is_caught(run_dag):
    with new_dag() as dag:
        boom(email="team@example.com", retries=1, email_on_retry=False)()

    failed = run_dag(dag, check=False)["boom"]

    assert str(failed.error) == "kaboom"
    if airflow_version()[:2] == (3, 0):  # Its own template is broken, so a real worker sends nothing either.
        assert (failed.emails, "mark_success_url" in failed.log) == ([], True)
    else:
        assert [(email.to, "kaboom" in email.body) for email in failed.emails] == [(["team@example.com"], True)]


def test_callbacks_are_listed_and_get_the_exception(run_dag):
    seen = []
    names = ("on_execute_callback", "on_retry_callback", "on_failure_callback")
    with new_dag(on_failure_callback=lambda context: seen.append(context["reason"])) as dag:
        boom(retries=1, **dict.fromkeys(names, lambda context: seen.append(str(context.get("exception")))))()

    run = run_dag(dag, check=False)

    assert run["boom"].callbacks == [names[0], names[1], names[0], names[2]]
    assert (run.callbacks, seen) == (["on_failure_callback"], ["None", "kaboom", "None", "kaboom", "task_failure"])


@pytest.mark.parametrize("on", ["task", "dag"])
def test_an_error_in_a_callback_fails_the_test(run_dag, on):
    broken = {"on_success_callback": lambda context: context["nothing"]}
    with pytest.raises(RunFailed, match=r"(?s)on_success_callback .* KeyError|on_success_callback .*nothing"):
        run_dag(dag_of(lambda: 1, broken) if on == "dag" else dag_of(lambda: 1, **broken), check=False)


@pytest.mark.parametrize("stop", [pytest.fail.Exception("no"), KeyboardInterrupt()], ids=["pytest.fail", "Ctrl-C"])
def test_what_must_stop_a_run_stops_it_at_once(run_dag, stop):
    calls = []

    def interrupt():
        calls.append("task")
        raise stop

    with pytest.raises(type(stop)):
        run_dag(dag_of(interrupt, retries=3, on_retry_callback=calls.append), check=False)

    assert calls == ["task"]
    assert run_dag(dag_of(lambda: 1)).state == "success"


def test_pytest_fail_in_a_template_fails_the_test(run_dag):
    with new_dag(user_defined_macros={"check": pytest.fail}) as dag:
        done()("{{ check('from a macro') }}")

    with pytest.raises(pytest.fail.Exception, match="from a macro"):
        run_dag(dag, check=False)


def test_a_plain_assert_is_an_ordinary_failure(run_dag):
    def check():
        assert [] == [1]

    assert run_dag(dag_of(check, retries=1, retry_delay=timedelta(days=1)), check=False)["it"].tries == 2


@pytest.mark.parametrize(
    ("look_up", "file"),
    [(lambda: Variable.get("absent"), "variables"), (lambda: BaseHook.get_connection("absent"), "connections")],
)
def test_a_missing_value_says_where_to_put_it(run_dag, look_up, file):
    with pytest.raises(RunFailed, match=f"`absent: .* to fixtures/{file}.yaml"):
        run_dag(dag_of(look_up))


def test_values_come_from_the_test_and_from_earlier_tasks(run_dag, monkeypatch):
    monkeypatch.setenv("AIRFLOW_VAR_SIZE", "3")
    with new_dag() as dag:
        read = task(lambda: [Variable.get("mark"), Variable.get("size"), BaseHook.get_connection("db").port])
        write = task(task_id="write")(lambda: Variable.set("mark", "new"))
        read.override(task_id="before")() >> write() >> read.override(task_id="after")()

    run = run_dag(dag, variables={"mark": "old"}, connections={"db": {"conn_type": "http", "port": 81}})

    assert (run["before"].output, run["after"].output) == (["old", "3", 81], ["new", "3", 81])


@pytest.mark.parametrize("attempt", [1, 2])
def test_each_test_starts_with_an_empty_database(run_dag, attempt):
    def count():
        seen = Variable.get("visits", "none")
        Variable.set("visits", "some")
        return seen

    assert [run_dag(dag_of(count))["it"].output for _ in range(2)] == ["none", "some"]


def test_airflow_3_bars_tasks_from_its_database(run_dag):
    def query():
        from airflow.models import DagRun
        from airflow.utils.session import create_session

        with create_session() as session:
            return session.query(DagRun).count()

    assert run_dag(dag_of(query), check=False).state == ("failed" if AIRFLOW_3 else "success")


def test_a_plain_dag_test_needs_no_set_up(capsys):
    with new_dag() as dag:
        task(task_id="speak")(lambda: print("spoken"))() >> boom("marked")() >> boom(retries=2)()

    dag_run = dag.test(mark_success_pattern="mark.*")

    states = {ti.task_id: ti.state for ti in dag_run.get_task_instances()}
    assert (dag_run.state, states) == ("failed", {"speak": "success", "marked": "success", "boom": "failed"})
    assert "spoken" in capsys.readouterr().out
