"""`dagtest init`: works out what a DAG repository lacks, and writes it."""

import json
import os
import re
import sys
import zlib
from collections import Counter
from collections.abc import Iterator
from dataclasses import replace
from importlib import metadata
from pathlib import Path
from typing import Any

import yaml

from dagtest.checks import check_project
from dagtest.checks.findings import CheckResult
from dagtest.checks.placeholders import TEXT, Placeholders
from dagtest.cli.scaffold import module_name, template, write, write_dag
from dagtest.errors import DagtestError
from dagtest.fixtures.values import CONNECTION, VARIABLE, fixture_env
from dagtest.project import Project, pytest_settings
from dagtest.results import DagShape
from dagtest.versions import warn_if_untested

_DEFINES_DAG = re.compile(rb"\bDAG\(|@dag\b")
_TEMPLATE_SUFFIXES = (".sql", ".hql", ".sh", ".j2", ".jinja", ".yaml", ".yml")
# Some Airflow releases install newer versions of the last four than they work with.
_PINNED = re.compile(r"apache[-_]airflow.*|cadwyn|cryptography|fastapi|svcs", re.IGNORECASE)
_HEADER = "# Placeholders. Give each a value that suits the tests, and never a real secret.\n"


def main(dags: Path | None) -> int:
    warn_if_untested()
    project = _settle(Path.cwd(), dags)
    steps: list[str] = []
    result = _write_fixtures(project, steps)
    _write_tests(project, result)
    write(project, project.root / "requirements-dagtest.txt", _requirements(project, steps))
    write(project, project.root / "noxfile.py", template("noxfile"))
    workflow = template("workflow", python=f"{sys.version_info.major}.{sys.version_info.minor}")
    write(project, project.root / ".github" / "workflows" / "dagtest.yml", workflow)
    if result.findings:
        steps.append(f"Mend what `dagtest check` finds ({len(result.findings)} now). pytest fails until then.")
    dag_id = next((shape.dag_id for file in result.files for shape in file.shapes), "DAG_ID")
    steps += ["Run `pytest`.", f"Try `dagtest run {dag_id}`, or start a DAG with `dagtest new NAME`."]
    print("\nNext:", *(f"{number}. {step}" for number, step in enumerate(steps, 1)), sep="\n")
    return 0


def _sources(folder: Path, suffixes: tuple[str, ...] = (".py",)) -> Iterator[Path]:
    for parent, folders, names in os.walk(folder):
        if "pyvenv.cfg" in names or "conda-meta" in folders:
            folders.clear()
            continue
        folders[:] = sorted(name for name in folders if name[0] != "." and name not in ("node_modules", "logs"))
        yield from filter(Path.is_file, (Path(parent, name) for name in sorted(names) if name.endswith(suffixes)))


def _settle(folder: Path, dags: Path | None) -> Project:
    """Finds the dags folder, and writes the settings that lead pytest to it."""
    found = Project.find(folder)
    project = found or Project.from_settings(folder, {})
    outside_tests = [path for path in _sources(project.root) if "tests" not in path.relative_to(project.root).parts]
    dag_files = {path for path in outside_tests if _DEFINES_DAG.search(path.read_bytes())}
    if dags and not dags.is_dir():
        raise DagtestError(f"{dags} is not a folder.")
    if not dags and not found and dag_files:
        inside = {each for path in dag_files for each in path.parents if project.root in each.parents}
        named = {each for each in inside if each.name == "dags"}
        dags = Path(os.path.commonpath(named or [path.parent for path in dag_files]))
    wanted = replace(project, dags=dags.resolve()) if dags else project
    setting = f"dagtest_dags = {os.path.relpath(wanted.dags, project.root)}"
    if pytest_settings(project.root) is None:
        tests_elsewhere = any(re.fullmatch(r"test_.*|.*_test", path.stem) for path in set(outside_tests) - dag_files)
        testpaths = "" if tests_elsewhere else "testpaths = tests\n"
        write(project, project.root / "pytest.ini", f"[pytest]\n{setting}\n{testpaths}")
    elif wanted != project:
        raise DagtestError(f"init changes no file. Add `{setting}` to your pytest settings, and run it again.")
    if not any(_sources(wanted.dags, (".py", ".zip"))):  # The checks fail on a folder with nothing to check.
        write_dag(wanted, "hello", body='return "done"')
    return wanted


