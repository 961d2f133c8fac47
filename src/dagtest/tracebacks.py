"""Tracebacks as a DAG's author wants them: from their own first frame on, without Airflow's."""

import itertools
import re
import sysconfig
import traceback
from collections.abc import Callable
from pathlib import Path
from types import ModuleType
from typing import Any, TypeVar

from dagtest.errors import DagtestError, RunFailed

INSTALLED = re.compile("/(site|dist)-packages/")
OUR_PACKAGE = Path(__file__).parent
_MACHINERY = re.compile(rf"{INSTALLED.pattern}airflow/|^<frozen|^{re.escape(str(OUR_PACKAGE))}/")


def own_traceback(error: BaseException) -> str:
    summary = traceback.TracebackException.from_exception(error)
    pending = [summary]
    while pending:
        each = pending.pop()
        frames = (frame for frame in each.stack if not _MACHINERY.search(frame.filename))
        own = list(itertools.dropwhile(lambda frame: _is_a_library(frame.filename), frames))
        each.stack = traceback.StackSummary.from_list(own)
        pending += [link for link in (each.__cause__, each.__context__) if link]
    return "".join(summary.format()).rstrip()


def is_installed(module: ModuleType) -> bool:
    """Whether it is Python's own or a package's."""
    return _is_a_library(str(getattr(module, "__file__", "")))


def is_own_code(file: str) -> bool:
    """Whether it is the project's or its tests'."""
    return not _is_a_library(file) and not _MACHINERY.search(file)


def _is_a_library(file: str) -> bool:
    return bool(INSTALLED.search(file)) or file.startswith(sysconfig.get_path("stdlib"))


T = TypeVar("T")


def briefly(function: Callable[..., T]) -> Callable[..., T]:
    """Our errors say all that there is to say, so pytest is shown none of our frames."""

    def call(*args: Any, **options: Any) -> T:
        __tracebackhide__ = True
        try:
            return function(*args, **options)
        except BaseException as error:
            if (
                isinstance(error, DagtestError | RunFailed) or type(error).__name__ == "Failed"
            ):  # The last is pytest.fail.
                raise error.with_traceback(None) from None
            raise

    return call
