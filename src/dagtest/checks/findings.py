"""What a check gives back, as plain data."""

import os
import re
from collections import defaultdict
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

from dagtest.adapter.checking import AssetUse
from dagtest.adapter.lookups import Lookup
from dagtest.results import DagShape

MADE_UP = "placeholder"  # The start of each value that stands in for a missing fixture.

FIXES = {
    "import-error": "Airflow loads no DAG from this file until it imports.",
    "cycle": "Remove one of the dependencies that lead back to that task.",
    "duplicate-id": "Give each DAG an id of its own: Airflow keeps only one of them.",
    "serialization": "Give the DAG plain values, and register a custom timetable or weight rule in a plugin.",
    "hang": "Move slow work into a task. Airflow imports this file again and again.",
    "exit": 'Raise an exception, or put the exit under `if __name__ == "__main__":`.',
    "crash": "Move the code that crashes into a task, or mend the library that it calls.",
    "network": "Move the call into a task. Airflow imports this file again and again.",
    "write": "Move that into a task. If the deployment has that folder, add it to dagtest_paths.",
    "unstable": "Use a fixed date in place of the clock, no random values, and sorted() round a set.",
    "template": "Mend the template, or wrap text that is not Jinja in {% raw %} and {% endraw %}.",
    "reference": "Correct the name.",
    "asset": "Define each asset once, and import it.",
    "schedule": "Correct the cron line. For a DAG that only runs by hand, use schedule=None.",
    "pool": "Correct the name, or add the pool to the list.",
    "safe-mode": "Put the words `airflow` and `dag` in the file, if only in a comment, or list it in .airflowignore.",
}
CHAOS_FIXES = {
    "not-idempotent": "Make the task replace what an earlier run wrote: upsert, or delete its part first.",
    "unsafe-retry": "Make the task replace what an earlier try wrote: upsert, or delete its part first.",
    "missing-dependency": "Put an edge between the two tasks.",
    "hidden-failure": "Add a last task that fails if any other does, or give each task an on_failure_callback.",
}
FIXES |= CHAOS_FIXES


@dataclass(frozen=True)
class Finding:
    name: str  # A key of `FIXES`, or "note" for what fails no check.
    file: str
    line: int | None
    cause: str
    fix: str = ""
    dag_id: str | None = None
    origin: str = ""  # The project's file that is at fault, which may be a helper of `file`.
    gist: str = ""  # The cause, in words that no edit elsewhere changes. By default, its first line.
    times: int = 1  # How many tasks have it.
    is_certain: bool = False  # Whether the file imports on no deployment. That cannot become a known finding.

    @property
    def entry(self) -> str:
        """Its line in the file of known findings."""
        gist = self.gist or self.cause.strip().partition("\n")[0]
        return " ".join(f"{self.origin or self.file}: [{self.name}] {gist[:200]}".split())

    @property
    def advice(self) -> str:
        return self.fix or FIXES.get(self.name, "")

    def __str__(self) -> str:
        head = f"{self.file}{f':{self.line}' if self.line else ''}: [{self.name}] {self.cause}"
        return f"{head}\n{self.advice and 'Fix: '}{self.advice}".strip().replace("\n", "\n    ")

    def annotation(self, root: Path) -> str:
        """The workflow command with which GitHub shows this beside the code."""
        file = os.path.relpath(root / self.file, os.environ.get("GITHUB_WORKSPACE") or root)
        file, message = (
            re.sub(special, lambda match: f"%{ord(match[0]):02X}", text)
            for special, text in (("[%\r\n:,]", file), ("[%\r\n]", f"{self.cause}\nFix: {self.advice}"))
        )
        return f"::error file={file}{f',line={self.line}' if self.line else ''},title=dagtest {self.name}::{message}"


