"""DAG coverage and the report, and secrets in pytest's output."""

import json
import linecache
import os
import traceback
from collections.abc import Generator
from textwrap import dedent
from typing import Any

import pytest

from dagtest.errors import DagtestError
from dagtest.report import coverage, records
from dagtest.report.records import Recorder
from dagtest.results import DagShape, TaskShape
from dagtest.session.session import Session
from dagtest.tracebacks import is_own_code

EXTRAS = pytest.StashKey[dict[str, Any]]()
"""What chaos and mutation add to `runs.json`."""


def register(config: pytest.Config, session: Session) -> None:
    config.pluginmanager.register(_Censor(session))
    option = config.option
    wanted = option.dagtest_cov or option.dagtest_cov_fail_under is not None or option.dagtest_report
    if wanted and not option.collectonly:
        config.pluginmanager.register(_Sender(session))
        if not hasattr(config, "workerinput"):
            config.pluginmanager.register(_Receiver(config, session))


class _Censor:
    """Takes secrets out of pytest's own reports, and so out of the terminal and of JUnit files."""

    def __init__(self, session: Session) -> None:
        self._session = session

    @pytest.hookimpl(wrapper=True, trylast=True)
    def pytest_runtest_makereport(self) -> Generator[None, Any, Any]:
        report = yield
        if report.longrepr or report.sections:
            scrubber = self._session.scrubber
            scrubber.learn_environ(os.environ)  # It knows only the secrets of runs, and this may be a unit test.
            scrubber.names |= records.names_in(self._session.runs)
            report.longrepr, report.sections = self._scrubbed([report.longrepr, report.sections])
        return report

    @pytest.hookimpl(wrapper=True, trylast=True)
    def pytest_make_collect_report(self) -> Generator[None, Any, Any]:
        return (yield from self.pytest_runtest_makereport())

    def _scrubbed(self, part: Any) -> Any:
        """A failure is a tree of pytest's objects, which keeps its shape so that `--tb` and xdist still work."""
        if isinstance(part, str):
            return self._session.scrubber.shown(part)
        if type(part) in (list, tuple):
            return type(part)(map(self._scrubbed, part))
        if type(part).__module__.startswith("_pytest.") and hasattr(part, "toterminal"):
            vars(part).update({name: self._scrubbed(each) for name, each in vars(part).items() if name != "path"})
        return part


class _Sender:
    """Puts each test's record on its last pytest report, which xdist carries to the controller from any machine."""

    def __init__(self, session: Session) -> None:
        self._session = session
        self._outcome, self._message = "passed", ""
        self._lines: list[str] = []
        self._sent = session.runs

    @pytest.hookimpl(wrapper=True, tryfirst=True)
    def pytest_runtest_makereport(self, item: pytest.Item, call: pytest.CallInfo[None]) -> Generator[None, Any, Any]:
        report = yield
        if report.when == "setup":
            self._outcome, self._message, self._lines = "passed", "", []
        if self._outcome not in ("failed", "error"):
            if report.failed:
                crash = getattr(report.longrepr, "reprcrash", None)
                self._outcome = "failed" if report.when == "call" else "error"
                self._message = crash.message if crash else report.longreprtext
                own = [f for f in traceback.extract_tb(call.excinfo and call.excinfo.tb) if is_own_code(f.filename)]
                self._lines = [self._statement(frame) for frame in own[:1] + own[1:][-3:] if frame.lineno]
            elif hasattr(report, "wasxfail"):
                self._outcome = "xfailed" if report.skipped else "xpassed"
            elif report.skipped:
                self._outcome = "skipped"
        if report.when == "teardown":
            with_replies = bool(item.config.option.dagtest_report)
            recorder = Recorder(self._session.scrubber, self._session.project.root, with_replies=with_replies)
            # A test that was skipped never started, and the session still holds the runs of the one before.
            runs, self._sent = [] if self._session.runs is self._sent else self._session.runs, self._session.runs
            record = recorder.test(item.nodeid, self._outcome, self._message, runs, self._lines)
            report.dagtest_record = json.dumps(record)
        return report

    def _statement(self, frame: Any) -> str:
        source = linecache.getlines(frame.filename)[frame.lineno - 1 : frame.end_lineno or frame.lineno]
        return f"{self._session.project.relative(frame.filename)}:{frame.lineno}: {dedent(''.join(source)).strip()}"


class _Receiver:
    """Gathers the records, and turns them into coverage and the report at the end."""

    def __init__(self, config: pytest.Config, session: Session) -> None:
        self._config, self._session = config, session
        self._tests: dict[str, dict[str, Any]] = {}
        self._lines: list[str] = []
        self._fault = ""

    def pytest_runtest_logreport(self, report: pytest.TestReport) -> None:
        if record := vars(report).pop("dagtest_record", None):
            self._tests[report.nodeid] = json.loads(record)
        elif report.when not in ("setup", "call", "teardown"):
            self.pytest_collectreport(report)

    def pytest_collectreport(self, report: pytest.CollectReport | pytest.TestReport) -> None:
        """A test file that did not import, or a worker that crashed, is a failure too."""
        if report.failed:
            recorder = Recorder(self._session.scrubber, self._session.project.root)
            self._tests[report.nodeid] = recorder.test(report.nodeid, "error", report.longreprtext, [])

    @pytest.hookimpl(tryfirst=True)
    def pytest_sessionfinish(self, session: pytest.Session) -> None:
        if session.exitstatus == pytest.ExitCode.INTERRUPTED and not session.testsfailed:
            return
        try:
            self._finish()
        except DagtestError as error:
            self._fault = str(error)
        if self._fault and session.exitstatus == pytest.ExitCode.OK:
            session.exitstatus = pytest.ExitCode.TESTS_FAILED

    def _finish(self) -> None:
        from dagtest.report import files  # Jinja is slow to import.

        option = self._config.option
        shapes, broken = self._session.shapes(), self._import_errors()
        # A file that does not import stands as one task that never ran, or 100% would hide it.
        shapes += [DagShape(file, file, "", {"does not import": TaskShape("", [], "", False, [])}) for file in broken]
        report = records.document(shapes, [self._tests[name] for name in sorted(self._tests)])
        report |= {"import_errors": broken} | self._config.stash.get(EXTRAS, {})
        dags, least = coverage.measure(report), option.dagtest_cov_fail_under
        if option.dagtest_cov or least is not None:
            self._lines += coverage.lines(dags)
        if option.dagtest_report:
            directory = self._config.invocation_params.dir / option.dagtest_report.expanduser()
            files.write(directory, report)
            self._lines.append(f"Report: {directory / 'index.html'}")
        if least and (reached := coverage.percent(dags.values()) if dags else 0) < least:
            raise DagtestError(f"DAG coverage is {int(reached * 10) / 10:g}%, under the required {least:g}%.")

    def _import_errors(self) -> dict[str, str]:
        """Of the files that no test ran a DAG of, since one may import only with a test's variables."""
        project, errors = self._session.project, self._session.dag_bag().import_errors
        recorder = Recorder(self._session.scrubber, project.root)
        ran = {run["shape"]["file"] for test in self._tests.values() for run in test["runs"]}
        by_file = {project.relative(project.dags / name): error for name, error in sorted(errors.items())}
        return {file: recorder.text(error) for file, error in by_file.items() if file not in ran}

    def pytest_terminal_summary(self, terminalreporter: Any) -> None:
        if self._lines:
            terminalreporter.section("DAG coverage" if self._lines[1:] else "dagtest")
            terminalreporter.line("\n".join(self._lines))
        if self._fault:
            terminalreporter.line(f"FAIL: {self._fault}", red=True, bold=True)
