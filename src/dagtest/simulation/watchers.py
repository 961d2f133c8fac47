"""Tasks that poll another DAG. Until that DAG changes, each poll would find the same, so they are spared those."""

import math
from collections import defaultdict
from collections.abc import Callable
from typing import NamedTuple

from dagtest.adapter.tracked import TrackedTask, Watch
from dagtest.sandbox.time.clock import Clock


class _Parked(NamedTuple):
    due: float  # Of the poll that it would have made next.
    period: float
    poll_at: Callable[[float], object]


class Watchers:
    def __init__(self, clock: Clock) -> None:
        self._clock = clock
        self._parked: defaultdict[str, dict[TrackedTask, _Parked]] = defaultdict(dict)

    def __contains__(self, task: TrackedTask) -> bool:
        return any(task in parked for parked in self._parked.values())

    def park(self, task: TrackedTask, watch: Watch, due: float, poll_at: Callable[[float], object]) -> bool:
        """False if the wait until `due` is not one between two polls."""
        period = next((each for each in watch.periods if abs(due - self._clock.seconds - each) < 0.1), None)
        if period:
            self._parked[watch.dag_id][task] = _Parked(due, period, poll_at)
        return bool(period)

    def forget(self, task: TrackedTask) -> None:
        for parked in self._parked.values():
            parked.pop(task, None)

    def release(self, dag_id: str | None = None, only: TrackedTask | None = None) -> None:
        """Let those that watch the DAG, or any DAG, make the poll that comes next."""
        for parked in [self._parked.get(dag_id, {})] if dag_id else self._parked.values():
            for task in [each for each in parked if only in (None, each)]:
                due, period, poll_at = parked.pop(task)
                poll_at(due + max(0, math.ceil((self._clock.seconds - due) / period)) * period)
