"""Sound DAGs and ordinary tests stay green, and get the right values."""

import sys
from unittest import mock

import pytest
from building import AIRFLOW_3, START, Variable, dag_of, done, new_dag

from dagtest import DagtestError

READS_AT_PARSE_TIME = """
TABLE = Variable.get("table")
with DAG("reads", schedule=None):
    task(lambda: TABLE, task_id="read")()
"""


def read_then_move():
    seen = Variable.get("mark", "gone")
    Variable.set("mark", "moved")
    return seen


def test_a_run_gets_its_variables_whatever_an_earlier_one_set(run_dag):
    given = [{"mark": "start"}, {"mark": "start"}, None, {"MARK": "other"}]

    assert [run_dag(dag_of(read_then_move), variables=each)["it"].output for each in given] == [
        "start",
        "start",
        "moved",
        "other",
    ]


def test_a_fixtures_variable_can_be_updated_and_deleted_for_one_test(repo):
    repo.write("fixtures/variables.yaml", "{a: old, b: held}")
    repo.dag(
        "changes",
        """
        from airflow import models
        with DAG("changes", schedule=None):
            @task
            def change():
                before = [Variable.get(name, "gone") for name in "ab"]
                models.Variable.update("a", "new")
                Variable.delete(key="b")
                return before
            change()
        """,
    )

    seen = [repo.run("changes")["change"].output for _ in range(2)]
    seen.append(repo.run("changes", variables={"b": "again"})["change"].output)
    repo.next_test()

    assert seen == [["old", "held"], ["new", "gone"], ["new", "again"]]
    assert repo.run("changes")["change"].output == ["old", "held"]


def test_a_variable_set_at_parse_time_is_there_in_every_test(repo):
    repo.dag(
        "sets",
        "Variable.set('a', 'top')\nwith DAG('sets', schedule=None): task(lambda: Variable.get('a'), task_id='it')()",
    )

    for _ in range(2):
        assert repo.run("sets")["it"].output == "top"
        repo.next_test()


@pytest.mark.parametrize("was_parsed", [False, True])
@pytest.mark.parametrize("fake", [mock.Mock(return_value="mocked"), staticmethod(lambda key: "mocked")])
def test_a_mocked_lookup_holds_for_its_block_only(repo, fake, was_parsed):
    repo.write("fixtures/variables.yaml", "table: real")
    repo.dag("reads", READS_AT_PARSE_TIME)
    if was_parsed:
        repo.run("reads")

    with mock.patch.object(Variable, "get", fake):
        assert repo.run("reads")["read"].output == "mocked"
    assert repo.run("reads")["read"].output == "real"


def test_any_mock_that_a_parse_calls_holds_for_its_block_only(repo):
    repo.dag("reads", READS_AT_PARSE_TIME.replace('Variable.get("table")', "__import__('platform').system()"))

    with mock.patch("platform.system", return_value="mocked"):
        assert repo.run("reads")["read"].output == "mocked"
    assert repo.run("reads")["read"].output != "mocked"


def test_a_patched_callable_is_never_dropped_in_silence(repo, monkeypatch):
    repo.dag("reads", READS_AT_PARSE_TIME)
    monkeypatch.setattr(
        repo.session.load_dag("reads", {"table": "a"}).get_task("read"), "python_callable", lambda: "fake"
    )
    assert repo.run("reads", variables={"table": "a"})["read"].output == "fake"

    with pytest.raises(DagtestError, match="would drop the patch of python_callable"):
        repo.run("reads", variables={"table": "b"})


