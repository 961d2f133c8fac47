"""`dagtest check`: what is wrong with the DAG files."""

import sys
from pathlib import Path

from dagtest.checks import check_project, waivers
from dagtest.checks.findings import annotate
from dagtest.errors import DagtestError
from dagtest.project import KNOWN_FILE, Project
from dagtest.versions import warn_if_untested


def main(paths: list[Path], update: bool) -> int:
    paths = [path.resolve() for path in paths]
    if missing := [path for path in paths if not path.exists()]:
        raise DagtestError(f"There is no {missing[0]}.")
    if paths and update:
        raise DagtestError("--update takes no paths: it checks every file.")
    if not (project := next(filter(None, map(Project.find, [*paths, Path.cwd()])), None)):
        raise DagtestError("There is no dags folder here. Run this in a DAG repository, or set dagtest_dags.")
    warn_if_untested()
    result = check_project(project, show_progress, paths)
    if not result.files and not paths:
        raise DagtestError(f"There is no DAG file in {project.dags}.")
    notes = {note.cause if " is not in " in note.cause else note: note for note in reversed(result.notes)}
    for finding in [*reversed(notes.values()), *result.findings]:
        print(finding, end="\n" if finding.name == "note" else "\n\n")
    print(*result.mended, sep="\n", end="\n" * bool(result.mended))
    if update:
        text = waivers.known_text(waivers.todays(project, result.files))
        (project.root / KNOWN_FILE).write_text(text, encoding="utf-8")
        waivers.waive(project, *result.files)
        print(f"Updated {KNOWN_FILE}.")
    annotate([finding.annotation(project.root) for finding in result.findings], print)
    counts = {"file": len(result.files), "DAG": sum(len(file.dags) for file in result.files)}
    counts |= {"finding": len(result.findings), "note": len(notes)}
    spared = {"waived": sum(file.waived for file in result.files), "known": len(result.known)}
    parts = [f"{n} {noun}{'s' * (n != 1)}" for noun, n in counts.items()]
    print(", ".join([*parts, *(f"{n} {word}" for word, n in spared.items() if n)]))
    return 1 if result.findings else 0


def show_progress(done: int, total: int, text: str = "Checked {}/{} files", every: int = 50) -> None:
    if sys.stderr.isatty():
        print("\r\033[K" + text.format(done, total) * (done < total), end="", file=sys.stderr, flush=True)
    elif done % every == 0:
        print(text.format(done, total), file=sys.stderr, flush=True)
