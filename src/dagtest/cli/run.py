"""`dagtest run`, and the debug run that a DAG file starts itself."""

import argparse
import gc
import json
import os
import sys
from bdb import BdbQuit
from pathlib import Path
from typing import Any

from dagtest.errors import BrokenDag, DagtestError, RunFailed, Unsound
from dagtest.project import Project

_EXAMPLES = """examples:
  dagtest run dags/harry_potter.py --var spell=alohomora
  dagtest run SPELLS --conf '{"message": "The Goblet of Fire"}' --date 2025-03-01
  dagtest run find_the_iss --recording no_commit
  dagtest run find_activity --record default"""


def add_to(commands: "argparse._SubParsersAction[Any]") -> None:
    summary = "run a DAG offline, and show each task's state and log"
    parser = commands.add_parser("run", help=summary, description=summary, epilog=_EXAMPLES)
    parser.add_argument("target", metavar="FILE_OR_ID", help="a DAG's file or its id")
    parser.add_argument("--conf", type=_json_object, metavar="JSON", help="the run's conf")
    parser.add_argument("--var", type=_pair, action="append", default=[], metavar="NAME=VALUE", help="set a variable")
    parser.add_argument("--stub", type=_stub, action="append", default=[], metavar="TASK[=JSON]", help="stub a task")
    parser.add_argument("--date", metavar="ISO", help="the logical date")
    parser.add_argument("--manual", action="store_true", help="make a manual run, and not a scheduled one")
    parser.add_argument("--report", type=Path, metavar="DIR", help="write index.html, summary.md and runs.json there")
    http = parser.add_mutually_exclusive_group()
    http.add_argument("--recording", metavar="NAME", help="replay this recording, and not the default one")
    http.add_argument("--record", metavar="NAME", help="make real HTTP requests, and keep them as this recording")
    http.add_argument("--live", action="store_true", help="use the shell's connections, the network and the real clock")
    parser.set_defaults(handler=_handle)


def _handle(args: argparse.Namespace) -> int:
    options = {"conf": args.conf, "variables": dict(args.var), "stubs": dict(args.stub), "logical_date": args.date}
    options |= {"manual": args.manual, "recording": args.record or args.recording}
    return run_and_show(args.target, live=args.live, record=bool(args.record), report=args.report, **options)


def run_and_show(
    target: str,
    *,
    dag_id: str | None = None,
    live: bool = False,
    record: bool = False,
    report: Path | None = None,
    **given: Any,
) -> int:
    from dagtest.engine import logs
    from dagtest.engine.harness import Harness
    from dagtest.engine.options import Options
    from dagtest.recording.library import Library
    from dagtest.report import terminal
    from dagtest.sandbox.environment import VARIABLE, laid_over

    options, (project, file) = Options.of(given), _locate(target)
    harness = Harness(project).start()
    harness.live, harness.library = live or record, Library(project.fixtures, "all" if record else "no")
    os.environ.setdefault("AIRFLOW__CORE__DAGBAG_IMPORT_TIMEOUT", "0" if sys.gettrace() else "30")
    error = None
    with harness.test(), laid_over(harness.environment.from_shell(VARIABLE)), logs.quiet_airflow():
        try:
            dag_id = _choose(harness.dags_in(file, options), dag_id, target) if file else target
            if record and not harness.library.will_record(dag_id, options.recording, may_record=True):
                raise DagtestError("Nothing was run, since nothing would be recorded.")
            harness.run_dag(dag_id, options)
        except BdbQuit:
            error = "The debugger ended the run."
        except (BrokenDag, Unsound, RunFailed) as failure:
            error = str(failure)
    for run in harness.runs:
        terminal.show(run)
    if error:
        print(f"dagtest: {error}", file=sys.stderr)
    if report:
        from dagtest.report.files import write_runs

        shapes = {each.dag_id: each.shape for run in harness.runs for each in (run, *run.triggered)}
        write_runs(
            report, [*shapes.values()], {f"dagtest run {dag_id}": harness.runs}, harness.scrubber, root=project.root
        )
    failed = error is not None or any(map(terminal.failure_text, harness.runs))
    (harness.library.discard if failed else harness.library.keep)()
    gc.freeze()  # Or Python would look through all of Airflow on its way out.
    return int(failed)


def _locate(target: str) -> tuple[Project, Path | None]:
    if (path := Path(target).resolve()).is_file():
        project = Project.find(path.parent)
        return project or Project.from_settings(path.parent, {"dagtest_dags": "."}), path
    if target.endswith(".py") or os.sep in target:
        raise DagtestError(f"There is no file {target}.")
    if not (project := Project.find(Path.cwd())):
        raise DagtestError(
            "There is no dags folder here or above. Give the DAG's file, or set dagtest_dags in pytest.ini."
        )
    return project, None


def _choose(dags: list[Any], dag_id: str | None, file: str) -> str:
    ids = [dag.dag_id for dag in dags]
    if dag_id in ids or (dag_id is None and len(ids) == 1):
        return dag_id or ids[0]
    if not ids:
        raise DagtestError(f"{file} makes no DAG.")
    raise DagtestError(
        f"{file} makes {', '.join(ids)}. Name one: `dagtest run ID`, or `dagtest.debug(__file__, dag_id=ID)`."
    )


def _json_object(text: str) -> dict[str, Any]:
    try:
        if isinstance(value := json.loads(text), dict):
            return value
    except ValueError as error:
        raise argparse.ArgumentTypeError(f"it is not JSON: {error}") from None
    raise argparse.ArgumentTypeError('it must be a JSON object, such as {"day": 3}')


def _pair(text: str) -> tuple[str, str]:
    name, equals, value = text.partition("=")
    if not (name and equals):
        raise argparse.ArgumentTypeError(f"{text!r} is not NAME=VALUE")
    return name, value


def _stub(text: str) -> tuple[str, Any]:
    task, _, value = text.partition("=")
    try:
        return task, json.loads(value or "null")
    except ValueError:
        return task, value
