"""Virtual time. It stands still while code runs, and jumps when everything waits."""

import os
import re
import sys
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from datetime import UTC, datetime
from typing import Any

from dagtest.errors import DagtestError
from dagtest.sandbox.environment import set_environ

real_sleep, real_monotonic = time.sleep, time.monotonic

TICK = 0.001
"""What each task and each wait takes at the least, so that no two events share an instant."""

_CLOCK_HELPERS = re.compile(r"time_machine|pendulum|arrow|_?(py)?datetime|airflow\..*\.(timezone|dates)$")


class Diversion:
    """Stands in for a function of `time` for good, so that `from time import sleep` is diverted too."""

    def __init__(self, real: Callable[..., Any]) -> None:
        self.__wrapped__ = self.target = real
        self.__name__ = self.__qualname__ = real.__name__
        self.__module__ = "time"

    def __call__(self, *args: Any) -> Any:
        return self.target(*args)

    def __reduce__(self) -> str:
        return self.__name__


sleep, monotonic = Diversion(real_sleep), Diversion(real_monotonic)


def divert_time() -> None:
    # These must bind the real functions first: their timeouts are on real threads and processes.
    import queue  # noqa: F401
    import subprocess  # noqa: F401
    import threading  # noqa: F401

    time.sleep, time.monotonic = sleep, monotonic


def refuse_frozen_time() -> None:
    import datetime as module

    if module.datetime.__name__ == "FakeDatetime":
        raise DagtestError(
            "A run has its own clock, so it cannot start inside freezegun. "
            'Give the time to the run instead: run_dag(..., now="2025-03-01T09:30Z").'
        )


@contextmanager
def readers_noted(moment: datetime | None, note: Callable[[str], None]) -> Iterator[None]:
    """Stand the clock at `moment`, if there is one, and tell `note` the module of each caller that reads it."""
    import datetime as module

    import time_machine

    if module.datetime.__name__ == "FakeDatetime":
        yield
        return
    with time_machine.travel(moment.timestamp() if moment else time.time(), tick=moment is None) as traveller:
        read = traveller.time_ns

        def read_and_note() -> int:
            frame = sys._getframe(1)
            while frame.f_back and _CLOCK_HELPERS.match(frame.f_globals.get("__name__") or ""):
                frame = frame.f_back
            note(frame.f_globals.get("__name__") or "")
            return read()

        traveller.time_ns = read_and_note  # type: ignore[method-assign]
        yield


class Clock:
    """Counts seconds from the start of a run. With no `start`, it is the real clock and waits are real."""

    def __init__(self, start: datetime | None) -> None:
        self.real = start is None
        self._origin = start.timestamp() if start else time.time()
        # Always the same, since a sensor's backoff is worked out from a hash of it.
        self._monotonic_origin = real_monotonic() if self.real else 2.0**30
        self._seconds = 0.0
        self._traveller: Any = None

    @property
    def seconds(self) -> float:
        return real_monotonic() - self._monotonic_origin if self.real else self._seconds

    def now(self) -> datetime:
        return datetime.fromtimestamp(self._origin + self.seconds, UTC)

    def seconds_at(self, moment: datetime) -> float:
        return moment.timestamp() - self._origin

    def monotonic(self) -> float:
        return self._monotonic_origin + self.seconds

    def advance_to(self, seconds: float) -> None:
        if self.real:
            real_sleep(max(0, seconds - self.seconds))
        elif seconds > self._seconds:
            self._seconds = seconds
            self._traveller.move_to(self._origin + seconds)

    @contextmanager
    def running(self) -> Iterator[None]:
        """Make `datetime` and `time.time` follow this clock, in UTC as on a worker."""
        import time_machine

        zone = os.environ.get("TZ")
        _set_zone("UTC")
        try:
            if self.real:
                yield
            else:
                with time_machine.travel(self._origin, tick=False) as self._traveller:
                    yield
        finally:
            _set_zone(zone)


def _set_zone(zone: str | None) -> None:
    set_environ({"TZ": zone})
    time.tzset()
