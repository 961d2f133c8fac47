"""Tells what dagtest and its stand-ins do for themselves from DAG code, although both run during a task."""

import contextvars
import threading
import weakref
from collections.abc import Iterator
from contextlib import contextmanager

own_threads: weakref.WeakSet[threading.Thread] = weakref.WeakSet()
own_processes: set[int] = set()
own_sockets: set[str] = set()  # The paths at which stand-ins listen. DAG code may connect to them.
busy: list[None] = []  # Not empty during own work, which must not move the run's clock.
_is_own_work = contextvars.ContextVar[bool | None]("is_own_work", default=None)


def is_own_work() -> bool:
    return threading.current_thread() in own_threads if (said := _is_own_work.get()) is None else said


@contextmanager
def unguarded() -> Iterator[None]:
    """Nothing is guarded in this block, and its waits are real. So too for the threads and processes that it starts."""
    token = _is_own_work.set(True)
    busy.append(None)
    try:
        yield
    finally:
        busy.pop()
        _is_own_work.reset(token)


@contextmanager
def for_dag_code() -> Iterator[None]:
    """In a stand-in's thread that a run's client has caused, note effects and refusals as those of the running task."""
    token = _is_own_work.set(False)
    try:
        yield
    finally:
        _is_own_work.reset(token)
