"""The Clear button, attempts, and the options that steer a run: stubs, fail, events, follow and at."""

import time
from datetime import UTC, datetime, timedelta

import pytest
from building import (
    AIRFLOW_3,
    HOUR,
    START,
    Asset,
    BashOperator,
    TriggerDagRunOperator,
    Variable,
    boom,
    dag_of,
    done,
    get_current_context,
    new_dag,
    nothing,
    task,
)

from dagtest import DagtestError, RunFailed, after_work
from dagtest.session.options import Options
from dagtest.versions import since

PIPELINE = """
    from airflow.providers.common.compat.assets import Asset
    from building import TriggerDagRunOperator

    orders = Asset("s3://lake/orders")
    with DAG("producer", schedule=None):
        go = TriggerDagRunOperator(task_id="go", trigger_dag_id="child")
        task(lambda: None, task_id="publish", outlets=[orders])() >> go
    for name, schedule in {"consumer": [orders], "child": None}.items():
        with DAG(name, schedule=schedule, start_date=datetime(2025, 1, 1)):
            task(lambda: 1 / 0, task_id="breaks")()
"""


def fan_out(work=lambda n: n):
    with new_dag() as dag:
        task(work, task_id="load", retries=1).expand(n=task(lambda: [1, 2, 3], task_id="names")())
    return dag


def test_after_work_lets_the_code_run_before_each_failure(run_dag):
    rows = []
    dag = dag_of(lambda: print("row", len(rows)) or rows.append(1), retries=2, retry_delay=HOUR)

    first, second, third = run_dag(dag, fail={"it": [after_work(OSError("lost")), KeyError]})["it"].attempts

    assert rows == [1, 1]
    assert [(each.state, type(each.error)) for each in (first, second, third)] == [
        ("failed", OSError),
        ("failed", KeyError),
        ("success", type(None)),
    ]
    assert ("row 0" in first.log, "row" in second.log, "row 1" in third.log, "row 0" in third.log) == (1, 0, 1, 0)
    assert HOUR <= second.started_at - first.ended_at < HOUR + timedelta(seconds=1)


def test_a_rescheduled_sensor_makes_one_attempt(run_dag):
    with new_dag() as dag:
        task.sensor(task_id="wait", mode="reschedule", poke_interval=600)(lambda: datetime.now(UTC) > START + HOUR)()

    [attempt] = run_dag(dag)["wait"].attempts

    assert (attempt.state, round((attempt.ended_at - attempt.started_at) / HOUR)) == ("success", 1)


def test_one_mapped_instance_fails(run_dag):
    run = run_dag(fan_out(), fail={("load", 2): [OSError]})

    assert [each.tries for each in run["load"].instances] == [1, 1, 2]


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"fail": {("load", 3): OSError}}, "instance 3 of 'load', and there was none"),
        ({"fail": {"load": after_work("text")}}, "takes an exception"),
        ({"stubs": {3: None}}, "A key of stubs is"),
        ({"stubs": {"*": None}}, r"'load' expands over that, so it needs a list: stubs=\{'names'"),
        ({"events": {"orders": {}}}, "is not one"),
        ({"at": {"noon": list}}, "at takes a datetime"),
    ],
)
def test_misuse(run_dag, options, message):
    with pytest.raises(DagtestError, match=message):
        run_dag(fan_out(), **options)


def test_stubs_by_class_and_by_function(run_dag):
    class Special(BashOperator):
        pass

    with new_dag() as dag:
        for task_id, kind in {"plain": BashOperator, "special": Special, "named": Special}.items():
            kind(task_id=task_id, bash_command="false")
        Special.partial(task_id="mapped").expand(bash_command=["false"])
        boom()()

    run = run_dag(dag, stubs={"named": 1, BashOperator: lambda context: context["ti"].task_id, "*": 0})

    outputs = {task_id: each.output for task_id, each in run.tasks.items()}
    assert outputs == {"plain": "plain", "special": "special", "named": 1, "mapped": ["mapped"], "boom": 0}


def test_a_function_steers_a_branch(run_dag):
    with new_dag() as dag:
        task.branch(lambda: "a", task_id="pick")() >> [done("a")(), done("b")()]

    assert run_dag(dag, stubs={"pick": lambda context: "b"}).order == ["pick", "b"]


def test_a_producer_alone_shows_what_it_would_start(repo):
    repo.dag("pipeline", PIPELINE)

    run = repo.run("producer", follow=False)

    assert not run.triggered
    assert sorted((each.task_id, str(each)) for each in run.effects) == [
        ("go", "dag start child"),
        ("publish", "asset write s3://lake/orders"),
        ("publish", "dag start consumer"),
    ]
    assert len(repo.run("producer", logical_date="2025-02-01", stubs={"*:breaks": None}).triggered) == 2


def test_every_task_of_every_dag_is_stubbed(repo):
    repo.dag("pipeline", PIPELINE)

    assert [each["breaks"].stubbed for each in repo.run("producer", stubs={"*:*": None}).triggered] == [True]


def test_a_wait_for_a_run_that_is_not_followed_is_refused_at_once(run_dag):
    run_dag(dag_of(nothing, {"dag_id": "child"}))
    with new_dag("parent") as parent:
        TriggerDagRunOperator(task_id="go", trigger_dag_id="child", wait_for_completion=True)

    with pytest.raises(DagtestError, match="cannot move, after 0:00:00"):
        run_dag(parent, follow=False, now="2025-02-01")


