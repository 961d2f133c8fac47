"""Watches the runs of each test, and examines those of the tests that passed."""

import ast
import inspect
import re
import sys
import textwrap
import traceback
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from datetime import date
from functools import partial
from typing import Any

import pytest

from dagtest.adapter.structure import file_of
from dagtest.chaos import second_runs
from dagtest.chaos.examination import Examination, Fault
from dagtest.chaos.hidden_failures import fail_each
from dagtest.chaos.missing_edges import reorder
from dagtest.chaos.orders import Orders
from dagtest.chaos.paste import Origin
from dagtest.chaos.trial import Outcome, Trial, disturb, watch
from dagtest.checks.findings import FIXES, FileResult, Finding, line_of, source_of
from dagtest.checks.waivers import waive
from dagtest.errors import DagtestError
from dagtest.patching import swapped
from dagtest.scrubbing.scrubber import Scrubber
from dagtest.session.options import Options
from dagtest.session.session import Call, Played, Session

Replay = Callable[[pytest.Item], bool]
"""Runs a test again, unseen, and tells whether it passed."""
_SIMPLE_OPTIONS = ("logical_date", "manual", "now", "conf", "variables", "recording", "stubs", "events", "follow")


class Chaos:
    def __init__(self, session: Session, replay: Replay) -> None:
        self._session, self._replay = session, replay
        self._watched: dict[pytest.Item, list[tuple[Examination, Scrubber]]] = {}
        self.found: list[dict[str, Any]] = []  # Plain data, which xdist can carry.
        self.tasks: dict[str, bool] = {}  # Whether each task was examined.

    @contextmanager
    def watching(self, item: pytest.Item) -> Iterator[None]:
        """Of a test's runs of one DAG, the first and the last are examined. Each replay repeats those before it."""
        session, calls = self._session, list[Call]()
        chosen: dict[tuple[str, bool], tuple[Examination, Scrubber]] = {}

        def intercept(call: Call) -> Played:
            calls.append(call)
            before, outcome = None, Outcome()
            with suppress(DagtestError):
                before = session.sandbox.data()
            played = watch(session, call._replace(play=lambda options: outer(call._replace(options=options))), outcome)
            dags = {dag.dag_id: dag for dag in session.dags_run}
            for run, task in outcome.tasks():
                self.tasks.setdefault(f"{run.dag_id}.{task.task_id}", False)
            if outcome.is_success and not call.options.fail:
                dag_id, replay = outcome.runs[0].dag_id, partial(self._try, item, len(calls))
                origin = _origin(item, dag_id, call)
                each = Examination(origin, call.kind == "task", dags, outcome, outcome.data != before, replay)
                chosen[dag_id, (dag_id, False) in chosen] = each, session.scrubber
            return played

        outer = session.intercept
        with swapped(session, intercept=intercept):
            yield
        self._watched[item] = list(chosen.values())

    def examine(self, item: pytest.Item) -> None:
        for examination, scrubber in self._watched.pop(item, []):
            for fault in _faults(examination):
                self._keep(fault, examination.dags[fault.dag_id], item, scrubber)
            usual = examination.usual
            own = ((run, task) for run in usual.runs for task in run.tasks.values())
            real = ((run, task) for run, task in own if task.ran and not usual.called_a_mock(task.task_id))
            self.tasks |= {f"{run.dag_id}.{task.task_id}": True for run, task in real}

    def _try(self, item: pytest.Item, number: int, trial: Trial) -> Outcome:
        outcomes, calls = [Outcome(error="The test does not get as far when it runs again.")], list[Call]()

        def intercept(call: Call) -> Played:
            calls.append(call)
            if len(calls) == number:
                outcomes.append(disturb(self._session, call, trial))
                pytest.skip()  # The rest of the test is about an undisturbed run.
            return call.play(call.options)

        with swapped(self._session, intercept=intercept):
            self._replay(item)
        return outcomes[-1]

    def _keep(self, fault: Fault, dag: Any, item: pytest.Item, scrubber: Scrubber) -> None:
        project, fix = self._session.project, fault.fix or FIXES.get(fault.name, "")
        if fault.test:
            fix += f"\nThis test shows it, beside {item.nodeid}:\n{textwrap.indent(fault.test, '    ')}"
        names = [each.rpartition(".")[2] for each in fault.task_ids[-1:]]
        path = file_of(dag)
        file, line = project.relative(path), line_of(source_of(path), dag.dag_id, *names)
        # Cut only after scrubbing, which would not know half a secret.
        cause = re.sub(r"(?m)^(.{300}).+", r"\1...", scrubber.text(fault.cause))
        finding = Finding(fault.name, file, line, cause, scrubber.text(fix), fault.dag_id)
        waive(project, result := FileResult(file, findings=[finding], tags={dag.dag_id: list(dag.tags or [])}))
        self.found += [vars(each) | {"task_ids": list(fault.task_ids), "test": item.nodeid} for each in result.findings]


def _faults(exam: Examination) -> Iterator[Fault]:
    yield from second_runs.clear(exam)
    for dag_id, run in exam.own_runs.items():
        yield from second_runs.retry(exam, dag_id)
        if not exam.is_of_one_task:
            orders = Orders({name: task.downstream for name, task in run.shape.tasks.items()}, run.order)
            yield from fail_each(exam, run, orders)
            yield from reorder(exam, run, orders)


def _origin(item: pytest.Item, dag_id: str, call: Call) -> Origin:
    function = inspect.unwrap(item.function) if isinstance(item, pytest.Function) else None
    lines = (
        line
        for frame, line in traceback.walk_stack(sys._getframe())
        if frame.f_code is getattr(function, "__code__", None)
    )
    asked = {name: getattr(call.options, name) for name in _SIMPLE_OPTIONS}
    if call.options.manual and call.options.logical_date == call.options.now:  # From `dag.test()`: the present.
        asked |= {"logical_date": None, "now": None}
    asked |= {name: str(value) for name, value in asked.items() if isinstance(value, date)}
    given = [
        f"{name}={value!r}" for name, value in asked.items() if value != getattr(Options, name) and _is_plain(value)
    ]
    params = getattr(getattr(item, "callspec", None), "params", {})
    plain_call = f"run_dag({', '.join([repr(dag_id), *given])})"
    return Origin(item.nodeid, function, next(lines, None), plain_call, params if _is_plain(params) else {})


def _is_plain(value: Any) -> bool:
    with suppress(ValueError, SyntaxError):
        return bool(ast.literal_eval(repr(value)) == value)
    return False
