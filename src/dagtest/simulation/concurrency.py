"""Which scheduled task may start, within the limits that a scheduler keeps. The order is always the same."""

import bisect
from collections import Counter
from collections.abc import Callable, Hashable, Sequence

from dagtest.adapter.tracked import Limit, TrackedTask


class TaskQueue:
    def __init__(self, limits_on: Callable[[TrackedTask], list[Limit]], order: Sequence[str]) -> None:
        self._places = {task_id: place for place, task_id in enumerate(order)}
        self._limits_on = limits_on
        self._scheduled: list[TrackedTask] = []
        self._taken: Counter[tuple[str, Hashable]] = Counter()
        self._held: dict[TrackedTask, list[Limit]] = {}

    def follow(self, task: TrackedTask, before: str | None) -> None:
        """Keep up with a change of state."""
        for limit in self._held.pop(task, []):
            self._taken[limit[:2]] -= limit.amount
        if before == "scheduled" and task in self._scheduled:
            self._scheduled.remove(task)
        if task.state == "scheduled":
            bisect.insort(self._scheduled, task, key=self._rank)
        elif task.state in ("queued", "running", "deferred"):
            self._held[task] = [one for one in self._limits_on(task) if task.state != "deferred" or one.counts_deferred]
            for limit in self._held[task]:
                self._taken[limit[:2]] += limit.amount

    def next(self) -> TrackedTask | None:
        blocked = set()  # What stops one instance of a mapped task stops the others.
        for task in self._scheduled:
            if (key := (task.run, task.task_id)) not in blocked:
                if task.run.state == "running" and not self.blocker(task):
                    return task
                blocked.add(key)
        return None

    def blocker(self, task: TrackedTask) -> str | None:
        """The name of a limit that has no room for the task."""
        full = (each for each in self._limits_on(task) if self._taken[each[:2]] + each.amount > each.most)
        return next((each.name for each in full), None)

    def _rank(self, task: TrackedTask) -> tuple[int, int, int, str]:
        first = self._places.get(task.task_id, len(self._places)) if self._places else -task.priority
        return first, task.run.id, task.result.map_index, task.task_id
