"""The process that imports DAG files for a check. Its job comes on stdin, and a result for each file goes to stdout."""

import contextlib
import faulthandler
import os
import pickle
import sys
import time
from datetime import timedelta

import time_machine

from dagtest.adapter.checking import WHILE_CHECKING
from dagtest.checks.file import FileCheck
from dagtest.checks.processes import thorough_seed
from dagtest.errors import DagtestError
from dagtest.sandbox.process.state import OwnSettings
from dagtest.session.session import Session

LATER = timedelta(days=400, hours=1, minutes=1).total_seconds()  # Another year, month, day and time of day.


def main() -> None:
    project, paths, seed = pickle.load(sys.stdin.buffer)
    results = os.fdopen(os.dup(1), "wb")
    os.dup2(2, 1)
    faulthandler.enable(all_threads=False)

    def send(message: object) -> None:
        pickle.dump(message, results)
        results.flush()

    try:
        session = Session(project)
        send(paths := paths or session.parser.dag_files())
    except DagtestError as error:
        return send(error)
    WHILE_CHECKING.apply()
    for path in paths:
        thorough = seed == thorough_seed(path.name)
        # Airflow gives each file a process of its own, so one file must neither help nor harm the next.
        with OwnSettings(), contextlib.nullcontext() if thorough else time_machine.travel(time.time() + LATER):
            result = FileCheck(session, path).run(thorough=thorough)
        send(result)
    return None


if __name__ == "__main__":
    main()
