"""The ways in which chaos and mutation make a run differ from the one that a test asked for."""

from collections.abc import Callable
from dataclasses import dataclass

from dagtest.adapter.tracked import TrackedTask


@dataclass(frozen=True)
class Disturbance:
    order: tuple[str, ...] = ()  # Task ids. Of the tasks that are ready, the earliest in it starts first.
    delay: float = 0  # The seconds by which everything starts late.
    idle: tuple[str, str] | None = None  # The DAG and the task whose work is left out.
    before_task: Callable[[TrackedTask], object] = lambda task: None
    after_turn: Callable[[TrackedTask, bool], object] = lambda task, is_quiet: None
    """Is also told whether no task at all is at work."""
