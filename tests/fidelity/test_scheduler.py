"""Each case, run through dagtest, must end as it did on a real scheduler of the installed version."""

import difflib

import cases
import pytest

import dagtest

OUTCOMES = cases.read_outcomes()


def instances_of(run):
    return [each for task_id in run.states for each in run[task_id].instances or [run[task_id]]]


def lines_of(run, given_date):
    tasks = [(each.task_id, each.map_index, each.state, each.tries, each.output) for each in instances_of(run)]
    return cases.run_lines(run.dag_id, run.run_type, run.state, run.logical_date, run.data_interval, tasks, given_date)


def test_every_case_has_an_outcome(dag_bag):
    assert OUTCOMES, f"Nothing is recorded for Airflow {cases.AIRFLOW}: run record.py --update"
    assert not dag_bag.import_errors
    assert {cases.case_of(dag_id) for dag_id in dag_bag.dags} == set(OUTCOMES)


@pytest.mark.parametrize("case", OUTCOMES)
def test_ends_as_on_the_scheduler(case, run_dag, run_span, run_backfill, load_dag, dag_bag, tmp_path, monkeypatch):
    notes = tmp_path / "notes"
    notes.touch()
    monkeypatch.setenv("CASE_NOTES", str(notes))

    runs = [
        run_dag(t.dag_id or case, manual=True, logical_date=t.date, conf=t.conf, variables=t.variables, check=False)
        for t in cases.triggers_of(case)
    ]
    if (task_ids := cases.cleared_tasks(case)) is not None:
        runs = [runs[0].clear(*task_ids)]
    elif case.startswith("backfill_"):
        runs = run_backfill(case, *cases.BACKFILL, check=False)
    elif case.startswith("span_"):
        runs = run_span([dag_id for dag_id in dag_bag.dags if cases.case_of(dag_id) == case], *cases.SPAN, check=False)
    elif cases.is_scheduled(case):
        dag = load_dag(case)
        due = dagtest.schedule(dag, dag.start_date, dag.end_date)
        runs = [run_dag(case, logical_date=each.logical_date, check=False) for each in due]

    lines = [lines_of(run, bool(cases.triggers_of(case)) or cases.has_fixed_dates(case, run.run_type)) for run in runs]
    lines += [lines_of(child, False) for run in runs for child in run.triggered if child not in runs]
    ours = cases.case_lines(case, lines, notes)
    if ours != OUTCOMES[case]:
        diff = difflib.unified_diff(OUTCOMES[case], ours, "real scheduler", "dagtest", lineterm="", n=1)
        tasks = [task for run in runs for each in [run, *run.triggered] for task in instances_of(each)]
        errors = [f"{task.name} raised {task.error!r}" for task in tasks if task.error]
        pytest.fail("\n".join([*diff, *errors]), pytrace=False)
