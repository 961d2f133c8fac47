"""The four disturbances of one passing run, and the findings that they lead to."""

import functools
import math
import re
from collections import Counter
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from itertools import combinations
from typing import Any, NamedTuple

from dagtest.adapter.names import is_a
from dagtest.chaos.data import Difference, differences, pattern_of
from dagtest.chaos.orders import Order, Orders
from dagtest.chaos.paste import Origin
from dagtest.chaos.trial import Outcome, Trial
from dagtest.results import Run, TaskRun

_PASS_ON_FAILURE = ("all_success", "none_failed", "none_failed_min_one_success")
_ROUTINE_CALLBACKS = ("on_execute_callback", "on_success_callback", "on_skipped_callback")
_EDGE_TEST = """def test_{name}_are_in_order(load_dag):
    related = load_dag({dag!r}).get_task({first!r}).get_flat_relative_ids
    assert {second!r} in related(upstream=False) | related(upstream=True)"""
_SHOW_IT = "Add a last task that fails if any other does, or give the tasks (not the DAG) an on_failure_callback."
SHOWN_DIFFERENCES = 3


class Fault(NamedTuple):
    name: str  # A key of `CHAOS_FIXES`, or "note".
    dag_id: str
    task_ids: tuple[str, ...]
    cause: str
    fix: str = ""  # Where there is more to say than for any finding of that name.
    test: str = ""


