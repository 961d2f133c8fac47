"""Virtual time. It stands still while code runs, and jumps when everything waits."""

import re
import sys
import time
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, nullcontext
from datetime import UTC, datetime
from typing import Any

import time_machine

from dagtest.errors import DagtestError
from dagtest.patching import Patch, PatchGroup, mends, swapped
from dagtest.sandbox.environment import laid_over

real_sleep, real_monotonic = time.sleep, time.monotonic

TICK = 0.001  # What each task and each wait takes at the least, so that no two events share an instant.

_CLOCK_HELPERS = re.compile(r"time_machine|pendulum|arrow|_?(py)?datetime|airflow\..*\.(timezone|dates)$")


class Diversion:
    """Stands in for a function of `time` for good, so that `from time import sleep` is diverted too."""

    def __init__(self, real: Callable[..., Any]) -> None:
        self.__wrapped__: Callable[..., Any] = real
        self.target = real
        self.__name__: str = real.__name__
        self.__qualname__ = real.__name__
        self.__module__ = "time"

    def __call__(self, *args: Any) -> Any:
        return self.target(*args)

    def __reduce__(self) -> str:
        return self.__name__


sleep = Diversion(real_sleep)
STOPWATCHES = [Diversion(getattr(time, name + unit)) for name in ("monotonic", "perf_counter") for unit in ("", "_ns")]

_REASON = "Waits take no real time, and a stopwatch sees them."
_DIVERSIONS = PatchGroup(Patch(f"time:{f.__name__}", _REASON, lambda _, new=f: new) for f in (sleep, *STOPWATCHES))


def divert_time() -> ExitStack:
    # These must bind the real functions first: their timeouts are on real threads and processes.
    import queue  # noqa: F401
    import subprocess  # noqa: F401
    import threading  # noqa: F401

    return _DIVERSIONS.apply()


def _hide_monotonic(start_or_stop: Callable[..., Any], travel: Any) -> Any:
    """Before version 3, time-machine writes into `time.monotonic` as if it were C code, which ours is not."""
    inside = sys.modules["_time_machine"]
    # It is handed two C functions of its own to write into, so that real timeouts keep the real clock too.
    decoys = {name: getattr(inside, f"original_{name}", getattr(time, name)) for name in ("monotonic", "monotonic_ns")}
    with swapped(time, **decoys):
        return start_or_stop(travel)


for _name in ("start", "stop"):
    mends(f"time_machine:travel.{_name}", _DIVERSIONS)(_hide_monotonic)


def _is_in_freezegun() -> bool:
    return sys.modules["datetime"].datetime.__name__ == "FakeDatetime"


def refuse_frozen_time() -> None:
    if _is_in_freezegun():
        advice = 'Give the time to the run instead: run_dag(..., now="2025-03-01T09:30Z").'
        raise DagtestError(f"A run has its own clock, so it cannot start inside freezegun. {advice}")


@contextmanager
def readers_noted(moment: datetime | None, note: Callable[[str], None]) -> Iterator[None]:
    """Stand the clock at `moment`, if there is one, and tell `note` the module of each caller that reads it."""
    if _is_in_freezegun():
        yield
        return
    with time_machine.travel(moment.timestamp() if moment else time.time(), tick=moment is None) as traveller:
        _note_reader.apply(note, to=traveller)
        yield


@mends(f"time_machine:{'Traveller' if hasattr(time_machine, 'Traveller') else 'Coordinates'}.time_ns")
def _note_reader(note: Callable[[str], None], read: Callable[[], int]) -> int:
    """A file that reads the clock must be parsed again for each run."""
    frame = sys._getframe(2)
    while frame.f_back and _CLOCK_HELPERS.match(frame.f_globals.get("__name__") or ""):
        frame = frame.f_back
    note(frame.f_globals.get("__name__") or "")
    return read()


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
        return self.moment_at(self.seconds)

    def moment_at(self, seconds: float) -> datetime:
        return datetime.fromtimestamp(self._origin + seconds, UTC)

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
        travel: Any = nullcontext() if self.real else time_machine.travel(self._origin, tick=False)
        try:
            with laid_over({"TZ": "UTC"}), travel as self._traveller:
                time.tzset()
                yield
        finally:
            time.tzset()
