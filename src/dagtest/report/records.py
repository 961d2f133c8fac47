"""Runs as scrubbed JSON data: what workers send to the controller, and what `runs.json` holds."""

import dataclasses
import json
import math
import re
import tempfile
from collections.abc import Iterable, Mapping, Sequence
from datetime import date, time
from importlib.metadata import version
from pathlib import Path
from typing import Any

from dagtest.errors import DagtestError
from dagtest.failures import why_not_run
from dagtest.results import Attempt, DagShape, Request, Run, TaskRun
from dagtest.scrubbing.scrubber import Scrubber
from dagtest.tracebacks import own_traceback

FORMAT_VERSION = 1
MAX_DEPTH, LONGEST_REPLY = 40, 10_000
_OF_A_RUN = ("dag_id", "run_type", "state", "failed", "logical_date", "data_interval", "callbacks")
_OF_A_TASK = ("name", "state", "tries", "ran", "stubbed", "ways_taken", "callbacks")

Record = dict[str, Any]


class Recorder:
    """Makes records that hold no secret, and no folder that is particular to this checkout or this process."""

    def __init__(self, scrubber: Scrubber, root: Path | None = None, *, with_replies: bool = True) -> None:
        self._scrubber, self._with_replies = scrubber, with_replies
        self._folders = {tempfile.gettempdir(): "/tmp"} | ({str(root): "<project>"} if root else {})
        longest_first = "|".join(map(re.escape, sorted(self._folders, key=len, reverse=True)))
        self._folder = re.compile(rf"(?<![\w.-])(?:{longest_first})(?![\w.-])")

    def test(self, name: str, outcome: str, message: str, runs: Sequence[Run], lines: Sequence[str] = ()) -> Record:
        """`lines` are those of the project's own code that led to the failure, each as "file:number: source"."""
        self._scrubber.names |= names_in(runs)
        records: list[Record] = []
        for root in runs:
            # Each run lists all that it led to, so the nearest one above a run is the one with the shortest list.
            family = list(enumerate([root, *root.triggered], len(records)))
            eldest_first = sorted(family, key=lambda pair: -len(pair[1].triggered))
            causes = {id(child): (at, run.dag_id) for at, run in eldest_first for child in run.triggered}
            records += [self._run(run, *causes.get(id(run), (None, None))) for _, run in family]
        texts = {"message": self.text(message), "lines": [*map(self.text, lines)]}
        return {"name": self.text(name), "outcome": outcome, **texts, "runs": records}

    def _run(self, run: Run, parent: int | None, cause: str | None) -> Record:
        in_order = dict.fromkeys([*run.order, *run.tasks])
        return {
            **{name: self._plain(getattr(run, name)) for name in _OF_A_RUN},
            "triggered_by": cause,
            "parent": parent,
            "conf": self._scrubber.data(self._plain(run.conf or {})),
            "reason": self.text(run.reason),
            "started": run.started.isoformat(),
            "elapsed": run.elapsed.total_seconds(),
            "requests": [self._request(request) for request in run.requests if request.task_id is None],
            "effects": self._plain([effect for effect in run.effects if effect.task_id is None]),
            "shape": dataclasses.asdict(run.shape),
            "tasks": {name: self._task(run.tasks[name], run) for name in in_order if name in run.tasks},
        }

    def _task(self, task: TaskRun, run: Run) -> Record:
        xcoms = {key: value for key, value in task.xcoms.items() if key != "return_value"}
        raw = {"output": task.output, "xcoms": xcoms, "rendered": task.rendered, "emails": task.emails}
        return {
            **{name: getattr(task, name) for name in _OF_A_TASK},
            "map_name": task.map_name and self.text(task.map_name),
            "reason": self.text(why_not_run(task, run)) if task.state in ("skipped", "upstream_failed") else "",
            "attempts": [] if task.instances else [self._attempt(each, task) for each in task.attempts],
            "spans": self._plain(task.spans),
            **{name: self._scrubber.data(self._plain(value)) for name, value in raw.items()},
            "requests": [*map(self._request, task.requests)],
            "effects": self._plain(task.effects),
            "error": self._error(task.error),
            "traceback": self.text(task.traceback),
            "log": self.text(task.log),
            "instances": [self._task(instance, run) for instance in task.instances],
        }

    def _attempt(self, attempt: Attempt, task: TaskRun) -> Record:
        error = attempt.error
        traceback = "" if error is None else task.traceback if error is task.error else own_traceback(error)
        plain = {name: self._plain(getattr(attempt, name)) for name in ("state", "started_at", "ended_at")}
        return plain | {"error": self._error(error), "traceback": self.text(traceback), "log": self.text(attempt.log)}

    def _request(self, request: Request) -> Record:
        reply = request.read_reply() if self._with_replies else ""
        rest = f"\n[and {len(reply) - LONGEST_REPLY:,} more characters]" * (len(reply) > LONGEST_REPLY)
        return self._plain(request) | {"reply": self._plain(reply[:LONGEST_REPLY] + rest)}

    def _error(self, error: BaseException | None) -> str | None:
        return None if error is None else self.text(f"{type(error).__name__}: {error}")

    def text(self, text: str) -> str:
        return self._scrubber.text(self._plain(text))

    def _plain(self, value: Any, holders: tuple[int, ...] = ()) -> Any:
        if value is None or isinstance(value, int) or (isinstance(value, float) and math.isfinite(value)):
            return value
        if isinstance(value, str):
            return self._folder.sub(lambda match: self._folders[match[0]], value)
        if isinstance(value, bytes):
            return self._plain(value.decode(errors="backslashreplace"))
        if isinstance(value, date | time):
            return value.isoformat()
        if id(value) in holders or len(holders) > MAX_DEPTH:
            return "..."
        holders = (*holders, id(value))
        if dataclasses.is_dataclass(value) and not isinstance(value, type):
            value = {field.name: getattr(value, field.name, None) for field in dataclasses.fields(value)}
        if isinstance(value, Mapping):
            return {self._plain(str(key)): self._plain(each, holders) for key, each in value.items()}
        if isinstance(value, list | tuple):
            return [self._plain(each, holders) for each in value]
        if isinstance(value, set | frozenset):
            return sorted((self._plain(each, holders) for each in value), key=repr)
        return self._plain(str(value))