@dataclass
class Examination:
    """`usual` is what the test saw. `replay` plays the test again, up to this run."""

    origin: Origin
    kind: str
    dags: dict[str, Any]  # All that took part, by id.
    usual: Outcome
    has_changed_data: bool
    replay: Callable[[Trial], Outcome]

    def faults(self) -> Iterator[Fault]:
        self._replay, self._delay = functools.cache(self.replay), 0.0
        self._own = {run.dag_id: run for run in self.usual.runs}
        if any(self._may_write(task) for _, task in self.usual.tasks()):
            yield from self._clear()
        for dag_id, run in self._own.items():
            yield from self._retry(dag_id)
            if self.kind != "task":
                orders = Orders({name: task.downstream for name, task in run.shape.tasks.items()}, run.order)
                yield from self._fail_each(run, orders)
                yield from self._reorder(run, orders)

    def _clear(self) -> Iterator[Fault]:
        dag_id = self.usual.runs[-1].dag_id
        outcome, found = self._try(Trial(clear=True))
        then = "{again}" if self.kind == "task" else "run.clear()"
        yield from self._failures("not-idempotent", outcome, "when the run is cleared and runs again", "", then)
        yield from self._sent_twice(outcome, "when the run is cleared")
        changers = self._replay(Trial(clear=True, trace=True)).changers if found else {}
        by_tasks: dict[tuple[tuple[str, str], ...], list[Difference]] = {}
        for each in found:
            writers = (task for name in changers if each.name in (name, pattern_of(name)) for task in changers[name])
            by_tasks.setdefault(tuple(dict.fromkeys(writers)), []).append(each)
        mocked = {task_id for mock, users in self.usual.mock_users.items() if mock for task_id in users}
        for tasks, own in by_tasks.items():
            sources = sorted(each for _, task_id in tasks for each in self._with_upstream(task_id))
            if answered := next((each for each in sources if each in mocked), None):
                why = f"task {answered!r} calls a mock whose answers may change"
                yield Fault("note", dag_id, (), f"DAG {dag_id!r} was not examined when the run is cleared: {why}")
            # What is made from wrong data is wrong too, and no fault of its own.
            elif not any(self._leads_to(other, tasks[0]) for others in by_tasks for other in others[:1] if tasks):
                owner = tasks[0][0] if tasks else dag_id
                names = tuple(task_id for each, task_id in tasks if each == owner)
                cause = f"{_who(owner, names)} other data when the run is cleared and runs again:{_listed(own)}"
                rows = _rows_call(own[0])
                test = self.origin.test_of(
                    f"test_{'_'.join([owner, *names])}_can_run_twice",
                    "",
                    f"once = {rows}",
                    then,
                    f"assert {rows} == once",
                )
                yield Fault("not-idempotent", owner, names, cause, test=test)

    def _retry(self, dag_id: str) -> Iterator[Fault]:
        task_ids = self._tasks_of(
            dag_id,
            lambda task, operator: (
                task.ran and operator.retries and self._may_write(task) and not self.usual.gets_changing_answers(task)
            ),
        )
        if len(task_ids) > 1:  # Most are sound, which one run can show.
            outcome, found = self._try(Trial(fail_once=tuple(self._key(dag_id, each) for each in task_ids)))
            if outcome.is_success and not found:
                yield from self._sent_twice(outcome, "when it is retried")
                return
        for task_id in task_ids:
            outcome, found = self._try(Trial(fail_once=(key := self._key(dag_id, task_id),)))
            when, fail = "when a try that did its work is retried", f"fail={{{key!r}: [after_work(OSError())]}}"
            yield from self._failures("unsafe-retry", outcome, when, fail)
            yield from self._sent_twice(outcome, "when it is retried")
            if found:
                rows, before, after = _rows_call(found[0]), found[0].before, found[0].after
                row = min((before - after) or (after - before))
                claim = (
                    f"assert {rows}.count({row}) == {before[row]}" if row else f"assert len({rows}) == {before[row]}"
                )
                test = self.origin.test_of(f"test_{dag_id}_{task_id}_can_be_retried", fail, claim)
                cause = f"{_who(dag_id, (task_id,))} other data {when}:{_listed(found)}"
                yield Fault("unsafe-retry", dag_id, (task_id,), cause, test=test)

    def _fail_each(self, run: Run, orders: Orders) -> Iterator[Fault]:
        """One finding for each set of tasks that go on after a failure, as those are its cause."""
        dag, shapes = self.dags[run.dag_id], run.shape.tasks
        is_strict = {
            name: task.state == "success" and shapes[name].trigger_rule in _PASS_ON_FAILURE
            for name, task in run.tasks.items()
        }
        fails_the_run: set[str] = set()
        for task_id in reversed(orders.usual):
            below = [each for each in shapes[task_id].downstream if not dag.task_dict[each].is_teardown]
            if not below or any(is_strict.get(each) and each in fails_the_run for each in below):
                fails_the_run.add(task_id)
        wanted = self._tasks_of(run.dag_id, lambda _, task: not (task.is_teardown or task.on_failure_callback))
        reported = set()
        for task_id in (each for each in reversed(orders.usual) if each in wanted and each not in fails_the_run):
            if (lenient := frozenset(each for each in orders.below(task_id) if not is_strict.get(each))) in reported:
                continue
            outcome = self._replay(Trial(fail_for_good=(key := self._key(run.dag_id, task_id))))
            runs = [each for each in outcome.runs if each.dag_id == run.dag_id and each[task_id].state == "failed"]
            if not runs or any(each.state != "success" for each in runs) or _alerts(outcome) - _alerts(self.usual):
                continue
            later = [each for each in runs[0].order if each in orders.below(task_id)]
            # One that is stubbed or mocked might have failed the run, or told someone.
            if not any(_works(dag, each) and (runs[0][each].stubbed or outcome.called_a_mock(each)) for each in later):
                reported.add(lenient)
                went_on = [f"{each!r} ({shapes[each].trigger_rule})" for each in later if each in lenient]
                cause = f"A run of DAG {run.dag_id!r} succeeds although task {task_id!r} fails, and nobody is told."
                cause += f"\n  It goes on with {', '.join(went_on[:3])}." * bool(went_on)
                options = f"fail={{{key!r}: OSError()}}, check=False"
                test = self.origin.test_of(
                    f"test_{run.dag_id}_fails_with_{task_id}", options, "assert run.state == 'failed'"
                )
                yield Fault("hidden-failure", run.dag_id, (task_id,), cause, _SHOW_IT, test)

    def _reorder(self, run: Run, orders: Orders) -> Iterator[Fault]:
        dag, usual = self.dags[run.dag_id], orders.usual
        at_work = {name: task for name, task in run.tasks.items() if task.tries and _works(dag, name)}
        asked = {name: {(each.method, each.url, each.body) for each in task.requests} for name, task in at_work.items()}
        in_turn = [users for mock, users in self.usual.mock_users.items() if mock]
        for first, second in combinations([each for each in usual if each in at_work], 2):
            # Replies to one request, and a mock's answers, go to whoever comes first.
            if asked[first] & asked[second] or any({first, second} <= users for users in in_turn):
                orders.keep(first, second)

        def may_matter(*pair: str) -> bool:
            return at_work.keys() >= {*pair} and any(at_work[each].ran for each in pair)

        def evidence(order: Order) -> str:
            outcome, found = self._try(Trial(order=order))
            errors = [f"\n  {task.task_id!r} fails: {task.error!r}" for _, task in outcome.tasks() if task.error]
            if outcome.error and self._replay(Trial(order=usual)).is_success:
                return f"\n  {outcome.error.splitlines()[0]}"
            return (errors[0] if errors else _listed(found)) if found else ""

        self._usual_order = usual
        for order in orders.others(may_matter):
            if evidence(order):
                first, second, bad = orders.first_bad_swap(order, lambda each: bool(evidence(each)))
                orders.keep(first, second)
                cause = f"Tasks {first!r} and {second!r} of DAG {run.dag_id!r} have no edge between them, "
                cause += f"and the run ends otherwise if {second!r} starts first:{evidence(bad)}"
                fix = f"Put an edge between them. `{first} >> {second}` keeps what the test saw."
                test = _EDGE_TEST.format(
                    dag=run.dag_id,
                    first=first,
                    second=second,
                    name=re.sub(r"\W", "_", f"{run.dag_id}_{first}_and_{second}"),
                )
                yield Fault("missing-dependency", run.dag_id, (first, second), cause, fix, test)

    def _try(self, trial: Trial) -> tuple[Outcome, list[Difference]]:
        """What came of it, and how that differs from an undisturbed run."""
        outcome, data_of = self._replay(trial), Outcome.with_results if trial.order else lambda each: each.data
        if not (outcome.runs if trial.order else outcome.is_success):
            return outcome, []
        if not differences(usual := data_of(self.usual), data_of(outcome), usual):
            return outcome, []
        # Later by more than any task was in the trial, so that all that is read from the clock differs.
        self._delay = max(self._delay, 2 ** math.ceil(math.log2(2 + max(outcome.seconds, self.usual.seconds))) + 0.123)
        if not (late := self._replay(Trial(delay=self._delay))).runs:
            return Outcome(error=late.error), []
        if not differences(usual, data_of(outcome), data_of(late)):
            return outcome, []
        # The test's own run was not seeded, and may have been the first to do something.
        if not (plain := self._replay(Trial(order=trial.order and self._usual_order))).is_success:
            return Outcome(error="the test does not do the same when it runs again"), []
        return outcome, differences(data_of(plain), data_of(outcome), data_of(late))

    def _failures(self, name: str, outcome: Outcome, when: str, options: str, *then: str) -> Iterator[Fault]:
        """A task that trips over what was written before. Any other failure shows nothing either way."""
        failed = [(run, task) for run, task in outcome.tasks() if task.state == "failed"]
        for run, task in failed[:1]:
            is_own = not (
                self.usual.called_a_mock(task.task_id) or task.stubbed or "The worker was lost" in str(task.error)
            )
            operator = run.dag_id in self.dags and self.dags[run.dag_id].task_dict.get(task.task_id)
            if is_own and operator and not is_a(operator, "BaseSensorOperator") and self._replay(Trial()).is_success:
                error = f"{type(task.error).__name__}: {task.error}".splitlines()[0]
                cause = f"Task {task.task_id!r} of DAG {run.dag_id!r} fails {when}:\n  {error}"
                test = self.origin.test_of(f"test_{run.dag_id}_{task.task_id}_{name}", options, *then)
                yield Fault(name, run.dag_id, (task.task_id,), cause, test=test)
                return
        if not outcome.is_success:
            why = f"task {failed[0][1].task_id!r} fails" if failed else outcome.error.partition("\n")[0]
            dag_id = self.usual.runs[-1].dag_id
            yield Fault("note", dag_id, (), f"DAG {dag_id!r} was not examined {when}: {why or 'it ends otherwise'}")

    def _sent_twice(self, outcome: Outcome, when: str) -> Iterator[Fault]:
        usual = _sent(self.usual)
        for dag_id, task_id, service, target, _ in usual & (_sent(outcome) - usual):
            cause = (
                f"Task {task_id!r} of DAG {dag_id!r} sends to {target or service} by {service} a second time {when}."
            )
            yield Fault("note", dag_id, (task_id,), cause)

    def _may_write(self, task: TaskRun) -> bool:
        """A file in a scratch folder is no effect, and a SELECT may call a function that writes."""
        if any(each.action in ("write", "delete", "send") and each.service != "asset" for each in task.effects):
            return True
        has_files = any(name.startswith("file ") for name in self.usual.data)
        return self.has_changed_data and task.ran and (has_files or any("sql" in each.detail for each in task.effects))

    def _tasks_of(self, dag_id: str, is_wanted: Callable[[TaskRun, Any], object]) -> list[str]:
        """Of those that do work, and succeeded."""
        dag = self.dags[dag_id]
        done = (task for _, task in self.usual.tasks(dag_id) if task.state == "success" and _works(dag, task.task_id))
        return list(dict.fromkeys(task.task_id for task in done if is_wanted(task, dag.task_dict[task.task_id])))

    def _with_upstream(self, task_id: str) -> set[str]:
        tasks = (dag.task_dict[task_id] for dag in self.dags.values() if task_id in dag.task_dict)
        return {task_id}.union(*(task.get_flat_relative_ids(upstream=True) for task in tasks))

    def _key(self, dag_id: str, task_id: str) -> str:
        return f"{dag_id}:{task_id}" if len(self._own) > 1 else task_id

    def _leads_to(self, first: tuple[str, str], second: tuple[str, str]) -> bool:
        if first[0] != second[0]:
            return first[0] in self._own and second[0] not in self._own
        return first[0] in self.dags and second[1] in self.dags[first[0]].task_dict[first[1]].get_flat_relative_ids()


