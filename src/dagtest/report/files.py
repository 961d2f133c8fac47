"""Writes a report: `runs.json`, and the page and the summary that show it."""

import json
import re
import secrets
from collections import Counter
from pathlib import Path

import jinja2

from dagtest.errors import DagtestError
from dagtest.report import coverage, page
from dagtest.report.diff import numbered
from dagtest.report.records import Record, Recorder, document, shape_of
from dagtest.results import Run

# GitHub drops a job summary of more than 1 MiB.
LONGEST_SUMMARY = 900_000


def write_runs(directory: Path, title: str, runs: list[Run], recorder: Recorder, error: str | None = None) -> None:
    """Write the report of runs that no test made."""
    every = [each for run in runs for each in (run, *run.triggered)]
    outcome = "passed" if every and error is None and not any(each.failed for each in every) else "failed"
    write(directory, document([each.shape for each in every], [recorder.test(title, outcome, error or "", runs)]))


def write(directory: Path, report: Record) -> None:
    view = _view(report)
    summary = page.printable(_TEMPLATES.get_template("summary.md.jinja").render(view, report=report))
    cut = summary.encode(errors="backslashreplace")
    if len(cut) > LONGEST_SUMMARY:
        cut = cut[:LONGEST_SUMMARY].rpartition(b"\n<details")[0] + b"\nThe rest is in index.html.\n"
    html = _TEMPLATES.get_template("index.html.jinja").render(data=page.embedded(view), nonce=secrets.token_hex())
    files = {"runs.json": json.dumps(report).encode() + b"\n", "index.html": html.encode(), "summary.md": cut}
    try:
        directory.mkdir(parents=True, exist_ok=True)
        for name, content in files.items():
            (directory / name).write_bytes(content)
    except OSError as error:
        raise DagtestError(f"The report cannot be written to {directory}: {error}") from None


def _view(report: Record) -> Record:
    """What the page and the summary show, with the worst first."""
    covered = coverage.measure(report)
    dags: list[Record] = []
    tests: list[Record] = [test | {"name": name} for name, test in numbered(report["tests"], "name").items()]
    broken = {run["dag_id"] for test in tests if test["outcome"] in ("failed", "error") for run in test["runs"]}
    *rows, total = coverage.rows(covered)[1:]
    for (dag_id, dag), row in zip(covered.items(), rows, strict=True):
        untaken = [[*way] for way, taken in dag.ways.items() if not taken]
        tasks = {name: task | {"state": dag.tasks[name]} for name, task in report["dags"][dag_id]["tasks"].items()}
        dags.append(report["dags"][dag_id] | {"tasks": tasks, "row": row, "untaken": untaken})
    dags.sort(key=lambda dag: (dag["dag_id"] not in broken, coverage.percent([covered[dag["dag_id"]]])))
    view = {"airflow": report["airflow"], "tests": tests, "dags": dags, "total": total}
    view["outcomes"] = sorted(Counter(test["outcome"] for test in tests).items())
    return view | {"import_errors": [*map(list, report.get("import_errors", {}).items())], "extras": _extras(report)}


def _extras(report: Record) -> list[Record]:
    """What chaos and mutation found, in one form. Each mark is on tasks of a DAG, or on an edge."""
    extras = []
    if chaos := report.get("chaos"):
        kinds = {"chaos": chaos["findings"], "note": chaos["notes"]}
        marks = [each | {"kind": kind, "edge": False} for kind, some in kinds.items() for each in some]
        tally = f"{len(chaos['findings'])} found, {chaos['examined']} examined"
        extras.append({"title": "Chaos findings", "tally": tally, "marks": marks, "left_out": chaos["not_examined"]})
    if (mutants := report.get("mutants")) is not None:
        marks = [
            {"kind": "mutant", "name": each["argument"], "dag_id": each["dag_id"], "edge": bool(each["downstream"])}
            | {"task_ids": [*filter(None, [each["task_id"], each["downstream"]])]}
            | {"cause": each["change"], "fix": each["hint"], "file": "", "line": None}
            for each in mutants
            if each["survived"]
        ]
        tally = f"{len(marks)} of {len(mutants)} survived"
        extras.append({"title": "Surviving mutants", "tally": tally, "marks": marks, "left_out": []})
    return extras


def _code(text: str) -> str:
    """Markdown for one line of text, in which nothing is markup, a link or a mention, also inside a table."""
    text = " ".join(text.split()).replace("|", "\\|")
    fence = "`" * (1 + max(map(len, re.findall("`+", text)), default=0))
    return f"{fence} {text} {fence}" if "`" in text else text and f"`{text}`"


def _label(text: str) -> str:
    """Mermaid reads a label as Markdown, in which `__init__` is bold and `1.` starts a list."""
    return re.sub(r"[^\w .-]|(?<![^\W_])[_.-]|[_.-](?![^\W_])|(?<=www)\.", lambda sign: f"#{ord(sign[0])};", text)


_FOLDER = Path(__file__).with_name("templates")
_TEMPLATES = jinja2.Environment(loader=jinja2.FileSystemLoader(_FOLDER), trim_blocks=True, lstrip_blocks=True)
_TEMPLATES.undefined = jinja2.StrictUndefined
_TEMPLATES.globals.update(shape_of=shape_of, source=lambda name: (_FOLDER / name).read_text(encoding="utf-8"))
_TEMPLATES.filters.update(code=_code, label=_label)
