"""The fixtures and hooks of a DAG repository."""

import gc
import sys
from collections.abc import Callable, Generator, Iterator
from contextlib import suppress
from typing import Any

import pytest

from dagtest.adapter.lookups import advice_for
from dagtest.errors import DagtestError
from dagtest.plugin import reporting
from dagtest.plugin.file_tests import FileTests
from dagtest.project import KNOWN_FILE, Project
from dagtest.results import Run, TaskRun
from dagtest.sandbox.process.output import OwnOutput
from dagtest.services.http.library import RecordingLibrary
from dagtest.session.options import Options
from dagtest.session.session import Session, checked
from dagtest.tracebacks import briefly
from dagtest.versions import warn_if_untested


def wake(config: pytest.Config, project: Project) -> None:
    session = Session.current
    if session is None or session.project != project:  # Under `dagtest watch`, it is there already.
        session = Session(project)
        config.add_cleanup(session.stop)
    config.pluginmanager.register(Fixtures(session), "dagtest-fixtures")


class Fixtures:
    def __init__(self, session: Session) -> None:
        self._session = session
        self._passed = False

    def pytest_configure(self, config: pytest.Config) -> None:
        def announce(text: str) -> None:
            capture = config.pluginmanager.getplugin("capturemanager")
            with capture.global_and_fixture_disabled():
                print(f"\ndagtest: {text}", file=sys.stderr if hasattr(config, "workerinput") else None, flush=True)

        if config.option.dagtest_record not in ("no", "missing", "all"):
            raise pytest.UsageError(f"--dagtest-record takes no value or =all, not {config.option.dagtest_record!r}.")
        self._session.library = RecordingLibrary(self._session.project.fixtures, config.option.dagtest_record, announce)
        self._session.sandbox.home.shell |= getattr(config, "workerinput", {}).get("dagtest_shell", {})
        config.pluginmanager.register(FileTests(self._session))
        reporting.register(config, self._session)
        if (
            config.option.dagtest_chaos
            or config.option.dagtest_mutate
            or config.option.dagtest_mutate_fail_under is not None
        ):
            from dagtest.plugin.replays import Replays

            config.pluginmanager.register(Replays(config, self._session))

    @pytest.hookimpl(optionalhook=True)
    def pytest_configure_node(self, node: Any) -> None:
        """An xdist worker inherits the sandbox and not the shell, whose connections a recording needs."""
        if node.config.option.dagtest_record != "no":
            node.workerinput["dagtest_shell"] = self._session.sandbox.home.from_shell("AIRFLOW_VAR_", "AIRFLOW_CONN_")

    @pytest.hookimpl(wrapper=True)
    def pytest_runtest_makereport(self, call: pytest.CallInfo[None]) -> Generator[None, Any, Any]:
        error = call.excinfo.value if call.excinfo else None
        if error and (type(error).__module__.startswith("airflow.") or isinstance(error, KeyError)):
            for line in advice_for(str(error), self._session.asked, self._session.project):
                error.add_note(line)
        report = yield
        if call.when != "teardown":
            self._passed = call.when == "call" and report.passed
        elif self._passed and report.passed:
            self._session.library.keep()
        else:
            self._session.library.discard()
        return report

    def pytest_collection_finish(self) -> None:
        if (self._session.project.root / KNOWN_FILE).exists():
            from dagtest.checks.waivers import excuse_plugins

            with suppress(DagtestError):  # The checks' tests tell of a file that cannot be read.
                excuse_plugins(self._session.project)

    def pytest_terminal_summary(self, terminalreporter: Any) -> None:
        warn_if_untested(lambda text: terminalreporter.line(text, yellow=True))

    def pytest_leave_pdb(self) -> None:
        OwnOutput.take_back()

    def pytest_unconfigure(self) -> None:
        gc.freeze()  # Or pytest and Python would each look through all of Airflow on their way out.

    @pytest.fixture(autouse=True)
    def _dagtest_sandbox(self) -> Iterator[None]:
        with self._session.test():
            yield

    @pytest.fixture
    def run_dag(self) -> Callable[..., Run]:
        """run_dag(dag, **options) runs a DAG, given by id or as an object, and gives its Run."""
        return briefly(lambda dag, **options: self._run(dag, options, None))

    @pytest.fixture
    def run_task(self) -> Callable[..., TaskRun]:
        """run_task(dag, task_id, **options) runs one task and gives its TaskRun. Upstream results come from `stubs`."""
        return briefly(lambda dag, task_id, **options: self._run(dag, options, task_id)[task_id])

    @pytest.fixture
    def run_span(self) -> Callable[..., list[Run]]:
        """run_span(dags, start, end, **options) switches DAGs on at `start`, and gives the runs made up to `end`."""
        return self._run_many(self._session.run_span)

    @pytest.fixture
    def run_backfill(self) -> Callable[..., list[Run]]:
        """run_backfill(dag, start, end, **options) gives the runs of a backfill over those logical dates."""
        return self._run_many(self._session.run_backfill)

    @pytest.fixture
    def load_dag(self) -> Callable[..., Any]:
        """load_dag(dag_id, variables=, connections=) gives the DAG, parsed with those values."""
        return briefly(self._session.load_dag)

    @pytest.fixture
    def services(self) -> "_Services":
        """services[conn_id] is the local stand-in for that connection, filled from fixtures/data/<conn_id>."""
        return _Services(briefly(self._session.service))

    @pytest.fixture
    def stored_rows(self) -> Callable[..., list[tuple[str, ...]]]:
        """stored_rows(name, *columns) gives a table, a file or a variable as chaos sees it: sorted rows of text."""
        from dagtest.chaos.data import stored_rows

        return lambda name, *columns: stored_rows(self._session.sandbox.data(), name, *columns)

    @pytest.fixture
    def dag_bag(self) -> Any:
        """Airflow's DagBag of the whole dags folder."""
        return self._session.dag_bag()

    def _run(self, dag: Any, given: dict[str, Any], only: str | None) -> Run:
        return checked([self._session.run_dag(dag, options := Options.of(given), only=only)], options)[0]

    def _run_many(self, play: Callable[..., list[Run]]) -> Callable[..., list[Run]]:
        def run(dags: Any, start: Any, end: Any, **given: Any) -> list[Run]:
            return checked(play(dags, start, end, options := Options.of(given)), options)

        return briefly(run)


class _Services:
    def __init__(self, open_service: Callable[[str], Any]) -> None:
        self._open = open_service

    def __getitem__(self, conn_id: str) -> Any:
        __tracebackhide__ = True
        return self._open(conn_id)