@pytest.mark.parametrize("by_asset", [False, True])
def test_a_dag_that_a_run_starts_is_parsed_with_that_runs_variables(repo, by_asset):
    start = (
        "task(lambda: 1, task_id='kick', outlets=[Asset('a')])()"
        if by_asset
        else "Kick(task_id='kick', trigger_dag_id='child')"
    )
    imports = "from building import Asset, TriggerDagRunOperator as Kick\n"
    repo.dag("parent", f"{imports}with DAG('parent', schedule=None): {start}")
    schedule = "[Asset('a')], start_date=datetime(2024, 1, 1)" if by_asset else None
    repo.dag(
        "child", f"{imports}with DAG('child', schedule={schedule}): task(lambda: 1, task_id=Variable.get('table'))()"
    )

    children = [repo.run("parent", variables={"table": name}).triggered for name in "ab"]

    assert [child.states for [child] in children] == [{"a": "success"}, {"b": "success"}]


def test_another_python_can_import_from_the_dags_folder(repo):
    repo.write("dags/shop_rules.py", "RATE = 7")
    repo.dag(
        "external",
        f"""
        with DAG("external", schedule=None):
            @task.external_python(python={sys.executable!r}, expect_airflow={not AIRFLOW_3})
            def rate():
                from shop_rules import RATE
                return RATE
            rate()
        """,
    )

    assert repo.run("external")["rate"].output == 7


def test_a_stub_also_stands_for_what_an_operator_does_before_and_after(run_dag):
    if AIRFLOW_3:
        from building import BaseOperator

        class Starts(BaseOperator):
            def pre_execute(self, context):
                raise RuntimeError("it started its work")

    with new_dag(schedule="@daily") as dag:
        if AIRFLOW_3:
            Starts(task_id="section")
        else:
            from airflow.operators.subdag import SubDagOperator

            with new_dag("sample.section", "@daily") as section:
                done()()
            SubDagOperator(task_id="section", subdag=section, dag=dag)

    run = run_dag(dag, stubs={"section": None}, logical_date=START)

    assert (run.states, run.triggered) == ({"section": "success"}, [])


def test_a_warning_filter_an_ascii_locale_and_a_plugin_under_two_names(repo):
    repo.write("pytest.ini", "[pytest]\nfilterwarnings = ignore::airflow.exceptions.AirflowProviderDeprecationWarning")
    (repo.root / "fixtures").mkdir()
    (repo.root / "fixtures/variables.yaml").write_bytes("city: Orléans\nrégion: centre".encode())
    repo.write(
        "plugins/never.py",
        """
        from airflow.plugins_manager import AirflowPlugin
        from airflow.timetables.base import DataInterval, Timetable
        class Never(Timetable):
            def infer_manual_data_interval(self, *, run_after):
                return DataInterval.exact(run_after)
            def next_dagrun_info(self, *, last_automated_data_interval, restriction):
                return None
        class Plugin(AirflowPlugin):
            name, timetables = "never", [Never]
        """,
    )
    repo.dag(
        "city",
        """
        from never import Never
        with DAG("city", schedule=Never(), start_date=datetime(2025, 1, 1)):
            task(lambda: [Variable.get("city"), Variable.get("r\\xe9gion")], task_id="read")()
        """,
    )
    repo.write(
        "test_it.py",
        """
        import plugins.never
        def test_it(run_dag):
            assert run_dag("city", manual=True)["read"].output == ["Orl\\xe9ans", "centre"]
        """,
    )
    ascii_only = {"LC_ALL": "C", "PYTHONUTF8": "0", "PYTHONCOERCECLOCALE": "0"}

    done = repo.pytest("-W", "ignore::airflow.exceptions.AirflowProviderDeprecationWarning", env=ascii_only)

    assert done.returncode == 0, done.stdout


def test_an_email_may_take_its_sender_from_the_connection(run_dag):
    from airflow.providers.smtp.operators.smtp import EmailOperator

    with new_dag() as dag:
        EmailOperator(task_id="it", to="team@example.com", subject="Done", html_content="")

    run = run_dag(dag, connections={"smtp_default": "smtp://mail.example?from_email=etl@example.com"})

    assert [each.to for each in run["it"].emails] == [["team@example.com"]]
