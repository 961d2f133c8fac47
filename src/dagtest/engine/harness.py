"""The harness: what the pytest fixtures and the commands call."""

import functools
import gc
import importlib.machinery
import json
import os
import re
import sys
from collections.abc import Iterator, Mapping
from contextlib import AbstractContextManager, contextmanager, nullcontext
from datetime import UTC, datetime
from pathlib import Path
from typing import Any, ClassVar

from dagtest.engine import binding, logs, versions
from dagtest.engine.catalog import Catalog
from dagtest.engine.loader import Loader, divert_dag_bags
from dagtest.engine.lookups import Lookups, Seen
from dagtest.engine.modules import Modules
from dagtest.engine.options import Options
from dagtest.engine.structure import shape
from dagtest.errors import BrokenDag, DagtestError
from dagtest.imports import closure
from dagtest.project import Project
from dagtest.recording.library import Library, Tape
from dagtest.recording.scrub import Scrubber
from dagtest.results import DagShape, Request, Run
from dagtest.sandbox import traffic
from dagtest.sandbox.clock import refuse_frozen_time
from dagtest.sandbox.database import MemoryDatabase
from dagtest.sandbox.environment import CONNECTION, VARIABLE, Environment, laid_over
from dagtest.sandbox.template import load_template
from dagtest.sandbox.values import fixture_env, given_env


