"""`dagtest init`: works out what a DAG repository lacks, and writes it."""

import json
import os
import re
import shlex
import sys
import zlib
from collections import Counter
from functools import partial
from importlib import metadata
from pathlib import Path
from typing import Any

import yaml

from dagtest.adapter.lookups import Lookup
from dagtest.checks import CheckResult, check_project, snapshots, waivers
from dagtest.checks.findings import source_of
from dagtest.checks.placeholders import Placeholders, merged
from dagtest.checks.trials import Trial, try_dags
from dagtest.cli.check import show_progress
from dagtest.cli.repository import Repository, runs_plain_pytest, sources
from dagtest.cli.scaffold import module_name, template, write, write_dag
from dagtest.errors import DagtestError
from dagtest.fixtures.values import fixture_env
from dagtest.imports import closure
from dagtest.project import KNOWN_FILE, OWN_FILE, Project, own_settings, pytest_settings
from dagtest.versions import warn_if_untested

_DEFINES_DAG = re.compile(r"\bDAG\(|@dag\b")
_CODE = (".py", ".sql", ".hql", ".sh", ".j2", ".jinja", ".yaml", ".yml")
# Some Airflow releases install newer versions of the last four than they work with.
_PINNED = re.compile(r"apache[-_]airflow.*|cadwyn|cryptography|fastapi|svcs", re.IGNORECASE)
_HEADER = "# Placeholders. Give each a value that suits the tests, and never a real secret.\n"
_QUESTION = "Run the DAGs' tasks now, offline in the sandbox, to write a run test for each? [y/N] "
_USER_NAMESPACES = "      - run: sudo sysctl kernel.apparmor_restrict_unprivileged_userns=0  # For dagtest_paths.\n"
_REMEDIES = {
    r"pip install '[^']+'|needs the server's programs": r"installing the stand-in (\g<0>)",
    r"has no reply in": "recorded replies (pytest --dagtest-record)",
    r"(relation|schema|Table|Object) .* does not exist|NoSuchKey|NoSuchBucket": "tables or files in fixtures/data/",
    r"pod or a container": "nothing, for pods and containers",
    r"another DAG": "a test of both DAGs together",
    r"tried to reach|reaching": "a mock, or a test server in dagtest_allow_hosts",
    r"tried to |FileNotFound": "files, or folders in dagtest_paths",
    r"No module named '\w+'": r"installing what is missing (\g<0>)",
    r"NoneType|XComNotFound": "results in the stubs upstream",
    "": "what the test's comments say",
}


def main(dags: Path | None, run: bool | None) -> int:
    warn_if_untested()
    steps: list[str] = []
    project, tests, repository = _settle(Path.cwd(), dags, steps)
    new_fixtures = [kind for kind in ("variable", "connection") if not _fixture_file(project, kind).exists()]
    result, values = _write_fixtures(project, Placeholders(_code(project)), repository, new_fixtures, steps)
    write(project, project.root / KNOWN_FILE, waivers.known_text(waivers.todays(project, result.files)))
    print(*result.findings, sep="\n\n", end="\n\n" * bool(result.findings))
    waivers.waive(project, *result.files)
    write(project, tests / "structure" / "test_dagtest_checks.py", template("checks"))
    structures = {dag_id: each for file in result.files for dag_id, each in file.snapshots.items()}
    for dag_id, structure in structures.items():
        write(project, tests / "structure" / "snapshots" / f"{dag_id}.yaml", snapshots.text_of(structure))
    write(project, project.root / "requirements-dagtest.txt", _requirements(project, steps))
    write(project, project.root / "noxfile.py", template("noxfile"))
    python, namespaces = "{}.{}".format(*sys.version_info), _USER_NAMESPACES * bool(project.paths)
    workflow = template("workflow", python=python, user_namespaces=namespaces)
    write(project, project.root / ".github" / "workflows" / "dagtest.yml", workflow)
    tested = re.findall(r"""run_dag\(\s*["']([^"']+)""", "".join(map(source_of, sources(tests))))
    trials, untested = [], sorted(structures.keys() - tested)
    if untested and (run or (run is None and sys.stdin.isatty() and input(_QUESTION).lower().startswith("y"))):
        trials = try_dags(project, untested, partial(show_progress, text="Ran {}/{} DAGs", every=5))
        _write_run_tests(project, tests, trials, new_fixtures, values)
    elif untested:
        steps.append(f"Run `dagtest init --run` for run tests of {len(untested)} DAGs. No task has run so far.")
    if result.known:
        steps.append(f"Mend the known findings ({len(result.known)}) when you can. Only new ones fail.")
    if failing := sorted({file.file for file in result.files if file.findings}):
        steps.append(f"Mend {', '.join(failing)}. pytest fails until then.")
    if unchecked := sorted({f.file for f in result.files if not f.imported and (f.known or f.notes)} - {*failing}):
        steps.append(f"Make {len(unchecked)} more files import here, and run init again: {', '.join(unchecked[:5])}.")
    dag_id = next(iter(structures), "DAG_ID")
    steps += ["Run `pytest`.", f"Try `dagtest run {dag_id}`, or start a DAG with `dagtest new NAME`."]
    print("\nNext:", *(f"{number}. {step}" for number, step in enumerate(steps, 1)), sep="\n")
    print(*_table(trials) if trials else (), sep="\n")
    return 0