def annotate(lines: list[str], show: Callable[[str], object]) -> None:
    """Under GitHub Actions, show each annotation that no earlier step of the job has shown."""
    if os.environ.get("GITHUB_ACTIONS") == "true" and lines:
        shown = Path(os.environ["RUNNER_TEMP"], "dagtest-annotations") if os.environ.get("RUNNER_TEMP") else None
        with open(shown or os.devnull, "a+", encoding="utf-8") as file:  # noqa: PTH123
            file.seek(0)
            for line in sorted({*lines} - {*file.read().split("\n")}):
                show(line)
                print(line, file=file)


def by_cause(findings: Iterable[Finding]) -> list[Finding]:
    """Findings with one cause, as one."""
    groups = defaultdict(list)
    for each in findings:
        groups[each if each.name == "template" else each.entry].append(each)
    found = []
    for first, *more in groups.values():
        names = [*dict.fromkeys(each.dag_id or each.file for each in (first, *more))][1:]
        also = f"\nThe same cause is in {len(names)} more: {', '.join(names[:5])}{', ...' * bool(names[5:])}"
        found.append(replace(first, cause=first.cause + also * bool(names)))
    return found


@dataclass(frozen=True)
class Reference:
    """A DAG, or a task or group in one, that a task names."""

    by: str
    dag_id: str
    member: str | None = None


@dataclass
class DagFacts:
    shape: DagShape
    groups: list[str]
    references: list[tuple[str, Reference, int | None]] = field(default_factory=list)
    """Each with the id of the task that holds it, and its line."""
    assets: list[AssetUse] = field(default_factory=list)


@dataclass
class FileResult:
    file: str  # Relative to the project's root.
    dags: list[DagFacts] = field(default_factory=list)
    findings: list[Finding] = field(default_factory=list)
    known: list[Finding] = field(default_factory=list)
    notes: list[Finding] = field(default_factory=list)
    variables: set[str] = field(default_factory=set)
    """Those that the file asks for and that have no fixture. So too for `connections`."""
    connections: set[str] = field(default_factory=set)
    connection_types: dict[str, str] = field(default_factory=dict)
    guessed: dict[Lookup, Any] = field(default_factory=dict)
    """The values that were made up, in place of fixtures, to import it."""
    clock_readers: list[str] = field(default_factory=list)  # Which of the project's files read the clock for it.
    imported: bool = False
    tags: dict[str, list[str]] = field(default_factory=dict)
    serialized: dict[str, str] = field(default_factory=dict)
    snapshots: dict[str, dict[str, Any]] = field(default_factory=dict)
    """The structure of each DAG for which it is the same in every parse, with no value made up."""
    passed_over: list[str] = field(default_factory=list)
    """The ids of the DAGs that the file would make, if safe mode let Airflow import it."""
    uses_sets: bool = False
    waived: int = 0

    @property
    def shapes(self) -> list[DagShape]:
        return [dag.shape for dag in self.dags]


@dataclass
class CheckResult:
    files: list[FileResult]
    mended: list[str] = field(default_factory=list)  # A line about each known finding that is gone.

    @property
    def findings(self) -> list[Finding]:
        return by_cause(finding for file in self.files for finding in file.findings)

    @property
    def known(self) -> list[Finding]:
        return by_cause(finding for file in self.files for finding in file.known)

    @property
    def notes(self) -> list[Finding]:
        return [note for file in self.files for note in file.notes]

    @property
    def variables(self) -> list[str]:
        return sorted({name for file in self.files for name in file.variables})

    @property
    def connections(self) -> list[str]:
        return sorted({name for file in self.files for name in file.connections})


def source_of(path: Path) -> str:
    return path.read_text(encoding="utf-8-sig", errors="replace") if path.suffix == ".py" else ""


def line_of(source: str, *names: str) -> int | None:
    """The line of the last of `names` that the source holds, each looked for from the one before it."""
    found = None
    for name in filter(None, names):
        forms = (f'"{name}"', f"'{name}'", f"def {name}(", *([name] if not name.isidentifier() else []))
        for start in (source.rfind("\n", 0, found or 0) + 1, 0):
            if places := [place for form in forms if (place := source.find(form, start)) >= 0]:
                found = min(places)
                break
    return None if found is None else source.count("\n", 0, found) + 1
