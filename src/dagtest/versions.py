"""Which Airflow is installed. Its number is the only way in which dagtest tells versions apart."""

import functools
import re
import sys
from collections.abc import Callable, Mapping
from importlib.metadata import PackageNotFoundError, version
from typing import TypeVar

from dagtest.errors import DagtestError

T = TypeVar("T")
Version = tuple[int, ...]

OLDEST, UNTESTED = (2, 10), (3, 5)


@functools.cache
def airflow_version() -> Version:
    """Found without importing Airflow."""
    for distribution in ("apache-airflow-core", "apache-airflow"):
        try:
            found = version(distribution)
        except PackageNotFoundError:
            continue
        if (numbers := tuple(map(int, re.findall(r"\d+", found)[:3]))) < OLDEST:
            raise DagtestError(f"dagtest needs Airflow {dotted(OLDEST)} or later, and this is Airflow {found}.")
        return numbers
    raise DagtestError(f"dagtest needs Airflow, and {sys.executable} has none. Install the version that you deploy.")


def since(*first: int) -> bool:
    """Whether the installed Airflow is that version or a later one."""
    return airflow_version() >= first


def by_version(choices: Mapping[Version, T]) -> T | None:
    """The choice for the installed Airflow. Each key is the first version that its choice is for."""
    return choices.get(max((first for first in choices if since(*first)), default=()))


def dotted(numbers: Version) -> str:
    return ".".join(map(str, numbers))


def warn_if_untested(say: Callable[[str], object] = lambda text: print(text, file=sys.stderr)) -> None:
    if since(*UNTESTED):
        say(
            f"dagtest: warning: Airflow {dotted(airflow_version())} is newer than any that this dagtest was tested "
            "with. A run may differ from the scheduler's, and is slower. Upgrade dagtest."
        )
