"""`dagtest run`, and the debug run that a DAG file starts itself."""

import gc
import os
import sys
from bdb import BdbQuit
from pathlib import Path
from typing import Any

from dagtest.adapter import logs
from dagtest.errors import BrokenDag, DagtestError, RunFailed, Unsound
from dagtest.failures import failure_text
from dagtest.fixtures.values import VARIABLE
from dagtest.project import KNOWN_FILE, Project
from dagtest.report import terminal
from dagtest.report.records import Recorder
from dagtest.sandbox.environment import laid_over
from dagtest.services.http.library import RecordingLibrary
from dagtest.session.options import Options
from dagtest.session.session import Session
from dagtest.versions import warn_if_untested


def main(target: str, var: Any, stub: Any, date: str | None, record: str | None, recording: Any, **rest: Any) -> int:
    rest |= {"variables": dict(var), "stubs": dict(stub), "logical_date": date, "recording": record or recording}
    return run_and_show(target, record=bool(record), **rest)


def run_and_show(target: str, *, dag_id: str | None = None, live: bool = False, **given: Any) -> int:
    record, report = given.pop("record", False), given.pop("report", None)
    ends, is_backfill = (given.pop("start", None), given.pop("end", None)), given.pop("backfill", False)
    if (any(ends) or is_backfill) and not all(ends):
        raise DagtestError("A span or a backfill needs both --from and --to.")
    options, (project, file) = Options.of(given), _locate(target)
    session = Session(project)
    warn_if_untested()
    session.live, session.library = live or record, RecordingLibrary(project.fixtures, "all" if record else "no")
    os.environ.setdefault("AIRFLOW__CORE__DAGBAG_IMPORT_TIMEOUT", "0" if sys.gettrace() else "30")
    error = None
    with session.test(), laid_over(session.sandbox.home.from_shell(VARIABLE)), logs.quiet_airflow():
        if (project.root / KNOWN_FILE).exists():
            from dagtest.checks.waivers import excuse_plugins

            excuse_plugins(project)
        try:
            dag_id = _choose(session.dags_in(file, options), dag_id, target) if file else target
            if record and not session.library.will_record(dag_id, options.recording, may_record=True):
                raise DagtestError("Nothing was run, since nothing would be recorded.")
            if all(ends):
                with terminal.progress_bar() as session.progress:
                    (session.run_backfill if is_backfill else session.run_span)(dag_id, *ends, options)
            else:
                session.run_dag(dag_id, options)
        except BdbQuit:
            error = "The debugger ended the run."
        except (BrokenDag, Unsound, RunFailed) as failure:
            error = str(failure).removeprefix(failure_text(*session.runs) or "").lstrip()
    (terminal.show_span if all(ends) else terminal.show)(session.runs)
    if error:
        print(f"dagtest: {error}", file=sys.stderr)
    if report:
        from dagtest.report.files import write_runs

        recorder = Recorder(session.scrubber, project.root)
        write_runs(report, f"dagtest run {dag_id or target}", session.runs, recorder, error)
    failed = error is not None or failure_text(*session.runs) is not None
    (session.library.discard if failed else session.library.keep)()
    gc.freeze()  # Or Python would look through all of Airflow on its way out.
    return int(failed)


def _locate(target: str) -> tuple[Project, Path | None]:
    if (path := Path(target).resolve()).is_file():
        project = Project.find(path.parent)
        return project or Project.from_settings(path.parent, {"dagtest_dags": "."}), path
    if target.endswith(".py") or os.sep in target:
        raise DagtestError(f"There is no file {target}.")
    if not (project := Project.find(Path.cwd())):
        raise DagtestError("There is no dags folder here or above. Give the DAG's file, or set dagtest_dags.")
    return project, None


def _choose(dags: list[Any], dag_id: str | None, file: str) -> str:
    ids = [dag.dag_id for dag in dags]
    if dag_id in ids or (dag_id is None and len(ids) == 1):
        return dag_id or ids[0]
    if not ids:
        raise DagtestError(f"{file} makes no DAG.")
    how = "`dagtest run ID`, or `dagtest.debug(__file__, dag_id=ID)`"
    raise DagtestError(f"{file} makes {', '.join(ids)}. Name one: {how}.")
