"""Tracebacks as a DAG's author wants them: from their own first frame on, without Airflow's."""

import itertools
import re
import sysconfig
import traceback
from pathlib import Path

INSTALLED = re.compile("/(site|dist)-packages/")
_MACHINERY = re.compile(rf"{INSTALLED.pattern}airflow/|^<frozen|^{re.escape(str(Path(__file__).parents[1]))}/")


def own_traceback(error: BaseException) -> str:
    summary = traceback.TracebackException.from_exception(error)
    pending = [summary]
    while pending:
        each = pending.pop()
        frames = (frame for frame in each.stack if not _MACHINERY.search(frame.filename))
        own: list[traceback.FrameSummary] = list(itertools.dropwhile(_is_a_library, frames))
        each.stack = traceback.StackSummary.from_list(own)
        pending += [link for link in (each.__cause__, each.__context__) if link]
    return "".join(summary.format()).rstrip()


def _is_a_library(frame: traceback.FrameSummary) -> bool:
    return bool(INSTALLED.search(frame.filename)) or frame.filename.startswith(sysconfig.get_path("stdlib"))
