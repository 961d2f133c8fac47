"""All that can be learned from one DAG file by itself."""

import ast
import os
import re
import traceback
from collections import Counter
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any, TypeGuard

from dagtest.adapter.checking import assets, cron_lines_that_never_come, note_dag_factory_errors
from dagtest.adapter.lookups import Lookup
from dagtest.adapter.names import is_a
from dagtest.adapter.snapshot import snapshot
from dagtest.adapter.structure import arguments, shape
from dagtest.checks import deployment, stability
from dagtest.checks.findings import MADE_UP, DagFacts, FileResult, Finding, Reference, line_of, source_of
from dagtest.checks.importing import Import, own_frames
from dagtest.checks.placeholders import Placeholders, connection_type
from dagtest.checks.templates import TemplateCheck
from dagtest.errors import DagtestError, did_you_mean
from dagtest.fixtures.values import fixture_env, fixture_pools
from dagtest.imports import closure
from dagtest.parsing.parser import ParsedFile
from dagtest.session.session import Session

_STOPPED_WRITE = re.compile(r"parsing (.+?) tried to (?!reach)([a-z ]+ (/.*?)(?: through a child process)?), and was")
_MEANT_FOR_DAG_FACTORY = re.compile(
    r"""[ \t{]["']?(tasks|task_groups)["']? *:|\b(operator|decorator)["']? *: *\S+\.\w"""
)


