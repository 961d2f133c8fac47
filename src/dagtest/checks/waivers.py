"""The findings that a project has chosen to live with: by a tag, by a comment, or in its file of known findings."""

import re
from collections import Counter
from collections.abc import Iterable

from dagtest.adapter.checking import load_plugins
from dagtest.checks.findings import CHAOS_FIXES, FIXES, FileResult, Finding, source_of
from dagtest.errors import DagtestError, did_you_mean
from dagtest.project import KNOWN_FILE, Project
from dagtest.sandbox.guard import lasting_violations

_HEADER = "# Known findings. They fail nothing, and a new one does. `dagtest check --update` renews this file.\n"
_ENTRY = re.compile(r"(?P<entry>(?P<file>.+?): \[(?P<name>[\w-]+)\] .+?)(?: \((?P<times>\d+) times\))?")


def waive(project: Project, *files: FileResult) -> None:
    """Take out of each file's `findings` those that a tag or a comment waives, and move the known ones to `known`."""
    for file in files:
        _waive_in_source(project, file)
    known, found = read_known(project), _counted(each for file in files for each in file.findings)
    for file in files:
        file.known += [each for each in file.findings if not each.is_certain and found[each.entry] <= known[each.entry]]
        file.findings = [each for each in file.findings if each not in file.known]


def read_known(project: Project) -> Counter[str]:
    path, known = project.root / KNOWN_FILE, Counter[str]()
    try:
        lines = path.read_text(encoding="utf-8-sig").split("\n") if path.exists() else []
    except (OSError, ValueError) as error:
        raise DagtestError(f"{KNOWN_FILE} cannot be read as UTF-8 text: {error}") from None
    for number, line in enumerate((" ".join(line.split()) for line in lines), 1):
        if line and not line.startswith("#"):
            if not (match := _ENTRY.fullmatch(line)):
                raise DagtestError(f"{KNOWN_FILE}, line {number}: expected `FILE: [finding] cause`, not {line[:80]!r}.")
            known[match["entry"]] = max(known[match["entry"]], int(match["times"] or 1))
    return known


def todays(project: Project, files: list[FileResult]) -> Counter[str]:
    """What the file should hold after a check of every file. What a check cannot see again stays as it is."""
    unseen = {file.file for file in files if not file.imported and (file.notes or file.findings or file.known)}
    found = _counted(each for file in files for each in (*file.known, *file.findings) if not each.is_certain)
    for entry, times in read_known(project).items():
        file, name = re.split(r": \[|\] ", entry)[:2]
        if name in CHAOS_FIXES or (file in unseen and name not in ("import-error", "network", "write")):
            found[entry] = times
    return found


def known_text(entries: Counter[str]) -> str:
    return _HEADER + "".join(f"{entry}{f' ({n} times)' * (n > 1)}\n" for entry, n in sorted(entries.items()))


def excuse_plugins(project: Project, *, only_known: bool = True) -> list[str]:
    """Takes out, and gives, what plugins were stopped from as they loaded. It would fail every parse and run."""
    known = re.findall(r"(?m)^(.+?): \[(?:network|write)\]", "\n".join(read_known(project)))
    starts = [f"parsing {file} " for file in known if (project.root / file).is_relative_to(project.plugins)]
    if starts := starts if only_known else [""] * project.plugins.is_dir():
        load_plugins()
    lasting = lasting_violations.get(project.root, {})
    return [each for each in list(lasting) if each.startswith(tuple(starts)) and not lasting.pop(each)]


def _counted(findings: Iterable[Finding]) -> Counter[str]:
    counts = Counter[str]()
    for each in findings:  # Another DAG that takes a known moving date is no news. Another broken task is.
        counts[each.entry] = 1 if each.name == "unstable" else counts[each.entry] + each.times
    return counts


def _waive_in_source(project: Project, file: FileResult) -> None:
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