def _works(dag: Any, task_id: str) -> bool:
    return task_id in dag.task_dict and not is_a(dag.task_dict[task_id], "EmptyOperator")


def _sent(outcome: Outcome) -> Counter[tuple[str, ...]]:
    effects = ((run, each) for run, task in outcome.tasks() for each in task.effects if each.action == "send")
    return Counter(
        (run.dag_id, str(each.task_id), each.service, each.target, str(each.detail)) for run, each in effects
    )


def _alerts(outcome: Outcome) -> Counter[Any]:
    """All that may tell someone."""
    parts: list[Any] = [*outcome.runs, *(task for _, task in outcome.tasks())]
    callbacks = (name for each in parts for name in each.callbacks if name not in _ROUTINE_CALLBACKS)
    effects = (each for run in outcome.runs for each in run.effects if each.action in ("send", "start"))
    requests = (each.body for run in outcome.runs for each in run.requests if each.body)
    return Counter([*callbacks, *requests, *(f"{each} {each.detail}" for each in effects)])


def _who(dag_id: str, task_ids: tuple[str, ...]) -> str:
    names, many = " and ".join(map(repr, task_ids)), len(task_ids) > 1
    return f"Task{'s' * many} {names} of " * bool(names) + f"DAG {dag_id!r} leave{'s' * (not many)}"


def _listed(found: list[Difference]) -> str:
    lines = [line for each in found[:SHOWN_DIFFERENCES] for line in str(each).splitlines()]
    lines += [f"and {len(found) - SHOWN_DIFFERENCES} more"] * (len(found) > SHOWN_DIFFERENCES)
    return "".join(f"\n  {line}" for line in lines)


def _rows_call(difference: Difference) -> str:
    return f"stored_rows({', '.join(map(repr, [difference.name, *difference.columns]))})"
