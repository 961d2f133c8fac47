"""The findings that a project has chosen to live with."""

import re

from dagtest.checks.findings import FIXES, FileResult, Finding, source_of
from dagtest.errors import did_you_mean
from dagtest.project import Project


def waive(project: Project, file: FileResult) -> None:
    """Take out of `file.findings` those that a tag waives for its DAG, or a comment for the whole file."""
    source = source_of(project.root / file.file)
    commented = re.findall(r"[\w-]+", " ".join(re.findall(r"#\s*dagtest:\s*ignore\[(.*?)\]", source)))
    tagged = re.findall(r"dagtest:ignore:([\w-]+)", source)
    for name in sorted({*commented, *tagged} - FIXES.keys()):
        cause = f"There is no finding {name!r} to waive. {did_you_mean(name, FIXES)}"
        file.notes.append(Finding("note", file.file, None, cause))

    def is_waived(finding: Finding) -> bool:
        if finding.dag_id is None:
            return finding.name in commented + tagged
        return finding.name in commented or f"dagtest:ignore:{finding.name}" in file.tags[finding.dag_id]

    kept = sorted((each for each in file.findings if not is_waived(each)), key=lambda each: each.line or 0)
    file.findings, file.waived = kept, len(file.findings) - len(kept)
