"""The process that keeps Airflow imported for `dagtest watch`, and forks a clean child for each run of pytest.

The file watcher stays outside it, so that no watcher thread is forked and a stale one is easy to replace.
"""

import contextlib
import gc
import os
import signal
import subprocess
import sys
from multiprocessing.connection import Connection, Pipe, wait
from pathlib import Path

import pytest

from dagtest.cli.affected import History, Selector
from dagtest.errors import DagtestError
from dagtest.imports import Stamp, stamp
from dagtest.project import Project
from dagtest.session.session import Session

# Importing Airflow imports some packages that are pytest plugins too.
_QUIET = ["-W", "ignore:Module already imported:pytest.PytestAssertRewriteWarning"]


class WarmParent:
    """The watcher's end. The process ends when the pipe closes, so it never outlives even a killed watcher."""

    def __init__(self, project: Project, pytest_args: list[str]) -> None:
        self._pipe, theirs = Pipe()
        # In a session of its own, Ctrl-C reaches it only through us, and a debugger can still read the terminal.
        command = [sys.executable, "-P", "-m", __name__, str(theirs.fileno())]
        self._process = subprocess.Popen(command, pass_fds=[theirs.fileno()], start_new_session=True)
        theirs.close()
        self._pipe.send((project, pytest_args))
        self._stamps: dict[Path, Stamp] = {}

    def run(self, history: History) -> History:
        try:
            self._pipe.send(history)
            history, self._stamps = self._pipe.recv()
        except (EOFError, ConnectionError):  # It has printed why.
            self._process.wait()
            self._stamps = {}
            return {}
        return history

    @property
    def ended(self) -> bool:
        return self._process.poll() is not None

    @property
    def stale(self) -> bool:
        """Whether packages were installed, or code that it has imported was edited."""
        return any(stamp(path) != then for path, then in self._stamps.items())

    def close(self) -> None:
        self._process.terminate()
        self._process.wait()
        self._pipe.close()
        self._stamps = {}


def _serve(watcher: Connection) -> None:
    project, pytest_args = watcher.recv()
    installed = {Path(entry): stamp(Path(entry)) for entry in sys.path if entry.endswith("-packages")}
    # Bytecode is dated to the second, which is too coarse for two quick saves.
    sys.dont_write_bytecode = True
    session = Session(project)
    session.warm_up()
    files = {getattr(module, "__dict__", {}).get("__file__") for module in list(sys.modules.values())}
    editable = [Path(file) for file in files if file and not file.startswith((sys.prefix, sys.base_prefix))]
    stamps = installed | {path: stamp(path) for path in editable}
    gc.freeze()
    while True:
        selector = Selector(watcher.recv(), project, lambda: session.files_used)
        watcher.send((_run_in_child(selector, pytest_args, watcher), stamps))


def _run_in_child(selector: Selector, pytest_args: list[str], watcher: Connection) -> History:
    result, child_end = Pipe(duplex=False)
    if not (child := os.fork()):
        try:
            os.setpgid(0, 0)
            watcher.close()
            signal.signal(signal.SIGTERM, signal.SIG_DFL)
            pytest.main([*_QUIET, *pytest_args], plugins=[selector])
            sys.stdout.flush()
            child_end.send(selector.history)
        except Exception as error:
            sys.excepthook(type(error), error, error.__traceback__)
        finally:
            os._exit(0)
    child_end.close()
    try:
        if result not in wait([result, watcher]):
            raise KeyboardInterrupt
        return result.recv()
    except EOFError:
        print("\npytest ended without a verdict. The next change runs every test.", flush=True)
        return {}
    except KeyboardInterrupt:
        # Lets fixtures and tasks stop the commands that they have started.
        os.kill(child, signal.SIGINT)
        result.poll(3)
        raise
    finally:
        for kill in (os.kill, os.killpg):
            with contextlib.suppress(ProcessLookupError, PermissionError):
                kill(child, signal.SIGKILL)
        os.waitpid(child, 0)
        result.close()


if __name__ == "__main__":
    signal.signal(signal.SIGINT, signal.default_int_handler)
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    try:
        with contextlib.suppress(EOFError, ConnectionError, KeyboardInterrupt):
            _serve(Connection(int(sys.argv[1])))
    except DagtestError as error:
        sys.exit(f"dagtest: {error}")
