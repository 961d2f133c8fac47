"""What the pytest fixtures and the commands call."""

import gc
import importlib.machinery
import json
import os
import re
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import replace
from datetime import UTC, datetime
from functools import partial
from pathlib import Path
from typing import Any, ClassVar, NamedTuple

from dagtest.adapter import logs
from dagtest.adapter.lookups import Seen
from dagtest.adapter.names import is_a
from dagtest.adapter.structure import shape
from dagtest.adapter.timetable import Moment
from dagtest.adapter.tracked import TrackedRun
from dagtest.errors import BrokenDag, DagtestError, RunFailed, Unsound
from dagtest.failures import failure_text
from dagtest.fixtures.values import CONNECTION, VARIABLE, fixture_env, given_env
from dagtest.imports import closure
from dagtest.parsing.modules import ProjectModules
from dagtest.parsing.parser import DagParser
from dagtest.patching import swapped
from dagtest.project import Project
from dagtest.results import DagShape, Request, Run
from dagtest.sandbox.environment import laid_over
from dagtest.sandbox.guard import Caller, Guard
from dagtest.sandbox.time.clock import refuse_frozen_time
from dagtest.scrubbing.scrubber import Scrubber
from dagtest.services.http.library import RecordingLibrary
from dagtest.services.http.playback import Playback
from dagtest.session.dag_store import DagStore
from dagtest.session.options import Options
from dagtest.session.runner import Runner
from dagtest.session.sandbox import Sandbox
from dagtest.session.workspace import Workspace
from dagtest.tracebacks import briefly
from dagtest.versions import since

Work = Callable[[Runner], list[TrackedRun]]
Played = tuple[list[Run], Any]  # The results, and Airflow's DagRun.


class Call(NamedTuple):
    """A test's request to run DAGs."""

    kind: str  # One of run, task and span.
    options: Options
    play: Callable[[Options], Played]


def checked(runs: list[Run], options: Options) -> list[Run]:
    if options.check and (text := failure_text(*runs)):
        raise RunFailed(text)
    return runs


