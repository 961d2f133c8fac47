"""Tells Airflow's own work for a task, which a deployment does in other processes, from the task's code."""

import threading
from collections.abc import Iterator
from contextlib import contextmanager

_serving: list[int | None] = []


def is_serving() -> bool:
    """Whether this thread is playing the supervisor, the API server or the DAG processor just now."""
    return threading.get_ident() in _serving or None in _serving


@contextmanager
def serving(*, on_all_threads: bool = False) -> Iterator[None]:
    _serving.append(who := None if on_all_threads else threading.get_ident())
    try:
        yield
    finally:
        _serving.remove(who)
