"""The process that imports DAG files for a check. Its job comes on stdin, and a result for each file goes to stdout."""

import contextlib
import os
import random
import sys
import time
from datetime import timedelta
from pathlib import Path

import time_machine

from dagtest.adapter.checking import WHILE_CHECKING
from dagtest.checks import deployment
from dagtest.checks.discovery import files_to_check
from dagtest.checks.file import FileCheck
from dagtest.checks.processes import job_and_sender, thorough_seed
from dagtest.checks.waivers import excuse_plugins
from dagtest.errors import DagtestError
from dagtest.sandbox.process.state import OwnSettings
from dagtest.session.session import Session

LATER = timedelta(days=400, hours=1, minutes=1).total_seconds()  # Another year, month, day and time of day.


def main() -> None:
    (project, paths, seed), send = job_and_sender()
    try:
        before, shell = sys.path.copy(), os.environ.get("PYTHONPATH", "")
        session = Session(project)
        deployment.narrow_path(project, before, shell)
        of_plugins = excuse_plugins(project, only_known=False)
        send(paths := files_to_check(session, paths))
    except DagtestError as error:
        return send(error)
    WHILE_CHECKING.apply()
    for path in paths:
        random.seed(seed)  # So that a random DAG gives the same findings in each check.
        thorough = seed == thorough_seed(path.name)
        # Airflow gives each file a process of its own, so one file must neither help nor harm the next.
        with OwnSettings(), contextlib.nullcontext() if thorough else time_machine.travel(time.time() + LATER):
            searched = set(sys.path)
            result = FileCheck(session, path, of_plugins).run(thorough=thorough)
            added = {Path(entry).resolve() for entry in set(sys.path) - searched}
        if added & deployment.off_path(project):
            _forget_imports(session)
        send(result)
    return None


def _forget_imports(session: Session) -> None:
    """A file has put the project's root on `sys.path`. The next one must do so too, or do without."""
    session.modules.forget_all()
    tops = {name for name in list(sys.modules) if "." not in name and deployment.is_off_path(name, session.project)}
    for name in [name for name in sys.modules if name.partition(".")[0] in tops]:
        del sys.modules[name]


if __name__ == "__main__":
    main()