def _settle(folder: Path, dags: Path | None, steps: list[str]) -> tuple[Project, Path, Repository]:
    """Writes the settings. Gives the project, its folder of tests, and what it says of its deployment."""
    found = Project.find(folder)
    project = found or Project.from_settings(folder, {})
    root, theirs = project.root, pytest_settings(project.root)
    texts = {path: source_of(path) for path in sources(root)}
    test_files = {path for path in texts if re.search(r"^test_|_test$", path.stem) and "def test" in texts[path]}
    rest = [path for path in texts if "tests" not in path.relative_to(root).parts and path not in test_files]
    dag_files = {path for path in rest if _DEFINES_DAG.search(texts[path])}
    makers = {path.stem for path in dag_files}  # Other files may make their DAGs with a function from these.
    dag_files |= {path for path in rest if makers & {*re.findall(r"(?m)^from [\w.]*\b(\w+) import", texts[path])}}
    if dags and not dags.is_dir():
        raise DagtestError(f"{dags} is not a folder.")
    if not dags and not found and dag_files:
        inside = {each for path in dag_files for each in path.parents if root in each.parents}
        named = {each for each in inside if each.name == "dags"}
        dags = Path(os.path.commonpath(named or [path.parent for path in dag_files]))
    settings: dict[str, Any] = {"dagtest_dags": os.path.relpath(dags.resolve() if dags else project.dags, root)}
    project = Project.from_settings(root, {**(theirs or {}), **settings})
    given = own_settings(root) | dict(theirs or {})
    if Project.from_settings(root, given if (root / OWN_FILE).exists() else settings | given).dags != project.dags:
        raise DagtestError(f"init changes no file. Set dagtest_dags = {settings['dagtest_dags']}, and run it again.")
    if not any(sources(project.dags, (".py", ".zip"))):  # The checks fail on a folder with nothing to check.
        write_dag(project, "hello", body='return "done"')
    repository = Repository(project)
    settings |= {name: each for name, each in repository.settings(_code(project), dag_files, steps).items() if each}
    if theirs is None:
        with_dags = {each for path in dag_files for each in path.parents}
        own = {path for path in test_files if not path.is_relative_to(root / "tests")}
        # Those among the DAGs tend to need a network or mocks of their own. Nobody misses them unless CI runs them so.
        kept = {path for path in own if not path.is_relative_to(project.dags) or runs_plain_pytest(root)}
        if left := sorted({project.relative(path.parent) for path in own - kept}):
            steps.append(f"A plain `pytest` leaves out your tests in {', '.join(left)}. Add them to testpaths.")
        paths = ["tests", *sorted({project.relative(p if p.parent in with_dags else p.parent) for p in kept})]
        write(project, root / "pytest.ini", _ini("pytest", settings | {"testpaths": shlex.join(paths)}))
    elif new := {name: value for name, value in settings.items() if name not in given and value != "dags"}:
        write(project, root / OWN_FILE, _ini("dagtest", new))
    listed = (theirs or {}).get("testpaths", [])
    listed = listed.split() if isinstance(listed, str) else listed
    tests = "tests" if "tests" in listed else next((each for each in listed if (root / each).is_dir()), "tests")
    return Project.from_settings(root, pytest_settings(root) or {}), root / tests, repository


def _code(project: Project) -> list[Path]:
    """The DAG files and their templates, and what they import."""
    folders, roots = (project.dags, project.plugins, project.root / "include"), project.import_roots
    found = {path for each in folders for path in sources(each, _CODE) if "/tests/" not in f"/{project.relative(path)}"}
    known: dict[Path, list[Path]] = {}
    for path in (path for path in found if path.suffix == ".py" and path not in known):
        closure(path, [*roots, project.dags.parent], known)
    return sorted(found | {each.resolve() for each in known})


def _ini(section: str, settings: dict[str, Any]) -> str:
    texts = (f" {each}" if isinstance(each, str) else "\n    ".join(["", *each]) for each in settings.values())
    return "".join([f"[{section}]\n", *map("{} ={}\n".format, settings, texts)])