@pytest.mark.parametrize(("join", "expected"), [("__or__", [{"rows": 3}]), ("__and__", [{"rows": 3}, {}])])
def test_a_consumer_alone_gets_the_given_events(run_dag, join, expected):
    def extras():
        events = get_current_context()[f"triggering_{'asset' if AIRFLOW_3 else 'dataset'}_events"]
        return sorted((dict(each.extra) for of_asset in events.values() for each in of_asset), key=len, reverse=True)

    dag = dag_of(extras, {"schedule": getattr(Asset("s3://lake/orders"), join)(Asset("s3://lake/users"))})

    run = run_dag(dag, events={"s3://lake/orders": {"rows": 3}})

    assert (run["it"].output, run.effects) == (expected, [])
    with pytest.raises(DagtestError, match=r"no such asset.*s3://lake/orders"):
        run_dag(dag, events={"s3://lake/order": {}})


def test_effects_on_variables_are_listed_and_reads_are_not(run_dag):
    def work():
        Variable.set("mark", Variable.get("given"))
        Variable.set("mark", "2")
        Variable.delete("mark")

    run = run_dag(dag_of(work), variables={"given": "1"})

    assert [str(each) for each in run["it"].effects] == [*["variable write mark"] * 2, "variable delete mark"]


def test_the_error_of_an_at_function_fails_the_test(run_dag):
    with pytest.raises(ZeroDivisionError):
        run_dag(dag_of(lambda: time.sleep(7200)), at={HOUR: lambda: 1 / 0})


def test_a_cleared_run_is_a_new_result_that_keeps_the_other_tasks(run_dag):
    with new_dag() as dag:
        first = task(lambda: print("read") or {"n": 1}, task_id="extract")()
        task(lambda given: time.sleep(60) or given["n"] + 1, task_id="load")(first) >> done()()
    run = run_dag(dag, fail={"load": [OSError]}, check=False)

    again = run.clear("load")

    assert (run.state, run["load"].tries, len(run["load"].attempts), type(run["load"].error)) == (
        "failed",
        1,
        1,
        OSError,
    )
    assert (again.state, again["load"].output, again["load"].error, again["done"].state) == (
        "success",
        2,
        None,
        "success",
    )
    assert [type(each.error) for each in again["load"].attempts] == [OSError, type(None)]
    assert (again["extract"].tries, again["extract"].output, "read" in again["extract"].log) == (1, {"n": 1}, True)
    assert again.started_at > run.ended_at
    assert run.clear()["load"].tries == 3


def test_a_clear_that_fails_fails_the_test(run_dag):
    seen = []
    run = run_dag(dag_of(lambda: seen.append(1 / (not seen))))

    with pytest.raises(RunFailed, match="ZeroDivisionError"):
        run.clear("it")
    with pytest.raises(DagtestError, match="has no task 'its'"):
        run.clear("its")


def test_a_clear_sees_the_variable_as_the_run_left_it(run_dag):
    def advance():
        Variable.set("mark", mark := Variable.get("mark") + "+")
        return mark

    assert run_dag(dag_of(advance), variables={"mark": "0"}).clear()["it"].output == "0++"


def test_a_replaced_run_cannot_be_cleared(run_dag):
    first, _ = run_dag(dag_of(nothing)), run_dag(dag_of(nothing))

    with pytest.raises(DagtestError, match="a later run has replaced it"):
        first.clear()


def test_a_triggered_run_stays_and_can_be_cleared(repo):
    repo.dag("pipeline", PIPELINE)
    run = repo.run("producer", stubs={"*:breaks": 1})

    assert run.triggered[0].clear()["breaks"].tries == 2
    # On Airflow 3.3 the task's state outlasts a clear, so it finds its run again: see clear_cannot_trigger_twice.
    second_child = [] if since(3, 3) and not since(3, 4) else ["child"]
    assert [each.dag_id for each in run.clear("go").triggered] == ["child", "consumer", *second_child]


def test_a_missed_deadline_or_sla_shows_in_callbacks(repo):
    repo.write("plugins/alerts.py", "async def late(**_): pass\ndef also_late(*_, **__): pass\n")
    alerts = "sla_miss_callback=alerts.also_late, default_args={'sla': timedelta(minutes=30)}"
    imports, expected = "", [[], ["sla_miss_callback"]]
    if since(3, 1):
        imports = "from airflow.sdk.definitions.deadline import *\n" + "from airflow.sdk import *" * since(3, 2)
        kinds = ["AsyncCallback(alerts.late)", *["SyncCallback(alerts.also_late)"] * since(3, 2)]
        each = [f"DeadlineAlert(DeadlineReference.DAGRUN_QUEUED_AT, timedelta(minutes=30), {kind})" for kind in kinds]
        alerts, expected = f"deadline=[{', '.join(each)}]", [[], ["deadline"] * len(kinds)]
    elif since(3):  # Airflow 3.0 has neither.
        expected = [[], []]
    repo.dag(
        "slow",
        f"import time, alerts\n{imports}\n"
        f"with DAG('slow', schedule='@daily', start_date=datetime(2025, 1, 1), catchup=False, {alerts}):\n"
        "    task(lambda: time.sleep(3600 * (datetime.now().day == 3)), task_id='load')()",
    )

    runs = repo.session.run_span("slow", "2025-01-02", "2025-01-03", Options())

    assert [run.callbacks for run in runs] == expected
