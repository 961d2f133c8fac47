"""The check of a whole dags folder: each file's findings, and those that take several files or parses."""

import re
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Sequence
from pathlib import Path

from dagtest.checks import stability, waivers
from dagtest.checks.assets import asset_findings
from dagtest.checks.findings import MADE_UP, CheckResult, DagFacts, FileResult, Finding, line_of, source_of
from dagtest.checks.processes import Progress, parse_under_seeds, thorough_seed
from dagtest.checks.related import related_files
from dagtest.errors import did_you_mean
from dagtest.imports import closure
from dagtest.project import Project


def check_project(
    project: Project, progress: Progress = lambda done, total: None, paths: Sequence[Path] = ()
) -> CheckResult:
    """Check every DAG file, or those at and under `paths`. They are imported in other processes, and no task runs."""
    if not paths:
        files = _check(project, progress, None)
        gone = sorted(waivers.read_known(project) - waivers.todays(project, files))
        return CheckResult(files, [f"Mended, so run `dagtest check --update`: {entry}" for entry in gone])

    def is_asked(*names: str) -> bool:
        return any((project.root / name).resolve().is_relative_to(path) for name in names for path in paths)

    def may_have_caused(finding: Finding) -> bool:
        """A helper that has lost a name or an argument raises nothing itself: the file that imports it does."""
        imported = closure(project.root / finding.file, project.import_roots) if finding.name == "import-error" else []
        return is_asked(*filter(None, [finding.origin]), *map(str, imported))

    files = _check(project, progress, related_files(project, paths))
    # What seems to be missing may be in a file that was left out.
    if any(each.name in ("reference", "asset") for file in files if is_asked(file.file) for each in file.findings):
        files = _check(project, progress, None)
    for file in (file for file in files if not is_asked(file.file)):
        file.findings, file.notes = [each for each in file.findings if may_have_caused(each)], []
    return CheckResult([file for file in files if file.findings or is_asked(file.file)])


def _check(project: Project, progress: Progress, among: list[Path] | None) -> list[FileResult]:
    both = zip(*parse_under_seeds(project, (1, 2), among, progress), strict=False)
    pairs = [(a, b) if thorough_seed(Path(a.file).name) == 1 else (b, a) for a, b in both]
    files = [file for file, _ in pairs]
    # Each file comes with the plugins' findings, and one is enough.
    of_plugins = {one.entry for file in files[:1] for one in file.findings if f"Importing {one.origin} " in one.cause}
    for file in files[1:]:
        file.findings = [each for each in file.findings if each.entry not in of_plugins]
    sources = {file.file: source_of(project.root / file.file) for file in files}
    steady = [file for file, other in pairs if _compare(project, file, other)]
    # A set of two keeps its order under half of all seeds, so a file with sets gets more of them.
    if doubtful := [file for file in steady if file.uses_sets]:
        passes = parse_under_seeds(project, (3, 4), [project.root / file.file for file in doubtful], progress)
        for file in doubtful:
            all(_compare(project, file, other) for each in passes for other in each if other.file == file.file)
    homes = defaultdict(list)
    for file in files:
        for dag in file.dags:
            homes[dag.shape.dag_id].append((file, dag))
    unread = "\n".join(sources[file.file] for file in files if not file.imported)
    patterns = [re.sub(rf"{MADE_UP}\w*", ".*", dag_id) for dag_id in homes if MADE_UP in dag_id]
    patterns += [".*" for file in files if file.guessed and file.imported and not file.dags]

    def may_exist(dag_id: str) -> bool:
        """In a file that did not import, or in one that makes its DAGs from a variable with no fixture."""
        named = re.search(rf"""(["']|def ){re.escape(dag_id)}["'(]""", unread)
        return bool(named) or any(re.fullmatch(pattern, dag_id) for pattern in patterns)

    for file, finding in asset_findings(files, sources):
        file.findings += [finding] * (finding not in file.findings)
    for file in files:
        for finding in _across_files(file, sources[file.file], homes, may_exist):
            (file.notes if finding.name == "note" else file.findings).append(finding)
        file.snapshots = {dag_id: each for dag_id, each in file.snapshots.items() if len(homes[dag_id]) == 1}
    waivers.waive(project, *files)
    return files


def _compare(project: Project, file: FileResult, other: FileResult) -> bool:
    file.snapshots = {key: each for key, each in file.snapshots.items() if each == other.snapshots.get(key)}
    changes = [*stability.difference(file, other)] if file.imported else []
    for dag_id, name, how in changes:
        cause = f"{f'DAG {dag_id!r}' if dag_id else 'This file'} differs between two parses, in {how}"
        sources = {each: source_of(project.root / each) for each in (file.file, *file.clock_readers)}
        line = line_of(source := sources[file.file], dag_id or "", f"{name}=" if f"{name}=" in source else name)
        readers = [each for each in sources if each in file.clock_readers]
        origin = next((each for each in readers if name in sources[each]), (readers or [file.file])[0])
        origin = origin if name.endswith("_date") or name in sources[origin] else file.file
        cause += f" The clock is read in {origin}." * (origin != file.file)
        gist = f"Two parses differ in {name}."
        file.findings.append(Finding("unstable", file.file, line, cause, "", dag_id, origin, gist))
    return not changes


def _across_files(
    file: FileResult, source: str, homes: dict[str, list[tuple[FileResult, DagFacts]]], may_exist: Callable[[str], bool]
) -> Iterator[Finding]:
    if lost := [dag_id for dag_id in file.passed_over if dag_id not in homes]:
        cause = f"This file makes DAG {lost[0]!r}, but Airflow's safe mode passes over it, so the DAG never shows up."
        yield Finding("safe-mode", file.file, line_of(source, lost[0]), cause)
    for dag in {dag.shape.dag_id: dag for dag in file.dags}.values():
        dag_id = dag.shape.dag_id
        if others := [home.file for home, _ in homes[dag_id] if home is not file]:
            cause = f"Duplicate DAG id {dag_id!r}: another DAG in {', '.join(others[:5])} has it too."
            yield Finding("duplicate-id", file.file, line_of(source, dag_id), cause, dag_id=dag_id)
        for task_id, reference, line in dag.references:
            says = f"{f'Task {task_id!r} of ' * bool(task_id)}DAG {dag_id!r} has {reference.by} naming"
            if reference.dag_id not in homes:
                name = "note" if may_exist(reference.dag_id) else "reference"
                cause = f"{says} DAG {reference.dag_id!r}, which is not among the DAGs that were loaded."
                gist = f"There is no DAG {reference.dag_id!r}."
                yield Finding(name, file.file, line, cause, _fix(reference.dag_id, homes), dag_id, gist=gist)
            elif reference.member:
                is_group = reference.by == "external_task_group_id"
                targets = homes[reference.dag_id]
                known = [name for _, each in targets for name in (each.groups if is_group else each.shape.tasks)]
                if reference.member not in known and not any(home.guessed and home is not file for home, _ in targets):
                    cause = f"{says} {reference.member!r}, which is not in DAG {reference.dag_id!r}."
                    gist = f"DAG {reference.dag_id!r} has no {reference.member!r}."
                    yield Finding("reference", file.file, line, cause, _fix(reference.member, known), dag_id, gist=gist)


def _fix(name: str, known: Iterable[str]) -> str:
    in_groups = [each for each in known if each.endswith(f".{name}")]
    return f"Correct the name. {did_you_mean(in_groups[0] if in_groups else name, in_groups or known)}"
