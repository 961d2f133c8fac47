"""One passing run under examination: plays it again, disturbed, and tells what then differs."""

import math
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from dagtest.adapter.names import is_a
from dagtest.chaos.data import Difference, differences
from dagtest.chaos.orders import Order
from dagtest.chaos.paste import Origin
from dagtest.chaos.trial import Outcome, Trial
from dagtest.results import Run


class Fault(NamedTuple):
    name: str  # A key of `CHAOS_FIXES`, or "note".
    dag_id: str
    task_ids: tuple[str, ...]
    cause: str
    fix: str = ""  # Where there is more to say than for any finding of that name.
    test: str = ""


def not_examined(dag_id: str, when: str, why: str) -> Fault:
    return Fault("note", dag_id, (), f"DAG {dag_id!r} was not examined {when}: {why.splitlines()[0]}")


@dataclass
class Examination:
    origin: Origin
    is_of_one_task: bool
    dags: dict[str, Any]  # All that took part, by id.
    usual: Outcome  # What the test saw.
    has_changed_data: bool
    play: Callable[[Trial], Outcome]  # Runs the test again, up to this run.
    _outcomes: dict[Trial, Outcome] = field(default_factory=dict)
    _delay: float = 0

    @property
    def own_runs(self) -> dict[str, Run]:
        """The last of each DAG that the test ran itself."""
        return {run.dag_id: run for run in self.usual.runs}

    def replay(self, trial: Trial) -> Outcome:
        if trial not in self._outcomes:
            self._outcomes[trial] = self.play(trial)
        return self._outcomes[trial]

    def compare(self, trial: Trial, usual_order: Order = ()) -> tuple[Outcome, list[Difference]]:
        """What came of the trial, and how that differs from an undisturbed run."""
        outcome, data_of = self.replay(trial), Outcome.with_results if trial.order else lambda each: each.data
        if not (outcome.runs if trial.order else outcome.is_success):
            return outcome, []
        if not differences(usual := data_of(self.usual), data_of(outcome), usual):
            return outcome, []
        # Later by more than any task was in the trial, so that all that is read from the clock differs.
        self._delay = max(self._delay, 2 ** math.ceil(math.log2(2 + max(outcome.seconds, self.usual.seconds))) + 0.123)
        if not (late := self.replay(Trial(delay=self._delay))).runs:
            return Outcome(error=late.error), []
        if not differences(usual, data_of(outcome), data_of(late)):
            return outcome, []
        # The test's own run was not seeded, and may have been the first to do something.
        if not (plain := self.replay(Trial(order=usual_order))).is_success:
            return Outcome(error="The test does not do the same when it runs again."), []
        return outcome, differences(data_of(plain), data_of(outcome), data_of(late))

    def does_work(self, dag_id: str, task_id: str) -> bool:
        return bool(task := self.dags[dag_id].task_dict.get(task_id)) and not is_a(task, "EmptyOperator")

    def key_of(self, dag_id: str, task_id: str) -> str:
        """In the option `fail`."""
        return f"{dag_id}:{task_id}" if len(self.own_runs) > 1 else task_id