class FileCheck:
    def __init__(self, session: Session, path: Path, of_plugins: Iterable[str] = ()) -> None:
        self._session, self._path, self._source = session, path, source_of(path)
        self._airflow = session.sandbox.airflow
        self._result = FileResult(session.project.relative(path))
        self._needed: set[Lookup] = set()
        for violation in of_plugins:
            self._add_violation(violation, None, "")

    def run(self, *, thorough: bool) -> FileResult:
        """Unless `thorough`, only as far as it takes to tell whether the DAGs are the same as in another parse."""
        if not self._airflow.might_contain_dag(self._path):
            return self._run_passed_over() if thorough else self._result
        with note_dag_factory_errors.apply(logged := list[Any]()):
            parsed = self._parse()
        self._result.imported = not parsed.error
        self._explain(parsed)
        self._explain_yaml(logged, parsed)
        for dag in parsed.dags:
            self._session.scrubber.names |= {dag.dag_id, *dag.task_dict, self._result.file}
            self._result.tags[dag.dag_id] = [*map(str, dag.tags or ())]
            try:
                serialized = self._airflow.serialize(dag, validate=thorough)
                self._result.serialized[dag.dag_id] = stability.comparable(serialized)
            except Exception as error:
                cause = f"DAG {dag.dag_id!r} does not serialize: {str(error).strip()[:500]}"
                self._add("serialization", line_of(self._source, dag.dag_id), cause, dag_id=dag.dag_id)
                self._result.imported = False
            else:
                self._result.snapshots |= {} if self._result.guessed else {dag.dag_id: snapshot(dag)}
                if thorough:
                    self._examine_tasks(dag)
                    self._examine_scheduling(dag)
        if thorough:
            self._read_source()
            self._note_fixtures(parsed.missing)
        return self._result

    def _run_passed_over(self) -> FileResult:
        parsed, session, path = self._parse(), self._session, self._path.resolve()
        if not parsed.dags and not parsed.error:
            return self._result
        is_helper = any(path in closure(file, session.project.import_roots) for file in session.parser.dag_files())
        # Airflow does see a DAG that registers itself while a DAG file imports this one.
        record = session.modules.records.get(path)
        seen = {dag.dag_id for dag in record.dags} if record and is_helper else set()
        self._result.passed_over = [dag.dag_id for dag in parsed.dags if dag.dag_id not in seen]
        if parsed.error and not is_helper:
            cause = "This file seems to make a DAG, but Airflow's safe mode passes over it. Nor does it import:\n"
            name = "note" if self._import.blames_a_placeholder else "safe-mode"
            self._add(name, None, cause + parsed.error)
        return self._result

    def _add(self, name: str, line: int | None, cause: str, fix: str = "", **more: Any) -> None:
        root, home = f"{self._session.project.root}/", str(self._session.sandbox.home.path)
        cause, gist = (
            self._session.scrubber.text(text.replace(root, "").replace(home, "$AIRFLOW_HOME"))
            for text in (cause, more.pop("gist", ""))
        )
        finding = Finding(name, self._result.file, line, cause, fix, gist=gist, **more)
        (self._result.notes if name == "note" else self._result.findings).append(finding)

    def _parse(self) -> ParsedFile:
        self._import = Import(self._session, self._path)
        self._result.guessed = self._import.made_up
        self._needed |= self._import.made_up.keys()
        if record := self._session.modules.records.get(self._path.resolve()):
            readers = {file for each in self._session.modules.used_by(record) for file in each.clock_readers}
            self._result.clock_readers = sorted(map(self._session.project.relative, readers))
        return self._import.parsed

    def _explain(self, parsed: ParsedFile) -> None:
        error, text = parsed.exception, parsed.error or ""
        frames = [(Path(file).resolve(), line) for each in _chain(error) for file, line in own_frames(each)[::-1]]
        line = next((line for file, line in frames if file == self._path.resolve()), None)
        origin = self._session.project.relative(frames[0][0]) if frames else ""
        if (record := self._session.modules.records.get(self._path.resolve())) and record.requested:
            self._add("network", None, "Importing this file uses the network: it makes an HTTP request.")
        every = {id(dag): dag.dag_id for dag in (*parsed.dags, *(record.dags if record else ()))}
        made = Counter(every.values())
        for dag_id in sorted({dag.dag_id for dag in parsed.dags if made[dag.dag_id] > 1}):
            cause = f"Duplicate DAG id {dag_id!r}: this file makes {made[dag_id]} DAGs with it."
            self._add("duplicate-id", line_of(self._source, dag_id), cause, dag_id=dag_id)
        if not text or text.startswith("AirflowDagDuplicatedIdException"):
            return
        last = "".join(traceback.format_exception_only(error)[-1 * isinstance(error, SyntaxError) :]) if error else text
        gist = re.sub(r" at 0x\w+| \(/\S*\)|[ :]line \d+", "", last.strip().partition("\n")[0])
        if self._import.blames_a_placeholder:
            names = ", ".join(sorted(repr(each.key) for each in self._needed)) or "a placeholder"
            self._add("note", line, f"This file was not checked: it needs a fixture for {names} to import. {gist}")
        elif isinstance(error, DagtestError) and text.startswith("parsing "):
            self._add_violation(text, line, origin)
        elif isinstance(error, SystemExit):
            is_certain = not self._result.guessed and "environ" not in self._source
            self._add("exit", line, f"Importing this file exits, with {error.code!r}.", is_certain=is_certain)
        elif any(is_a(each, "AirflowTaskTimeout") for each in _chain(error)):
            limit = self._airflow.import_timeout(self._path)
            self._add("hang", line, f"Importing this file timed out: it hangs for over {limit:g} s.")
        elif cycle := re.search(r"Cycle detected.*?(\S+)$", text, re.MULTILINE):
            self._add("cycle", line_of(self._source, cycle[1]), cycle[0], is_certain=True)
        else:
            project = self._session.project
            is_off_path = isinstance(error, ModuleNotFoundError) and deployment.is_off_path(error.name or "", project)
            is_certain = self._import.is_certain()
            origin = "*" if isinstance(error, ImportError) and not is_certain else origin  # It lacks a package.
            more = {"origin": origin, "gist": gist, "is_certain": is_certain}
            self._add("import-error", line, text, deployment.FIX * is_off_path, **more)

    def _add_violation(self, text: str, line: int | None, origin: str) -> None:
        parsed = re.split(" tried to | made a |:", text.removeprefix("parsing "))[0]
        who, origin = ("this file", origin) if parsed == self._result.file else (parsed, parsed)
        if write := _STOPPED_WRITE.match(text):
            line, gist = line or line_of(self._source, write[3]), re.sub(r"\d+", "0", f"It tries to {write[2]}.")
            self._add("write", line, f"Importing {who} tries to {write[2]}.", origin=origin, gist=gist)
        else:
            address = "".join(next(iter(re.findall(r"tried to reach (\S+?),? |\n  ([A-Z]+ \S+)", text)), text))
            host = re.sub(r"^.*://|[:/].*", "", address)
            cause, line = f"Importing {who} uses the network: {address}", line or line_of(self._source, host)
            self._add("network", line, cause, origin=origin, gist=f"It reaches {host}.")

    def _explain_yaml(self, logged: list[Any], parsed: ParsedFile) -> None:
        for record in logged:
            error = record.exc_info[1] if record.exc_info else None
            why = "".join(traceback.format_exception_only(error)).strip() if error else ""
            files = [Path(each) for each in record.args or () if str(each).endswith((".yml", ".yaml"))]
            # It tries every YAML file in the folder, such as dbt's.
            if all(_MEANT_FOR_DAG_FACTORY.search(file.read_text(errors="replace")) for file in files if file.is_file()):
                cause = f"dag-factory only logs this: {record.getMessage()}\n{why}"
                name = "note" if any(each.key in why for each in parsed.missing) else "import-error"
                fix = "Mend the YAML file. Airflow shows neither its DAGs nor an error." * (name != "note")
                self._add(name, None, cause, fix)

    def _examine_scheduling(self, dag: Any) -> None:
        for cron in cron_lines_that_never_come(dag):
            cause = f"DAG {dag.dag_id!r} has the cron line {cron!r}, and no such day ever comes."
            self._add("schedule", line_of(self._source, dag.dag_id, cron), cause, dag_id=dag.dag_id)
        listed = fixture_pools(self._session.project)
        for pool, task_id in {task.pool: task.task_id for task in reversed(dag.tasks) if listed}.items():
            if pool not in (*listed, "default_pool", None) and MADE_UP not in str(pool):
                cause = f"Task {task_id!r} of DAG {dag.dag_id!r} never gets a slot: the project has no pool {pool!r}."
                fix = f"Add it to the project's pools, or correct the name. {did_you_mean(str(pool), listed)}"
                self._add("pool", line_of(self._source, dag.dag_id, str(pool)), cause, fix, dag_id=dag.dag_id)

    def _examine_tasks(self, dag: Any) -> None:
        self._result.dags.append(facts := DagFacts(shape(dag, self._session.project), [*dag.task_group_dict]))
        facts.assets = assets(dag)
        # With a made-up number or JSON value, tasks and params may be missing that the real one would give.
        guessed = (value for each, value in self._result.guessed.items() if each.kind == "variable")
        trusted = all(isinstance(value, str) and MADE_UP in value for value in guessed)
        templates = TemplateCheck(dag, self._airflow)
        faults: dict[tuple[str, str, str], list[tuple[str, tuple[str, str]]]] = {}
        for task_id, task in [*dag.task_dict.items(), ("", dag)]:
            where = (dag.dag_id, task_id.rpartition(".")[2])
            for text, cause, fix in templates.faults(task):
                if trusted and not (self._result.guessed and re.search(f"{MADE_UP}|template file", cause)):
                    faults.setdefault((text, cause, fix), []).append((task_id, where))
            for reference in dict.fromkeys([*templates.references, *(_operator_references(task) if task_id else [])]):
                if trusted and MADE_UP not in repr(reference):
                    line = line_of(self._source, *where, reference.member or reference.dag_id)
                    facts.references.append((task_id, reference, line))
            templates.references.clear()
            for name, conn_id in (arguments(task) if task_id else {}).items():
                if name.endswith("conn_id") and _is_literal(conn_id):
                    templates.connections.add(conn_id)
                    module = getattr(task, "operator_class", type(task)).__module__.partition("airflow.providers.")[2]
                    self._result.connection_types[conn_id] = connection_type(name, *[module] * (name == "conn_id"))
        for (text, cause, fix), [(task_id, where), *more] in faults.items():
            who = f"Task {task_id!r}{f' (and {len(more)} more)' if more else ''} of " * bool(task_id)
            who += f"DAG {dag.dag_id!r}"
            about = {"dag_id": dag.dag_id, "gist": f"DAG {dag.dag_id!r} {cause}", "times": 1 + len(more)}
            self._add("template", line_of(self._source, *where, text), f"{who} {cause}", fix, **about)
        self._needed |= {Lookup("variable", key) for key in templates.variables}
        self._needed |= {Lookup("connection", key) for key in templates.connections}

    def _read_source(self) -> None:
        """Find sets, and what the tasks' own code will import and look up."""
        late = deployment.late_imports(self._source, self._session.project) if self._result.imported else []
        for line, module in late:
            self._add("import-error", line, f"A task that imports {module!r} fails in a deployment.", deployment.FIX)
        if not self._result.imported or not re.search(r"Variable|conn|Hook|set\(|(?<![{])\{[^{:]*\}", self._source):
            return
        for node in ast.walk(ast.parse(self._path.read_bytes())):
            match node:
                case ast.Set() | ast.SetComp() | ast.Call(func=ast.Name(id="set" | "frozenset")):
                    self._result.uses_sets = True
        asked = Placeholders([self._path] * bool(re.search("Variable|conn|Hook", self._source)))
        self._needed |= {Lookup("variable", key) for key in asked.shapes}
        self._needed |= {Lookup("connection", key) for key in asked.connections}

    def _note_fixtures(self, looked_up: list[Lookup]) -> None:
        result, project = self._result, self._session.project
        for each in sorted({*self._needed, *looked_up}):
            if MADE_UP not in each.key and (each.env_name not in os.environ or each in result.guessed):
                if each in self._needed:
                    (result.variables if each.kind == "variable" else result.connections).add(each.key)
                file = project.relative(project.fixtures / f"{each.kind}s.yaml")
                file += " with a value that suits this file" * (each.env_name in fixture_env(project))
                self._add("note", line_of(self._source, each.key), f"The {each.kind} {each.key!r} is not in {file}.")


def _operator_references(task: Any) -> Iterator[Reference]:
    given = arguments(task)
    if is_a(task, "TriggerDagRunOperator") and _is_literal(dag_id := given.get("trigger_dag_id")):
        yield Reference("trigger_dag_id", dag_id)
    if is_a(task, "ExternalTaskSensor", "ExternalTaskMarker") and _is_literal(dag_id := given.get("external_dag_id")):
        task_ids = given.get("external_task_ids")
        task_ids = task_ids if isinstance(task_ids, list | tuple | set) else [given.get("external_task_id")]
        members = [Reference("external_task_id", dag_id, each) for each in task_ids if _is_literal(each)]
        if _is_literal(group := given.get("external_task_group_id")):
            members.append(Reference("external_task_group_id", dag_id, group))
        yield from members or [Reference("external_dag_id", dag_id)]


def _is_literal(value: object) -> TypeGuard[str]:
    return isinstance(value, str) and bool(value) and "{" not in value


def _chain(error: BaseException | None) -> Iterator[BaseException]:
    while error:
        yield error
        error = error.__context__
