"""`not-idempotent` and `unsafe-retry`: what it does to the data when work is done a second time."""

from collections import Counter, defaultdict
from collections.abc import Iterator

from dagtest.adapter.names import is_a
from dagtest.chaos.data import Difference, listed, pattern_of
from dagtest.chaos.examination import Examination, Fault, not_examined
from dagtest.chaos.trial import LOST_WORKER, Outcome, Trial
from dagtest.results import TaskRun

_CLEARED, _RETRIED = "when the run is cleared and runs again", "when a try that did its work is retried"
Task = tuple[str, str]  # A DAG's id and a task's.


def clear(exam: Examination) -> Iterator[Fault]:
    if not any(_may_write(exam, task) for _, task in exam.usual.tasks()):
        return
    dag_id, again = exam.usual.runs[-1].dag_id, "{again}" if exam.is_of_one_task else "run.clear()"
    outcome, found = exam.compare(Trial(clear=True))
    yield from _failure(exam, "not-idempotent", outcome, _CLEARED, "", again)
    yield from _sent_twice(exam, outcome, _CLEARED)
    changers = exam.replay(Trial(clear=True, trace=True)).changers if found else {}
    by_writers = defaultdict[tuple[Task, ...], list[Difference]](list)
    for each in found:
        tasks = (task for name in changers if each.name in (name, pattern_of(name)) for task in changers[name])
        by_writers[tuple(dict.fromkeys(tasks))].append(each)
    for writers, own in by_writers.items():
        sources = {source for task in writers for source in (task, *_upstream(exam, task))}
        if mocked := sorted({task_id for _, task_id in sources} & exam.usual.users_of_changing_mocks):
            yield not_examined(dag_id, _CLEARED, f"task {mocked[0]!r} calls a mock whose answers may change.")
        # What is made from wrong data is wrong too, and no fault of its own.
        elif not (writers and any(others and others[0] in _upstream(exam, writers[0]) for others in by_writers)):
            owner = writers[0][0] if writers else dag_id
            names, rows = tuple(task_id for each, task_id in writers if each == owner), _rows_call(own[0])
            then = f"once = {rows}", again, f"assert {rows} == once"
            test = exam.origin.test_of(f"test_{'_'.join([owner, *names])}_can_run_twice", "", *then)
            yield Fault("not-idempotent", owner, names, _leaves(owner, names, _CLEARED, own), test=test)


def retry(exam: Examination, dag_id: str) -> Iterator[Fault]:
    keys, operators = {}, exam.dags[dag_id].task_dict
    for _, task in exam.usual.tasks(dag_id):
        if task.state == "success" and task.ran and operators[task.task_id].retries and _may_write(exam, task):
            asked = [(each.method, each.url, each.body) for each in task.requests]
            if len(asked) > len(set(asked)) or task.task_id in exam.usual.users_of_changing_mocks:
                yield not_examined(dag_id, _RETRIED, f"the answers that {task.task_id!r} gets would not start afresh.")
            else:
                keys[task.task_id] = exam.key_of(dag_id, task.task_id)
    if len(keys) > 1:  # Most are sound, which one run can show.
        outcome, found = exam.compare(Trial(fail_once=tuple(keys.values())))
        if outcome.is_success and not found:
            yield from _sent_twice(exam, outcome, _RETRIED)
            return
    for task_id, key in keys.items():
        outcome, found = exam.compare(Trial(fail_once=(key,)))
        fail = f"fail={{{key!r}: [after_work(OSError())]}}"
        yield from _failure(exam, "unsafe-retry", outcome, _RETRIED, fail)
        yield from _sent_twice(exam, outcome, _RETRIED)
        for first in found[:1]:
            rows, row = _rows_call(first), min((first.before - first.after) or (first.after - first.before))
            claim = f"assert {f'{rows}.count({row})' if row else f'len({rows})'} == {first.before[row]}"
            test = exam.origin.test_of(f"test_{dag_id}_{task_id}_can_be_retried", fail, claim)
            yield Fault("unsafe-retry", dag_id, (task_id,), _leaves(dag_id, (task_id,), _RETRIED, found), test=test)


def _may_write(exam: Examination, task: TaskRun) -> bool:
    """A file in a scratch folder is no effect, and a SELECT may call a function that writes."""
    if any(each.action in ("write", "delete", "send") and each.service != "asset" for each in task.effects):
        return True
    has_files = any(name.startswith("file ") for name in exam.usual.data)
    return exam.has_changed_data and task.ran and (has_files or any("sql" in each.detail for each in task.effects))


def _failure(exam: Examination, name: str, outcome: Outcome, when: str, options: str, *then: str) -> Iterator[Fault]:
    """A task that trips over what was written before. Any other failure shows nothing either way."""
    run, task = next(((run, task) for run, task in outcome.tasks() if task.state == "failed"), (None, None))
    if run and task and run.dag_id in exam.dags:
        is_excused = task.stubbed or exam.usual.called_a_mock(task.task_id) or str(task.error) == LOST_WORKER
        is_a_sensor = is_a(exam.dags[run.dag_id].task_dict.get(task.task_id), "BaseSensorOperator")
        if not (is_excused or is_a_sensor) and exam.replay(Trial()).is_success:
            error = f"{type(task.error).__name__}: {task.error}".splitlines()[0]
            cause = f"Task {task.task_id!r} of DAG {run.dag_id!r} fails {when}:\n  {error}"
            test = exam.origin.test_of(f"test_{run.dag_id}_{task.task_id}_{name}", options, *then)
            yield Fault(name, run.dag_id, (task.task_id,), cause, test=test)
            return
    if not outcome.is_success:
        why = f"task {task.task_id!r} fails." if task else outcome.error or "it ends otherwise."
        yield not_examined(exam.usual.runs[-1].dag_id, when, why)


def _sent_twice(exam: Examination, outcome: Outcome, when: str) -> Iterator[Fault]:
    def sent(of: Outcome) -> Counter[tuple[str, ...]]:
        effects = ((run.dag_id, each) for run, task in of.tasks() for each in task.effects if each.action == "send")
        return Counter((dag, str(each.task_id), each.service, each.target, str(each.detail)) for dag, each in effects)

    for dag_id, task_id, service, target, _ in (once := sent(exam.usual)) & (sent(outcome) - once):
        cause = f"Task {task_id!r} of DAG {dag_id!r} sends to {target or service} by {service} a second time {when}."
        yield Fault("note", dag_id, (task_id,), cause)


def _upstream(exam: Examination, task: Task) -> set[Task]:
    """For a triggered DAG's task, that is all that the test ran itself, too."""
    dag_id, task_id = task
    operator = exam.dags[dag_id].task_dict.get(task_id) if dag_id in exam.dags else None
    above = {(dag_id, each) for each in operator.get_flat_relative_ids(upstream=True)} if operator else set()
    starters = {} if dag_id in exam.own_runs else exam.own_runs
    return above | {(name, each) for name, run in starters.items() for each in run.tasks}


def _leaves(dag_id: str, task_ids: tuple[str, ...], when: str, found: list[Difference]) -> str:
    names, are_many = " and ".join(map(repr, task_ids)), len(task_ids) > 1
    who = f"Task{'s' * are_many} {names} of " * bool(names) + f"DAG {dag_id!r}"
    return f"{who} leave{'s' * (not are_many)} other data {when}:{listed(found)}"


def _rows_call(difference: Difference) -> str:
    return f"stored_rows({', '.join(map(repr, [difference.name, *difference.columns]))})"
