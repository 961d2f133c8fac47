"""`stubs`, `fail` and `run_task`."""

import pytest
from building import BaseOperator, EmptyOperator, boom, done, new_dag, task

from dagtest import DagtestError, RunFailed


class Cloud(BaseOperator):
    template_fields = ("query",)

    def __init__(self, query, **options):
        super().__init__(**options)
        self.query = query

    def execute(self, context):
        raise ConnectionError


def pipeline():
    with new_dag() as dag:
        rows = Cloud(task_id="cloud_rows", query="day = '{{ ds }}'")
        doubled = task(task_id="double")(lambda n: 2 * n).expand(n=rows.output)
        total = task(task_id="total")(lambda values: sum(values))(doubled)
        task(task_id="show")(lambda n: f"total {n}")(total) >> Cloud(task_id="cloud_save", query="")
    return dag


def test_a_stub_feeds_a_mapped_task_and_is_still_rendered(run_dag):
    run = run_dag(pipeline(), stubs={"cloud_*": None, "cloud_rows": [1, 2]})

    assert (run["double"].output, run["show"].output) == ([2, 4], "total 6")
    assert run["cloud_rows"].rendered == {"query": "day = '2025-01-01'"}
    assert list(run["total"].rendered["op_args"]) == [[2, 4]]
    assert (run["cloud_rows"].stubbed, run["cloud_rows"].ran, run["total"].ran) == (True, False, True)


def test_each_instance_of_a_mapped_task_gets_the_stub(run_dag):
    assert run_dag(pipeline(), stubs={"cloud_*": [1, 2, 3], "double": 5})["total"].output == 15


def test_a_stub_steers_a_branch(run_dag):
    with new_dag() as dag:
        task.branch(task_id="choose")(lambda: 1 / 0)() >> [done("left")(), done("right")()]

    run = run_dag(dag, stubs={"choose": "right"})

    assert (run.states["left"], run.states["right"], run["choose"].ways_taken) == ("skipped", "success", ["right"])


@pytest.mark.parametrize(("answer", "state", "way"), [(True, "success", "continue"), (False, "skipped", "skip")])
def test_a_stub_steers_a_short_circuit(run_dag, answer, state, way):
    with new_dag() as dag:
        task.short_circuit(task_id="gate")(lambda: 1 / 0)() >> done()()

    run = run_dag(dag, stubs={"gate": answer})

    assert (run.states["done"], run["gate"].ways_taken) == (state, [way])


def test_fail_takes_some_tries_or_all(run_dag):
    with new_dag() as dag:
        done(retries=2)() >> EmptyOperator(task_id="empty")
    error = ValueError("always")

    run = run_dag(dag, fail={"done": [OSError("first"), OSError], "empty": error}, check=False)

    assert (run["done"].tries, run["done"].output, run["done"].error) == (3, "done", None)
    assert (run.states["empty"], run["empty"].error) == ("failed", error)


@pytest.mark.parametrize("option", ["stubs", "fail"])
def test_a_name_that_matches_no_task_is_an_error(run_dag, option):
    with pytest.raises(DagtestError, match=r"matches no task .* Did you mean 'total'"):
        run_dag(pipeline(), **{option: {"totl": OSError}})


def test_run_task_runs_one_task_on_stubbed_results(run_task):
    assert run_task(pipeline(), "show", stubs={"total": 9}).output == "total 9"
    assert run_task(pipeline(), "double", stubs={"cloud_rows": [4]}).output == [8]


def test_run_task_takes_a_mapped_tasks_results_as_a_list(run_task):
    assert run_task(pipeline(), "total", stubs={"double": [4, 5]}).output == 9


def test_run_task_runs_nothing_else_whatever_the_trigger_rule(run_task):
    calls = []
    with new_dag(on_success_callback=calls.append) as dag:
        boom("before", on_success_callback=calls.append)() >> done(trigger_rule="one_failed")() >> boom("after")()

    assert (run_task(dag, "done", stubs={"before": 1}).state, calls) == ("success", [])


def test_a_failure_under_run_task_shows_only_that_task(run_task):
    with pytest.raises(RunFailed, match=r"in 'show'\.\n\n  show  failed\n\n"):
        run_task(pipeline(), "show", stubs={"total": 9}, fail={"show": OSError})


@pytest.mark.parametrize(
    ("task_id", "message"), [("show", "takes the result of 'total'"), ("shw", "Did you mean 'show'")]
)
def test_run_task_says_what_it_lacks(run_task, task_id, message):
    with pytest.raises(DagtestError, match=message):
        run_task(pipeline(), task_id)
