"""The check of a whole dags folder: each file's findings, and those that take several files or parses."""

import re
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path

from dagtest.checks import stability
from dagtest.checks.assets import asset_findings
from dagtest.checks.findings import MADE_UP, CheckResult, DagFacts, FileResult, Finding, line_of, source_of
from dagtest.checks.processes import Progress, parse_under_seeds, thorough_seed
from dagtest.checks.waivers import waive
from dagtest.errors import did_you_mean
from dagtest.project import Project


def check_project(project: Project, progress: Progress = lambda done, total: None) -> CheckResult:
    """Check every DAG file. They are imported in other processes, and no task runs."""
    both = zip(*parse_under_seeds(project, (1, 2), None, progress), strict=False)
    pairs = [(a, b) if thorough_seed(Path(a.file).name) == 1 else (b, a) for a, b in both]
    files = [file for file, _ in pairs]
    sources = {file.file: source_of(project.root / file.file) for file in files}
    steady = [file for file, other in pairs if _compare(file, other, sources[file.file])]
    # A set of two keeps its order under half of all seeds, so a file with sets gets more of them.
    if doubtful := [file for file in steady if file.uses_sets]:
        passes = parse_under_seeds(project, (3, 4), [project.root / file.file for file in doubtful], progress)
        for file, *others in zip(doubtful, *passes, strict=True):
            all(_compare(file, other, sources[file.file]) for other in others)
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
        waive(project, file)
    return CheckResult(files)


def _compare(file: FileResult, other: FileResult, source: str) -> bool:
    file.snapshots = {key: each for key, each in file.snapshots.items() if each == other.snapshots.get(key)}
    changes = stability.difference(file, other) if file.imported else []
    for dag_id, name, how in changes:
        cause = f"{f'DAG {dag_id!r}' if dag_id else 'This file'} differs between two parses, in {how}"
        line = line_of(source, dag_id or "", f"{name}=" if f"{name}=" in source else name)
        file.findings.append(Finding("unstable", file.file, line, cause, dag_id=dag_id))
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
                yield Finding(name, file.file, line, cause, _fix(reference.dag_id, homes), dag_id)
            elif reference.member:
                is_group = reference.by == "external_task_group_id"
                targets = homes[reference.dag_id]
                known = [name for _, each in targets for name in (each.groups if is_group else each.shape.tasks)]
                if reference.member not in known and not any(home.guessed and home is not file for home, _ in targets):
                    cause = f"{says} {reference.member!r}, which is not in DAG {reference.dag_id!r}."
                    yield Finding("reference", file.file, line, cause, _fix(reference.member, known), dag_id)


def _fix(name: str, known: Iterable[str]) -> str:
    in_groups = [each for each in known if each.endswith(f".{name}")]
    return f"Correct the name. {did_you_mean(in_groups[0] if in_groups else name, in_groups or known)}"
