"""Which scheduled task may start, within the limits that a scheduler keeps. The order is always the same."""

import bisect
import math
from collections import Counter
from collections.abc import Iterator, Mapping
from typing import Any

from dagtest.engine.board import Instance
from dagtest.engine.versions import is_airflow_3


class Slots:
    def __init__(self, pools: Mapping[str, int]) -> None:
        from airflow.configuration import conf
        from airflow.jobs import scheduler_job_runner

        self.queue: list[Instance] = []
        self._pools = pools
        self._parallelism = conf.getint("core", "parallelism") or math.inf
        self._deferred_count = "deferred" in getattr(scheduler_job_runner, "ACTIVE_STATES", ())
        self._taken: Counter[Any] = Counter()
        self._held: dict[Instance, list[tuple[Any, int, float]]] = {}

    def follow(self, instance: Instance, before: str | None) -> None:
        """Keep up with a change of state."""
        for limit, amount, _ in self._held.pop(instance, []):
            self._taken[limit] -= amount
        if before == "scheduled" and instance in self.queue:
            self.queue.remove(instance)
        if instance.state == "scheduled":
            bisect.insort(self.queue, instance, key=_rank)
        elif instance.state in ("queued", "running") or (instance.state == "deferred" and self._deferred_count):
            claims = self._claims(instance)
            self._held[instance] = [each for each in claims if instance.state != "deferred" or each[0][0] == "task"]
            for limit, amount, _ in self._held[instance]:
                self._taken[limit] += amount

    def next(self) -> Instance | None:
        full = set()
        for instance in self.queue:
            if (task := (instance.run, instance.task_id)) not in full:
                if instance.run.state == "running" and not self.blocker(instance):
                    return instance
                full.add(task)
        return None

    def blocker(self, instance: Instance) -> str | None:
        return next(
            (limit[1] for limit, amount, most in self._claims(instance) if self._taken[limit] + amount > most), None
        )

    def _claims(self, instance: Instance) -> Iterator[tuple[Any, int, float]]:
        run, task = instance.run, instance.task
        slots = self._pools.get(task.pool, -1)  # A pool that the fixtures do not size is taken to be big enough.
        yield ("all", "parallelism"), 1, self._parallelism
        yield ("pool", f"pool {task.pool!r}"), task.pool_slots, math.inf if slots < 0 else slots
        yield ("dag", "max_active_tasks", run if is_airflow_3() else run.dag_id), 1, run.dag.max_active_tasks
        for name, scope in (("max_active_tis_per_dag", run.dag_id), ("max_active_tis_per_dagrun", run)):
            if (most := getattr(task, name)) is not None:
                yield ("task", name, scope, task.task_id), 1, most


def _rank(instance: Instance) -> tuple[Any, ...]:
    return -instance.priority, instance.run.id, instance.result.map_index, instance.task_id