def names_in(runs: Iterable[Run]) -> set[str]:
    shapes = [each.shape for run in runs for each in (run, *run.triggered)]
    return {name for shape in shapes for name in (shape.dag_id, shape.file or "", *shape.tasks)}


def document(shapes: Iterable[DagShape], tests: Sequence[Record]) -> Record:
    """The content of `runs.json`. A run keeps its own `shape` only where that is not the one under `dags`."""
    dags = {shape.dag_id: dataclasses.asdict(shape) for shape in shapes}
    tests = sorted(tests, key=lambda test: test["name"])
    for run in (run for test in tests for run in test["runs"]):
        # A file may make its DAG only with a test's variables.
        if run["shape"]["file"] and dags.setdefault(run["dag_id"], run["shape"]) == run["shape"]:
            run["shape"] = None
    airflow = version("apache-airflow")
    return {"version": FORMAT_VERSION, "airflow": airflow, "dags": dict(sorted(dags.items())), "tests": tests}


def shape_of(run: Record, report: Record) -> Record:
    return run["shape"] or report["dags"][run["dag_id"]]


def load(path: Path) -> Record:
    """Read a `runs.json`, given the file or its folder."""
    path = path / "runs.json" if path.is_dir() else path
    try:
        report = json.loads(path.read_bytes())
    except (OSError, ValueError, RecursionError) as error:
        raise DagtestError(f"{path} cannot be read: {error}. `pytest --dagtest-report=DIR` writes one.") from None
    match report:
        case {"version": int(found)} if found > FORMAT_VERSION:
            raise DagtestError(f"{path} has format version {found}, which needs a newer dagtest.")
        case {"version": int(), "airflow": str(), "dags": dict(), "tests": list()}:
            return report
    raise DagtestError(f"{path} is not a runs.json. `pytest --dagtest-report=DIR` writes one.")
