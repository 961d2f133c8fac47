"""All that can be learned from one DAG file by itself."""

import ast
import faulthandler
import json
import os
import re
import traceback
from collections import Counter
from collections.abc import Iterator
from functools import reduce
from pathlib import Path
from typing import Any, TypeGuard

from dagtest.adapter.checking import assets, cron_lines_that_never_come, note_dag_factory_errors
from dagtest.adapter.lookups import Lookup
from dagtest.adapter.names import is_a
from dagtest.adapter.snapshot import snapshot
from dagtest.adapter.structure import arguments, shape
from dagtest.checks import deployment, stability
from dagtest.checks.findings import MADE_UP, DagFacts, FileResult, Finding, Reference, line_of, source_of
from dagtest.checks.placeholders import Placeholders
from dagtest.checks.templates import TemplateCheck
from dagtest.errors import DagtestError, did_you_mean
from dagtest.fixtures.values import fixture_pools
from dagtest.imports import closure
from dagtest.parsing.parser import ParsedFile
from dagtest.session.session import Session

_STOPPED_WRITE = re.compile(r"parsing (.+?) tried to (?!reach)([a-z ]+ (/.*?)(?: through a child process)?), and was")
_NEVER_FROM_A_VALUE = (ImportError, NameError, SyntaxError, DagtestError)
_MEANT_FOR_DAG_FACTORY = re.compile(
    r"""[ \t{]["']?(tasks|task_groups)["']? *:|\b(operator|decorator)["']? *: *\S+\.\w"""
)


