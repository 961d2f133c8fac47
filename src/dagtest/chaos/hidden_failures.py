"""`hidden-failure`: a task that can fail for good while its run succeeds and nobody is told."""

from collections import Counter
from collections.abc import Iterator
from typing import Any

from dagtest.chaos.examination import Examination, Fault, not_examined
from dagtest.chaos.orders import Orders
from dagtest.chaos.trial import Outcome, Trial
from dagtest.results import Run

_PASS_ON_FAILURE = ("all_success", "none_failed", "none_failed_min_one_success")
_ROUTINE_CALLBACKS = ("on_execute_callback", "on_success_callback", "on_skipped_callback")


def fail_each(exam: Examination, run: Run, orders: Orders) -> Iterator[Fault]:
    """One finding for each set of tasks that go on after a failure, as those are its cause."""
    dag_id, shapes, operators = run.dag_id, run.shape.tasks, exam.dags[run.dag_id].task_dict
    succeeded = {name for name, task in run.tasks.items() if task.state == "success"}
    strict = {name for name in succeeded if shapes[name].trigger_rule in _PASS_ON_FAILURE}
    fails_the_run, reported = set[str](), set[frozenset[str]]()
    for task_id in reversed(orders.usual):
        below = {each for each in shapes[task_id].downstream if not operators[each].is_teardown}
        if not below or below & strict & fails_the_run:
            fails_the_run.add(task_id)
            continue
        operator, lenient = operators[task_id], frozenset(orders.below(task_id) - strict)
        can_fail = task_id in succeeded and exam.does_work(dag_id, task_id) and not operator.is_teardown
        if not can_fail or operator.on_failure_callback or lenient in reported:
            continue
        outcome = exam.replay(Trial(fail_for_good=(key := exam.key_of(dag_id, task_id))))
        if outcome.error:
            yield not_examined(dag_id, f"when {task_id!r} fails", outcome.error)
        runs = [each for each in outcome.runs if each.dag_id == dag_id and each[task_id].state == "failed"]
        if not runs or any(each.state != "success" for each in runs) or _alerts(outcome) - _alerts(exam.usual):
            continue
        later = [each for each in runs[0].order if each in orders.below(task_id)]
        # One that is stubbed or mocked might have failed the run, or told someone.
        unseen = (each for each in later if runs[0][each].stubbed or outcome.called_a_mock(each))
        if not any(exam.does_work(dag_id, each) for each in unseen):
            reported.add(lenient)
            went_on = [f"{each!r} ({shapes[each].trigger_rule})" for each in later if each in lenient]
            cause = f"A run of DAG {dag_id!r} succeeds although task {task_id!r} fails, and nobody is told."
            cause += f"\n  It goes on with {', '.join(went_on[:3])}." * bool(went_on)
            ends = [
                each for each in sorted(lenient) if not shapes[each].downstream and runs[0][each].state == "skipped"
            ]
            cause += f"\n  Only the last tasks decide a run's state, and {ends[0]!r} is skipped." if ends else ""
            options, claim = f"fail={{{key!r}: OSError()}}, check=False", "assert run.state == 'failed'"
            test = exam.origin.test_of(f"test_{dag_id}_fails_with_{task_id}", options, claim)
            yield Fault("hidden-failure", dag_id, (task_id,), cause, test=test)


def _alerts(outcome: Outcome) -> Counter[Any]:
    """All that may tell someone."""
    parts: list[Any] = [*outcome.runs, *(task for _, task in outcome.tasks())]
    callbacks = (name for each in parts for name in each.callbacks if name not in _ROUTINE_CALLBACKS)
    effects = (each for run in outcome.runs for each in run.effects if each.action in ("send", "start"))
    requests = (each.body for run in outcome.runs for each in run.requests if each.body)
    return Counter([*callbacks, *requests, *(f"{each} {each.detail}" for each in effects)])
