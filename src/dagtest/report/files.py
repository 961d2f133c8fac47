"""Writes a report: `runs.json`, and the page and the summary that show it."""

import json
import re
import secrets
from collections import Counter, defaultdict
from datetime import datetime, timedelta
from pathlib import Path
from typing import Any

import jinja2

from dagtest.errors import DagtestError
from dagtest.report import coverage, graph
from dagtest.report.records import Record, Recorder, document, shape_of
from dagtest.results import Run

LONGEST_TEXT = 50_000
# GitHub drops a job summary of more than 1 MiB.
LONGEST_SUMMARY = 900_000


def write_runs(directory: Path, title: str, runs: list[Run], recorder: Recorder) -> None:
    """Write the report of runs that no test made."""
    every = [each for run in runs for each in (run, *run.triggered)]
    outcome = "passed" if every and not any(each.failed for each in every) else "failed"
    write(directory, document([each.shape for each in every], [recorder.test(title, outcome, "", runs)]))


def write(directory: Path, report: Record) -> None:
    view = _view(report)
    summary = _TEMPLATES.get_template("summary.md.jinja").render(view).encode(errors="backslashreplace")
    if len(summary) > LONGEST_SUMMARY:
        summary = summary[:LONGEST_SUMMARY].rpartition(b"\n<details")[0] + b"\nThe rest is in index.html.\n"
    page = _TEMPLATES.get_template("index.html.jinja").render(view).encode(errors="backslashreplace")
    files = {"runs.json": json.dumps(report, indent=1).encode() + b"\n", "index.html": page, "summary.md": summary}
    try:
        directory.mkdir(parents=True, exist_ok=True)
        for name, content in files.items():
            (directory / name).write_bytes(content)
    except OSError as error:
        raise DagtestError(f"The report cannot be written to {directory}: {error}") from None


def _view(report: Record) -> Record:
    """What the templates show, with the worst first."""
    covered = coverage.measure(report)
    failures = [test for test in report["tests"] if test["outcome"] in ("failed", "error")]
    runs = defaultdict(list)
    for test in report["tests"]:
        for run in test["runs"]:
            # The runs of DAGs that tests built are kept together, under no id.
            runs[run["dag_id"] if shape_of(run, report)["file"] else None].append((test, run))
    broken = Counter(run["dag_id"] for test in failures for run in test["runs"])
    worst_first = sorted(covered, key=lambda dag_id: (not broken[dag_id], coverage.percent([covered[dag_id]])))
    view = {"report": report, "failures": failures, "broken": broken, "runs": runs, "covered": covered}
    view["outcomes"] = Counter(test["outcome"] for test in report["tests"])
    return view | {"table": coverage.rows(covered), "dag_ids": worst_first, "nonce": secrets.token_hex()}


def _shown(value: Any) -> str:
    text = value if isinstance(value, str) else json.dumps(value, indent=2, ensure_ascii=False)
    text = re.sub(r"\x1b\[[\d;]*m", "", text)
    if len(text) <= LONGEST_TEXT:
        return text
    half = LONGEST_TEXT // 2
    return f"{text[:half]}\n[{len(text) - LONGEST_TEXT:,} more characters are in runs.json]\n{text[-half:]}"


def _duration(seconds: float) -> str:
    return f"{seconds:.3g} s" if seconds < 60 else str(timedelta(seconds=round(seconds)))


def _seconds_after(moment: str, start: str) -> float:
    return (datetime.fromisoformat(moment) - datetime.fromisoformat(start)).total_seconds()


def _code(text: str) -> str:
    """Markdown for one line of text, in which nothing is markup, a link or a mention, also inside a table."""
    text = " ".join(text.split()).replace("|", "\\|")
    fence = "`" * (1 + max(map(len, re.findall("`+", text)), default=0))
    return f"{fence} {text} {fence}" if "`" in text else text and f"`{text}`"


_TEMPLATES = jinja2.Environment(loader=jinja2.PackageLoader("dagtest.report"), trim_blocks=True, lstrip_blocks=True)
_TEMPLATES.autoescape, _TEMPLATES.undefined = jinja2.select_autoescape(["html.jinja"]), jinja2.StrictUndefined
_TEMPLATES.globals.update(draw=graph.draw, shape_of=shape_of, percent=coverage.percent)
_TEMPLATES.filters.update(shown=_shown, duration=_duration, seconds_after=_seconds_after, code=_code, label=graph.label)
