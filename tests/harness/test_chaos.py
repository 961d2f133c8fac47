"""--dagtest-chaos. One pytest process judges many DAGs, and each test here reads its own DAG's part of the verdict."""

import itertools
import json
import random
import re
import sys
import textwrap

import pytest
from commands import REPOSITORY, run, write_files

from dagtest.chaos.data import differences
from dagtest.chaos.orders import Orders
from dagtest.services.service import TableRows

sys.path.append(str(REPOSITORY / "benchmarks"))
import planted

any_airflow = pytest.mark.any_airflow
HEAD = """\
from datetime import timedelta
from airflow.providers.common.compat.sdk import DAG, task
from airflow.utils.email import send_email
from helpers import *
import hooks

"""
HOOKS = """
import sqlite3

def is_new():
    return False

def fill(path):
    sqlite3.connect(path).executescript("create table if not exists a (n); delete from a; insert into a values (1)")
"""
PILES_UP = "task(task_id='load')(lambda: append('rows', 1))()"
WORK_THEN = "task(task_id='work')(lambda: 1)() >> task(task_id='last', trigger_rule={!r})(lambda: {})()".format
# For each DAG: its tasks, the body of its test, and what chaos must find.
CASES = {
    "only_with_its_mock": (
        "task(task_id='load')(lambda: hooks.is_new() and append('rows', 1))()",
        "with mock.patch('hooks.is_new', lambda: True):\n    run_dag(name)",
        {"not-idempotent"},
    ),
    "only_with_its_data": (
        "task(task_id='load')(lambda: (DATA / 'in').exists() and append('rows', 1))()",
        "run_dag(name)\nappend('in', 1)\nrun_dag(name, logical_date='2025-02-01')",
        {"not-idempotent"},
    ),
    "trips_over_itself": (
        "task(task_id='load', retries=1)(lambda: (DATA / 'a').open('x').close())()",
        "",
        {"not-idempotent", "unsafe-retry"},
    ),
    "in_a_span": (PILES_UP, "run_span(name, '2025-03-01', '2025-03-03')", {"not-idempotent"}),
    "one_task": (
        PILES_UP.replace("'load'", "'load', retries=1"),
        "run_task(name, 'load')",
        {"unsafe-retry", "not-idempotent"},
    ),
    "made_from_wrong_data": (
        f"{PILES_UP} >> task(task_id='copy')(lambda: (DATA / 'copy').write_text((DATA / 'rows').read_text()))()",
        "",
        {"not-idempotent"},
    ),
    "holds_a_secret": (
        "task(task_id='load')(lambda: append('rows', Variable.get('api_token')))()",
        "",
        {"not-idempotent"},
    ),
    "waived": (f"{PILES_UP}  # dagtest: ignore[not-idempotent]", "", set()),
    "stubbed": (PILES_UP, "run_dag(name, stubs={'load': None})", set()),
    "in_a_failing_test": (PILES_UP, "run_dag(name)\npytest.xfail()", set()),
    "sends_twice": ("task(task_id='mail', retries=1)(lambda: send_email('a@example.com', 'Hi', ''))()", "", set()),
    "mocked_answers_in_turn": (
        "[task(task_id=name)(lambda: hooks.is_new())() for name in 'ab']",
        "with mock.patch('hooks.is_new', side_effect=[1, 2]):\n    run_dag(name)",
        set(),
    ),
    "mocked_with_a_counter": (
        "task(task_id='load', retries=1)(lambda: (DATA / 'n').write_text(hooks.is_new()))()",
        "numbers = iter('123')\nwith mock.patch('hooks.is_new', side_effect=lambda: next(numbers)):\n    run_dag(name)",
        set(),
    ),
    "fills_sqlite": ("task(task_id='load', retries=1)(hooks.fill)(str(DATA / 'a.db'))", "", set()),
    "draws_numbers": ("[task(task_id=name)(lambda: random.randint(0, 1))() for name in 'abcd']", "", set()),
    "mails_on_failure": (WORK_THEN("one_failed", "send_email('a@example.com', 'Failed', '')"), "", set()),
    "mails_all_the_same": (WORK_THEN("all_done", "send_email('a@example.com', 'Done', '')"), "", {"hidden-failure"}),
    "only_prints": (WORK_THEN("one_failed", "print('failed')"), "", {"hidden-failure"}),
    "has_a_watcher": (WORK_THEN("one_failed", "1 / 0"), "", set()),
    "has_a_stubbed_watcher": (WORK_THEN("one_failed", "1 / 0"), "run_dag(name, stubs={'last': None})", set()),
    "two_missing_edges": (
        "[task(task_id=name)(lambda name=name: name.islower() or pull(name.lower()))() for name in 'abAB']",
        "",
        {"missing-dependency"},
    ),
}


def write_project(folder):
    faults = planted.write(folder, range(8), ["files"])
    tests = ["from unittest import mock\nimport pytest\nfrom helpers import append"]
    for name, (tasks, test, _) in CASES.items():
        dag = f"with DAG({name!r}, start_date=datetime(2025, 1, 1), schedule='@daily', catchup=False):\n    {tasks}\n"
        write_files(folder, {f"dags/{name}.py": HEAD + dag})
        body = textwrap.indent(f"name = {name!r}\n{test or 'run_dag(name)'}", "    ")
        tests.append(f"def test_{name}(run_dag, run_span, run_task):\n{body}\n")
    files = {
        "dags/hooks.py": HOOKS,
        "fixtures/variables.yaml": "api_token: hunter2hunter2",
    }
    write_files(folder, files | {"test_cases.py": "\n".join(tests)})
    return {name: {fault} - {None} for name, fault in faults.items()} | {name: each[2] for name, each in CASES.items()}


