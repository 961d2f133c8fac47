"""How dagtest fails a test."""

import difflib
from collections.abc import Iterable


class DagtestError(Exception):
    """Misuse, a sandbox violation or a run that cannot move. Raised whatever `check` says."""


class BrokenDag(DagtestError):
    """A DAG's file does not import, or Airflow refuses the DAG."""


class UnknownDag(DagtestError):
    """No file makes a DAG with that id."""


class Unsound(DagtestError):
    """A run broke out of the sandbox or could not move, so it has no verdict."""


class RunFailed(AssertionError):
    """The DAG is at fault: a task, a callback or the run itself failed."""


def did_you_mean(name: str, known: Iterable[str]) -> str:
    """A sentence that offers the known names nearest to `name`, or else the first few."""
    by_lower_case = {candidate.lower(): candidate for candidate in sorted(known)}
    if near := difflib.get_close_matches(name.lower(), by_lower_case):
        return f"Did you mean {' or '.join(repr(by_lower_case[match]) for match in near)}?"
    names = [repr(candidate) for candidate in by_lower_case.values()]
    return f"There are: {', '.join(names[:10])}{', ...' if names[10:] else '.'}" if names else "There are none."
