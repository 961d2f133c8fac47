"""--dagtest-chaos and --dagtest-mutate. After its tests, each process runs those that passed again, unseen."""

import random
import shutil
import signal
import sys
import tempfile
from collections.abc import Generator, Iterator, Sequence
from contextlib import ExitStack, contextmanager, nullcontext
from pathlib import Path
from typing import Any, TypeVar

import pytest
from _pytest.runner import runtestprotocol

from dagtest.chaos.chaos import Chaos
from dagtest.chaos.mutation import Mutation
from dagtest.chaos.verdict import Verdict
from dagtest.checks.findings import annotate
from dagtest.patching import swapped
from dagtest.plugin.reporting import EXTRAS
from dagtest.sandbox.files.journal import changes_undone
from dagtest.session.session import Session

T = TypeVar("T")
SPARE_SECONDS = 10


class Replays:
    def __init__(self, config: pytest.Config, session: Session) -> None:
        self._config, option = config, config.option
        if option.dagtest_record != "no" or option.dagtest_update or option.usepdb:
            raise pytest.UsageError(
                "Chaos and mutation repeat tests, so they go with none of --dagtest-record, --dagtest-update and --pdb."
            )
        self._worker = getattr(config, "workerinput", {})
        self._folder = self._worker.get("dagtest_noticed") or tempfile.mkdtemp(prefix="dagtest-mutants-")
        config.add_cleanup(lambda: None if self._worker else shutil.rmtree(self._folder))
        self._lock = Path(self._folder, "files.lock")
        wants_mutants = option.dagtest_mutate or option.dagtest_mutate_fail_under is not None
        self._chaos = Chaos(session, self._replay) if option.dagtest_chaos else None
        self._mutation = Mutation(session, self._replay, Path(self._folder)) if wants_mutants else None
        self._verdict = Verdict(bool(self._chaos), wants_mutants, option.dagtest_mutate_fail_under)
        self._reports: list[pytest.TestReport] = []
        self._passed: dict[pytest.Item, float] = {}  # With the seconds that each took.
        self._is_replay = False

    @pytest.hookimpl(wrapper=True)
    def pytest_runtest_protocol(self, item: pytest.Item) -> Generator[None, Any, Any]:
        self._reports = []
        with changes_undone(self._lock), ExitStack() as watching:  # Each replay must find the files as this run did.
            for each in (self._chaos, self._mutation):
                watching.enter_context(each.watching(item) if each else nullcontext())
            result = yield
        if all(report.passed and not hasattr(report, "wasxfail") for report in self._reports):
            self._passed[item] = sum(report.duration for report in self._reports)
        return result

    @pytest.hookimpl(tryfirst=True)
    def pytest_runtest_logreport(self, report: pytest.TestReport) -> None:
        if self._is_replay and report.failed:  # A subtest reports by itself.
            self._has_failed, report.outcome = True, "passed"
        self._reports.append(report)

    @pytest.hookimpl(wrapper=True, trylast=True)
    def pytest_runtestloop(self, session: pytest.Session) -> Generator[None, Any, Any]:
        result = yield
        found: dict[str, Any] = {}
        if chaos := self._chaos:
            for item in self._with_progress("chaos: test", list(self._passed)):
                chaos.examine(item)
            found |= {"faults": chaos.found, "tasks": chaos.tasks}
        if mutation := self._mutation:
            quickest_first = sorted(self._passed, key=self._passed.__getitem__)
            for mutant, tests in self._with_progress("mutant", mutation.plan(quickest_first)):
                mutation.examine(mutant, tests)
            found |= {"mutants": mutation.found, "unrepeatable": mutation.unrepeatable}
        session._setupstate.teardown_exact(None)
        getattr(self._config, "workeroutput", {})["dagtest_found"] = found
        if not (self._worker or self._config.option.collectonly):
            self._verdict.add(found)
            self._config.stash[EXTRAS] = self._verdict.for_the_report()
        return result

    @pytest.hookimpl(optionalhook=True)
    def pytest_configure_node(self, node: Any) -> None:
        node.workerinput["dagtest_noticed"] = self._folder

    @pytest.hookimpl(optionalhook=True)
    def pytest_testnodedown(self, node: Any) -> None:
        self._verdict.add(getattr(node, "workeroutput", {}).get("dagtest_found", {"crashed": True}))

    def pytest_sessionfinish(self, session: pytest.Session) -> None:
        if EXTRAS in self._config.stash and self._verdict.failure and session.exitstatus == pytest.ExitCode.OK:
            session.exitstatus = pytest.ExitCode.TESTS_FAILED

    def pytest_terminal_summary(self, terminalreporter: Any) -> None:
        if EXTRAS in self._config.stash:
            for title, lines in self._verdict.sections().items():
                terminalreporter.section(title)
                terminalreporter.line("\n".join(lines))
            annotate([each.annotation(self._config.rootpath) for each in self._verdict.findings], terminalreporter.line)
            if self._verdict.failure:
                terminalreporter.line(f"FAIL: {self._verdict.failure}", red=True, bold=True)

    def _replay(self, item: pytest.Item) -> bool:
        """Only the fixtures of the whole session stay, since others may hold what was made from a mutant."""
        self._has_failed, state = False, random.getstate()
        with (
            swapped(self, _is_replay=True),
            swapped(self._config.option, tbstyle="native", showlocals=False),
            changes_undone(self._lock),
            _time_limit(SPARE_SECONDS + 10 * self._passed[item]),
        ):
            reports = runtestprotocol(item, log=False, nextitem=item.session)  # type: ignore[arg-type]
        random.setstate(state)
        item._report_sections.clear()
        return not (self._has_failed or any(report.failed for report in reports))

    def _with_progress(self, what: str, work: Sequence[T]) -> Iterator[T]:
        """Straight to the terminal, which xdist's workers share."""
        shown, who = sys.stderr.isatty() and bool(work), self._worker.get("workerid", "dagtest")
        print("\n" * (shown and not self._worker), end="", file=sys.stderr)
        for number, each in enumerate(work, 1):
            print(f"\r\x1b[K{who} {what} {number} of {len(work)}" * shown, end="", file=sys.stderr, flush=True)
            yield each
        print("\r\x1b[K" * shown, end="", file=sys.stderr, flush=True)


@contextmanager
def _time_limit(seconds: float) -> Iterator[None]:
    """A mutant with no timeout may block for good."""
    handler = signal.signal(signal.SIGALRM, lambda *_: pytest.fail(f"It took over {seconds:.0f} s."))
    signal.setitimer(signal.ITIMER_REAL, seconds)
    try:
        yield
    finally:
        signal.setitimer(signal.ITIMER_REAL, 0)
        signal.signal(signal.SIGALRM, handler)
