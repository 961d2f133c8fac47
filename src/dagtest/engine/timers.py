"""What the scheduler must do at a later time."""

import heapq
import itertools
import math
from collections.abc import Callable
from datetime import datetime

from dagtest.sandbox.clock import TICK, Clock


class Timers:
    def __init__(self, clock: Clock) -> None:
        self._clock = clock
        self._heap: list[tuple[float, int, Callable[[], None], Callable[[], bool]]] = []
        self._numbers = itertools.count()

    def after(self, moment: datetime, action: Callable[[], None], still_wanted: Callable[[], bool]) -> None:
        """Just after, since Airflow takes a time as reached only once it is past."""
        due = max(self._clock.seconds_at(moment), self._clock.seconds) + TICK
        heapq.heappush(self._heap, (due, next(self._numbers), action, still_wanted))

    @property
    def next_due(self) -> float:
        while self._heap and not self._heap[0][3]():
            heapq.heappop(self._heap)
        return self._heap[0][0] if self._heap else math.inf

    def fire_next(self) -> None:
        heapq.heappop(self._heap)[2]()