class Harness:
    """For one project. The environment and the database are the process's, since Airflow binds to them for good."""

    current: ClassVar["Harness | None"] = None

    def __init__(self, project: Project) -> None:
        self.project = project
        self.library = Library(project.fixtures)
        self.runs: list[Run] = []
        """Those of the current test."""
        self.scrubber = Scrubber()
        self.asked: Seen = {}
        """The variables and connections that the current test has looked up."""
        self.live = False
        """Whether runs make real requests, with the shell's connections."""
        self._tape: tuple[Tape, list[Request]] | None = None
        self._files: set[Path] = set()

    def start(self) -> "Harness":
        """Sandbox this process. Airflow may be imported only after this."""
        self._outer = Harness.current
        self.environment, self.database, self._binding, self.lookups = _sandbox()
        self.environment.apply(self.project, fixture_env(self.project))
        self.modules = Modules(self.project, self.lookups, self._guard)
        self.loader = Loader(self.project, self.modules, self.lookups)
        self.catalog = Catalog(self.loader, self.database)
        self._take_over_imports()
        return self

    def _take_over_imports(self) -> None:
        sys.meta_path[:] = [finder for finder in sys.meta_path if not isinstance(finder, Modules)]
        sys.meta_path.insert(sys.meta_path.index(importlib.machinery.PathFinder), self.modules)
        Harness.current = self

    def stop(self) -> None:
        """Give the process back to the harness that was there before, if any."""
        if outer := self._outer:
            self.modules.forget_all()
            outer._take_over_imports()
            self.environment.apply(outer.project, fixture_env(outer.project))

    @contextmanager
    def test(self) -> Iterator[None]:
        """One test. What it does to the database and to parsed modules is undone after it."""
        self.environment.apply(self.project, fixture_env(self.project))
        self.database.keep()
        self.modules.begin_test()
        self.loader.parsed.clear()
        self.runs, self.scrubber, self.asked, self._files = [], Scrubber(), {}, set()
        try:
            with self.lookups.noted(self.asked):
                yield
        finally:
            self.catalog = Catalog(self.loader, self.database)
            self._binding.reset_database()
            self.modules.end_test()

    @property
    def files_used(self) -> set[Path]:
        return self._files | {file for path in self.loader.parsed for file in closure(path, self.project.import_roots)}

    def warm_up(self) -> None:
        """Do once what every run needs, with a DAG of our own."""
        from dagtest.engine.warm_up import small_dag

        with self.test():
            self.run_dag(small_dag(), Options())
        gc.freeze()

    def load_dag(
        self, dag_id: str, variables: Mapping[str, Any] | None = None, connections: Mapping[str, Any] | None = None
    ) -> Any:
        with self._given(dag_id, Options(variables=variables, connections=connections, check=False)):
            return self.loader.find(dag_id)

    def dags_in(self, path: Path, options: Options) -> list[Any]:
        with self._given(None, options):
            if (parsed := self.loader.parse(path, safe_mode=False)).error:
                raise BrokenDag(self.loader.describe_failure(parsed))
            self.loader.homes |= {dag.dag_id: path for dag in parsed.dags}
            return parsed.dags

    def dag_bag(self) -> Any:
        self._files.add(self.project.dags)
        return self.loader.whole_folder()

    def shapes(self) -> list[DagShape]:
        return [shape(dag, self.project) for _, dag in sorted(self.dag_bag().dags.items())]

    def run_dag(self, dag: Any, options: Options, *, only: str | None = None) -> Run:
        return self._run(dag, options, only=only)[0]

    def _run(self, dag: Any, options: Options, **how: Any) -> tuple[Run, Any]:
        refuse_frozen_time()
        if self._tape:
            raise DagtestError("A run cannot start while a DAG is being parsed or run. Is a `__main__` guard missing?")
        if not isinstance(dag, str) and not versions.is_a(dag, "DAG"):
            raise DagtestError(
                f"A run takes a DAG's id or a DAG, not {dag!r}. A `@dag` function gives one when it is called."
            )
        with self._given(dag if isinstance(dag, str) else dag.dag_id, options) as (tape, requests):
            self._binding.verify()
            with logs.captured():
                from dagtest.engine.runner import Runner

                return Runner(self, options, tape, requests, **how).run(dag)

    @contextmanager
    def _given(self, dag_id: str | None, options: Options) -> Iterator[tuple[Tape, list[Request]]]:
        """The variables, the connections and the recording that `options` ask for."""
        may_record = options.check and not options.fail
        recording = bool(dag_id) and self.library.will_record(dag_id or "", options.recording, may_record=may_record)
        shell = self.environment.from_shell(VARIABLE, CONNECTION) if recording or self.live else {}
        given, fixtures = given_env(options.variables, options.connections), dict(os.environ) if recording else {}
        with laid_over(shell | given), self.lookups.noted({}) as seen:
            self._learn_secrets()
            if self.live and not recording:
                tape = self.library.passthrough(self.scrubber)
            elif dag_id:
                tape = self.library.open(dag_id, options.recording, may_record=may_record, scrubber=self.scrubber)
                self._files.add(self.project.fixtures / "http" / dag_id)
            else:
                yield Tape(self.scrubber), []
                return
            self._tape = tape, []
            try:
                yield self._tape
            finally:
                self._tape = None
        if recording:
            used = {
                each.env_name: shell[each.env_name] for each in seen if each.env_name in shell.keys() - given.keys()
            }
            for difference in self.library.differences(fixtures, used):
                self.library.announce(difference)

    @contextmanager
    def _guard(self, path: Path) -> Iterator[list[Request]]:
        """The network guard around a parse. With no run, the file gets the default recording of a DAG that it names."""
        requests: list[Request] = []
        if self._tape:
            tape = self._tape[0]
        else:
            self._learn_secrets()
            tape = self.library.open(self._recorded_dag_in(path), None, may_record=False, scrubber=self.scrubber)
        caller = traffic.Caller(f"parsing {self.project.relative(path)}", None, requests)
        guard = traffic.Traffic(
            tape, scrubber=self.scrubber, allow_hosts=self.project.allow_hosts, caller=lambda: caller
        )
        try:
            with guard:
                yield requests
        finally:
            if self._tape:
                self._tape[1].extend(requests)
            if guard.violations:
                raise DagtestError("\n\n".join(guard.violations))

    def _learn_secrets(self) -> None:
        self.scrubber.learn_environ(os.environ)
        if self.database.filled:  # A test may have stored connections of its own.
            for login, password, extra in self.database.own.execute("SELECT login, password, extra FROM connection"):
                self.scrubber.learn_connection(json.dumps({"login": login, "password": password, "extra": extra}))

    def _recorded_dag_in(self, path: Path) -> str:
        folder = self.project.fixtures / "http"
        if (folder / path.stem).is_dir() or not folder.is_dir() or not path.is_file():
            return path.stem
        words = re.findall(r"[\w.-]+", path.read_text(errors="replace"))
        recorded = {each.name for each in folder.iterdir()}
        return next((word for word in words if word in recorded), path.stem)

    def plain_dag_test(self, dag: Any, given: dict[str, Any]) -> Any:
        """A test's own `dag.test()`: a manual run, now. As in Airflow, a failed run is returned and not raised."""
        date = given.pop("logical_date", None) or given.pop("execution_date", None)
        pattern = given.pop("mark_success_pattern", None)
        now = given.pop("run_after", None) or datetime.now(UTC)
        options = Options(
            conf=given.pop("run_conf", None),
            logical_date=date if isinstance(date, datetime) else now,
            manual=True,
            now=now,
            stubs={task_id: None for task_id in dag.task_dict if pattern and re.fullmatch(pattern, task_id)},
            check=False,
        )
        return self._run(
            dag, options, plain={name: value for name, value in given.items() if name.endswith("_file_path")}
        )[1]


@functools.cache
def _sandbox() -> tuple[Environment, MemoryDatabase, binding.Binding, Lookups]:
    binding.refuse_if_imported()

    def harness() -> Harness:
        assert Harness.current
        return Harness.current

    def guard(path: Path) -> AbstractContextManager[list[Request]]:
        return harness()._guard(path) if Harness.current else nullcontext([])

    environment = Environment()
    database = MemoryDatabase(lambda: load_template(harness().project.env, environment.home))
    bound = binding.Binding(environment, database, lambda dag, given: harness().plain_dag_test(dag, given))
    divert_dag_bags(guard)
    traffic.install_hooks()
    return environment, database, bound, Lookups(database)
