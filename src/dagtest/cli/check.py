"""`dagtest check`: what is wrong with the DAG files."""

import os
import sys
from pathlib import Path

from dagtest.checks import CheckResult, check_project
from dagtest.errors import DagtestError
from dagtest.project import Project
from dagtest.versions import warn_if_untested


def main(paths: list[Path]) -> int:
    paths = [path.resolve() for path in paths]
    if missing := [path for path in paths if not path.exists()]:
        raise DagtestError(f"There is no {missing[0]}.")
    if not (project := Project.find(paths[0] if paths else Path.cwd())):
        raise DagtestError("There is no dags folder here. Run this in a DAG repository, or set dagtest_dags.")
    warn_if_untested()
    files = check_project(project, _show_progress).files
    if not files:
        raise DagtestError(f"There is no DAG file in {project.dags}.")
    chosen = (file for file in files if any(map((project.root / file.file).is_relative_to, paths)))
    result = CheckResult([*chosen] if paths else files)
    notes = {note.cause if " is not in " in note.cause else note: note for note in reversed(result.notes)}
    for finding in [*reversed(notes.values()), *result.findings]:
        print(finding, end="\n" if finding.name == "note" else "\n\n")
    if os.environ.get("GITHUB_ACTIONS") == "true":
        for finding in result.findings:
            print(finding.annotation(project.root))
    counts = {"file": len(result.files), "DAG": sum(len(file.dags) for file in result.files)}
    counts |= {"finding": len(result.findings), "note": len(notes)}
    waived = sum(file.waived for file in result.files)
    print(", ".join(f"{n} {noun}{'s' * (n != 1)}" for noun, n in counts.items()) + f", {waived} waived" * bool(waived))
    return 1 if result.findings else 0


def _show_progress(done: int, total: int) -> None:
    if sys.stderr.isatty():
        print("\r\033[K" + f"Checked {done}/{total} files" * (done < total), end="", file=sys.stderr, flush=True)
    elif done % 50 == 0:
        print(f"Checked {done}/{total} files", file=sys.stderr, flush=True)
