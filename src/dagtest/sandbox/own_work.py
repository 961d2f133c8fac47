"""Tells what dagtest and its stand-ins do for themselves from DAG code, although both run during a task."""

import contextvars
import threading
import weakref
from collections.abc import Iterator
from contextlib import contextmanager

own_threads: weakref.WeakSet[threading.Thread] = weakref.WeakSet()
own_processes: set[int] = set()
busy: list[None] = []  # Not empty during own work, which must not move the run's clock.
_is_own_work = contextvars.ContextVar("is_own_work", default=False)


def is_own_work() -> bool:
    return _is_own_work.get() or threading.current_thread() in own_threads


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
