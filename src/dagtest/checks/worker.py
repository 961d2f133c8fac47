"""The process that imports DAG files for a check. Its job comes on stdin, and a result for each file goes to stdout."""

import contextlib
import faulthandler
import os
import pickle
import sys
import time
from collections.abc import Iterator
from datetime import timedelta

import time_machine

from dagtest.checks.file import FileCheck
from dagtest.checks.processes import thorough_seed
from dagtest.engine import inspection
from dagtest.engine.harness import Harness
from dagtest.errors import DagtestError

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
        harness = Harness(project).start()
        send(paths := paths or inspection.dag_files(harness.loader))
    except DagtestError as error:
        return send(error)
    inspection.check_schemas_once()
    for path in paths:
        thorough = seed == thorough_seed(path.name)
        with _process_restored(), contextlib.nullcontext() if thorough else time_machine.travel(time.time() + LATER):
            result = FileCheck(harness, path).run(thorough=thorough)
        send(result)
    return None


@contextlib.contextmanager
def _process_restored() -> Iterator[None]:
    """Airflow gives each file a process of its own, so one file must neither help nor harm the next."""
    environ, search_path = os.environ.copy(), sys.path.copy()
    with contextlib.chdir("."):
        yield
    if (changed := os.environ.copy()) != environ:
        for name in changed.keys() - environ.keys():
            del os.environ[name]
        os.environ.update(environ)
    sys.path[:] = search_path


if __name__ == "__main__":
    main()