class FileCheck:
    def __init__(self, session: Session, path: Path) -> None:
        self._session, self._path, self._source = session, path, source_of(path)
        self._airflow = session.sandbox.airflow
        self._result = FileResult(session.project.relative(path))
        self._needed: set[Lookup] = set()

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
            name = "note" if self._may_be_the_guess(parsed) else "safe-mode"
            self._add(name, None, cause + parsed.error.replace(f"{session.project.root}/", ""))
        return self._result

    def _add(self, name: str, line: int | None, cause: str, fix: str = "", dag_id: str | None = None) -> None:
        finding = Finding(name, self._result.file, line, self._session.scrubber.text(cause), fix, dag_id)
        (self._result.notes if name == "note" else self._result.findings).append(finding)

    def _parse(self) -> ParsedFile:
        """A variable or connection with no fixture is made up: as text, then as a number, then as JSON."""
        for guess in self._guesses():
            while True:
                for each in self._needed:
                    text = (guess or _made_up(each.key)) if each.kind == "variable" else f"http://{MADE_UP}"
                    os.environ[each.env_name] = self._result.guessed[each.env_name] = text
                # Airflow's own limit is a signal, which C code and `except BaseException` outlast.
                limit = self._airflow.import_timeout(self._path)
                faulthandler.dump_traceback_later(limit + 5 if limit > 0 else 3600, exit=True, file=2)
                parsed = self._session.parser.parse(self._path, force=True)
                faulthandler.cancel_dump_traceback_later()
                said = f"{type(parsed.exception).__name__} {parsed.exception}"
                named = (each for each in parsed.missing if each.key in said)
                blamed = {each for each in named if each.kind[:4] in said.lower()}
                if blamed <= self._needed:
                    break
                self._needed |= blamed
            if not self._may_be_the_guess(parsed):
                break
        return parsed

    def _guesses(self) -> Iterator[str]:
        yield from ("", "1")
        tree: dict[str, Any] = {}  # With each chain of keys that the file looks up in anything.
        chains = re.findall(r"""(?:\[["'][\w-]+["']\])+""", self._source)
        for chain in sorted(chains, key=lambda chain: chain.count("["), reverse=True):
            *parents, leaf = re.findall(r"[\w-]+", chain)
            reduce(lambda node, key: node.setdefault(key, {}), parents, tree).setdefault(leaf, _made_up(leaf))
        yield json.dumps(tree)

    def _may_be_the_guess(self, parsed: ParsedFile) -> bool:
        error = parsed.exception
        return bool(self._needed) and isinstance(error, Exception) and not isinstance(error, _NEVER_FROM_A_VALUE)

    def _explain(self, parsed: ParsedFile) -> None:
        error, text = parsed.exception, parsed.error or ""
        line = next((line for each in _chain(error) for line in self._lines(each)), None)
        if (record := self._session.modules.records.get(self._path.resolve())) and record.requested:
            self._add("network", None, "Importing this file uses the network: it makes an HTTP request.")
        every = {id(dag): dag.dag_id for dag in (*parsed.dags, *(record.dags if record else ()))}
        made = Counter(every.values())
        for dag_id in sorted({dag.dag_id for dag in parsed.dags if made[dag.dag_id] > 1}):
            cause = f"Duplicate DAG id {dag_id!r}: this file makes {made[dag_id]} DAGs with it."
            self._add("duplicate-id", line_of(self._source, dag_id), cause, dag_id=dag_id)
        if not text or text.startswith("AirflowDagDuplicatedIdException"):
            return
        if self._may_be_the_guess(parsed):
            names = ", ".join(sorted(repr(each.key) for each in self._needed))
            self._add("note", line, f"This file was not checked: it needs a fixture for {names} to import.")
        elif isinstance(error, DagtestError) and (write := _STOPPED_WRITE.match(text)):
            who = "this file" if write[1] == self._result.file else write[1]
            self._add("write", line or line_of(self._source, write[3]), f"Importing {who} tries to {write[2]}.")
        elif isinstance(error, DagtestError) and text.startswith("parsing "):
            address = "".join(next(iter(re.findall(r"tried to reach (\S+?),? |\n  ([A-Z]+ \S+)", text)), text))
            host = re.sub(r"^.*://|[:/].*", "", address)
            line = line or line_of(self._source, host)
            self._add("network", line, f"Importing this file uses the network: {address}")
        elif isinstance(error, SystemExit):
            self._add("exit", line, f"Importing this file exits, with {error.code!r}.")
        elif any(is_a(each, "AirflowTaskTimeout") for each in _chain(error)):
            limit = self._airflow.import_timeout(self._path)
            self._add("hang", line, f"Importing this file timed out: it hangs for over {limit:g} s.")
        elif cycle := re.search(r"Cycle detected.*?(\S+)$", text, re.MULTILINE):
            self._add("cycle", line_of(self._source, cycle[1]), cycle[0])
        else:
            project = self._session.project
            is_off_path = isinstance(error, ModuleNotFoundError) and deployment.is_off_path(error.name or "", project)
            self._add("import-error", line, text.replace(f"{project.root}/", ""), deployment.FIX * is_off_path)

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
                self._add(name, None, cause.replace(f"{self._session.project.root}/", ""), fix)

    def _examine_scheduling(self, dag: Any) -> None:
        for cron in cron_lines_that_never_come(dag):
            cause = f"DAG {dag.dag_id!r} has the cron line {cron!r}, and no such day ever comes."
            self._add("schedule", line_of(self._source, dag.dag_id, cron), cause, dag_id=dag.dag_id)
        listed = fixture_pools(self._session.project)
        for pool, task_id in {task.pool: task.task_id for task in reversed(dag.tasks) if listed}.items():
            if pool not in (*listed, "default_pool", None) and MADE_UP not in str(pool):
                cause = f"Task {task_id!r} of DAG {dag.dag_id!r} never gets a slot: the project has no pool {pool!r}."
                fix = f"Add it to the project's pools, or correct the name. {did_you_mean(str(pool), listed)}"
                self._add("pool", line_of(self._source, dag.dag_id, str(pool)), cause, fix, dag.dag_id)

    def _lines(self, error: BaseException) -> Iterator[int | None]:
        """The lines of this file at which `error` arose, innermost first."""
        places = [(frame.f_code.co_filename, line) for frame, line in traceback.walk_tb(error.__traceback__)]
        if isinstance(error, SyntaxError):
            places.append((str(error.filename), error.lineno or 1))
        return (line for name, line in reversed(places) if Path(name).resolve() == self._path.resolve())

    def _examine_tasks(self, dag: Any) -> None:
        self._result.dags.append(facts := DagFacts(shape(dag, self._session.project), [*dag.task_group_dict]))
        facts.assets = assets(dag)
        # With a made-up number or JSON value, tasks and params may be missing that the real one would give.
        trusted = all(value.removeprefix("http://").startswith(MADE_UP) for value in self._result.guessed.values())
        templates = TemplateCheck(dag, self._airflow)
        faults: dict[tuple[str, str, str], list[tuple[str, tuple[str, str]]]] = {}
        for task_id, task in [*dag.task_dict.items(), ("", dag)]:
            where = (dag.dag_id, task_id.rpartition(".")[2])
            for text, cause, fix in templates.faults(task):
                if trusted and not (self._result.guessed and re.search(f"{MADE_UP}|template file", cause)):
                    faults.setdefault((text, cause, fix), []).append((task_id, where))
            for reference in dict.fromkeys([*templates.references, *(_operator_references(task) if task_id else [])]):
                if trusted and not (self._result.guessed and MADE_UP in repr(reference)):
                    line = line_of(self._source, *where, reference.member or reference.dag_id)
                    facts.references.append((task_id, reference, line))
            templates.references.clear()
            used = (value for name, value in (arguments(task) if task_id else {}).items() if name.endswith("conn_id"))
            templates.connections.update(filter(_is_literal, used))
        for (text, cause, fix), [(task_id, where), *more] in faults.items():
            who = f"Task {task_id!r}{f' (and {len(more)} more)' if more else ''} of " * bool(task_id)
            who += f"DAG {dag.dag_id!r}"
            self._add("template", line_of(self._source, *where, text), f"{who} {cause}", fix, dag.dag_id)
        self._needed |= {Lookup("variable", key) for key in templates.variables}
        self._needed |= {Lookup("connection", key) for key in templates.connections}

    def _read_source(self) -> None:
        """Find sets, and what the tasks' own code will import and look up."""
        late = deployment.late_imports(self._source, self._session.project) if self._result.imported else []
        for line, module in late:
            self._add("import-error", line, f"A task that imports {module!r} fails in a deployment.", deployment.FIX)
        if not self._result.imported or not re.search(r"Variable|conn|set\(|(?<![{])\{[^{:]*\}", self._source):
            return
        for node in ast.walk(ast.parse(self._path.read_bytes())):
            match node:
                case ast.Set() | ast.SetComp() | ast.Call(func=ast.Name(id="set" | "frozenset")):
                    self._result.uses_sets = True
        asked = Placeholders([self._path])
        self._needed |= {Lookup("variable", key) for key in asked.required}
        self._needed |= {Lookup("connection", key) for key in asked.connection_types}

    def _note_fixtures(self, looked_up: list[Lookup]) -> None:
        result, project = self._result, self._session.project
        for each in sorted({*self._needed, *looked_up}):
            if MADE_UP not in each.key and (each.env_name not in os.environ or each.env_name in result.guessed):
                if each in self._needed:
                    (result.variables if each.kind == "variable" else result.connections).add(each.key)
                file = project.relative(project.fixtures / f"{each.kind}s.yaml")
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


def _made_up(key: str) -> str:
    return re.sub(r"\W", "_", f"{MADE_UP}_{key}")


def _is_literal(value: object) -> TypeGuard[str]:
    return isinstance(value, str) and bool(value) and "{" not in value


def _chain(error: BaseException | None) -> Iterator[BaseException]:
    while error:
        yield error
        error = error.__context__
