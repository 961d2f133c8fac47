import os
import signal
import subprocess
import sys
import textwrap
from contextlib import ExitStack

import pytest

from dagtest import RunFailed
from dagtest.failures import failure_text
from dagtest.project import Project
from dagtest.session.options import Options
from dagtest.session.session import Session

# A suite that is started in the background ignores these, and so would the processes that its tests send them to.
signal.signal(signal.SIGINT, signal.default_int_handler)
signal.signal(signal.SIGHUP, signal.SIG_DFL)

HEADER = """\
from datetime import datetime, timedelta
from airflow.providers.common.compat.sdk import DAG, Variable, dag, task
"""


class Repo:
    """A DAG repository in a temporary folder, run in this process or in one of its own."""

    def __init__(self, root, stack):
        self.root, self._stack, self._session = root, stack, None
        self.settings = {}
        self.write("pytest.ini", "[pytest]\n")
        (root / "dags").mkdir()

    def write(self, name, text):
        path = self.root / name
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text(textwrap.dedent(text))
        return path

    def dag(self, name, text):
        """Write dags/NAME.py, under the usual imports."""
        return self.write(f"dags/{name}.py", HEADER + textwrap.dedent(text))

    @property
    def session(self):
        if not self._session:
            self._stack.callback(setattr, sys, "path", sys.path.copy())
            self._session = Session(Project.from_settings(self.root, self.settings))
            self._stack.callback(self._session.stop)
            self._test = self._stack.enter_context(ExitStack())
            self.next_test()
        return self._session

    def next_test(self):
        self._test.close()
        self._test.enter_context(self._session.test())

    def run(self, dag, **options):
        run = self.session.run_dag(dag, Options.of(options))
        if options.get("check", True) and (text := failure_text(run)):
            raise RunFailed(text)
        return run

    def python(self, *args, env=None, cwd=None, input=None):
        """A new process, whose shell has no Airflow settings but `env`. Gives stderr as part of stdout."""
        shell = {name: value for name, value in os.environ.items() if not name.startswith(("AIRFLOW_", "PYTEST_"))}
        return subprocess.run(
            [sys.executable, *map(str, args)],
            env=shell | (env or {}),
            cwd=cwd or self.root,
            input=input or "",
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            text=True,
            timeout=300,
        )

    def pytest(self, *args, **options):
        return self.python("-m", "pytest", "-q", *args, **options)


@pytest.fixture
def repo(tmp_path):
    with ExitStack() as stack:
        root = tmp_path.resolve() / "repo"
        yield Repo(root, stack)