class Session:
    """Making one sandboxes this process. Airflow may be imported only after that."""

    current: ClassVar[Any] = None  # The innermost one, since a test of dagtest itself may make another.

    def __init__(self, project: Project) -> None:
        self.project = project
        self.library = RecordingLibrary(project.fixtures)
        self.runs: list[Run] = []  # Those of the current test.
        self.scrubber = Scrubber()
        self.asked: Seen = {}  # The variables and connections that the current test has looked up.
        self.live = False  # Whether runs make real requests, with the shell's connections.
        self.progress: Callable[[int, int], object] = lambda done, total: None  # Is told as a span's runs end.
        self.intercept: Callable[[Call], Played] = lambda call: call.play(call.options)  # For chaos and mutation.
        self.after_parse: Callable[[], object] = lambda: None
        self._playback: Playback | None = None
        self._outside_tasks = Caller("")
        self._files: set[Path] = set()
        self._guards: dict[Guard, int] = {}  # Those of the current test, each with the violations that it has told of.
        self._outer = Session.current
        self.sandbox: Sandbox = self._outer.sandbox if self._outer else self._new_sandbox()
        self.modules = ProjectModules(project, self.sandbox.airflow, self.sandbox.lookups, self._guard_parse)
        self.parser = DagParser(project, self.sandbox.airflow, self.modules, self.sandbox.lookups)
        self._store = DagStore(self.sandbox.airflow, self.parser)
        self._take_over()

    def _new_sandbox(self) -> Sandbox:
        guard_parse, dag_test = (lambda *a: Session.current._guard_parse(*a)), (lambda *a: Session.current.dag_test(*a))
        return Sandbox(self.project.env, guard_parse, dag_test)

    def _take_over(self) -> None:
        self.sandbox.home.apply(self.project, fixture_env(self.project))
        sys.meta_path[:] = [finder for finder in sys.meta_path if not isinstance(finder, ProjectModules)]
        sys.meta_path.insert(sys.meta_path.index(importlib.machinery.PathFinder), self.modules)
        Session.current = self

    def stop(self) -> None:
        """Give the process back to the session that was there before, if any."""
        if self._outer:
            self.modules.forget_all()
            self._outer._take_over()

    @contextmanager
    def test(self) -> Iterator[None]:
        """One test. What it does to the database, the services and parsed modules is undone after it."""
        self.sandbox.home.apply(self.project, fixture_env(self.project))
        if not self._outer or not self._outer.runs:  # What a test around this one has run is not to be kept.
            self.sandbox.database.keep()
        self.modules.begin_test()
        self._guards = {}
        self.parser.parsed.clear()
        self.runs, self.scrubber, self.asked, self._files = [], Scrubber(), {}, set()
        try:
            with self.sandbox.lookups.noted(self.asked):
                yield
        finally:
            self._store = DagStore(self.sandbox.airflow, self.parser)
            self.sandbox.reset()
            self.modules.end_test()
        if late := [each for guard, known in self._guards.items() for each in guard.violations[known:]]:
            raise Unsound("\n\n".join(["Something that DAG code left running was stopped.", *late]))

    @property
    def files_used(self) -> set[Path]:
        return self._files | {file for path in self.parser.parsed for file in closure(path, self.project.import_roots)}

    def warm_up(self) -> None:
        """Import and compile what every run needs, with a DAG of our own."""
        with self.test():
            self.run_dag(self.sandbox.airflow.sample_dag(), Options())
        gc.freeze()

    def load_dag(self, dag_id: str, variables: Any = None, connections: Any = None) -> Any:
        with self._given(dag_id, Options(variables=variables, connections=connections, check=False)):
            return self.parser.find(dag_id)

    def service(self, conn_id: str) -> Any:
        """The stand-in for a connection."""
        if str(conn_id).lower() not in self.sandbox.services.surroundings.connections:
            self.sandbox.meet_connections(self.project)
        return self.sandbox.services.open(conn_id)

    @property
    def dags_run(self) -> list[Any]:
        """Those of which the current test has made a run."""
        return [run.dag for run in self._store.latest.values()]

    def dags_in(self, path: Path, options: Options) -> list[Any]:
        with self._given(None, options):
            if (parsed := self.parser.parse(path, force=True)).error:
                raise BrokenDag(self.parser.describe_failure(parsed))
            return parsed.dags

    def dag_bag(self) -> Any:
        self._files.add(self.project.dags)
        return self.parser.whole_folder()

    def shapes(self) -> list[DagShape]:
        return [shape(dag, self.project) for _, dag in sorted(self.dag_bag().dags.items())]

    def run_dag(self, dag: Any, options: Options, *, only: str | None = None) -> Run:
        return self._call("task" if only else "run", [dag], options, lambda runner: runner.run(dag, only, None))[0][0]

    def run_span(self, dags: Any, start: Moment, end: Moment, options: Options) -> list[Run]:
        if not (dags := list(dags) if isinstance(dags, list | tuple | set) else [dags]):
            raise DagtestError("run_span takes a DAG or a list of them, and this list is empty.")
        return self._call("span", dags, options, lambda runner: runner.span(dags, start, end))[0]

    def run_backfill(self, dag: Any, start: Moment, end: Moment, options: Options) -> list[Run]:
        return self._call("span", [dag], options, lambda runner: runner.backfill(dag, start, end))[0]

    def _clear(self, dags: list[Any], options: Options, run: TrackedRun, task_ids: tuple[str, ...]) -> Run:
        options = replace(options, at=None)  # Those moments have passed.
        [again], _ = self._play("clear", dags, lambda runner: runner.clear(run, task_ids), options)
        return checked([again], options)[0]

    def dag_test(self, dag: Any, given: dict[str, Any]) -> Any:
        """A test's own `dag.test()`: a manual run, now. As in Airflow, a failed run is returned and not raised."""
        date = given.pop("logical_date", None) or given.pop("execution_date", None)
        pattern = given.pop("mark_success_pattern", None)
        now = given.pop("run_after", None) or datetime.now(UTC)
        stubs = {task_id: None for task_id in dag.task_dict if pattern and re.fullmatch(pattern, task_id)}
        date, conf = date if isinstance(date, datetime) else now, given.pop("run_conf", None)
        options = Options(conf=conf, logical_date=date, manual=True, now=now, stubs=stubs, check=False)
        paths = {name: path for name, path in given.items() if name.endswith("_path")}
        return self._call("run", [dag], options, lambda runner: runner.run(dag, None, paths))[1]

    def _call(self, kind: str, dags: list[Any], options: Options, work: Work) -> Played:
        return self.intercept(Call(kind, options, partial(self._play, kind, dags, work)))

    def _play(self, kind: str, dags: list[Any], work: Work, options: Options) -> Played:
        """Timetables and XCom backends are DAG code too, so all is guarded."""
        refuse_frozen_time()
        if self._playback:
            raise DagtestError("A run cannot start while a DAG is being parsed or run. Is a `__main__` guard missing?")
        for dag in (dag for dag in dags if not isinstance(dag, str) and not is_a(dag, "DAG")):
            raise DagtestError(f"A run takes a DAG's id or a DAG, not {dag!r}. Call a `@dag` function to get one.")
        dag_id = getattr(dags[0], "dag_id", dags[0])
        # Only a single run is ever recorded.
        given = options if kind in ("run", "task") else replace(options, check=False)
        with self._given(dag_id, given, kind == "clear") as playback, logs.captured():
            self.sandbox.startup.verify()
            workspace = Workspace(self.project, self.sandbox, self.modules, self.parser, self._store)
            runner = Runner(workspace, playback, options, self._outside_tasks, len(self.runs), self.progress)
            violations: list[str] = []
            try:
                with self._guarded(playback, runner.caller, violations):
                    runs = [run.result for run in work(runner)]
            except DagtestError as error:
                # What the guard has stopped is the likelier cause of a run that cannot move.
                raised = Unsound if violations else type(error)
                raise raised("\n\n".join([*violations, self.scrubber.text(str(error))])) from None
            for each in runner.runs:
                each.result.play_again = briefly(partial(self._clear, dags, options, each))
            for first in runs[:1]:
                first.requests[:0], first.unused_replies = self._outside_tasks.requests, playback.unused()
                first.effects[:0] = self._outside_tasks.effects
            led_to = {id(each) for run in runs for each in run.triggered}
            self.runs += [run for run in runs if id(run) not in led_to]
            # An alert that breaks must not hide the failure that it was to tell of.
            tasks = (task for run in runner.runs for task in run.all_tasks())
            own_failure = failure_text(*runs) if any(t.state == "failed" and not t.stopped_by for t in tasks) else None
            if violations:
                unused = None if own_failure or not runs else runs[0].unused_note
                raise Unsound("\n\n".join(filter(None, [own_failure, *violations, unused])))
            if runner.executor and (errors := runner.executor.callback_errors):
                raise RunFailed("\n\n".join(filter(None, [own_failure, self.scrubber.text(str(errors[0]))])))
            return runs, runner.dag_run

    @contextmanager
    def _given(self, dag_id: str | None, options: Options, is_clear: bool = False) -> Iterator[Playback]:
        """The variables, the connections and the recording that `options` ask for."""
        recording = dag_id and self.library.will_record(dag_id, options.recording, may_record=options.may_record)
        shell = self.sandbox.home.from_shell(VARIABLE, CONNECTION) if recording or self.live else {}
        given, fixtures = given_env(options.variables, options.connections), dict(os.environ) if recording else {}
        if not is_clear:  # What the run did to its variables stays.
            self.sandbox.lookups.forget_changes(given)
        with laid_over(shell | given), self.sandbox.lookups.noted({}) as seen:
            self._learn_secrets()
            self._outside_tasks = Caller("code outside the DAG's tasks")
            if self.live and not recording:
                self._playback = Playback(self.scrubber, live=True)
            elif dag_id:
                self._playback = self.library.open(dag_id, options.recording, self.scrubber, options.may_record)
                self._files.add(self.project.fixtures / "http" / dag_id)
            try:
                yield self._playback or Playback(self.scrubber)
            finally:
                self._playback = None
        if recording:
            used = {name: shell[name] for name in {each.env_name for each in seen} & (shell.keys() - given.keys())}
            for difference in self.library.differences(fixtures, used):
                self.library.announce(difference)

    @contextmanager
    def _guarded(self, playback: Playback, caller: Callable[[], Caller], violations: list[str]) -> Iterator[None]:
        guard = Guard(playback.mode, self.scrubber, self.project, caller)
        self.sandbox.services.http.playbacks[guard] = playback
        try:
            with guard:
                yield
        finally:
            violations += guard.violations
            self._guards[guard] = len(violations)

    @contextmanager
    def _guard_parse(self, path: Path) -> Iterator[list[Request]]:
        """With no run, the file gets the default recording of a DAG that it names."""
        if not (playback := self._playback):
            self._learn_secrets()
            playback = self.library.open(self.library.dag_named_in(path), None, self.scrubber)
        caller = Caller(f"parsing {self.project.relative(path)}")
        violations: list[str] = []
        is_barred = since(3) and path.is_relative_to(self.project.dags)
        try:
            with (
                self._guarded(playback, lambda: caller, violations),
                swapped(self.sandbox.database, is_barred=lambda: is_barred),
            ):
                yield caller.requests
            self.after_parse()
        finally:
            self._outside_tasks.requests += caller.requests
            if violations:
                raise DagtestError("\n\n".join(violations))

    def _learn_secrets(self) -> None:
        self.scrubber.learn_environ(os.environ)
        if (database := self.sandbox.database).filled:  # A test may have stored connections of its own.
            names = ("conn_type", "host", "schema", "login", "password", "extra")
            for conn_id, *values in database.own.execute(f"SELECT conn_id, {', '.join(names)} FROM connection"):
                self.scrubber.learn_connection(json.dumps(dict(zip(names, values, strict=True))), conn_id)