@pytest.fixture(scope="module")
def judged(tmp_path_factory):
    expected = write_project(folder := tmp_path_factory.mktemp("chaos"))
    code, output = run(folder, "pytest", "-q", "--dagtest-chaos", "--dagtest-report=report")
    assert code == 1, output
    return folder, expected, output, json.loads((folder / "report/runs.json").read_text())["chaos"]


def test_it_finds_each_fault_and_nothing_else(judged):
    _, expected, output, _ = judged

    assert planted.findings_in(output) == {(dag_id, name) for dag_id, names in expected.items() for name in names}
    assert "FAIL: Chaos has " in output
    assert re.search(r"\b28 passed, 1 xfailed", output)


def test_a_finding_has_the_smallest_evidence(judged):
    *_, output, chaos = judged

    def found(dag_id):
        return [each for each in chaos["findings"] if each["dag_id"] == dag_id]

    [piled] = found("made_from_wrong_data")
    assert piled["task_ids"] == ["load"]
    assert piled["cause"].endswith("file /dagtest-planted/rows has 2 rows, not 1\n    + value=1")
    assert [each["task_ids"] for each in found("two_missing_edges")] == [["A", "a"], ["B", "b"]]
    assert "FileExistsError" in found("trips_over_itself")[0]["cause"]
    assert len(found("dag_7")) == 1  # Many tasks' failures are hidden, by one cause.
    assert "hunter2" not in output


def test_what_it_cannot_judge_is_said(judged):
    *_, chaos = judged

    assert {"stubbed.load", "mocked_answers_in_turn.a", "in_a_failing_test.load"} <= {*chaos["not_examined"]}
    assert "waived.load" not in chaos["not_examined"]
    notes = [each["cause"] for each in chaos["notes"] if each["dag_id"] == "sends_twice"]
    assert len(notes) == 2
    assert all("sends to a@example.com by email a second time" in each for each in notes)


@any_airflow
def test_each_pasted_test_fails(judged):
    folder, *_, chaos = judged
    tests = [textwrap.dedent(each["fix"].split(":\n", 1)[1]) for each in chaos["findings"]]
    write_files(folder, {"pasted.py": "\n\n".join(["from unittest import mock\nfrom helpers import append", *tests])})

    _, output = run(folder, "pytest", "-q", "--tb=line", "pasted.py")

    assert f"\n{len(tests)} failed" in output
    assert "passed" not in output.splitlines()[-1]
    assert len(re.findall(r"(?m)^FAILED .* - (assert|AssertionError|dagtest.errors.RunFailed)", output)) == len(tests)


@any_airflow
def test_it_is_the_same_under_xdist(judged):
    folder, *_, chaos = judged
    chosen = ["dag_5", "dag_3", "only_prints", "sends_twice"]

    code, _ = run(folder, "pytest", "-n2", "--dagtest-chaos", "--dagtest-report=again", "-k", " or ".join(chosen))

    again = json.loads((folder / "again/runs.json").read_text())["chaos"]
    assert code == 1
    for part in ("findings", "notes"):
        assert again[part] == [each for each in chaos[part] if each["dag_id"] in chosen]


@any_airflow
def test_it_never_repeats_real_requests(tmp_path):
    write_files(tmp_path, {"dags/a.py": ""})

    code, output = run(tmp_path, "pytest", "--dagtest-chaos", "--dagtest-record")

    assert (code, "go with none of --dagtest-record" in output) == (4, True)


@any_airflow
@pytest.mark.parametrize("seed", range(30))
def test_the_orders_swap_each_free_pair_and_find_the_one_that_matters(seed):
    rng, names = random.Random(seed), list("abcdefghij")
    edges = {name: [other for other in names[at + 1 :] if rng.random() < 0.2] for at, name in enumerate(names)}
    orders = Orders(edges, rng.sample(names, len(names)))
    others = list(orders.others(lambda *_: True))

    for order in (orders.usual, *others):
        assert all(order.index(name) < order.index(other) for name in names for other in edges[name])
    assert len(others) <= 5
    for first, second in itertools.combinations(orders.usual, 2):
        if second not in orders.below(first):

            def is_bad(order, first=first, second=second):
                return order.index(second) < order.index(first)

            assert orders.first_bad_swap(next(filter(is_bad, others)), is_bad)[:2] == (first, second)


@any_airflow
def test_many_independent_tasks_need_one_other_order():
    names = [f"t{number}" for number in range(500)]

    assert list(Orders(dict.fromkeys(names, ()), names).others(lambda *_: True)) == [tuple(reversed(names))]


def table(*rows, generated=()):
    made = TableRows(rows)
    made.generated = frozenset(generated)
    return made


@any_airflow
def test_generated_keys_are_no_difference_wherever_they_end_up():
    def data(key, count):
        return {
            "postgres dim": table({"id": key, "name": "a"}, generated=["id"]),
            "postgres fact": table({"dim_id": key, "total": 1}),
            "aws lake/export.csv": f"dimId,total\n{key},1".encode(),
            "variable runs": str(count),
        }

    assert differences(data(1, 1), data(2, 1), data(1, 1)) == []
    assert [str(each) for each in differences(data(1, 1), data(2, 2), data(1, 1))] == [
        "variable runs\n  - runs=1\n  + runs=2"
    ]