def _write_fixtures(
    project: Project, asked: Placeholders, repository: Repository, new: list[str], steps: list[str]
) -> tuple[CheckResult, dict[Lookup, Any]]:
    """Writes placeholders, and gives them back with what the checks find with them. None is a value left unset."""
    print("Importing the DAG files, to see what they look up.", flush=True)
    before, known = check_project(project, progress := partial(show_progress, every=10)), fixture_env(project)
    values = {Lookup("variable", name): default for name, default in asked.defaults.items()}
    values |= {Lookup("variable", name): asked.variable(name) for name in (*before.variables, *asked.shapes)}
    types = {conn_id: kind for file in before.files for conn_id, kind in file.connection_types.items() if kind}
    for conn_id in (*before.connections, *asked.connections):
        values[Lookup("connection", conn_id)] = asked.connection(conn_id, types.get(conn_id, ""))
    # A value with which a file imports beats one read from the source, and the repository's own beats both.
    for each, value in (pair for file in before.files if file.imported for pair in file.guessed.items()):
        values[each] = merged(values.get(each), value) if isinstance(value, dict) else merged(value, values.get(each))
    spelled = {each.env_name: each for each in sorted(values)}
    for each, value in repository.values():
        each = spelled.setdefault(each.env_name, each)
        blank = asked.connection(each.key) if each.kind == "connection" else None
        values[each] = merged(value, values.get(each) or blank)
    values = {each: values[each] for name, each in spelled.items() if name not in known and "=" not in each.key}
    for kind in ("variable", "connection"):
        path = _fixture_file(project, kind)
        needed = [each.key for each in values if each.kind == kind and values[each] is not None]
        if kind in new:
            write(project, path, _fixture_text(values, kind))
            steps += [f"Replace the placeholders in {project.relative(path)}."] if needed else []
        elif needed:
            steps.append(f"Add to {project.relative(path)}: {', '.join(needed)}.")
    if fixture_env(project) == known:
        return before, values
    print("Checking the DAG files, with those fixtures.", flush=True)
    return check_project(project, progress), values


def _fixture_file(project: Project, kind: str) -> Path:
    return project.fixtures / f"{kind}s.yaml"


def _fixture_text(values: dict[Lookup, Any], kind: str) -> str:
    def entry(name: str, value: Any) -> str:
        plain = json.loads(json.dumps("" if value is None else value, default=str))
        text = yaml.safe_dump({name: plain}, allow_unicode=True, sort_keys=False, width=sys.maxsize)
        return "# " * (value is None) + text

    return _HEADER + "".join(entry(each.key, values[each]) for each in sorted(values) if each.kind == kind)


def _write_run_tests(
    project: Project, tests: Path, trials: list[Trial], new: list[str], values: dict[Lookup, Any]
) -> None:
    """What the tasks looked up goes in a fixture file that init has just made, and else in the test."""
    uses = Counter(module_name(each.dag_id) for each in trials)
    uses.update(path.stem[5:-4] for path in sources(tests, ("_run.py",)))
    for trial in (each for each in trials if not each.failure):
        given: dict[str, dict[str, Any]] = {}
        for each, value in trial.learned.items():
            if each.kind not in new or values.setdefault(each, value) != value:
                given.setdefault(f"{each.kind}s", {})[each.key] = value
        lines = (f"    # {why[:200]}\n    {name!r}: {value!r},\n" for name, (value, why) in sorted(trial.stubs.items()))
        more = "".join(f", {kind}={each!r}" for kind, each in given.items())
        name = module_name(trial.dag_id)
        name = name[:200] + f"_{zlib.crc32(trial.dag_id.encode()):08x}" * (uses[name] > 1 or len(name) > 200)
        text = template("trial", dag_id=repr(trial.dag_id), stubs="".join(lines), values=more)
        write(project, tests / "runs" / f"test_{name}_run.py", text)
    if tests.is_relative_to(project.dags):
        write(project, tests / "runs" / ".airflowignore", "test_*\n")
    for kind in new:
        _fixture_file(project, kind).write_text(_fixture_text(values, kind), encoding="utf-8")


def _table(trials: list[Trial]) -> list[str]:
    def remedy(reason: str) -> str:
        return next(match.expand(text) for sign, text in _REMEDIES.items() if (match := re.search(sign, reason)))

    rows: list[tuple[str, ...]] = [("DAG", "Tasks", "Really run", "What would bring in the rest")]
    for each in trials:
        needs = Counter(remedy(why) for _, why in each.stubs.values())
        needs["a test of the other branches"] = each.tasks - each.ran - len(each.stubs)
        rest = "; ".join(f"{count}: {text}" for text, count in needs.most_common() if count > 0)
        rest = f"No test: {' '.join(each.failure.split())[:120]}" if each.failure else rest
        rows.append((each.dag_id, str(each.tasks), str(0 if each.failure else each.ran), rest))
    rows.append(("TOTAL", *(str(sum(int(row[column]) for row in rows[1:])) for column in (1, 2)), ""))
    width = max(len(row[0]) for row in rows)
    return ["", *(f"{name:{width}}  {tasks:>5}  {ran:>10}  {rest}".rstrip() for name, tasks, ran, rest in rows)]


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
