"""Learns which tests use which DAG, and then runs those tests on each of the DAG's mutants."""

import hashlib
import weakref
from collections import defaultdict
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import replace
from pathlib import Path
from typing import Any

import pytest

from dagtest.adapter.mutants import Mutant, hear_dags, hear_tasks, mutants_of, mutate
from dagtest.chaos.chaos import Replay
from dagtest.patching import swapped
from dagtest.sandbox.guard import current_guard
from dagtest.session.session import Call, Played, Session
from dagtest.simulation.disturbance import Disturbance

_SPAN = "run_span({dag!r}, start, end)"
_HINTS = {
    "work": "run it with no stub, and assert on its result, its effects or its data",
    "edge": "assert on dagtest.edges(dag), or on run.order",
    "date": "assert on run[{task!r}].rendered, or on the data of one day",
    "outlet": "assert on run[{task!r}].effects, or on run.triggered",
    "awaited": "run the producer and assert on run.triggered, or give run_dag its `events`",
    "schedule": "assert on dagtest.schedule(dag, start, end), or on run.data_interval",
    "trigger_rule": "make a task upstream fail with `fail=`, and assert on the state of {task!r}",
    "retries": "run with fail={{{task!r}: OSError()}}, and assert on its tries",
    "depends_on_past": "fail {task!r} in one run, and assert on the run for the next date",
    "catchup": f"count the runs of a {_SPAN} that starts after the start_date",
    "max_active_runs": "keep a snapshot of the DAG, or assert on when slow runs of a span start",
}
_FOR_A_TIMEOUT = "make it wait for good, and assert on the state and run.elapsed"
MOST_RUNS = 100  # Beyond the test's own number. A mutant that makes more counts as noticed.


class Mutation:
    """`noticed` is a folder, in which xdist's workers tell each other of the mutants that need no more tests."""

    def __init__(self, session: Session, replay: Replay, noticed: Path) -> None:
        self._session, self._replay, self._noticed = session, replay, noticed
        self._parsed = weakref.WeakValueDictionary[int, Any]()  # Each DAG object that there is.
        self._dags: dict[str, Any] = {}
        self._tests: defaultdict[str, dict[pytest.Item, None]] = defaultdict(dict)
        self._runs: dict[pytest.Item, int] = {}
        self._can_repeat: dict[pytest.Item, bool] = {}
        self.found: list[dict[str, Any]] = []  # Plain data, which xdist can carry.

    @contextmanager
    def watching(self, item: pytest.Item) -> Iterator[None]:
        session, used = self._session, dict[int, Any]()

        def hear(dag: Any) -> None:
            if id(dag) not in used:
                self._note(dag)
                if not (current_guard() or session.sandbox.airflow.is_parsing):
                    used[id(dag)] = dag

        def intercept(call: Call) -> Played:
            try:
                return outer(call)
            finally:
                used.update({id(dag): dag for dag in session.dags_run})
                self._runs[item] = len(session.runs)

        outer = session.intercept
        with hear_dags.apply(hear), hear_tasks.apply(hear), swapped(session, intercept=intercept):
            yield
        for dag in used.values():
            if Path(getattr(dag, "fileloc", "/")).resolve().is_relative_to(session.project.dags):
                self._dags.setdefault(dag.dag_id, dag)
                self._tests[dag.dag_id][item] = None

    def plan(self, passed: Sequence[pytest.Item]) -> list[tuple[Mutant, list[pytest.Item]]]:
        """Each mutant, with the tests to run on it in the order of `passed`."""
        tests = {dag_id: [each for each in passed if each in self._tests[dag_id]] for dag_id in sorted(self._dags)}
        return [(each, tests[dag_id]) for dag_id in tests if tests[dag_id] for each in mutants_of(self._dags[dag_id])]

    def examine(self, mutant: Mutant, tests: list[pytest.Item]) -> None:
        mark = self._noticed / hashlib.sha256(repr(mutant[:4]).encode()).hexdigest()
        with hear_dags.apply(self._note):
            noticed = any(mark.exists() or self._notices(each, mutant) for each in tests)
        if noticed:
            with suppress(OSError):  # A worker on another machine has no such folder.
                mark.touch()
        hint = _HINTS.get(mutant.kind) or _HINTS.get(mutant.argument, _FOR_A_TIMEOUT)
        hint = hint.format(dag=mutant.dag_id, task=mutant.task_id)
        facts = {name: getattr(mutant, name) for name in ("dag_id", "task_id", "argument")}
        facts |= {"change": self._session.scrubber.text(mutant.change), "hint": hint, "survived": not noticed}
        self.found.append(facts | {"downstream": mutant.value if mutant.kind == "edge" else None})

    @property
    def unrepeatable(self) -> list[str]:
        """The tests that fail when they merely run again, and so can show nothing."""
        return [item.nodeid for item, can in self._can_repeat.items() if not can]

    def _note(self, dag: Any) -> None:
        if id(dag) not in self._parsed:
            self._parsed[id(dag)] = dag

    def _notices(self, item: pytest.Item, mutant: Mutant) -> bool:
        session, changed = self._session, dict[int, Any]()

        def change_new_dags() -> None:
            for dag in list(self._parsed.values()):
                if vars(dag).get("dag_id", vars(dag).get("_dag_id")) == mutant.dag_id and id(dag) not in changed:
                    changed[id(dag)] = dag
                    undo.enter_context(mutate(dag, mutant))

        def intercept(call: Call) -> Played:
            idle = Disturbance(idle=(mutant.dag_id, str(mutant.task_id)) if mutant.kind == "work" else None)
            return call.play(replace(call.options, disturbance=idle))

        def count_runs(done: int, total: int) -> None:
            if total > self._runs.get(item, 0) + MOST_RUNS:
                pytest.fail("The mutant makes far more runs.")

        if not self._can_repeat.get(item, True):
            return False
        with (
            ExitStack() as undo,
            swapped(session, after_parse=change_new_dags, intercept=intercept, progress=count_runs),
        ):
            change_new_dags()
            if self._replay(item):
                return False
        if item not in self._can_repeat:
            self._can_repeat[item] = self._replay(item)
        return self._can_repeat[item]