def _write_fixtures(project: Project, steps: list[str]) -> CheckResult:
    """Writes placeholders, and gives back what the checks find with them."""
    before, known = check_project(project), fixture_env(project)
    folders = (project.dags, project.plugins, project.root / "include")
    asked = Placeholders(path for folder in folders for path in _sources(folder, (".py", *_TEMPLATE_SUFFIXES)))
    variables = dict.fromkeys(before.variables, TEXT) | asked.variables
    # Where the checks found a value with which a file imports, that beats one read from the source.
    proven = {key: text for file in before.files if file.imported for key, text in file.guessed.items()}
    for name, value in variables.items():
        text = proven.get(VARIABLE + name.upper())
        if text and (value == TEXT or (isinstance(value, dict) and "{" in text)):
            variables[name] = json.loads(text) if "{" in text else text
    connections = {conn_id: asked.connection(conn_id) for conn_id in (*before.connections, *asked.connection_types)}
    written = {}
    for kind, prefix, values in (("variables", VARIABLE, variables), ("connections", CONNECTION, connections)):
        names = {prefix + name.upper(): name for name in sorted(values) if "=" not in name}
        missing = {name: values[name] for key, name in names.items() if key not in known}
        if not (path := project.fixtures / f"{kind}.yaml").exists():
            write(project, path, _fixture_text(missing))
            written[kind] = missing
            steps += [f"Replace the placeholders in {project.relative(path)}."] if missing else []
        elif needed := [name for name, value in missing.items() if value is not None]:
            steps.append(f"Add to {project.relative(path)}: {', '.join(needed)}.")
    if not written or not any(file.variables or file.connections for file in before.files):
        return before
    # A file may need more than a placeholder to import. With no fixture at all, the checks only note that.
    after = check_project(project)
    failing = {finding.file for finding in after.findings} - {finding.file for finding in before.findings}
    for kind, values in written.items():
        asked_there = {name for file in before.files if file.file in failing for name in getattr(file, kind)}
        if unfit := sorted(asked_there & values.keys()):
            (project.fixtures / f"{kind}.yaml").write_text(_fixture_text(values | dict.fromkeys(unfit)), "utf-8")
            steps.append(f"Give {', '.join(unfit)} a value that the DAG can import with, and run init again.")
    return check_project(project) if failing else after


def _fixture_text(values: dict[str, Any]) -> str:
    def entry(name: str, value: Any) -> str:
        value = json.loads(json.dumps(TEXT if value is None else value, default=str))
        return yaml.safe_dump({name: value}, allow_unicode=True, sort_keys=False, width=sys.maxsize)

    return _HEADER + "".join(("# " if value is None else "") + entry(name, value) for name, value in values.items())


def _write_tests(project: Project, result: CheckResult) -> None:
    folder = project.root / "tests" / "structure"
    write(project, folder / "test_dagtest_checks.py", template("checks"))
    # Made-up values may give a DAG other tasks than it will have with fixtures.
    shapes = [shape for file in result.files if not file.guessed for shape in file.shapes]
    uses = Counter(module_name(shape.dag_id) for shape in shapes)
    elsewhere = (path for path in _sources(folder.parent) if path.parent != folder)
    uses.update(path.stem[5:-10] for path in elsewhere if path.match("test_*_structure.py"))
    for shape in shapes:
        name = module_name(shape.dag_id)[:200]
        suffix = f"_{zlib.crc32(shape.dag_id.encode()):08x}" if uses[name] > 1 else ""
        write(project, folder / f"test_{name}{suffix}_structure.py", _structure_test(shape))


def _structure_test(shape: DagShape) -> str:
    def literal(value: object) -> str:
        return json.dumps(value, ensure_ascii=False)

    edges = (f"        {literal(name)}: {literal(sorted(task.downstream))},\n" for name, task in shape.tasks.items())
    return template("structure", dag_id=literal(shape.dag_id), edges="".join(edges))


def _requirements(project: Project, steps: list[str]) -> str:
    """What makes another machine like this one. dagtest is named by its address, as it is in no registry."""
    origin = json.loads(metadata.distribution("dagtest").read_text("direct_url.json") or "{}")
    url, vcs = origin.get("url", "file:///path/to/dagtest.whl"), origin.get("vcs_info")
    url = f"{vcs['vcs']}+{url}@{vcs['commit_id']}" if vcs else url
    if "file://" in url and not (project.root / "requirements-dagtest.txt").exists():
        steps.append("In requirements-dagtest.txt, give dagtest an address that CI can reach.")
    usual = ("requirements.txt", "requirements/requirements.txt")
    own = [f"-r {name}" for name in usual if (project.root / name).is_file()]
    pins = {f"{each.name}=={each.version}" for each in metadata.distributions() if _PINNED.fullmatch(each.name or "")}
    heading = "# What nox and CI install. Keep it in step with the deployment."
    return "\n".join([heading, *own, *sorted(pins), f"dagtest @ {url}", ""])
