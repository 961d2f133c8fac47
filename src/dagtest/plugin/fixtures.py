"""The fixtures and hooks of a DAG repository."""

import gc
import sys
from collections.abc import Callable, Generator, Iterator
from typing import Any, TypeVar

import pytest

from dagtest.engine import logs
from dagtest.engine.harness import Harness
from dagtest.engine.lookups import advice_for
from dagtest.engine.options import Options
from dagtest.errors import DagtestError, RunFailed
from dagtest.plugin import reporting
from dagtest.project import Project
from dagtest.recording.library import Library
from dagtest.report.terminal import failure_text
from dagtest.results import Run, TaskRun

T = TypeVar("T")


def wake(config: pytest.Config, project: Project) -> None:
    harness = Harness.current
    if harness is None or harness.project != project:  # Under `dagtest watch`, it is there already.
        harness = Harness(project).start()
        config.add_cleanup(harness.stop)
    config.pluginmanager.register(Fixtures(harness), "dagtest-fixtures")


class Fixtures:
    def __init__(self, harness: Harness) -> None:
        self._harness = harness
        self._passed = False

    def pytest_configure(self, config: pytest.Config) -> None:
        def announce(text: str) -> None:
            capture = config.pluginmanager.getplugin("capturemanager")
            with capture.global_and_fixture_disabled():
                print(
                    f"\ndagtest: {text}", file=sys.stderr if hasattr(config, "workerinput") else sys.stdout, flush=True
                )

        if config.option.dagtest_record not in ("no", "missing", "all"):
            raise pytest.UsageError(f"--dagtest-record takes no value or =all, not {config.option.dagtest_record!r}.")
        self._harness.library = Library(self._harness.project.fixtures, config.option.dagtest_record, announce)
        self._harness.environment.shell |= getattr(config, "workerinput", {}).get("dagtest_shell", {})
        reporting.register(config, self._harness)

    @pytest.hookimpl(optionalhook=True)
    def pytest_configure_node(self, node: Any) -> None:
        """An xdist worker inherits the sandbox and not the shell, whose connections a recording needs."""
        if node.config.option.dagtest_record != "no":
            node.workerinput["dagtest_shell"] = self._harness.environment.from_shell("AIRFLOW_VAR_", "AIRFLOW_CONN_")

    @pytest.hookimpl(wrapper=True)
    def pytest_runtest_makereport(self, call: pytest.CallInfo[None]) -> Generator[None, Any, Any]:
        error = call.excinfo.value if call.excinfo else None
        if error and (type(error).__module__.startswith("airflow.") or isinstance(error, KeyError)):
            for line in advice_for(str(error), self._harness.asked, self._harness.project):
                error.add_note(line)
        report = yield
        if call.when != "teardown":
            self._passed = call.when == "call" and report.passed
        elif self._passed and report.passed:
            self._harness.library.keep()
        else:
            self._harness.library.discard()
        return report

    def pytest_leave_pdb(self) -> None:
        logs.Printed.take_back()

    def pytest_unconfigure(self) -> None:
        gc.freeze()  # Or pytest and Python would each look through all of Airflow on their way out.

    @pytest.fixture(autouse=True)
    def _dagtest_sandbox(self) -> Iterator[None]:
        with self._harness.test():
            yield

    @pytest.fixture
    def run_dag(self) -> Callable[..., Run]:
        """run_dag(dag, **options) runs a DAG, given by id or as an object, and gives its Run."""

        def run_dag(dag: Any, **options: Any) -> Run:
            __tracebackhide__ = True
            return _briefly(lambda: self._run(dag, Options.of(options), None))

        return run_dag

    @pytest.fixture
    def run_task(self) -> Callable[..., TaskRun]:
        """run_task(dag, task_id, **options) runs one task and gives its TaskRun. Upstream results come from `stubs`."""

        def run_task(dag: Any, task_id: str, **options: Any) -> TaskRun:
            __tracebackhide__ = True
            return _briefly(lambda: self._run(dag, Options.of(options), task_id)[task_id])

        return run_task

    @pytest.fixture
    def load_dag(self) -> Callable[..., Any]:
        """load_dag(dag_id, variables=, connections=) gives the DAG, parsed with those values."""

        def load_dag(dag_id: str, variables: Any = None, connections: Any = None) -> Any:
            __tracebackhide__ = True
            return _briefly(lambda: self._harness.load_dag(dag_id, variables, connections))

        return load_dag

    @pytest.fixture
    def dag_bag(self) -> Any:
        """Airflow's DagBag of the whole dags folder."""
        return self._harness.dag_bag()

    def _run(self, dag: Any, options: Options, only: str | None) -> Run:
        run = self._harness.run_dag(dag, options, only=only)
        if options.check and (text := failure_text(run)):
            raise RunFailed(text)
        return run


def _briefly(work: Callable[[], T]) -> T:
    """Our errors say all that there is to say, so pytest is shown none of our frames."""
    __tracebackhide__ = True
    try:
        return work()
    except (DagtestError, RunFailed, pytest.fail.Exception) as error:
        raise error.with_traceback(None) from None
